"""Runs ops on fake tensors. Like layers repeat their ops, so results are made from memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.rules.call import bind, written_arguments
from meshwright.rules.table import traits_of

_MOST_KNOWN = 20_000
_OWN_KEYS = {int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Geometry(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device


_known: dict[Any, tuple[_Geometry, bool] | None] = {}
"""The fake mode's own cache is several times slower."""


def run_on_fakes(mode: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op is torch.ops.aten._grouped_mm.default and args[0].dtype != torch.bfloat16:
        return fake_grouped_mm(**bind(op, args, kwargs))
    if op is torch.ops.aten._thnn_fused_lstm_cell.default and len(args) == 3:
        bias = args[0].new_empty(args[0].shape[1])  # the fake kernel fails without them
        args = (*args, bias, bias)
    if traits_of(op).is_impure and not (_torch.schema_of(op).returns or written_arguments(op)):
        return None  # such an op seldom has a fake kernel, and needs none
    may_remember = mode.shape_env is None and op.namespace == "aten"  # others may be redefined
    key = _key([*args, *kwargs, *kwargs.values()]) if may_remember else None
    if key is None:
        return op(*args, **kwargs)
    key = id(op), torch.get_default_dtype(), _torch.allowed_kernels(), key
    if (known := _known.get(key)) is not None:
        geometry, is_view = known
        return _torch.make_fake(mode, *geometry, args[0] if is_view else None)
    result = op(*args, **kwargs)
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    _known[key] = None if written_arguments(op) else _described(result, args)
    return result


def fake_grouped_mm(self: Tensor, mat2: Tensor, offs: Any, out_dtype: Any, **_: Any) -> Tensor:
    """The kernels take any float, but the fake one only bf16."""
    shape = [self.shape[-2], mat2.shape[-1]]
    if self.ndim == mat2.ndim:
        shape.insert(0, len(self if offs is None else offs))
    return self.new_empty(shape, dtype=out_dtype or self.dtype)


def _key(args: Any) -> tuple[Any, ...] | None:
    """None if the result may depend on more than can be seen here."""
    parts: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind in _OWN_KEYS or kind in (float, bool):
            parts.append(arg if kind in _OWN_KEYS else (kind, repr(arg)))
        elif (part := _key(arg) if kind in (list, tuple) else _geometry(arg)) is not None:
            parts.append(part)
        else:
            return None
    return tuple(parts)


def _geometry(tensor: Any) -> _Geometry | None:
    if type(tensor) is not _torch.FakeTensor or tensor.constant is not None:
        return None
    if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        return None
    offset = tensor.storage_offset()
    return _Geometry(tensor.shape, tensor.stride(), offset, tensor.dtype, tensor.fake_device)


def _described(result: Any, args: Any) -> tuple[_Geometry, bool] | None:
    """One new tensor, and whether it is a view of the first argument."""
    if (geometry := _geometry(result)) is None or any(result is arg for arg in args):
        return None
    memory = _torch.storage_identity(result)
    shared = [isinstance(arg, Tensor) and _torch.storage_identity(arg) == memory for arg in args]
    is_view = bool(shared) and shared[0]
    return (geometry, is_view) if is_view or not (any(shared) or geometry.offset) else None
