"""Places: where Python keeps a value that can change, and how to read it and put it back."""

from __future__ import annotations

import contextlib
import gc
import random
from collections import OrderedDict, deque
from collections.abc import Callable
from contextvars import Context, ContextVar
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType
from typing import Any

import numpy
import torch
from torch import Tensor

ABSENT: Any = object()
"""What an empty place holds."""

CUT_OFF = "_meshwright_cut_off"
"""On a tensor that a step kept: what it was tied to, and no longer is."""

Line = tuple[str, int]


class Holds(Enum):
    OBJECT = "one object"
    OBJECTS = "a list of objects"
    DATA = "a copy of some data, to be compared by value"


@dataclass(eq=False, slots=True)
class Place:
    get: Callable[[], Any]
    put: Callable[[Any], Any] | None
    holds: Holds = Holds.OBJECT
    before: Any = ABSENT
    """What it held when the step began."""
    start: Any = ABSENT
    """The same, with stand-ins for the model's tensors."""
    is_read: bool = False
    """Whether the step looked at `start`."""
    line: Line = ("", 0)
    views: tuple[Any, ...] = ()
    """If there are any, iterating over them gives what `get` does, and sooner."""


def item(mapping: Any, key: Any) -> Place:
    def put(value: Any) -> None:
        kind = _base(mapping)
        kind.pop(mapping, key, None) if value is ABSENT else kind.__setitem__(mapping, key, value)

    return Place(partial(dict.get, mapping, key, ABSENT), put)


def class_attribute(owner: type, name: str) -> Place:
    def put(value: Any) -> None:
        type.__delattr__(owner, name) if value is ABSENT else type.__setattr__(owner, name, value)

    (attributes,) = gc.get_referents(vars(owner))  # the dict itself is quicker than its proxy
    return Place(partial(dict.get, attributes, name, ABSENT), put)


def member(holder: Any, descriptor: Any) -> Place:
    """A field that C manages: a slot, `__class__`, `__defaults__`, or a cell's contents."""

    def get() -> Any:
        try:
            return descriptor.__get__(holder)
        except (AttributeError, ValueError):
            return ABSENT

    def put(value: Any) -> None:
        descriptor.__delete__(holder) if value is ABSENT else descriptor.__set__(holder, value)

    may_be_empty = type(descriptor) is MemberDescriptorType or type(holder) is CellType
    return Place(get if may_be_empty else partial(descriptor.__get__, holder), put)


def attributes_of(holder: Any, descriptor: Any) -> Place:
    return Place(partial(descriptor.__get__, holder), partial(setattr, holder, "__dict__"))


def class_contents(owner: type) -> Place:
    values = vars(owner).values()
    return Place(lambda: [*values], None, Holds.OBJECTS, views=(values,))


def operators(owner: type) -> Place:
    """The methods of a class that Python calls without naming them."""
    attributes = vars(owner)
    names = [n for n, value in attributes.items() if n[:2] == "__" and type(value) is FunctionType]
    return Place(lambda: [len(attributes), *map(attributes.get, names)], None, Holds.OBJECTS)


def class_of(holder: Any) -> Place:
    return Place(partial(type, holder), partial(vars(object)["__class__"].__set__, holder))


def cell(holder: CellType) -> Place:
    return member(holder, vars(CellType)["cell_contents"])


def context_variable(variable: ContextVar[Any]) -> Place:
    default = ABSENT
    with contextlib.suppress(LookupError):
        default = Context().run(variable.get)
    return Place(partial(variable.get, default), lambda new: new is ABSENT or variable.set(new))


def _base(container: Any) -> Any:
    """Its own methods may be Python's, and do anything."""
    return next(k for k in (OrderedDict, dict, list, set, deque) if issubclass(type(container), k))


def contents(container: Any) -> Place:
    """Of a dict, the keys and then the values."""
    kind = _base(container)

    def put(items: list[Any]) -> None:
        kind.clear(container)
        if not issubclass(kind, dict):
            (kind.update if kind is set else kind.extend)(container, items)
            return
        for key, value in zip(items, items[len(items) // 2 :]):
            kind.__setitem__(container, key, value)

    if issubclass(kind, dict):
        keys, values = kind.keys(container), kind.values(container)
        return Place(lambda: [*keys, *values], put, Holds.OBJECTS, views=(keys, values))
    views = (container,) if type(container) is kind else ()
    return Place(lambda: [*kind.__iter__(container)], put, Holds.OBJECTS, views=views)


def cached_results(function: Any) -> Place:
    """Of `functools.lru_cache`, which reorders them as they are used."""
    return Place(lambda: sorted(gc.get_referents(function), key=id), None, Holds.OBJECTS)


def array(values: numpy.ndarray) -> Place:
    def put(data: Any) -> None:
        values[...] = numpy.frombuffer(data[2], data[1]).reshape(data[0])

    if values.dtype.hasobject:
        return Place(lambda: [*values.flat], None, Holds.OBJECTS)
    return Place(lambda: (values.shape, values.dtype, values.tobytes()), put, Holds.DATA)


def buffer(holder: Any) -> Place:
    def put(data: bytes) -> None:
        with contextlib.suppress(ValueError):  # its length has changed
            memoryview(holder).cast("B")[:] = data

    return Place(lambda: memoryview(holder).tobytes(), put, Holds.DATA)


def generator_state(generator: Any) -> Place | None:
    """None for anything but a random generator that has a state."""
    if isinstance(generator, torch.Generator):
        get, put = generator.get_state, generator.set_state
        as_state = partial(torch.tensor, dtype=torch.uint8)
        return Place(lambda: get().tolist(), lambda state: put(as_state(state)), Holds.DATA)
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        return Place(generator.getstate, generator.setstate, Holds.DATA)
    if isinstance(generator, numpy.random.RandomState):
        return Place(generator.get_state, generator.set_state, Holds.DATA)
    if isinstance(generator, numpy.random.Generator | numpy.random.BitGenerator):
        bits: Any = getattr(generator, "bit_generator", generator)
        return Place(lambda: bits.state, partial(setattr, bits, "state"), Holds.DATA)
    return None


def metadata(tensor: Tensor) -> tuple[Any, ...]:
    """All that Python can learn of a tensor without reading its values."""
    notes = vars(tensor).get("_spec"), vars(tensor).get(CUT_OFF)
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad, notes
