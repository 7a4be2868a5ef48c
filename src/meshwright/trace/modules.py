"""Tells the log which of the model's modules is running. Stages and recomputation go by that."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from meshwright import _torch
from meshwright.tensor.nested import tensors_of
from meshwright.trace.cursor import Cursor
from meshwright.trace.log import Event

_ENTER, _LEAVE = Event.ENTER, (Event.LEAVE,)  # an enum's members are slow to look up


class ModuleCalls:
    def __init__(self, cursor: Cursor, has_idle_hooks: Callable[[nn.Module], bool] | None) -> None:
        """An inner module whose hooks are all idle is called without them, which is quicker."""
        self._cursor, self._has_idle_hooks = cursor, has_idle_hooks
        self._thread: int | None = threading.get_ident()
        self.running: list[nn.Module] = []

    def stop(self) -> None:
        """End the calls that are running, as far as the log is concerned."""
        while self.running:
            self.leave(None)
        self._thread = None

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return _torch.call_with_hooks(module, args, kwargs)
        is_inner = bool(self.running)
        skips_hooks = is_inner and self._has_idle_hooks and self._has_idle_hooks(module)
        self.enter(module)
        output = None
        try:
            if skips_hooks:
                output = module.forward(*args, **kwargs)
            else:
                output = _torch.call_with_hooks(module, args, kwargs)
            return output
        finally:
            if self._thread is not None:
                self.leave(output)

    def enter(self, module: nn.Module) -> None:
        self.running.append(module)
        if (entry := self._cursor.mark((_ENTER, type(module).__name__))).note is None:
            entry.note = weakref.ref(module)

    def leave(self, output: object) -> None:
        self.running.pop()
        if (entry := self._cursor.mark(_LEAVE)).note is None:
            refs = (self._cursor.refs.get(id(tensor)) for tensor in tensors_of(output))
            entry.note = [ref for ref in refs if ref is not None]
