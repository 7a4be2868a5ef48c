"""Without ZeRO, data-parallel ranks would all make the same update. They share it instead.

A large gradient is reduce-scattered, each rank updates its own rows of the weight where they lie,
and the rows are gathered. That moves what an all-reduce would. The weights stay replicated.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from meshwright.comm import world
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import DATA_AXIS
from meshwright.placement.storage import shared_rows, shares_update
from meshwright.tensor.sharded import ShardedTensor, copy_of


def shared_layouts(
    optimizer: torch.optim.Optimizer, parameters: Mapping[str, Any]
) -> dict[str, Layout]:
    """By name, the rows of each weight that the ranks update."""
    return {
        name: rows
        for name, parameter in parameters.items()
        if shares_update(type(optimizer), parameter.device.type)
        and (rows := shared_rows(parameter._spec.layout, parameter.element_size()))
    }


@contextlib.contextmanager
def own_rows_only(
    optimizer: torch.optim.Optimizer, layouts: Mapping[Any, Layout]
) -> Iterator[None]:
    """Show the optimizer each of these parameters as sharded, and gather the rows afterwards."""
    rank, hidden = world.rank(), []
    for parameter, layout in layouts.items():
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, ShardedTensor) and value.ndim and value._spec.layout is not layout:
                optimizer.state[parameter][key] = copy_of(value, layout)
        line: tuple[int, ...] = ()
        whole, pieces = parameter._local, []
        if rank in layout.grid:
            line = layout.grid.line(rank, layout.grid.names.index(DATA_AXIS))
            pieces = list(whole.split([layout.local_shape(peer)[0] for peer in line]))
            parameter._local = pieces[line.index(rank)]
        hidden.append((parameter, whole, parameter._spec, line, pieces))
        parameter._spec = parameter._spec.relaid(layout)
    try:
        yield
    finally:
        for parameter, whole, spec, _, _ in hidden:
            parameter._local, parameter._spec = whole, spec
    gathers = [
        world.group(line).all_gather(pieces, pieces[line.index(rank)])
        for *_, line, pieces in hidden
        if line
    ]
    for gather in gathers:
        gather.wait()
