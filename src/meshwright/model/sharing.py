"""Tensors that share memory, as after `a.data = b.data`. An update of one must reach the others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import combinations

import torch
from torch import Tensor

from meshwright.comm.reshard import reshard_local
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid
from meshwright.tensor.sharded import ShardedTensor


def sharing_groups(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Group the names of tensors that have elements in common, in the mapping's order."""
    groups: dict[str, set[str]] = {}
    for names in _overlapping_spans(tensors):
        for one, other in combinations(names, 2):
            if _overlap(tensors[one], tensors[other]):
                joined = groups.get(one, {one}) | groups.get(other, {other})
                groups |= dict.fromkeys(joined, joined)
    distinct = dict.fromkeys(frozenset(groups[name]) for name in tensors if name in groups)
    return [[name for name in tensors if name in group] for group in distinct]


def _overlapping_spans(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    """Group tensors whose address ranges overlap. Only those can have elements in common."""
    spans = sorted(
        (str(tensor.device), *_span(tensor), name)
        for name, tensor in tensors.items()
        if _has_memory(tensor)
    )
    groups: list[list[str]] = []
    group_end = ("", 0)
    for device, start, end, name in spans:
        if (device, start) >= group_end:
            groups.append([])
        groups[-1].append(name)
        group_end = max(group_end, (device, end))
    return groups


def are_same_view(tensors: Iterable[Tensor]) -> bool:
    """Whether they have the same address, shape, strides and dtype."""
    return len({(t.data_ptr(), t.shape, t.stride(), t.dtype) for t in tensors}) == 1


def is_owned_on(tensor: Tensor, device: torch.device) -> bool:
    """Whether a tensor is on `device`, in memory that only this process has.

    Memory that a parent process handed over belongs to every other rank too.
    """
    is_borrowed = tensor.is_shared() if tensor.is_cpu else not tensor.untyped_storage().resizable()
    return tensor.device == device and not is_borrowed


def _has_memory(tensor: Tensor) -> bool:
    is_dense = not isinstance(tensor, ShardedTensor) and tensor.layout == torch.strided
    return is_dense and not tensor.is_meta and tensor.numel() > 0


def _span(tensor: Tensor) -> tuple[int, int]:
    """The address of the first element, and the one past the last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _overlap(one: Tensor, other: Tensor) -> bool:
    spans = _span(one), _span(other)
    (start, later_start), (earlier_end, end) = map(sorted, zip(*spans, strict=True))
    if later_start >= earlier_end:
        return False
    if one.data_ptr() == other.data_ptr() or one.element_size() != other.element_size():
        return True
    # Column blocks of one matrix are interleaved in memory, and still share nothing.
    marks = torch.zeros((end - start) // one.element_size(), dtype=torch.bool, device="cpu")
    first, second = (
        marks.as_strided(t.shape, t.stride(), (t.data_ptr() - start) // t.element_size())
        for t in (one, other)
    )
    first.fill_(True)
    return bool(second.any())


def from_first_rank(tensor: Tensor, layout: Layout, grid: Grid) -> Tensor:
    source = Layout.replicated(Grid((), (), grid.ranks[:1]), tensor.shape)
    return reshard_local(tensor.detach(), source, layout)
