"""The places that a step touches, each with what it held before.

Only objects that are older than the step have places. An object is old if it is a module, a class
or a root, or if an old object held it.
"""

from __future__ import annotations

import gc
import types
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.capture.state import places
from meshwright.capture.state.native import (
    SCALAR_TYPES,
    ObjectKind,
    classes_of,
    is_native,
    is_pure,
    kind_of,
    native_base,
)
from meshwright.capture.state.places import ABSENT, Holds, Line, Place
from meshwright.capture.state.stand_ins import Purpose, StandIns
from meshwright.errors import CaptureError

_MOST_ITEMS, _MOST_BYTES = 1 << 20, 1 << 26
"""Beyond these, running a step's Python costs less than showing that nothing has changed."""
_READS_VALUES = frozenset(["numpy", "tolist", "__array__", "__dlpack__", "data_ptr"])
_COMMUNICATES = frozenset(["full", "local", "reshard"]) | _READS_VALUES
_FUNCTION_FIELDS = [
    vars(types.FunctionType)[name] for name in ("__code__", "__defaults__", "__kwdefaults__")
]


class Reason(NamedTuple):
    """Why a step's Python must run again."""

    text: str
    line: Line


class Journal:
    def __init__(self, stand_ins: StandIns) -> None:
        self.stand_ins = stand_ins
        self.places: dict[Any, Place] = {}
        self.old: dict[int, Any] = {}
        self.holders: Counter[int] = Counter()
        """In how many places each tensor was found."""
        self.functions: dict[types.CodeType, list[Any]] = {}
        self.opaque: list[Any] = []
        """What may have changed in ways that cannot be seen or undone."""
        self.steered_generators: set[int] = set()
        self.reads_values = False
        self.volatile: Reason | None = None
        self.line: Line = ("", 0)
        self._inside: dict[int, list[Any]] = {}
        self._items: dict[int, list[Place]] = {}

    def make_volatile(self, text: str) -> None:
        self.volatile = self.volatile or Reason(text, self.line)
        if self.stand_ins.purpose is Purpose.SAMPLE:
            raise CaptureError(text)

    def is_old(self, value: Any) -> bool:
        return id(value) in self.old or issubclass(type(value), type | types.ModuleType)

    def add_old(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) in SCALAR_TYPES or value is ABSENT:
                continue
            self.old[id(value)] = value
            if kind_of(value) is ObjectKind.TENSOR:
                self.holders[id(value)] += 1
                self.place((id(value), places.metadata), _metadata_place, value)

    def place(self, key: Any, make: Callable[..., Place], *args: Any, reads: bool = True) -> Any:
        """Returns what the place holds now."""
        place = self.places.get(key)
        if place is None:
            place = self.places[key] = make(*args)
            place.line, place.is_read = self.line, place.holds is not Holds.OBJECT
            self.stand_ins.enter(place)
            if place.holds is Holds.OBJECT:
                self.add_old([place.before])
        now = place.get()
        if reads and not place.is_read and now is place.start:
            place.is_read, place.line = True, self.line
        return now

    def item(self, mapping: Any, key: Any, reads: bool = True) -> Any:
        """Of a dict that is old."""
        if (id(mapping), places.contents) in self.places:
            return dict.get(mapping, key, ABSENT)
        is_new = (id(mapping), "item", key) not in self.places
        value = self.place((id(mapping), "item", key), places.item, mapping, key, reads=reads)
        if is_new:
            self._items.setdefault(id(mapping), []).append(self.places[id(mapping), "item", key])
        return value

    def use(self, value: Any) -> list[Any]:
        """A value leaves our sight, perhaps for C code, so all that C could read in it counts.

        Returns the old objects in it that have attributes.
        """
        value = self.stand_ins.original(value)
        kind = kind_of(value)
        if kind is ObjectKind.BUILTIN:
            return self._use_builtin(value)
        if kind is ObjectKind.CONSTANT or not self.is_old(value):
            return []
        if id(value) not in self._inside:
            self._inside[id(value)] = []
            found = {id(each): each for held in self._open(value, kind) for each in self.use(held)}
            if kind is not ObjectKind.CLASS and not is_native(type(value)):
                self.use(self.place((id(value), type), places.class_of, value))
            has_attributes = kind is not ObjectKind.FUNCTION or vars(value)
            if has_attributes and type(value) not in (dict, list, set, tuple):
                found[id(value)] = value
            self._inside[id(value)] = list(found.values())
        return self._inside[id(value)]

    def _use_builtin(self, function: Any) -> list[Any]:
        receiver = function.__self__
        if getattr(function, "__module__", None) is None and receiver is not None:
            self.add_old([receiver] if id(function) in self.old else [])
            self.note_method(receiver, function.__name__)
            return self.use(receiver)
        if not is_pure(function):
            self.make_volatile(f"it calls {function.__name__}")
        return []

    def note_method(self, receiver: Any, name: str) -> None:
        """Tensors and torch's generators act through ops, but for a few of their methods."""
        if isinstance(receiver, torch.Generator) and name != "device":
            self.steered_generators.add(_torch.generator_identity(receiver))
            self.make_volatile("it sets or reads a generator's state")
        elif isinstance(receiver, Tensor) and not isinstance(receiver, _torch.FakeTensor):
            if name in _COMMUNICATES and "_spec" in vars(receiver):
                raise CaptureError(f"it calls {name}() on a sharded tensor")
            if name in _READS_VALUES:
                self.reads_values = True
                self.make_volatile("it reads the values in a tensor")
            elif name == "grad" and self.stand_ins.of(receiver) is receiver:
                self.make_volatile("it reads the gradient of a tensor from outside the model")
        elif name == "__subclasses__":
            self.make_volatile("it lists subclasses")

    def _open(self, value: Any, kind: ObjectKind) -> list[Any]:
        """Note the places of an old object, and return what it holds."""
        if kind is ObjectKind.CLASS:
            if not is_pure(native_base(value)):
                self.make_volatile(f"it uses {value.__name__}")
            owners = [owner for owner, is_sealed in classes_of(value) if not is_sealed]
            return [each for owner in owners for each in self.open_many(owner, places.operators)]
        elif isinstance(value, types.SimpleNamespace):  # C prints and compares all that it holds
            return self.open_many(vars(value), places.contents)
        elif kind is ObjectKind.FUNCTION:
            if value is torch.initial_seed:  # a capture has a seed of its own
                raise CaptureError("it reads PyTorch's seed")
            self.functions.setdefault(value.__code__, []).append(value)
            inner = [self.item(vars(value), "__wrapped__")] if "__wrapped__" in vars(value) else []
            return [*inner, *(self.member(value, field) for field in _FUNCTION_FIELDS)]
        elif kind is ObjectKind.CONTAINER:
            return self.open_many(value, places.contents)
        elif kind is ObjectKind.CACHE:
            return self.open_many(value, places.cached_results)
        elif kind is ObjectKind.CONTEXT_VARIABLE:
            return [self.place(id(value), places.context_variable, value)]
        elif kind in (ObjectKind.WRAPPER, ObjectKind.WEAK):
            held = gc.get_referents(value) if kind is ObjectKind.WRAPPER else [value()]
            held = [self.stand_ins.original(each) for each in held if each is not type(value)]
            self.add_old(held)
            return held
        elif kind in (ObjectKind.ARRAY, ObjectKind.BUFFER):
            if (value if kind is ObjectKind.ARRAY else memoryview(value)).nbytes <= _MOST_BYTES:
                return self.open_many(
                    value, places.array if kind is ObjectKind.ARRAY else places.buffer
                )
            self.make_volatile("it reads a very large array")
        elif kind is ObjectKind.OPAQUE:
            self._open_opaque(value)
        return []

    def open_many(self, holder: Any, make: Callable[[Any], Place]) -> list[Any]:
        self.place((id(holder), make), make, holder)
        place = self.places[id(holder), make]
        if place.holds is Holds.DATA:
            return []
        if len(place.before) > _MOST_ITEMS:
            self.make_volatile(f"it reads a very large {type(holder).__name__}")
        known = self._items.get(id(holder), ())
        written = {id(now) for item in known if (now := item.get()) is not item.start}
        held = [each for each in place.before if type(each) not in SCALAR_TYPES]
        held = [self.stand_ins.original(each) for each in held if id(each) not in written]
        self.add_old(held)
        return held

    def _open_opaque(self, value: Any) -> None:
        with _torch.outside_tracing():
            if (state := places.generator_state(value)) is not None:
                self.place(id(value), lambda: state)
                self.places[id(value)].is_read = False
        if not isinstance(value, torch.Generator):  # the program draws from that one
            self.make_volatile(f"it uses a {type(value).__name__}, whose state is hidden")
        if state is None:
            self.opaque.append(value)
            self.stand_ins.check_spared(value)

    def draws_undisturbed(self, generator: torch.Generator) -> bool:
        """Whether a generator outlives the step, and only ops have touched it."""
        identity = _torch.generator_identity(generator)
        old = (each for each in self.old.values() if isinstance(each, torch.Generator))
        is_old = identity in map(_torch.generator_identity, old)
        return is_old and identity not in self.steered_generators

    def changed_arrays(self) -> list[Any]:
        found = ((value, self.places.get((key, places.array))) for key, value in self.old.items())
        return [a for a, at in found if at and at.holds is Holds.DATA and at.get() != at.before]

    def member(self, holder: Any, descriptor: Any, reads: bool = True) -> Any:
        return self.place((id(holder), descriptor), places.member, holder, descriptor, reads=reads)

    def add_roots(self, model: nn.Module, parameters: Iterable[Tensor], others: list[Any]) -> None:
        """A program depends on all of a model's tensors and submodules, used or not."""
        for module in list(model.modules()):
            self.add_old([module])
            for name in _torch.MODULE_REGISTRIES:
                self.use(self.item(vars(module), name))
        for parameter in parameters:
            self.add_old([parameter])
            self.use(self.member(parameter, _torch.GRADIENT_HOOKS))
        self.add_old(others)
        for value in others:
            self.use(value)

    @property
    def has_advanced_iterators(self) -> bool:
        return any(hasattr(type(each), "__next__") for each in self.opaque)


def _metadata_place(tensor: Tensor) -> Place:
    return Place(partial(places.metadata, tensor), None, Holds.DATA)
