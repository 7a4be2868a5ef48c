"""Which state each of a run's random calls draws from, so that a replay can follow rewinds.

A generator's states form a tree. State 0 is the first, and the n-th draw leaves state n:

    with fork_rng(): a = rand(6)      0 -> 1
    b = rand(30)                      0 -> 2
    c = rand(1)                       2 -> 3     The run ends in 3, so 2 and 3 are the trunk.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

States = Sequence[tuple[torch.Generator, Tensor]]


class DrawTree:
    def __init__(self, first: States) -> None:
        """`first` has the generators that the logged calls draw from."""
        self.first = first
        self.parents, self.depths = [0], [0]
        self.trunk: set[int] = set()
        """The draws that lead to the state in which the generators must be left."""
        self.replayed: dict[int, States] = {}
        """The true states, as far as a replay has come."""

    def add(self, parent: int) -> int:
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        return len(self.parents) - 1

    def end_in(self, state: int) -> None:
        while state:
            self.trunk.add(state)
            state = self.parents[state]

    def is_midway(self, state: int) -> bool:
        """Whether it lies between two draws. A program leaves only the state after the last."""
        return 0 < self.depths[state] < max(self.depths)

    @contextlib.contextmanager
    def drawing(self, state: int) -> Iterator[None]:
        """Around a replay of the call that leaves `state`. Only the trunk moves the generators."""
        if state == 1:
            self.replayed[0] = current_states(self.first)
        with drawing_from(() if state in self.trunk else self.replayed[self.parents[state]]):
            yield
            self.replayed[state] = current_states(self.first)


def current_states(states: States) -> States:
    return [(generator, generator.get_state()) for generator, _ in states]


@contextlib.contextmanager
def drawing_from(states: States) -> Iterator[None]:
    """Inside, the generators go on from these states. Afterwards they are as they were."""
    before = current_states(states)
    for generator, state in states:
        generator.set_state(state)
    try:
        yield
    finally:
        for generator, state in before:
            generator.set_state(state)
