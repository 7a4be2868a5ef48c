"""The arguments and results of torch calls as hashable data, which holds no tensor.

A value is an atom, which stands for itself, or a tuple that starts with its type:

    x[0, 2:]  ->  Ref(7), (tuple, 0, (slice, 2, None, None))
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from meshwright.errors import CaptureError
from meshwright.layout.placement import Replicate, Shard

Encoded = Any
Number = int | float


@dataclass(frozen=True, eq=False, slots=True)
class Ref:
    """The nth tensor that a step has read or made."""

    index: int


@dataclass(frozen=True, eq=False, slots=True)
class Scalar:
    """The nth number that a step has used in arithmetic. Its value is not part of the log."""

    index: int
    kind: type


# With one object for each, keys are compared by identity, in C.
ref_at: Callable[[int], Ref] = cache(Ref)
scalar_at: Callable[[int, type], Scalar] = cache(Scalar)


class Meta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> Meta:
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise CaptureError("it uses a sparse or nested tensor in place of a dense one")
        shape = tuple(tensor.shape)
        return Meta(shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)


class UnloggableError(Exception):
    """An argument whose state a log could not hold."""

    def __init__(self, value: object) -> None:
        super().__init__(type(value).__name__)
        self.is_derived_atom = isinstance(value, int | float | str)


ATOMS = {int, str, bytes, type(None), type(...), Ref, Scalar}
ATOMS |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_IMMUTABLE = (Enum, Shard, Replicate, numpy.bool_)  # as an operand, NumPy's bool is a float
_BUILTIN_ATOMS: dict[type, Callable[[Any], Any]] = {
    bool: bool,
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
}


def encode(value: Any, other: Callable[[Any], Encoded]) -> Encoded:
    """`other` encodes tensors, and whatever else is not plain data."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if kind is bool:
        return bool, value
    if kind is float or kind is complex:
        return kind, repr(value)  # as text, 0.0 is not -0.0 and NaN equals itself
    if kind is slice or kind is range:
        return kind, *(encode(part, other) for part in (value.start, value.stop, value.step))
    if isinstance(value, tuple | list):
        if not kind.__module__.startswith("torch") or hasattr(kind, "_make"):
            kind = tuple if isinstance(value, tuple) else list
        return kind, *[encode(item, other) for item in value]
    if isinstance(value, numpy.number):
        return encode(value.item(), other)
    if isinstance(value, _IMMUTABLE):
        return object, value
    return other(value)


def with_builtin_atoms(value: Any) -> Any:
    """Subclasses of numbers and strings, as config parsers make, become what a kernel reads."""
    if isinstance(value, slice):
        return slice(*with_builtin_atoms((value.start, value.stop, value.step)))
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(with_builtin_atoms, value))
    for kind, convert in _BUILTIN_ATOMS.items():
        if isinstance(value, kind):
            return convert(value)
    return value


def decode(encoded: Encoded, tensors: Callable[[Ref], Any], scalars: Sequence[Number] = ()) -> Any:
    kind = type(encoded)
    if kind is Ref:
        return tensors(encoded)
    if kind is Scalar:
        return scalars[encoded.index]
    if kind is not tuple:
        return encoded
    kind, *items = encoded
    if kind is bool or kind is object:
        return items[0]
    if kind is float or kind is complex:
        return kind(items[0])
    items = [decode(item, tensors, scalars) for item in items]
    return kind(*items) if kind is slice or kind is range else kind(items)


def refs_in(encoded: Encoded) -> Iterator[Ref]:
    if type(encoded) is Ref:
        yield encoded
    elif type(encoded) is tuple:
        for item in encoded:
            yield from refs_in(item)


def renumbered(encoded: Encoded, refs: Mapping[Ref, Ref]) -> Encoded:
    """With other refs, and each scalar known only by its type."""
    kind = type(encoded)
    if kind is Ref:
        return refs[encoded]
    if kind is Scalar:
        return scalar_at(0, encoded.kind)
    if kind is tuple:
        return tuple([renumbered(item, refs) for item in encoded])
    return encoded
