"""Function modes, dispatch modes, autocast and the transforms of `torch.func`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
no_torch_function = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunctionSubclass
outside_tracing = _python_dispatch._disable_current_modes
any_autocast = torch._C._is_any_autocast_enabled
function_modes = torch._C._len_torch_function_stack
dispatch_modes = torch._C._len_torch_dispatch_stack
"""These two return how many modes are active."""
no_function_modes = torch._C.DisableTorchFunction
is_untraced = torch._C._is_torch_function_all_disabled
"""Returns whether `no_function_modes` is in force."""
in_function_transform = torch._C._are_functorch_transforms_active
outside_function_transforms = torch._C._DisableFuncTorch
_STOCK_HANDLER = torch.Tensor.__torch_function__.__func__  # type: ignore[attr-defined]


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Inside, torch calls run for real."""
    with no_function_modes(), outside_tracing():
        yield


def dispatch_mode_packages() -> set[str]:
    """Those that have defined the modes which are on."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    return {type(mode).__module__.partition(".")[0] for mode in modes}


class LowestFunctionMode:
    """Inside, `mode` is on. If it was not, it sees calls as all other modes have left them."""

    def __init__(self, mode: Any) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        others = _pop_function_modes() if function_modes() else []
        self._was_on = self._mode in others
        for each in others if self._was_on else (self._mode, *others):
            torch._C._push_on_torch_function_stack(each)

    def __exit__(self, *error: object) -> None:
        if self._was_on:
            return
        if function_modes() == 1:
            torch._C._pop_torch_function_stack()
            return
        for each in _pop_function_modes():  # `torch.device` puts its mode below all others
            if each is not self._mode:
                torch._C._push_on_torch_function_stack(each)


@contextlib.contextmanager
def outside_function_modes() -> Iterator[None]:
    """Unlike `no_function_modes`, this lets the code inside turn a mode on."""
    modes = _pop_function_modes()
    try:
        yield
    finally:
        for each in modes:
            torch._C._push_on_torch_function_stack(each)


def _pop_function_modes() -> list[TorchFunctionMode]:
    return [torch._C._pop_torch_function_stack() for _ in range(function_modes())][::-1]


def call_inside(mode: Any, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Run a Python function that has just been shown to `mode`, so that the mode sees its calls."""
    if not hasattr(torch.overrides, "redispatch_function"):  # older torch shows only its ops
        return function(*args, **kwargs)
    with LowestFunctionMode(mode):
        return torch.overrides.redispatch_function(function, types, args, kwargs)


def has_overriding_subclass(types: tuple[type, ...]) -> bool:
    """Whether one of the types has a `__torch_function__` of its own that will be called."""
    return _overrides_functions(types) and torch._C._is_torch_function_enabled()


def passes_its_class_on(kind: Any) -> bool:
    """Whether it is a subclass with the stock `__torch_function__`, which converts each result."""
    handler = getattr(kind.__torch_function__, "__func__", None)
    return kind is not torch.Tensor and handler is _STOCK_HANDLER


@functools.lru_cache(maxsize=256)
def _overrides_functions(types: tuple[Any, ...]) -> bool:
    handlers = [kind.__torch_function__ for kind in types]
    harmless = _STOCK_HANDLER, no_torch_function
    return any(getattr(each, "__func__", each) not in harmless for each in handlers)


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether a vmap has wrapped it. `is_grads_batched` uses an older one than `torch.func`."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def without_function_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that `torch.func` has wrapped."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor
