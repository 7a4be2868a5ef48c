"""The layouts of a weight: those in which ops use it, ZeRO stores it, and it is updated."""

from __future__ import annotations

import math

from meshwright.layout.layout import Layout
from meshwright.layout.placement import Shard
from meshwright.layout.roles import AxisRole

_LEAST_SHARED_BYTES = 256 << 10
"""A smaller weight is updated faster than it is gathered."""


def compute_layout(stored: Layout) -> Layout:
    return stored.whole_over(AxisRole.STORAGE)


def storage_layout(compute: Layout) -> Layout:
    """Rows, which gather without a copy, unless another dim is cut much more evenly."""
    ranks = compute.grid.ways(AxisRole.STORAGE)
    if ranks == 1 or not compute.shape:
        return compute
    held = compute.local_shape(compute.grid.ranks[0])
    dim = 0 if held[0] >= 8 * ranks or held[0] % ranks == 0 else held.index(max(held))
    return compute.cut_over(AxisRole.STORAGE, Shard(dim))


def update_layout(stored: Layout, itemsize: int) -> Layout:
    """ZeRO-1's layout for the gradient and optimizer state of a large weight, however it is stored.

    It takes only a cut of rows, which lie together in the weight's memory.
    """
    shard_bytes = math.prod(stored.local_shape(stored.grid.ranks[0])) * itemsize
    if shard_bytes <= _LEAST_SHARED_BYTES or stored is not compute_layout(stored):
        return stored
    cut = storage_layout(stored)
    return cut if len(cut.cuts(0)) > len(stored.cuts(0)) else stored
