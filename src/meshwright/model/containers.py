"""Sharding a batch copies its dicts, lists and dataclasses. The user's changes must reach both."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from meshwright.batch import Batch


@contextlib.contextmanager
def mirroring_containers(batch: Batch, copied: Batch) -> Iterator[None]:
    """On exit, make the changes to `batch` that the code inside has made to `copied`."""
    pairs = list(_pairs(batch, copied))
    originals = {id(copy): original for original, copy in pairs}
    watched = [(original, copy, _items(copy)) for original, copy in pairs]
    try:
        yield
    finally:
        for original, copy, before in watched:
            now = _items(copy)
            removed = [key for key in before if key not in now]
            new = [key for key in now if key not in before or now[key] is not before[key]]
            if removed or new:
                items = {key: originals.get(id(item), item) for key, item in now.items()}
                _change(original, items, removed, new)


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


def _change(container: Any, items: dict[Any, Any], removed: list[Any], new: list[Any]) -> None:
    if isinstance(container, list):
        container[:] = items.values()
    elif isinstance(container, MutableMapping):
        for key in removed:
            container.pop(key, None)
        for key in new:
            container[key] = items[key]
    elif dataclasses.is_dataclass(container):
        for name in removed:
            object.__delattr__(container, name)
        for name in new:
            object.__setattr__(container, name, items[name])
