"""Strides decide whether `reshape` and `contiguous` copy, so copies of a tensor keep them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from meshwright.rules.factories import strides_like
from meshwright.tensor import order
from meshwright.tensor.sharded import ShardedTensor, copy_of, layout_of, wrap
from meshwright.tensor.spec import Spec


def is_dense(tensor: torch.Tensor) -> bool:
    dense = strides_like(tensor.shape, tensor.stride())
    pairs = zip(tensor.shape, tensor.stride(), dense, strict=True)
    return not tensor.storage_offset() and all(n == 1 or a == b for n, a, b in pairs)


def may_overlap(tensor: torch.Tensor) -> bool:
    """Whether two of its elements may have one address, as after `expand` or `unfold`."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


def without_repeats(tensor: torch.Tensor, expanded: torch.Tensor) -> torch.Tensor:
    """Narrow `tensor` to length 1 in each dim along which `expanded` only repeats itself."""
    for dim, stride in enumerate(expanded.stride()):
        if not stride and expanded.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def copy_with_gaps(tensor: torch.Tensor, strides: Sequence[int] | None = None) -> torch.Tensor:
    """A detached copy, on which `reshape` and `contiguous` copy whenever they do for `strides`.

    The default is the tensor's own.
    """
    strides = tensor.stride() if strides is None else strides
    if isinstance(tensor, ShardedTensor):
        return copy_of(tensor, layout_of(tensor), strides=strides)
    distinct = tensor.detach()[tuple(slice(None if stride else 1) for stride in strides)]
    compact, span, full_span = [1] * tensor.ndim, 1, 1
    for dim in sorted(range(tensor.ndim), key=lambda dim: (strides[dim], -dim)):
        compact[dim] = span
        if (size := distinct.shape[dim]) > 1:
            compact[dim] += strides[dim] != full_span  # a gap of one element is as good as any
            span, full_span = compact[dim] * size, strides[dim] * size
    copy = distinct.new_empty_strided(distinct.shape, compact).copy_(distinct)
    return copy if copy.shape == tensor.shape else copy.expand(tensor.shape)


def restrided(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Like `copy_with_gaps`, but it shares a shard that orders its dims as these strides do."""
    if not isinstance(tensor, ShardedTensor):
        return copy_with_gaps(tensor, strides)
    spec = Spec(tensor._spec.operand, tensor.device, strides)
    result = wrap(spec.conforming(tensor._local), spec)
    if order.active:
        result._tag = order.tag_of(tensor)
    return result
