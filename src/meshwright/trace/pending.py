"""`Pending`: what a torch call returns in a static step, before the program has run."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.errors import CaptureError
from meshwright.rules.call import map_leaves
from meshwright.trace.encoding import Meta
from meshwright.trace.progress import Milestone, wait_for

OWN_ATTRIBUTES = 1
"""How many a pending tensor has before the user's code gives it any."""
_FILLED = "_meshwright_filled"
NO_VALUES = (
    "this tensor has no values: a static step made it, and has failed or is still running. A "
    "tensor that a step keeps gets its values when the step returns"
)


def _reading(name: str) -> Callable[..., Any]:
    """A method that reads values without an op. In another thread, it waits for them."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        wait_for(Milestone.RETURNED)
        return getattr(Tensor if type(self) is Pending else type(self), name)(self, *args, **kwargs)

    return method


class Pending(_torch.FakeTensor):
    """A tensor without values. Outside its step, any use of them is an error.

    It is a `FakeTensor` because libraries know not to branch on the values of those.
    """

    _known: Meta

    __torch_function__ = _torch.no_torch_function  # type: ignore[assignment]
    tolist, numpy = _reading("tolist"), _reading("numpy")  # type: ignore[assignment]
    __array__, __format__ = _reading("__array__"), _reading("__format__")  # type: ignore[assignment]
    # Models ask for these all the time, and PyTorch's own getters would go through the tracer.
    shape = property(attrgetter("_known.shape"))  # type: ignore[assignment]
    dtype = property(attrgetter("_known.dtype"))  # type: ignore[assignment]
    device = property(attrgetter("_known.device"))  # type: ignore[assignment]
    requires_grad = property(  # type: ignore[assignment]
        attrgetter("_known.requires_grad"),
        Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    )

    def __new__(cls, meta: Meta, is_for_autograd: bool = False) -> Pending:
        """Real autograd sets `requires_grad` by itself, on what an op has returned to it."""
        shape, strides, dtype, device, requires_grad = meta
        place = dtype, torch.strided, device, False, requires_grad and not is_for_autograd
        with _torch.no_function_modes():
            pending = _torch.make_guarded_wrapper(cls, shape, strides, 0, None, *place)
        pending._known = _with_size(meta)
        return pending

    def __init__(self, *args: object, **kwargs: object) -> None:
        """`torch.Tensor(2, 3)` calls this too, with its own arguments."""

    def change(self, meta: Meta) -> None:
        """As a call that works in place does."""
        with _torch.no_function_modes(), torch.no_grad():
            if meta[:2] != self._known[:2]:
                _torch.restride_wrapper(self, Pending(meta))
            if self.is_leaf:
                self.requires_grad_(meta.requires_grad)
        self._known = _with_size(meta)

    def as_subclass(self, cls: Any) -> Any:
        """PyTorch's own form is seen by no mode."""
        return torch.ops.aten.alias(self) if cls is Tensor else super().as_subclass(cls)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if torch.overrides.has_torch_function_unary(self):
            return Tensor.__repr__(self)
        wait_for(Milestone.RETURNED)
        if type(self) is not Pending:
            return repr(self)
        return f"Pending(shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = map_leaves(Pending, _values_of, args, kwargs or {})
        return op(*args, **kwargs)


def _with_size(meta: Meta) -> Meta:
    return Meta(torch.Size(meta.shape), *meta[1:])


def _values_of(pending: Pending) -> Tensor:
    wait_for(Milestone.RETURNED)
    if type(pending) is not Pending:
        return pending
    if _FILLED not in vars(pending):
        raise CaptureError(NO_VALUES)
    return vars(pending)[_FILLED]


def users_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: item for name, item in vars(tensor).items() if name != "_known"}


def fill(pending: Tensor, values: Tensor) -> None:
    """Make `pending` that tensor, for all who hold it. `values` cannot be used afterwards."""
    attributes = users_attributes(pending)
    _torch.become(pending, values)
    vars(pending).update(attributes)
    vars(values)[_FILLED] = pending  # C++ may hold it as it was, as checkpointing does its inputs
