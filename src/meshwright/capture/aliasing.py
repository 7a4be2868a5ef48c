"""Views and in-place ops, turned into a functional graph as they are recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor

from meshwright._torch import op_name, schema_of, shares_memory
from meshwright.errors import CaptureError
from meshwright.ir.graph import Value
from meshwright.rules.call import bind, pure_twin, written_arguments
from meshwright.rules.table import traits_of

aten = torch.ops.aten
Emit = Callable[[Any, tuple[Any, ...], dict[str, Any], list[Value]], list[Value]]
"""Adds a node whose results are shaped like the given values."""


@dataclass(eq=False)
class Alias:
    """A tensor's current value. A view derives it from its parent's whenever that has changed."""

    value: Value
    parent: Alias | None = None
    op: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    siblings: list[Value] = field(default_factory=list)
    index: int = 0
    parent_value: Value | None = None

    def read(self, emit: Emit) -> Value:
        if self.parent is not None and (base := self.parent.read(emit)) is not self.parent_value:
            self.value = emit(self.op, (base, *self.args), self.kwargs, self.siblings)[self.index]
            self.parent_value = base
        return self.value

    def write(self, value: Value, emit: Emit) -> None:
        if self.parent is not None:
            base = self.parent.read(emit)
            op, args = self._inverse(base, value)
            self.parent.write(emit(op, args, {}, [base])[0], emit)
            self.parent_value = self.parent.value
        self.value = value

    def _inverse(self, base: Value, value: Value) -> tuple[Any, tuple[Any, ...]]:
        """The op that gives the parent's new value."""
        name, named = op_name(self.op), bind(self.op, (base, *self.args), self.kwargs)
        if name in ("t", "transpose", "alias", "detach", "lift_fresh"):
            return self.op, (value, *self.args)
        if name == "permute":
            order = [index % len(base.shape) for index in named["dims"]]
            return self.op, (value, [order.index(index) for index in range(len(order))])
        reshapes = name in ("view", "squeeze", "unsqueeze", "expand")
        if reshapes and (base.numel, base.dtype) == (value.numel, value.dtype):
            return aten.view.default, (value, list(base.shape))
        if name in ("slice", "select", "diagonal"):
            return getattr(aten, f"{name}_scatter").default, (
                base,
                value,
                *list(named.values())[1:],
            )
        if name == "unbind":
            return aten.select_scatter.default, (base, value, named["dim"], self.index)
        if name.startswith("split"):
            sizes = [sibling.shape[named["dim"]] for sibling in self.siblings[: self.index + 1]]
            return aten.slice_scatter.default, (
                base,
                value,
                named["dim"],
                sum(sizes[:-1]),
                sum(sizes),
            )
        raise CaptureError(f"it writes through a view made by {self.op}")


@cache
def functional_twin(op: Any) -> Any:
    """The overload that returns what `op` writes to `self` or to `out`."""
    namespace, name = getattr(torch.ops, op.namespace), op_name(op).removesuffix("_")
    if op is aten.bernoulli_.float:
        return aten.bernoulli.p
    packets = [getattr(namespace, each, None) for each in (name, f"{name}_functional", name[1:])]
    twin = pure_twin(op, [packet for packet in packets if packet is not None])
    if twin is None or len(written_arguments(op)) != 1 or len(schema_of(twin).returns) != 1:
        raise CaptureError(f"{op} changes its arguments, and has no functional form")
    return twin


def check_result_type(op: Any, computed: torch.dtype, written: torch.dtype) -> None:
    """A graph casts the twin's result to the dtype that is written. Not every kernel does that."""
    if computed is written:
        return
    if not traits_of(op).is_pointwise:  # `sum`, for one, computes in the dtype of `out`
        raise CaptureError(f"it has {op} write to a tensor of another dtype than its result's")
    if not torch.can_cast(computed, written):
        raise RuntimeError(
            f"result type {computed} can't be cast to the desired output type {written}"
        )


def check_overlap(op: Any, target: Tensor, operands: Iterable[Tensor]) -> None:
    """A twin reads all before it writes. A kernel may raise, or read what it has written."""
    for operand in operands:
        if not shares_memory(operand, target) or (operand is target and traits_of(op).is_pointwise):
            continue
        read, written = _outline(operand), _outline(target)
        is_elementwise = (
            traits_of(op).is_pointwise and read.__array_interface__ == written.__array_interface__
        )
        if not is_elementwise and numpy.shares_memory(read, written):
            raise CaptureError(f"it has {op} read memory that it also writes: clone the operand")


def _outline(tensor: Tensor) -> numpy.ndarray:
    """An array that lies in an imaginary memory as the tensor does in its own. Never read it."""
    size, geometry = tensor.itemsize, (tensor.storage_offset(), *tensor.shape, *tensor.stride())
    if any(isinstance(number, torch.SymInt) for number in geometry):
        raise CaptureError("whether an op reads the memory that it writes may depend on the sizes")
    interface = {
        "version": 3,
        "data": (1024 + size * tensor.storage_offset(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(size * stride for stride in tensor.stride()),
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))
