"""Serving batches of many shapes from a few programs.

A capture on symbolic sizes shows for which shapes the model does the same thing. Programs for a
few such shapes then make a `ProgramFamily`, which is resized to each of the others.
"""

from __future__ import annotations

import copy
import itertools
import logging
import random
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sympy import PolynomialError

from meshwright.capture.failures import is_models_failure
from meshwright.capture.ir import Source
from meshwright.capture.sizes import Domain, Pattern, Point, Shapes
from meshwright.capture.state.guards import Guards
from meshwright.capture.state.journal import Reason
from meshwright.compiler.dynamic_shapes.interpolate import (
    Interpolation,
    SizePoint,
    UnlikeError,
    are_independent,
)
from meshwright.compiler.spmd.mixing import NeedsWholeBatch
from meshwright.train.static.recording import Compiled, Recording
from meshwright.train.static.sampler import Sampler

_SHAPES_TO_GENERALIZE = 3
_MOST_DOMAINS, _MOST_FAMILIES, _MOST_FAILURES = 4, 16, 4
_KEPT_SIZES = 512
"""Each takes a table of some 100 small entries."""
_REACH = 12
_log = logging.getLogger("meshwright")


class ProgramFamily:
    def __init__(self, domain: Domain, near: Point, period: Point, sampler: Sampler) -> None:
        self.domain, self._near, self._period = domain, near, period
        points = _samples(domain, near, period)
        self._first, *others = [sampler.compile(domain.pattern.shapes(point)) for point in points]
        if not all(_same_constants(self._first, other) for other in others):
            raise UnlikeError
        programs = [sample.compiled.program for sample in (self._first, *others)]
        self._resize = programs[0].resizer(programs, Interpolation(points, domain.powers))
        self._identity = zlib.crc32(repr((domain.pattern, points)).encode()) + 1

    def covers(self, point: Point) -> bool:
        steps = zip(point, self._near, self._period, strict=True)
        return all((size - near) % period == 0 for size, near, period in steps)

    def at(self, point: Point) -> Recording | None:
        try:
            program = self._resize(SizePoint(point, self.domain.powers))
        except UnlikeError:
            return None
        program.family = self._identity
        resized = copy.copy(self._first)
        resized.compiled = Compiled(program)
        return resized


class Resizing:
    """The families of one step of a model, for batches that differ only in their shapes."""

    def __init__(self, guards: Guards, shapes: Shapes) -> None:
        self._guards = [guards]
        """Of the Python state for which it serves."""
        self._unserved = [shapes]
        self._domains: list[Domain] = []
        self._families: list[ProgramFamily] = []
        self._resized: OrderedDict[Shapes, Recording] = OrderedDict()
        self._failures = 0

    def suits(self, shapes: Shapes) -> bool:
        known = self._resized.get(shapes)
        guards = [known.effects.guards] if known else self._guards
        return not any(isinstance(each.check(), Reason) for each in guards)

    def get(self, shapes: Shapes, sampler: Sampler) -> Recording | None:
        """None if these shapes need a program of their own."""
        program = self._resized.pop(shapes, None) or self._resize(shapes, sampler)
        if program is not None:
            self._resized[shapes] = program
            if len(self._resized) > _KEPT_SIZES:
                self._resized.popitem(last=False)
        return program

    def _resize(self, shapes: Shapes, sampler: Sampler) -> Recording | None:
        domain, point = next(self._containing(shapes), (None, ()))
        for family in self._families:
            if family.domain is domain and family.covers(point):
                return family.at(point)
        if self._failures >= _MOST_FAILURES or len(self._families) >= _MOST_FAMILIES:
            return None
        try:
            if domain is None:
                if not self._add_domain(shapes, sampler):
                    return None
                domain, point = next(self._containing(shapes))
            assert domain is not None
            self._families.append(_family(domain, point, sampler))
        except Exception as error:
            # Not all model code takes symbolic sizes, and it fails in any way. And a sample is
            # never captured in parts, as a loss that mixes rows needs.
            if not (isinstance(error, UnlikeError | NeedsWholeBatch) or is_models_failure(error)):
                raise
            _log.debug("shapes %s get a program of their own", shapes, exc_info=True)
            self._failures += 1
            return None
        return self._families[-1].at(point)

    def _containing(self, shapes: Shapes) -> Iterator[tuple[Domain, Point]]:
        for domain in self._domains:
            if (point := domain.pattern.point(shapes)) and point in domain:
                yield domain, point

    def _add_domain(self, shapes: Shapes, sampler: Sampler) -> bool:
        if len(self._domains) >= _MOST_DOMAINS:
            return False
        others = [each for each in self._unserved if each != shapes]
        self._unserved = [*others, shapes][-_SHAPES_TO_GENERALIZE:]
        pattern = Pattern.of(self._unserved)
        point = pattern.point(shapes)
        if len(self._unserved) < _SHAPES_TO_GENERALIZE or not point or min(point) < 2:
            return False
        self._unserved = []
        domain = Domain(pattern, point)
        graph, guards = sampler.trace(domain)
        try:
            domain.learn(graph)
        except PolynomialError as error:  # such as a division by a size
            raise UnlikeError from error
        self._guards.append(guards)
        self._domains.append(domain)
        return True


def _same_constants(one: Recording, other: Recording) -> bool:
    """Whether two captures fixed the same values outside their nodes."""

    def is_same(key: Any, tensor: torch.Tensor) -> bool:
        is_constant = key[0] is Source.EXTERNAL and key[1] in one.constants
        return tensor is other.tensors[key] or (is_constant and tensor.equal(other.tensors[key]))

    written = [[template for _, template in each.effects.writes] for each in (one, other)]
    return (
        (written[0], one.kept, repr(one.results)) == (written[1], other.kept, repr(other.results))
        and one.tensors.keys() == other.tensors.keys()
        and all(itertools.starmap(is_same, one.tensors.items()))
    )


def _family(domain: Domain, point: Point, sampler: Sampler) -> ProgramFamily:
    *first, last = sampler.periods(domain.pattern)
    for period in first:
        try:
            return ProgramFamily(domain, point, period, sampler)
        except UnlikeError:
            continue
    return ProgramFamily(domain, point, last, sampler)


def _samples(domain: Domain, near: Point, period: Point) -> list[Point]:
    """Ordinary points: one for each term of the polynomials, and one to check them."""

    def oddness(point: Point) -> tuple[int, int, int]:
        cramped = sum(size < 3 * step for size, step in zip(point, period, strict=True))
        return cramped, domain.coincidences(point), sum(abs(a - b) for a, b in zip(point, near))

    nearby = (
        tuple(size + count * step for size, count, step in zip(near, counts, period, strict=True))
        for counts in _offsets(len(near))
    )
    chosen: list[Point] = []
    for point in sorted({point for point in nearby if point in domain}, key=oddness):
        if len(chosen) == len(domain.powers):
            if all(size not in sizes for size, sizes in zip(point, zip(*chosen), strict=True)):
                return [*chosen, point]
        elif are_independent([*chosen, point], domain.powers):
            chosen.append(point)
    raise UnlikeError


def _offsets(symbols: int) -> Iterator[Sequence[int]]:
    reach = range(-_REACH, _REACH + 1)
    if symbols <= 2:
        return itertools.product(reach, repeat=symbols)
    draw = random.Random(0)
    return (draw.choices(reach, k=symbols) for _ in range(len(reach) ** 2))
