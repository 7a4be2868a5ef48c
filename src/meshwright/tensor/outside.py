"""Plain parameters beside sharded tensors. A plain tensor means one value on all ranks."""

from __future__ import annotations

import torch
from torch import Tensor

from meshwright.comm import world
from meshwright.errors import CommunicationError
from meshwright.layout.mesh import Grid

_EQUAL = "_meshwright_equal"
"""On a plain parameter that has the first rank's values: its id, and whether a graph held it."""


def is_pinned(parameter: Tensor) -> bool:
    return vars(parameter).get(_EQUAL) == (id(parameter), True)


def equalize(parameter: Tensor, grid: Grid, was_used: bool = False) -> None:
    """Give it the first rank's values. That is too late if something was computed from others."""
    group, own = world.group(grid.ranks), parameter.detach()
    first = own.clone(memory_format=torch.contiguous_format)
    group.broadcast(first, 0).wait()
    differs = not torch.allclose(first, own, rtol=0, atol=0, equal_nan=True)
    if was_used and any(flag for (flag,) in group.all_gather_ints([differs])):
        raise CommunicationError(
            f"the ranks disagree on the values of a parameter of shape {list(own.shape)}, which "
            "parallelize has not seen, and have already computed with it. Call torch.manual_seed "
            "alike on all ranks before making it, or put it in the optimizer before parallelize"
        )
    if differs:
        parameter.data.copy_(first)
    vars(parameter)[_EQUAL] = id(parameter), was_used
