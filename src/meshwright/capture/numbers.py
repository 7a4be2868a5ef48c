"""Python numbers that change from step to step become inputs, so that one program serves.

mul(x, 0.37)  ->  mul(x, number0)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from meshwright.capture.inline import inline
from meshwright.ir.graph import Node, Value
from meshwright.rules.call import bind, overriding

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("mul", "div", "remainder", "fmod", "floor_divide")
_ROUNDED_ON_CPU = ("add", "sub", "rsub", "pow", "remainder", "fmod")
"""Their CPU kernels first round the number to a short float's precision."""
_SPECIAL_POWERS = (0.5, -0.5, 2, -2, 3, -1)
"""These have kernels of their own, which round otherwise, and differ at -inf."""


def _plain(name: str) -> Callable[..., Tensor]:
    return lambda self, other, **options: getattr(torch, name)(self, other, **options)


def _clamp(self: Tensor, min: Any = None, max: Any = None) -> Tensor:
    self = self if min is None else torch.maximum(self, min)
    return self if max is None else torch.minimum(self, max)


_FORMS: dict[str, tuple[str, Callable[..., Tensor]]] = {
    **{name: ("self other", _plain(name)) for name in (*_ARITHMETIC, *_COMPARISONS)},
    "add": ("self other alpha", lambda self, other, alpha: self + other * alpha),
    "sub": ("self other alpha", lambda self, other, alpha: self - other * alpha),
    "rsub": ("other alpha", lambda self, other, alpha: other - self * alpha),
    "pow": ("self exponent", lambda self, exponent: self**exponent),
    "clamp": ("min max", _clamp),
    "clamp_min": ("min", _clamp),
    "clamp_max": ("max", _clamp),
    "lerp": ("weight", lambda self, end, weight: torch.lerp(self, end, weight)),
    "masked_fill": ("value", lambda self, mask, value: torch.where(mask, value, self)),
    "fill": ("value", lambda self, value: torch.ones_like(self) * value),
    "full_like": ("fill_value", lambda self, fill_value, **_: torch.ones_like(self) * fill_value),
    "full": ("fill_value", lambda size, fill_value, **_: fill_value.expand(size)),
    "new_full": ("fill_value", lambda self, size, fill_value, **_: fill_value.expand(size)),
    "scalar_tensor": ("s", lambda s, **_: s),
    "leaky_relu": (
        "negative_slope",
        lambda self, negative_slope: torch.where(self > 0, self, self * negative_slope),
    ),
    "leaky_relu_backward": (
        "negative_slope",
        lambda grad_output, self, negative_slope, **_: torch.where(
            self > 0, grad_output, grad_output * negative_slope
        ),
    ),
    "native_dropout_backward": (
        "scale",
        lambda grad_output, mask, scale: grad_output * mask * scale,
    ),
}
"""For each op, the arguments that may become inputs, and the op on tensors in their places."""


def numbers_of(node: Node) -> dict[str, int | float]:
    if node.name not in _FORMS or node.op.namespace != "aten" or node.made[0].dtype.is_complex:
        return {}
    named, names = bind(node.op, node.args, node.kwargs), _FORMS[node.name][0].split()
    # Spelled out, the default alpha would hide a plain sum from the passes.
    names = [name for name in names if name != "alpha" or named[name] != 1]
    numbers = {name: named[name] for name in names if type(named.get(name)) in (int, float)}
    return {name: n for name, n in numbers.items() if range_of(node, n).holds(n)}


class Range(NamedTuple):
    low: int | float
    high: int | float
    but: tuple[float, ...] = ()

    def holds(self, number: int | float) -> bool:
        return self.low <= number <= self.high and number not in self.but


def range_of(node: Node, number: int | float) -> Range:
    """The numbers that may become an input. Kernels wrap or refuse others, but only as numbers."""
    dtype = node.operands[0].dtype if node.name in _COMPARISONS else node.made[0].dtype
    if dtype.is_floating_point or dtype.is_complex:
        most = (
            torch.finfo(dtype).max
            if isinstance(number, float)
            else min(torch.finfo(dtype).max, 2**62)
        )
        is_in_place = node.name == "leaky_relu_backward" and node.args[-1]
        return Range(
            0 if is_in_place else -most, most, _SPECIAL_POWERS if node.name == "pow" else ()
        )
    if dtype is torch.bool:
        return Range(0, 1)
    return Range(0 if node.name == "pow" else torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def blanks_of(node: Node) -> dict[str, torch.dtype]:
    """The numbers that a graph key has left out, each of which has a dtype in its place."""
    if node.name not in _FORMS or node.op.namespace != "aten":
        return {}
    named, names = bind(node.op, node.args, node.kwargs), _FORMS[node.name][0].split()
    return {name: named[name] for name in names if isinstance(named.get(name), torch.dtype)}


def input_dtype(node: Node, number: int | float) -> torch.dtype:
    """That in which the kernel would have computed with the number."""
    if node.name in _COMPARISONS:
        if (dtype := node.operands[0].dtype).is_floating_point:
            return dtype
        return torch.int64 if isinstance(number, int) else torch.get_default_dtype()
    dtype = node.made[0].dtype
    if node.name in _ROUNDED_ON_CPU and node.made[0].device.type == "cpu":
        return dtype
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def with_inputs(node: Node, inputs: Mapping[str, Value]) -> tuple[list[Node], dict[Value, Value]]:
    """The nodes that compute the same from `inputs`, and what replaces the node's result."""
    dtype, result = next(iter(inputs.values())).dtype, node.made[0]
    numbers = numbers_of(node)

    def converted(name: str, arg: Any) -> Any:
        if name in numbers and name not in inputs:
            return torch.full((), arg, dtype=dtype, device=result.device)
        is_operand = isinstance(arg, Tensor) and name != "mask" and node.name not in _COMPARISONS
        return arg.to(dtype) if is_operand else arg

    def compute(*args: Any, **kwargs: Any) -> Tensor:
        named = {name: converted(name, arg) for name, arg in bind(node.op, args, kwargs).items()}
        return _FORMS[node.name][1](**named).to(result.dtype)

    args, kwargs = overriding(node.op, node.args, node.kwargs, inputs)
    return inline(node.serving(node.op, args, node.results, kwargs=kwargs), compute)
