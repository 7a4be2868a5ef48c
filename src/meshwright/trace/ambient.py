"""The settings outside a call's arguments that decide which ops it runs."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import get_default_dtype, is_grad_enabled, is_inference_mode_enabled

from meshwright import _torch
from meshwright._torch import any_autocast, saved_tensor_hooks

_AUTOCAST_DEVICES = ("cpu", "cuda")
Result = TypeVar("Result")


class Ambient(NamedTuple):
    """Keys hold it as a plain tuple, which is quicker to make."""

    grad: bool
    autocast: tuple[torch.dtype | None, ...] | None
    dtype: torch.dtype
    packs: bool
    """Whether autograd hands what it saves to hooks, as under activation checkpointing."""
    kernels: tuple[Any, ...] | None = None
    """Which are allowed, for the few calls that choose one."""


def ambient() -> tuple[Any, ...]:
    grad = is_grad_enabled() and not is_inference_mode_enabled()
    autocast = _autocast_dtypes() if any_autocast() else None
    return grad, autocast, get_default_dtype(), grad and saved_tensor_hooks() is not None


def _autocast_dtypes() -> tuple[torch.dtype | None, ...]:
    return tuple(
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        for device in _AUTOCAST_DEVICES
    )


def kernel_settings(device_type: str) -> tuple[object, ...]:
    """Those that kernels read as they run, and that a program therefore has from start to end."""
    flushes_denormals = sys.float_info.min / 2 == 0
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return _torch.matmul_precision(device_type), flushes_denormals, is_deterministic


@contextlib.contextmanager
def applied(settings: Ambient) -> Iterator[None]:
    """All but the saved-tensor hooks."""
    before = Ambient(*ambient())._replace(grad=is_grad_enabled())
    if settings.kernels:
        before = before._replace(kernels=_torch.allowed_kernels())
    _change(before, settings)
    had_cache = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # nothing here would clear it
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(had_cache)
        _change(settings, before)


def _change(old: Ambient, new: Ambient) -> None:
    torch.set_grad_enabled(new.grad)
    if new.dtype is not old.dtype:
        torch.set_default_dtype(new.dtype)
    if new.kernels and new.kernels != old.kernels:
        _torch.allow_kernels(new.kernels)
    if new.autocast != old.autocast:
        for device, dtype in zip(_AUTOCAST_DEVICES, new.autocast or (None, None)):
            torch.set_autocast_enabled(device, dtype is not None)
            if dtype is not None:
                torch.set_autocast_dtype(device, dtype)


class CleanThread(ThreadPoolExecutor):
    """PyTorch keeps its modes, hooks and autocast by thread, so none of the caller's apply here."""

    def __init__(self, device: torch.device) -> None:
        gpu = torch.cuda.current_device() if device.type == "cuda" else None
        _torch.own_fake_cuda_guard()
        super().__init__(1, "meshwright-trace", _set_up, (gpu,))

    def start(self, job: Callable[..., Result], *args: Any) -> Future[Result]:
        return self.submit(contextvars.copy_context().run, job, *args)

    def run(self, job: Callable[..., Result], *args: Any) -> Result:
        return self.start(job, *args).result()


def _set_up(gpu: int | None) -> None:
    torch.autograd.set_multithreading_enabled(False)
    if gpu is not None:
        torch.cuda.set_device(gpu)
