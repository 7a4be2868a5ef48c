"""Which replicated weights the data-parallel ranks update a share of the rows each."""

from __future__ import annotations

import math

import torch

from meshwright.layout.layout import Layout
from meshwright.layout.mesh import DATA_AXIS
from meshwright.layout.placement import REPLICATE, Shard

_LEAST_BYTES = 256 << 10
"""A smaller weight is updated faster than it is gathered."""
_KNOWN = (torch.optim.Adam, torch.optim.AdamW)
"""These are costly, elementwise, and change a weight only in place."""


def shares_update(optimizer: type, device: str) -> bool:
    """On GPUs the update is cheap, and an all-reduce hides behind backward."""
    return optimizer in _KNOWN and device == "cpu"


def shared_rows(layout: Layout, itemsize: int) -> Layout | None:
    """Where the update is shared, the rows that each rank takes; None if all take the whole."""
    shard_bytes = math.prod(layout.local_shape(layout.grid.ranks[0])) * itemsize
    is_repeated = layout.grid.size(DATA_AXIS) > 1 and layout.on(DATA_AXIS) == REPLICATE
    if is_repeated and shard_bytes > _LEAST_BYTES:
        return layout.requesting(DATA_AXIS, Shard(0))
    return None
