"""Parameters that stay plain beside sharded tensors, and so must be equal on all ranks."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from meshwright._torch import AutogradNode, node_metadata
from meshwright.comm import world
from meshwright.errors import CommunicationError
from meshwright.layout.mesh import Grid
from meshwright.tensor import order

_EQUAL = "_meshwright_equal"
"""The attribute of a parameter that has rank 0's values: its id, and whether it was in use."""
MADE_PLAIN = "made_plain"
"""In the metadata of an autograd node at which sharded tensors have become plain."""


def is_pinned(parameter: Tensor) -> bool:
    """Whether it was in use when it was equalized, and so cannot become a sharded tensor."""
    return vars(parameter).get(_EQUAL) == (id(parameter), True)


def check_sources(tensors: list[Tensor], grid: Grid) -> None:
    """Compare, once, the parameters that these plain operands of a sharded op were made from."""
    if len(grid.ranks) == 1 or world.rank() not in grid:
        return
    sources, seen = list(tensors), set()
    waiting: list[AutogradNode | None] = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and MADE_PLAIN not in node_metadata(node):
            seen.add(node)
            if hasattr(node, "variable"):
                sources.append(node.variable)
            waiting += [child for child, _ in node.next_functions]
    for source in sources:
        if type(source) is nn.Parameter and vars(source).get(_EQUAL, [0])[0] != id(source):
            order.require(grid, 0, "a plain parameter")
            equalize(source, grid, was_used=True)


def equalize(parameter: Tensor, grid: Grid, was_used: bool = False) -> None:
    """Give a parameter rank 0's values. If it `was_used` with other values, raise instead."""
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
