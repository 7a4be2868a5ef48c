"""Autocast's cache of cast weights, which a program does not have.

PyTorch casts a trainable fp32 leaf once, and uses that copy until the outermost `torch.autocast`
ends, even if the leaf has changed. A program casts the current values. So such a change is refused.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import ClassVar

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.errors import CaptureError, NoBreakError
from meshwright.tensor.marks import WriteMark, eager_casts
from meshwright.trace.ambient import Ambient
from meshwright.trace.cursor import Cursor
from meshwright.trace.encoding import Ref
from meshwright.trace.infer import SETS_REQUIRES_GRAD
from meshwright.trace.log import Entry, Event, maker_of

_STALE = (
    "it changes a tensor inside a torch.autocast that has cast it already, and PyTorch would go on "
    "using the old values: pass cache_enabled=False to torch.autocast"
)


class _Cache:
    """Stands for PyTorch's cache, until that is next cleared."""

    latest: ClassVar[_Cache | None] = None
    stale_count: ClassVar[int] = 0
    """How many were stale when they were cleared."""

    def __init__(self) -> None:
        # Nothing announces the clearing, but the cache keeps each leaf alive until then.
        with _torch.untraced(), torch.inference_mode(False), torch.enable_grad():
            leaf = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
            with torch.autocast("cpu", torch.bfloat16), _torch.without_saved_tensor_hooks():
                leaf.mm(leaf)
        self._clearing = weakref.finalize(leaf, self._clear)
        self.marks: dict[Tensor, WriteMark] = {}
        """Of the real tensors that were cast before a graph break."""

    @property
    def is_cleared(self) -> bool:
        return not self._clearing.alive

    @property
    def is_stale(self) -> bool:
        with _torch.no_function_modes():
            return any(WriteMark.of(tensor) != mark for tensor, mark in self.marks.items())

    def _clear(self) -> None:
        _Cache.stale_count += self.is_stale
        self.marks.clear()


@contextlib.contextmanager
def refusing_stale_casts() -> Iterator[None]:
    """Around a forward pass with graph breaks, whose eager ops may use a changed weight unseen."""
    before = _Cache.stale_count
    yield
    if _Cache.stale_count != before or (_Cache.latest and _Cache.latest.is_stale):
        raise NoBreakError(_STALE)


class Casts:
    """The calls of one run that would have filled the cache."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._cache: _Cache | None = None
        self._calls: list[Entry] = []
        self._stale: set[int] = set()
        """The ids of the weights that have changed since an eager op cast them."""

    def note(self, entry: Entry) -> None:
        """For a call under autocast, with the cache on."""
        if _Cache.latest is None or _Cache.latest.is_cleared:
            _Cache.latest = _Cache()
        if (cache := _Cache.latest) is not self._cache:
            self._cache, self._calls = cache, []
            if cache.is_stale:
                raise NoBreakError(_STALE)
            with _torch.no_function_modes():
                casts = [*eager_casts.values()]
                self._stale = {id(weight) for weight, mark in casts if WriteMark.of(weight) != mark}
        inputs = self._cursor.inputs
        if self._stale and any(id(inputs.get(ref)) in self._stale for ref in entry.operands):
            raise CaptureError(_STALE)  # after a break, the call uses the cache itself
        self._calls.append(entry)

    def check_change(self, refs: Iterable[Ref]) -> None:
        """Before a call changes these tensors."""
        if self._cache is None or self._cache.is_cleared:
            return
        cursor = self._cursor
        roots = set(map(cursor.root, refs))
        # Most writes are to activations, and need no search.
        leaves = {ref for ref in (*roots, *cursor.changed) if self._is_cached(ref)}
        leaves = {ref for ref in leaves if cursor.root(ref) in roots}
        if leaves and not leaves.isdisjoint(self._cast_by(self._calls)):
            raise NoBreakError(_STALE)

    def hand_over(self) -> None:
        """At a graph break, after which a write shows only in the tensor's mark."""
        if self._cache is not None and not self._cache.is_cleared:
            inputs = self._cursor.inputs
            for ref in inputs.keys() & self._cast_by(self._calls):
                self._cache.marks[inputs[ref]] = WriteMark.of(inputs[ref])

    def _cast_by(self, calls: Iterable[Entry]) -> Iterator[Ref]:
        for entry in calls:
            dtypes = Ambient(*entry.key[3]).autocast or ()
            if any(meta.dtype in dtypes for meta in entry.metas):
                yield from filter(self._is_cached, entry.operands)

    def _is_cached(self, ref: Ref) -> bool:
        """Whether it is an fp32 leaf that requires grad."""
        cursor = self._cursor
        if not (meta := cursor.meta(ref)).requires_grad or meta.dtype is not torch.float32:
            return False
        maker = cursor.entries[maker_of(cursor.entries, ref)]
        if maker.key[0] is Event.INPUT:
            return maker.key[2].is_leaf
        if maker.metas[ref.index - maker.count].requires_grad:
            return maker.is_call and not maker.operands
        return any(e.key[0] in SETS_REQUIRES_GRAD and ref in e.operands for e in cursor.entries)
