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
                _refill(original, {key: originals.get(id(item), item) for key, item in now.items()})


def _pairs(original: Any, copy: Any) -> Iterator[tuple[Any, Any]]:
    """The containers and tensors that have been replaced, each with its replacement."""
    if copy is not original:
        yield original, copy
        copies = _items(copy)
        for key, item in _items(original).items():
            yield from _pairs(item, copies.get(key, item))


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if not dataclasses.is_dataclass(value):
        return {}
    names = [field.name for field in dataclasses.fields(value)]
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return fields | getattr(value, "__dict__", {})


def _differ(items: dict[Any, Any], others: dict[Any, Any]) -> bool:
    return list(items) != list(others) or any(items[key] is not others[key] for key in items)


def _refill(container: Any, items: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = items.values()
    elif isinstance(container, MutableMapping):
        before = list(container)
        if list(items)[: len(before)] != before:  # else it may be one that refuses deletions
            container.clear()
        for key, item in items.items():
            container[key] = item
    elif dataclasses.is_dataclass(container):
        for name in _items(container).keys() - items:
            object.__delattr__(container, name)
        for name, item in items.items():
            object.__setattr__(container, name, item)
