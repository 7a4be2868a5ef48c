"""Sharding a batch copies its dicts, lists and dataclasses. The user's changes must reach both."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from torch import Tensor

from meshwright.batch import Batch
from meshwright.errors import InexactError
from meshwright.tensor.nested import items_of

_TWO_ROUTES = (
    "the model has changed a {kind} among its inputs that is also reached in another way, as by a "
    "hook or as a second argument. It gets a copy with sharded tensors, so the two would differ: "
    "pass it inside an object, such as a types.SimpleNamespace"
)


class _Items(NamedTuple):
    items: dict[Any, Any]
    attributes: dict[str, Any]

    @staticmethod
    def of(container: Any) -> _Items:
        items, attributes = items_of(container) or {}, getattr(container, "__dict__", {})
        if not isinstance(container, Mapping | list | tuple):  # its fields may be slots
            fields = {name: item for name, item in items.items() if hasattr(container, name)}
            return _Items({}, attributes | fields)
        return _Items(items, {} if attributes is container else dict(attributes))

    def is_same(self, other: _Items) -> bool:
        return all(
            list(ours) == list(theirs) and all(ours[key] is theirs[key] for key in ours)
            for ours, theirs in zip(self, other, strict=True)
        )

    def replacing(self, by_id: dict[int, Any]) -> _Items:
        return _Items(*({k: by_id.get(id(v), v) for k, v in part.items()} for part in self))


@contextlib.contextmanager
def mirroring_containers(batch: Batch, copied: Batch) -> Iterator[None]:
    """On exit, make the changes to `batch` that the code inside has made to `copied`."""
    pairs = list(_pairs(batch, copied))
    originals = {id(copy): original for original, copy in pairs}
    routes = Counter(id(original) for original, _ in pairs)
    watched = [
        (original, at_first, copy, _Items.of(copy))
        for original, copy in pairs
        if not isinstance(original, Tensor)
        if (at_first := _Items.of(original)).is_same(_Items.of(original))  # it may be lazy
    ]
    try:
        yield
    finally:
        for original, at_first, copy, before in watched:
            is_changed = not (now := _Items.of(copy)).is_same(before)
            has_two_routes = is_changed and routes[id(original)] > 1
            if has_two_routes or not _Items.of(original).is_same(at_first):
                raise InexactError(_TWO_ROUTES.format(kind=type(original).__name__))
            if is_changed:
                _refill(original, before.replacing(originals), now.replacing(originals))


def _pairs(original: Any, copy: Any) -> Iterator[tuple[Any, Any]]:
    """The containers and tensors that have been replaced, each with its replacement."""
    if copy is not original:
        yield original, copy
        copies = items_of(copy) or {}
        for key, item in (items_of(original) or {}).items():
            yield from _pairs(item, copies.get(key, item))


def _refill(container: Any, before: _Items, now: _Items) -> None:
    if isinstance(container, list):
        container[:] = now.items.values()
    elif isinstance(container, MutableMapping):
        if list(now.items)[: len(container)] != list(container):  # else it may refuse deletions
            container.clear()
        for key, item in now.items.items():
            container[key] = item
    for name in before.attributes.keys() - now.attributes:
        object.__delattr__(container, name)
    for name, item in now.attributes.items():
        if name not in before.attributes or item is not before.attributes[name]:
            object.__setattr__(container, name, item)
