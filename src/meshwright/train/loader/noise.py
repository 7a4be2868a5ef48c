"""The random generators that a dataset draws from, lent to it with seeds of our choice."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy
import torch

_OWN = (torch.Generator, random.Random, numpy.random.RandomState, numpy.random.Generator)
_ENTRIES = ("__getitem__", "__getitems__", "__call__", "forward")
_MOST_VISITED, _MOST_ITEMS = 512, 64
"""A longer container holds data, not transforms."""


class _Controls(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]


class Noise:
    def __init__(self) -> None:
        self.was_drawn = False

    @contextlib.contextmanager
    def seeded(self, dataset: Any) -> Iterator[Callable[[str], None]]:
        """Gives a function that seeds the global generators and the dataset's own from a key.

        They get their states back afterwards, so the model's streams stay the same on all ranks.
        """
        generators = [torch.default_generator, random, numpy.random, *_own_generators(dataset)]
        controls = [_controls(generator) for generator in generators]
        states, keys = [each.get() for each in controls], []

        def seed(key: str) -> None:
            keys.append(key)
            _seed(controls, key)

        try:
            yield seed
            if keys and not self.was_drawn:
                reached = _snapshot(controls)
                seed(keys[-1])
                self.was_drawn = reached != _snapshot(controls)
        finally:
            for each, state in zip(controls, states, strict=True):
                each.set(state)


def _snapshot(controls: Sequence[_Controls]) -> bytes:
    states = (each.get() for each in controls)
    return pickle.dumps([s.numpy() if isinstance(s, torch.Tensor) else s for s in states])


def _seed(controls: Sequence[_Controls], key: str) -> None:
    # Each gets a seed of its own: from equal seeds, torch and NumPy draw the same bits.
    for index, each in enumerate(controls):
        digest = hashlib.blake2b(f"{key} {index}".encode(), digest_size=8).digest()
        each.seed(int.from_bytes(digest, "little"))


def _controls(generator: Any) -> _Controls:
    if isinstance(generator, torch.Generator):
        return _Controls(generator.get_state, generator.set_state, generator.manual_seed)
    if isinstance(generator, numpy.random.Generator):
        bits = generator.bit_generator
        put = partial(setattr, bits, "state")
        return _Controls(lambda: bits.state, put, lambda seed: put(type(bits)(seed).state))
    if generator is random or isinstance(generator, random.Random):
        return _Controls(generator.getstate, generator.setstate, generator.seed)
    return _Controls(generator.get_state, generator.set_state, lambda n: generator.seed(n % 2**32))


def _own_generators(dataset: Any) -> list[Any]:
    """Those that the dataset and its transforms hold or name, nearest first."""
    seen, waiting, found = {id(dataset)}, deque([dataset]), []
    while waiting:
        item = waiting.popleft()
        if isinstance(item, _OWN):
            found += [] if isinstance(item, random.SystemRandom) else [item]
            continue
        for part in _parts(item):
            is_scalar = isinstance(part, int | float | str | None)
            if not is_scalar and id(part) not in seen and len(seen) < _MOST_VISITED:
                seen.add(id(part))
                waiting.append(part)
    return found


def _parts(item: Any) -> list[Any]:
    if isinstance(item, dict | list | tuple):
        values = item.values() if isinstance(item, dict) else item
        return list(values) if len(item) <= _MOST_ITEMS else []
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, FunctionType):
        parts = [item.__globals__.get(name) for name in item.__code__.co_names]
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                parts.append(cell.cell_contents)
        return [*parts, item.__defaults__]
    if isinstance(item, ModuleType | type | torch.Tensor):
        return []
    parts = list(getattr(item, "__dict__", {}).values())
    for kind in type(item).__mro__:  # its methods and class attributes, unless they are a library's
        if kind.__module__.partition(".")[0] not in ("builtins", "typing", "torch", "numpy"):
            parts += [v for k, v in vars(kind).items() if k in _ENTRIES or isinstance(v, _OWN)]
    return parts
