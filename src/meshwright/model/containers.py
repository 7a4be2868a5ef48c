"""Sharding a batch copies its dicts, lists and dataclasses. The user's changes must reach both."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from meshwright.batch import Batch
from meshwright.errors import InexactError

_TWO_ROUTES = (
    "the model has changed a {kind} among its inputs that is also reached in another way, as by a "
    "hook or as a second argument. It gets a copy with sharded tensors, so the two would differ: "
    "pass it inside an object, such as a types.SimpleNamespace"
)


@dataclasses.dataclass(frozen=True)
class _Attribute:
    name: str


@contextlib.contextmanager
def mirroring_containers(batch: Batch, copied: Batch) -> Iterator[None]:
    """On exit, make the changes to `batch` that the code inside has made to `copied`."""
    pairs = list(_pairs(batch, copied))
    originals = {id(copy): original for original, copy in pairs}
    routes = Counter(id(original) for original, _ in pairs)
    watched = [
        (original, items, copy, _items(copy))
        for original, copy in pairs
        if not _differ(items := _items(original), _items(original))  # it may compute them anew
    ]
    try:
        yield
    finally:
        for original, at_first, copy, before in watched:
            now = _items(copy)
            is_changed = _differ(now, before)
            if _differ(_items(original), at_first) or (is_changed and routes[id(original)] > 1):
                raise InexactError(_TWO_ROUTES.format(kind=type(original).__name__))
            if is_changed:
                _refill(original, _restored(before, originals), _restored(now, originals))


def _restored(items: dict[Any, Any], originals: dict[int, Any]) -> dict[Any, Any]:
    return {key: originals.get(id(item), item) for key, item in items.items()}


def _pairs(original: Any, copy: Any) -> Iterator[tuple[Any, Any]]:
    """The containers and tensors that have been replaced, each with its replacement."""
    if copy is not original:
        yield original, copy
        copies = _items(copy)
        for key, item in _items(original).items():
            # A mapping's attributes may hold its items a second time, as `UserDict.data` does.
            if not (isinstance(key, _Attribute) and isinstance(original, Mapping)):
                yield from _pairs(item, copies.get(key, item))


def _items(value: Any) -> dict[Any, Any]:
    """With its attributes."""
    if isinstance(value, Mapping):
        items = dict(value.items())
    elif isinstance(value, list | tuple):
        items = dict(enumerate(value))
    elif dataclasses.is_dataclass(value):
        items = {}
    else:
        return {}
    attributes = getattr(value, "__dict__", {})
    if attributes is value:
        return items
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    names = [*attributes, *(field.name for field in fields if hasattr(value, field.name))]
    return items | {_Attribute(name): getattr(value, name) for name in names}


def _differ(items: dict[Any, Any], others: dict[Any, Any]) -> bool:
    return list(items) != list(others) or any(items[key] is not others[key] for key in items)


def _refill(container: Any, before: dict[Any, Any], now: dict[Any, Any]) -> None:
    items = {key: item for key, item in now.items() if not isinstance(key, _Attribute)}
    if isinstance(container, list):
        container[:] = items.values()
    elif isinstance(container, MutableMapping):
        if list(items)[: len(container)] != list(container):  # else it may refuse deletions
            container.clear()
        for key, item in items.items():
            container[key] = item
    for key in before | now:
        if not isinstance(key, _Attribute):
            continue
        if key not in now:
            object.__delattr__(container, key.name)
        elif key not in before or now[key] is not before[key]:
            object.__setattr__(container, key.name, now[key])
