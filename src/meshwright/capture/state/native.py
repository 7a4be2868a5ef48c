"""What is known of objects that are written in C, into which the tracer cannot see.

Those that are not known to be pure make a step volatile: its Python then runs on every step.
"""

from __future__ import annotations

import array
import functools
import mmap
import threading
import types
import weakref
from collections import deque
from contextvars import ContextVar
from enum import Enum, auto
from operator import attrgetter, methodcaller
from typing import Any

import numpy
import torch
from torch import Tensor

SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
SCALAR_TYPES = frozenset(SCALARS)

_PURE = """
    builtins math cmath operator itertools functools collections abc re sre json struct heapq bisect
    decimal string unicodedata zlib binascii hashlib blake2 md5 sha1 sha2 sha256 sha512 codecs
    statistics typing types warnings weakref thread contextvars sys imp torch numpy
    pybind11_builtins
"""
_PURE_MODULES = frozenset(_PURE.split())
_IMPURE = """
    print input open breakpoint fromfile from_file start_new_thread start_joinable_thread
    getattr hasattr setattr
"""
"""The last three only where they are passed on, as to `reduce`: the tracer follows their calls."""
_MUTATORS = ("__next__", "__setitem__", "update", "acquire")
_IMPURE_NAMES = frozenset(_IMPURE.split())
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class ObjectKind(Enum):
    CONSTANT = auto()
    """Nothing in it can change."""
    INSTANCE = auto()
    """All its state is in attributes."""
    CONTAINER = auto()
    WRAPPER = auto()
    """It refers to the same objects for life."""
    TENSOR = auto()
    FUNCTION = auto()
    BUILTIN = auto()
    CLASS = auto()
    CACHE = auto()
    WEAK = auto()
    CONTEXT_VARIABLE = auto()
    ARRAY = auto()
    BUFFER = auto()
    OPAQUE = auto()


_VIEWS: tuple[type, ...] = tuple(type(view({})) for view in (dict.keys, dict.values, dict.items))
_KINDS: dict[ObjectKind, tuple[Any, ...]] = {
    ObjectKind.TENSOR: (Tensor,),
    ObjectKind.CLASS: (type,),
    ObjectKind.FUNCTION: (types.FunctionType,),
    ObjectKind.BUILTIN: (types.BuiltinFunctionType, types.MethodWrapperType),
    ObjectKind.CONTAINER: (dict, list, set, deque),
    ObjectKind.WRAPPER: (
        *(tuple, frozenset, slice, types.MethodType, functools.partial, property, staticmethod),
        *(classmethod, types.MappingProxyType, *_VIEWS),
    ),
    ObjectKind.CACHE: (type(functools.cache(len)),),
    ObjectKind.WEAK: (weakref.ref,),
    ObjectKind.CONTEXT_VARIABLE: (ContextVar,),
    ObjectKind.ARRAY: (numpy.ndarray,),
    ObjectKind.BUFFER: (bytearray, memoryview, array.array, mmap.mmap),
    ObjectKind.INSTANCE: (types.ModuleType, types.SimpleNamespace, threading.local, BaseException),
    ObjectKind.OPAQUE: (
        *(torch.Generator, torch.ScriptMethod, types.CellType, *weakref.ProxyTypes),
        *(attrgetter, methodcaller),
    ),
}


def is_native(kind: type) -> bool:
    is_sealed = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
    return is_sealed or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


@functools.lru_cache(maxsize=8192)
def classes_of(kind: Any) -> list[tuple[type, bool]]:
    """Each with whether it is taken never to change. PyTorch keeps counters in some of its own."""
    is_torchs = lambda name: f"{name}.".startswith(("torch.", "sympy")) and name[:9] != "torch.nn."
    return [(each, is_native(each) or is_torchs(each.__module__)) for each in kind.__mro__]


def kind_of(value: Any) -> ObjectKind:
    """What sort of state an object has."""
    return _kind_of_instances(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=8192)
def _kind_of_instances(kind: type) -> ObjectKind:
    for found, bases in _KINDS.items():
        if issubclass(kind, bases):
            return found
    if is_machinery(kind.__module__) or kind in (torch.SymInt, torch.SymFloat, torch.SymBool):
        return ObjectKind.CONSTANT
    base = native_base(kind)
    if not is_pure(base) or any(hasattr(base, name) for name in _MUTATORS):
        return ObjectKind.OPAQUE
    return ObjectKind.CONSTANT if base is kind else ObjectKind.INSTANCE


def native_base(kind: type) -> type:
    return next(filter(is_native, kind.__mro__))


def is_pure(function: Any) -> bool:
    """Whether a builtin or a native class depends on, and changes, nothing but its arguments."""
    module = function.__module__ or "builtins"
    return (
        module.partition(".")[0].lstrip("_") in _PURE_MODULES
        and not module.startswith("numpy.random")
        and function.__name__ not in _IMPURE_NAMES
        and function not in (torch.Generator, attrgetter, methodcaller)
    )


def is_machinery(module: Any) -> bool:
    """Whether a module serves the capture itself, and its symbolic sizes."""
    return str(module).partition(".")[0] in ("meshwright", "sympy", "mpmath")
