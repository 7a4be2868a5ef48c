"""What a step's Python wrote: to be undone, kept, or written again without running it.

A tensor that the step keeps, as for logging, becomes an output of its program.
"""

from __future__ import annotations

import gc
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.capture.state.guards import Guards, Rebound
from meshwright.capture.state.journal import Journal, Reason
from meshwright.capture.state.native import SCALARS, ObjectKind, kind_of
from meshwright.capture.state.places import Holds, Place
from meshwright.errors import CaptureError


class _Kept(NamedTuple):
    number: int


class _New(NamedTuple):
    """A container that each step makes anew."""

    kind: Any
    items: list[Any]


class Effects:
    """Made when the traced run ends, however it ends. It takes the stand-ins out again."""

    def __init__(self, journal: Journal) -> None:
        self._changed: list[tuple[Place, Any]] = []
        self.volatile = journal.volatile
        self.can_undo = not journal.has_advanced_iterators
        guarded, self._journal = [], journal
        for place in journal.places.values():
            now = place.get()
            is_changed = _differs(place, now)
            if is_changed:
                restored = (
                    now if place.holds is Holds.DATA else journal.stand_ins.without(place, now)
                )
                self._changed.append((place, restored))
            # Writing the value that a place had must be repeated once it has another.
            if place.is_read or (not is_changed and place.holds is Holds.OBJECT):
                guarded.append(place)
        for place in reversed(journal.places.values()):
            if place.start is not place.before and place.put:
                place.put(place.before)
            place.start = None
        for place, now in self._changed:
            if place.put and _differs(place, place.get(), now):
                place.put(now)
        self.guards = Guards(journal, guarded)
        self.writes: list[tuple[Place, Any]] = []

    def find_kept(self) -> list[Tensor]:
        """The fake tensors that have become reachable from old objects."""
        journal = self._journal
        roots = [*journal.opaque]
        for place, now in self._changed:
            if place.holds is Holds.OBJECTS:
                had = set(map(id, place.before))
                roots += [each for each in now if id(each) not in had]
            elif place.holds is Holds.OBJECT and not journal.is_old(now):
                roots.append(now)
        return list(_fakes_in(journal, roots))

    def prepare_replay(self, kept: list[Tensor]) -> None:
        """`kept` are those of them that the program is going to compute."""
        journal = self._journal
        numbers: dict[int, Any] = {id(tensor): _Kept(number) for number, tensor in enumerate(kept)}
        for place, now in self._changed if self.volatile is None else ():
            try:
                if place.put is None:
                    raise TypeError
                is_data = place.holds is Holds.DATA
                self.writes.append((place, now if is_data else _template(journal, now, numbers)))
            except TypeError:
                self.volatile = Reason("it keeps an object that it has made", place.line)
                self.writes = []
                break

    def forget_run(self) -> None:
        """Only the guards and the writes are needed for later steps."""
        self._changed = []
        del self._journal

    def undo(self) -> None:
        for place, _ in reversed(self._changed):
            if place.put and _differs(place, place.get(), place.before):
                place.put(place.before)
        for function in self._journal.old.values() if self._changed else ():
            # A cache of bounded size cannot be put back, and must not hand out stand-ins.
            if kind_of(function) is ObjectKind.CACHE and _holds_fakes(self._journal, function):
                function.cache_clear()
        self._changed = []

    def replay(self, kept: Sequence[Tensor], rebound: Rebound) -> None:
        def fill(template: Any) -> Any:
            if type(template) is _Kept:
                return kept[template.number]
            if type(template) is _New:
                return template.kind(map(fill, template.items))
            return rebound.get(id(template), template)

        for place, template in self.writes:
            assert place.put is not None
            place.put(fill(template))


def _differs(place: Place, now: Any, *other: Any) -> bool:
    (before,) = other or (place.start,)
    if place.holds is Holds.OBJECT:
        return now is not before
    if place.holds is Holds.OBJECTS:
        return len(now) != len(before) or any(a is not b for a, b in zip(now, before))
    return (now != before) if place.is_read else repr(now) != repr(before)


def _template(journal: Journal, value: Any, numbers: dict[int, _Kept | None]) -> Any:
    """Raises TypeError for what cannot be made again without running Python."""
    kind = type(value)
    if numbers.get(id(value)):
        return numbers[id(value)]
    if kind in (*SCALARS, torch.Size, object) or (journal.is_old(value) and kind is not tuple):
        return value
    if kind not in (tuple, list, dict, set) or id(value) in numbers:
        raise TypeError
    if kind is not tuple:
        numbers[id(value)] = None  # held in two places, it would be made twice
    items = value.items() if kind is dict else value
    return _New(kind, [_template(journal, each, numbers) for each in items])


def _holds_fakes(journal: Journal, cache: Any) -> bool:
    roots = [each for each in gc.get_referents(cache) if not journal.is_old(each)]
    return any(isinstance(each, _torch.FakeTensor) for each, _ in _reachable(journal, roots))


def _fakes_in(journal: Journal, roots: list[Any]) -> Iterator[Tensor]:
    for value, holder in _reachable(journal, roots):
        original = journal.stand_ins.original(value)
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise CaptureError("it keeps a size")
        if original is not value:
            _replace(holder, value, original)
        elif isinstance(value, _torch.FakeTensor):
            if isinstance(value, nn.Parameter):
                raise CaptureError("it makes a parameter in forward: run the model once before")
            yield value


def _reachable(journal: Journal, roots: list[Any]) -> Iterator[tuple[Any, Any]]:
    """The roots and the new objects in them, each with what holds it."""
    waiting: list[tuple[Any, Any]] = [(root, None) for root in roots]
    seen: dict[int, Any] = {}
    while waiting:
        value, holder = waiting.pop()
        is_stand_in = journal.stand_ins.original(value) is not value
        if type(value) in SCALARS or (id(value) in seen and not is_stand_in):
            continue
        seen[id(value)] = value
        yield value, holder
        is_globals = type(value) is dict and "__builtins__" in value
        if (
            kind_of(value) not in (ObjectKind.TENSOR, ObjectKind.CONSTANT, ObjectKind.CLASS)
            and not is_globals
        ):
            inside = gc.get_referents(value)
            waiting += [(each, value) for each in inside if not journal.is_old(each)]


def _replace(holder: Any, stand_in: Any, original: Any) -> None:
    """A new object holds one of the model's tensors, and must go on holding the true one."""
    swap: Callable[[Any], Any] = lambda each: original if each is stand_in else each
    if type(holder) is list:
        holder[:] = map(swap, holder)
    elif isinstance(holder, dict):
        items = [(swap(key), swap(value)) for key, value in holder.items()]
        holder.clear()
        holder.update(items)
    elif isinstance(holder, types.CellType):
        holder.cell_contents = original
    elif any(each is stand_in for each in getattr(holder, "__dict__", {}).values()):
        _replace(vars(holder), stand_in, original)
    else:
        raise CaptureError(f"it keeps one of the model's tensors in a new {type(holder).__name__}")
