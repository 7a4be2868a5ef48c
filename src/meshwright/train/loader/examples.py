"""A dataset's examples as bytes for other ranks. Only data travels, never a class or a function."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy
import torch
from torch import Tensor


def pack(examples: list[Any]) -> bytes | None:
    """None unless they are tensors, arrays and Python's own values, in its own containers."""
    stream = io.BytesIO()
    try:
        _Packer(stream).dump(examples)
    except pickle.PicklingError:
        return None
    return stream.getvalue()


def unpack(data: bytes) -> list[Any]:
    return _Unpacker(io.BytesIO(data)).load()


def _tensor(data: bytes, dtype: str, shape: tuple[int, ...]) -> Tensor:
    made = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    made.view(-1).view(torch.uint8).numpy()[:] = numpy.frombuffer(data, numpy.uint8)
    return made


def _array(data: bytes, dtype: str, shape: tuple[int, ...], is_scalar: bool) -> Any:
    made = numpy.frombuffer(data, dtype).reshape(shape).copy()
    return made[()] if is_scalar else made


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Is asked about all but Python's own values and containers."""
        if value is _tensor or value is _array:
            return NotImplemented
        is_dense = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
        if is_dense and value.is_cpu and not (value.requires_grad or value.is_quantized):
            flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
            data = flat.copy_(value.reshape(-1)).view(torch.uint8).numpy().tobytes()
            return _tensor, (data, str(value.dtype).removeprefix("torch."), tuple(value.shape))
        is_scalar = isinstance(value, numpy.generic)
        is_array = is_scalar or type(value) in (numpy.ndarray, numpy.memmap)
        if is_array and value.dtype.kind in "biufc":
            return _array, (value.tobytes(), value.dtype.str, value.shape, is_scalar)
        raise pickle.PicklingError


class _Unpacker(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """No other function can be named, so a peer cannot have one called."""
        return {"_tensor": _tensor, "_array": _array}[name]
