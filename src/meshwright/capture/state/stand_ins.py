"""What a capture puts in the places of old objects while it runs, wherever the step finds them."""

from __future__ import annotations

import copy
import io
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

from torch import Tensor

from meshwright import _torch
from meshwright.capture.state.native import ObjectKind, kind_of
from meshwright.capture.state.places import Holds, Place
from meshwright.errors import CaptureError

_LONGEST_SEARCHED = 1 << 16
"""A longer container is taken to hold no parameters. One that is met later is refused."""


class Purpose(Enum):
    STEP = "step"
    """This is the step's one run of its Python, so its side effects stay."""
    PLAN = "plan"
    """It leaves no trace."""
    SAMPLE = "sample"
    """It leaves no trace, and stops as soon as the step turns out to be volatile."""


class StandIns:
    """Fake tensors for the model's; and under planning, spares for iterators and files."""

    def __init__(self, tensors: list[tuple[Tensor, Tensor]], purpose: Purpose) -> None:
        self.purpose = purpose
        self._of = {id(real): stand_in for real, stand_in in tensors}
        self._originals = {id(stand_in): real for real, stand_in in tensors}
        self._spares: dict[int, Any] = {}

    def original(self, value: Any) -> Any:
        return self._originals.get(id(value), value)

    def of(self, tensor: Tensor) -> Tensor:
        return self._of.get(id(tensor), tensor)

    def enter(self, place: Place) -> None:
        """Note what a place holds, and give it stand-ins."""
        if self.purpose is Purpose.PLAN and place.holds is Holds.OBJECT and place.put:
            _make_replayable(place)
        place.before = place.start = place.get()
        if place.put and place.holds is not Holds.DATA:
            place.start = _changed(place, place.before, self._swapped)
            if place.start is not place.before:
                place.put(place.start)

    def without(self, place: Place, held: Any) -> Any:
        """What a place holds, with the originals back in it."""
        return _changed(place, held, lambda value: _swapped(value, self._originals))

    def builtin(self, name: str) -> Callable[..., Any] | None:
        """A version of a builtin that writes nothing, if one is wanted."""
        return _MUTED.get(name) if self.purpose is Purpose.PLAN else None

    def check_spared(self, value: Any) -> None:
        is_iterator = hasattr(type(value), "__next__") and not isinstance(value, io.IOBase)
        if self.purpose is Purpose.PLAN and is_iterator and id(value) not in self._spares:
            raise CaptureError(f"planning would advance a {type(value).__name__} for good")

    def _swapped(self, value: Any) -> Any:
        if self.purpose is not Purpose.PLAN or kind_of(value) is not ObjectKind.OPAQUE:
            return _swapped(value, self._of)
        if id(value) not in self._spares and (spare := _spare(value)) is not None:
            self._spares[id(value)], self._originals[id(spare)] = spare, value
        return self._spares.get(id(value), value)


def _changed(place: Place, held: Any, change: Callable[[Any], Any]) -> Any:
    if place.holds is Holds.OBJECT:
        return change(held)
    if len(held) > _LONGEST_SEARCHED:
        return held
    new = list(map(change, held))
    return held if all(a is b for a, b in zip(new, held, strict=True)) else new


def _swapped(value: Any, table: Mapping[int, Any]) -> Any:
    """A tensor is known by itself, by its id or by a weak reference."""
    kind = type(value)
    if kind in (tuple, frozenset):
        items = [_swapped(each, table) for each in value]
        return value if all(a is b for a, b in zip(items, value, strict=True)) else kind(items)
    if kind is int and value in table:
        return id(table[value])
    if kind is weakref.ref and id(value()) in table:
        return weakref.ref(table[id(value())])
    return table.get(id(value), value)


def _spare(value: Any) -> Any:
    if isinstance(value, io.IOBase):
        is_log = value not in (sys.stdout, sys.stderr) and not value.closed and value.writable()
        return (
            (io.StringIO if isinstance(value, io.TextIOBase) else io.BytesIO)() if is_log else None
        )
    if not hasattr(type(value), "__next__"):
        return None
    if type(value) is _TEE:
        return copy.copy(value)
    try:
        with _torch.outside_tracing():
            return copy.deepcopy(value)
    except TypeError:
        return None


_TEE: type = type(itertools.tee(())[0])


def _make_replayable(place: Place) -> None:
    """A generator cannot be copied. If nothing else holds it, an iterator over it can serve."""
    assert place.put is not None
    if type(place.get()).__name__ == "generator" and sys.getrefcount(place.get()) <= 2:
        place.put(itertools.tee(place.get(), 1)[0])


def _open_for_reading(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    return open(file if "r" in mode else os.devnull, mode.replace("x", "w"), *args, **kwargs)


_MUTED: dict[str, Callable[..., Any]] = {
    "print": lambda *args, **kwargs: None,
    "open": _open_for_reading,
}
