"""Python's attribute lookup, done without running any code, and noting each place that it tries."""

from __future__ import annotations

import functools
import types
from typing import Any, NamedTuple, cast

from torch import nn

from meshwright import _torch
from meshwright.capture.state import places
from meshwright.capture.state.journal import Journal
from meshwright.capture.state.native import ObjectKind, classes_of, is_native, kind_of
from meshwright.capture.state.places import ABSENT

_C_METHODS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.ClassMethodDescriptorType,
)
_MATHEMATICS = ("torch", "math", "operator")


class Found(NamedTuple):
    values: list[Any]
    """What the lookup gives, and then what `super()` might. All are to be used."""
    is_exact: bool
    """False if code runs to give the value."""


def look_up(journal: Journal, holder: Any, name: str, reads: bool = True) -> Found:
    holder = journal.stand_ins.original(holder)
    kind: Any = type(holder)
    is_old = journal.is_old(holder)
    if kind_of(holder) is ObjectKind.CONSTANT:
        if kind.__module__.startswith("meshwright.train") and name in vars(kind):
            journal.make_volatile(f"it reads {kind.__name__}.{name}")
        return Found([], False)
    if kind is types.MethodType and not hasattr(kind, name):
        journal.use(holder)
        return look_up(journal, holder.__func__, name, reads)
    if is_old and not is_native(kind):
        journal.place((id(holder), type), places.class_of, holder)
    inherited = _in_classes(journal, kind, name)
    first = inherited[0] if inherited else ABSENT
    if name == "__class__":
        return Found([kind], True)
    if isinstance(holder, type):
        own = _in_classes(journal, holder, name, reads)
        if own or name == "__dict__":
            is_exact = bool(own) and not _is_descriptor(own[0])
            return Found([*own, holder] if own else everything(journal, holder), is_exact)
    elif type(first) is types.MemberDescriptorType and kind_of(holder) is ObjectKind.INSTANCE:
        if name != "__dict__":
            get = places.member(holder, first).get
            return Found([journal.member(holder, first, reads) if is_old else get()], True)
    elif not hasattr(type(first), "__set__"):
        value = _in_instance(journal, holder, name, is_old, reads)
        if value is not ABSENT:
            return Found([value, *inherited], not _intercepts(kind))
    if name == "__dict__" and not isinstance(holder, type):
        return Found([_dict_of(journal, holder, is_old)], True)
    # C code may give the value, as for a named tuple's field or through a proxy.
    is_in_c = isinstance(first, (*_C_METHODS, types.MemberDescriptorType))
    if is_in_c or kind_of(holder) not in (
        ObjectKind.INSTANCE,
        ObjectKind.CLASS,
        ObjectKind.FUNCTION,
    ):
        journal.note_method(holder, name)
        return Found([*inherited, holder], False)
    return Found(inherited, bool(inherited) and not _is_descriptor(first) and not _intercepts(kind))


def everything(journal: Journal, holder: Any) -> list[Any]:
    """What an attribute of unknown name might be."""
    if isinstance(holder, types.ModuleType) and holder.__name__.partition(".")[0] in _MATHEMATICS:
        journal.open_many(vars(holder), places.contents)  # as in getattr(F, self.activation)
        return []
    kind, is_class = cast(Any, type(holder)), isinstance(holder, type)
    values = [] if is_class else [_dict_of(journal, holder, journal.is_old(holder))]
    for owner, is_sealed in classes_of(holder if is_class else kind):
        if not is_sealed and owner is not nn.Module:
            held = journal.open_many(owner, places.class_contents)
            values += [value for value in held if type(value) is not types.FunctionType]
    slots = [value.__name__ for value in values if type(value) is types.MemberDescriptorType]
    return values + [each for name in slots for each in look_up(journal, holder, name).values]


def _in_classes(journal: Journal, kind: Any, name: str, reads: bool = True) -> list[Any]:
    values = [
        vars(owner).get(name, ABSENT)
        if is_sealed
        else journal.place((id(owner), name), places.class_attribute, owner, name, reads=reads)
        for owner, is_sealed in classes_of(kind)
    ]
    return [value for value in values if value is not ABSENT]


def _dict_of(journal: Journal, holder: Any, is_old: bool) -> Any:
    descriptor = _dict_descriptor(cast(Any, type(holder)))
    if descriptor is None:
        return None
    if isinstance(holder, types.ModuleType) or not is_old:
        attributes = descriptor.__get__(holder)
        journal.add_old([attributes] if is_old else [])
        return attributes
    return journal.place((id(holder), vars), places.attributes_of, holder, descriptor)


class _ThreadDict:
    """A `threading.local` has a dict for each thread, and no descriptor for it."""

    __get__ = staticmethod(vars)


@functools.lru_cache(maxsize=8192)
def _dict_descriptor(kind: Any) -> Any:
    if any(owner.__name__ == "_local" for owner in kind.__mro__):
        return _ThreadDict()
    found = (vars(owner).get("__dict__") for owner in kind.__mro__)
    kinds = (types.GetSetDescriptorType, types.MemberDescriptorType)
    return next((each for each in found if isinstance(each, kinds)), None)


def _in_instance(journal: Journal, holder: Any, name: str, is_old: bool, reads: bool) -> Any:
    attributes = _dict_of(journal, holder, is_old)
    if not isinstance(attributes, dict):
        return ABSENT

    def item(mapping: Any, key: str, reads: bool = True) -> Any:
        return journal.item(mapping, key, reads) if is_old else dict.get(mapping, key, ABSENT)

    value = item(attributes, name, reads)
    if issubclass(type(holder), nn.Module) and not hasattr(type(holder), name):
        for registry in _torch.MODULE_REGISTRIES:
            if value is ABSENT and (held := item(attributes, registry)) is not ABSENT:
                value = item(held, name)
    return value


def _is_descriptor(value: Any) -> bool:
    return hasattr(type(value), "__get__")


@functools.lru_cache(maxsize=8192)
def _intercepts(kind: Any) -> bool:
    return isinstance(kind.__getattribute__, types.FunctionType)
