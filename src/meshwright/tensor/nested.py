"""Tensors inside tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping
from typing import Any, TypeVar

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

KeyPath = tuple[Hashable, ...]
"""The keys, indices and field names that lead to a leaf."""
Nested = TypeVar("Nested")


def items_of(value: Any) -> dict[Any, Any] | None:
    """A container's, by key, index or field name. None for a leaf."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


def map_nested(value: Any, change: Callable[[KeyPath, Any], object], path: KeyPath = ()) -> Any:
    """Apply `change` to each leaf. A container in which nothing changes is not copied."""
    if isinstance(value, Tensor):
        return change(path, value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay plain, and on the host
        fields = {name: item for name, item in value._asdict().items() if name != "batch_sizes"}
        mapped = map_nested(fields, change, path)
        return value if mapped is fields else value._replace(**mapped)
    if (items := items_of(value)) is None:
        return change(path, value)
    changed = {key: map_nested(item, change, (*path, key)) for key, item in items.items()}
    if all(changed[key] is item for key, item in items.items()):
        return value
    if isinstance(value, list | tuple):
        is_named = hasattr(value, "_fields")
        return type(value)(*changed.values()) if is_named else type(value)(changed.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return changed
    rebuilt = copy.copy(value)
    if getattr(value, "__dict__", None) is value:  # its items are its attributes
        object.__setattr__(rebuilt, "__dict__", rebuilt)
    for key, item in changed.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = item
        else:
            object.__setattr__(rebuilt, key, item)
    return rebuilt


def map_tensors(value: Nested, change: Callable[[Tensor], object]) -> Nested:
    return map_nested(value, lambda _, leaf: change(leaf) if isinstance(leaf, Tensor) else leaf)


def leaves_of(value: object) -> list[tuple[KeyPath, Any]]:
    found: list[tuple[KeyPath, Any]] = []

    def note(path: KeyPath, leaf: object) -> object:
        found.append((path, leaf))
        return leaf

    map_nested(value, note)
    return found


def tensors_of(value: object) -> list[Tensor]:
    return [leaf for _, leaf in leaves_of(value) if isinstance(leaf, Tensor)]


def replacing_tensors(value: Nested, tensors: Iterable[object]) -> Nested:
    """Rebuild `value` with `tensors` in place of its own, in order."""
    remaining = iter(tensors)
    return map_tensors(value, lambda _: next(remaining))
