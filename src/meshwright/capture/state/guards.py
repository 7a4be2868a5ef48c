"""Whether all that a step read is as it was, so that its Python need not run again."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain, repeat
from operator import call, is_
from types import MethodType
from typing import Any

import numpy
from torch import Tensor, nn

from meshwright.capture.state.journal import Journal, Reason
from meshwright.capture.state.native import SCALARS
from meshwright.capture.state.places import ABSENT, Holds, Place, metadata

Rebound = dict[int, Tensor]
"""By the id of a tensor that the step read, a like one that has since taken its place."""


class Guards:
    def __init__(self, journal: Journal, places: Iterable[Place]) -> None:
        self._places = list(places)
        self._movable = {
            key: metadata(tensor)
            for key, count in journal.holders.items()
            if count == 1 and not isinstance(tensor := journal.old[key], nn.Parameter)
        }
        self._tensors = {key: journal.old[key] for key in journal.holders}
        # A model has thousands of places, so like ones are checked together, in C.
        single, many, data = ([p for p in self._places if p.holds is holds] for holds in Holds)
        items = [p for p in single if getattr(p.get, "func", None) is dict.get]
        single = [p for p in single if getattr(p.get, "func", None) is not dict.get]
        viewed, many = [p for p in many if p.views and p.before], [p for p in many if not p.views]
        self._empty = [p.views[0] for p in self._places if p.views and not p.before]
        self._dicts, self._keys = ([p.get.args[at] for p in items] for at in (0, 1))  # type: ignore[attr-defined]
        self._views = [view for p in viewed for view in p.views]
        self._single, self._many, self._data = ([p.get for p in ps] for ps in (single, many, data))
        self._objects = [p.before for p in (*items, *single)]
        self._objects += chain.from_iterable(p.before for p in (*viewed, *many))
        self._lengths = [len(p.before) // len(p.views) for p in viewed for _ in p.views]
        self._lengths += [len(p.before) for p in many]
        self._values = [p.before for p in data]

    def check(self) -> Rebound | Reason:
        lists = [*self._views, *map(call, self._many)]
        items = map(dict.get, self._dicts, self._keys, repeat(ABSENT))
        objects = chain(items, map(call, self._single), chain.from_iterable(lists))
        if (
            not any(self._empty)
            and list(map(len, lists)) == self._lengths
            and all(map(is_, objects, self._objects))
            and list(map(call, self._data)) == self._values
        ):
            return {}
        rebound: Rebound = {}
        for place in self._places:
            now, before = place.get(), place.before
            if place.holds is Holds.DATA:
                is_same = now == before
            elif place.holds is Holds.OBJECTS:
                is_same = self._are_alike(before, now, rebound)
            else:
                is_same = now is before or self._is_alike(before, now, rebound)
            if not is_same:
                return Reason("it reads something that keeps changing", place.line)
        return rebound

    def _are_alike(self, before: Any, now: Any, rebound: Rebound) -> bool:
        return len(before) == len(now) and all(
            a is b or self._is_alike(a, b, rebound) for a, b in zip(before, now, strict=True)
        )

    def _is_alike(self, before: Any, now: Any, rebound: Rebound) -> bool:
        kind = type(before)
        if kind is not type(now):
            return False
        if kind in SCALARS or issubclass(kind, numpy.number):
            return repr(before) == repr(now)
        if kind is tuple:
            return self._are_alike(before, now, rebound)
        if kind is MethodType:
            return before == now
        if id(before) not in self._movable or self._movable[id(before)] != metadata(now):
            return False
        if any(name[0] != "_" for name in (*vars(before), *vars(now))):  # the user's attributes
            return False
        is_taken = id(now) in self._tensors or any(now is other for other in rebound.values())
        rebound[id(before)] = now
        return not is_taken
