"""Plain parameters beside sharded tensors. A plain tensor means one value on all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from meshwright.comm import world
from meshwright.errors import CommunicationError
from meshwright.layout.mesh import Grid
from meshwright.tensor import order

_EQUAL = "_meshwright_equal"
"""On a plain parameter that has the first rank's values: its id, and whether it was in use."""


def is_pinned(parameter: Tensor) -> bool:
    return vars(parameter).get(_EQUAL) == (id(parameter), True)


def check_sources(tensors: list[Tensor], grid: Grid) -> None:
    """Compare, once, the parameters that these plain operands of a sharded op were made from."""
    if len(grid.ranks) == 1 or world.rank() not in grid:
        return
    sources, seen = list(tensors), set()
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and not hasattr(node, "made_plain"):
            seen.add(node)
            sources += [node.variable] if hasattr(node, "variable") else []
            waiting += [child for child, _ in node.next_functions]
    for source in sources:
        if type(source) is nn.Parameter and vars(source).get(_EQUAL, [0])[0] != id(source):
            order.require(grid, 0, "a plain parameter")
            equalize(source, grid, was_used=True)


def equalize(parameter: Tensor, grid: Grid, was_used: bool = False) -> None:
    """Give it the first rank's values. That is too late if something was computed from others."""
    group, own = world.group(grid.ranks), parameter.detach()
    first = own.clone(memory_format=torch.contiguous_format)
    group.broadcast(first, 0).wait()
    differs = not torch.allclose(first, own, rtol=0, atol=0, equal_nan=True)
    if was_used and any(flag for (flag,) in group.all_gather_ints([differs])):
        raise CommunicationError(
            f"the ranks disagree on the values of a parameter of shape {list(own.shape)}, which "
            "parallelize has not seen, and have already computed with it. Make it a part of the "
            "model, put it in the optimizer before parallelize, or seed all ranks alike"
        )
    if differs:
        parameter.data.copy_(first)
    vars(parameter)[_EQUAL] = id(parameter), was_used
