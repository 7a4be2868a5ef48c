"""Scalars that change from step to step, such as an annealed weight, cost no new graph.

Arithmetic hands its scalars on to the graph's ops as they are, or in one of a few forms. Graphs
of one log for several values therefore show which of the graph's numbers is which scalar.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from meshwright.runtime.recording import Recording
from meshwright.trace.encoding import Number

Form = Callable[[Number], Number | None]
Sample = tuple[Sequence[Number], Recording]

_FORMS: tuple[Form, ...] = (
    lambda scalar: scalar,
    lambda weight: 1 - weight,  # in lerp's gradient
    lambda exponent: exponent - 1 if exponent else None,  # in pow's, which has other ops for 0
)


@dataclass
class Formula:
    """Given a run's Python scalars, gives a recording with the right numbers in its graph."""

    scalars: Sequence[Number]
    recording: Recording
    groups: list[list[int]]
    """The scalars that have changed. Those of one group have always been equal."""
    sources: dict[int, list[tuple[int, Form]]]
    """For each number that has changed, the scalars that it may come from."""

    @staticmethod
    def fit(samples: Sequence[Sample]) -> Formula:
        """Fit a formula to the last sample, and to as many others as it can explain."""
        scalars, last = samples[-1]
        alike = [
            sample
            for sample in samples
            if sample[1].graph_key.text == last.graph_key.text and sample[1].has_constants_of(last)
        ]
        groups: dict[tuple[Number, ...], list[int]] = {}
        for index, values in enumerate(zip(*(scalars for scalars, _ in alike))):
            if len(set(values)) > 1:
                groups.setdefault(values, []).append(index)
        sources = {}
        for index, numbers in enumerate(zip(*(each.graph_key.numbers for _, each in alike))):
            if len(set(map(repr, numbers))) > 1:
                sources[index] = [
                    (members[0], form)
                    for values, members in groups.items()
                    for form in _FORMS
                    if tuple(map(form, values)) == numbers
                ]
        if not all(sources.values()):
            return Formula(scalars, last, [], {})
        return Formula(scalars, last, list(groups.values()), sources)

    def __call__(self, scalars: Sequence[Number]) -> Recording | None:
        expected = list(self.scalars)
        for members in self.groups:
            for index in members:
                expected[index] = scalars[members[0]]
        if expected != scalars:
            return None
        if not self.sources:
            return self.recording
        numbers = list(self.recording.graph_key.numbers)
        for index, sources in self.sources.items():
            value, *others = {form(scalars[scalar]) for scalar, form in sources}
            if value is None or others or not self.recording.graph_key.ranges[index].holds(value):
                return None
            numbers[index] = value
        return self.recording.with_numbers(numbers)
