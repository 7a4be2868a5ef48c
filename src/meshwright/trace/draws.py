"""Random calls, which run only later, in the program.

Each moves its generator on meanwhile, to a state that stands in for the true one and tells which
draw comes next. Python that rewinds it, as activation checkpointing does, then repeats a draw.
"""

from __future__ import annotations

import gc
from collections.abc import Collection, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.errors import CaptureError, NoBreakError
from meshwright.trace.draw_tree import DrawTree, States
from meshwright.trace.log import Entry, Event

_SEEDED_AGAIN = (
    "it sets the state of a generator between two random ops: seed it only before the first, or "
    "give each its own torch.Generator"
)
_STAND_IN = (
    "a generator has a state that a step saved after a random op, which had not run yet: "
    "keep a torch.Generator, and pass it to the ops"
)
_READS_STAND_IN = "it reads a generator's state after a random op: read it between steps"
_MOVED = "after a random op, it moves the generator in another thread or to an older state"
_STAND_IN_STRIDE = 157
"""How far a draw moves its generator meanwhile. Real draws seldom take just so many numbers."""


class Stream:
    """The draws from one generator, or from PyTorch's own ones, which are rewound together."""

    def __init__(
        self,
        generators: Sequence[torch.Generator],
        earlier: Sequence[Tensor],
        twin: torch.Generator | None,
    ) -> None:
        """`earlier` are true states of the first generator, to which the Python may go back.

        The logged calls draw from `twin`, if there is one.
        """
        self._generators, self.twin = generators, twin
        self._seed, self._earlier = generators[0].initial_seed(), earlier
        self.stand_ins: dict[bytes, int] = {}
        """States of the first generator, with their numbers in the tree."""
        self._saved: list[tuple[Tensor, int]] = []
        self.start = self._newest = self._states()
        self.tree = DrawTree([*zip([twin] if twin else generators, self.start)])
        self._numbers = {_as_bytes(self.start): 0}
        self._final: list[Tensor] | None = None

    def _states(self) -> list[Tensor]:
        with _torch.untraced():
            return [generator.get_state() for generator in self._generators]

    def take(self) -> int:
        """Add the draw that comes now to the tree, and return its number there."""
        parent, generator = self._numbers.get(_as_bytes(self._states())), self._generators[0]
        if parent is None:
            raise CaptureError(_SEEDED_AGAIN)
        number = self.tree.add(parent)
        with _torch.untraced():
            if parent != number - 1:  # no two draws may leave the same stand-in
                self.set(self._newest)
            torch.randint(2, (_STAND_IN_STRIDE,), generator=generator, device=generator.device)
        self._newest = states = self._states()
        self._numbers[_as_bytes(states)] = self.stand_ins[_as_bytes(states[:1])] = number
        return number

    def note_saved(self, tensors: Sequence[Tensor]) -> None:
        """Some of these may be stand-ins that the Python has saved."""
        states = [each for each in tensors if each.shape == self.start[0].shape]
        numbers = [self.stand_ins.get(_as_bytes([state])) for state in states]
        self._saved = [(state, number) for state, number in zip(states, numbers) if number]

    def rewind(self) -> None:
        """When the Python has ended, so that the program draws from where it began."""
        states, depths = self._states(), self.tree.depths
        number = self._numbers.get(_as_bytes(states))
        is_true = number is not None or self._is_true(states[0])
        self.set(self.start)
        if self.twin is not None:
            self.twin.set_state(self.start[0])
        self.tree.end_in(number or depths.index(max(depths)))
        if not is_true:
            raise CaptureError(_MOVED)
        if not number:
            self._final = states

    @property
    def has_saved_midway(self) -> bool:
        return any(self.tree.is_midway(number) for _, number in self._saved)

    def _is_true(self, state: Tensor) -> bool:
        """False for the first generator's state if it may have come from a stand-in."""
        generator = self._generators[0]
        if generator.initial_seed() != self._seed:
            return True
        with _torch.untraced():
            seeded = torch.Generator(generator.device).manual_seed(self._seed).get_state()
            return any(map(state.equal, (seeded, self.start[0], *self._earlier)))

    def finish(self) -> set[bytes]:
        """After the program. Returns the states that only stood in for those after the draws."""
        if self.twin is not None:
            self.set([self.twin.get_state()])
        true_state, tree = self._states()[0], self.tree
        with _torch.untraced():
            for saved, number in self._saved:
                if number in tree.replayed:
                    saved.data.copy_(tree.replayed[number][0][1])
                elif not tree.is_midway(number):
                    saved.data.copy_(true_state)
                else:  # no one knows the true one, and a generator refuses an empty state
                    saved.data = true_state[:0]
        self.set(self._final or ())
        return self.stand_ins.keys() - {_as_bytes([true_state])}

    def set(self, states: Sequence[Tensor]) -> None:
        for generator, state in zip(self._generators, states):
            generator.set_state(state)


class Draws:
    def __init__(self, device: torch.device, stand_ins: set[bytes]) -> None:
        """`stand_ins` are those of the last run that drew, until this one finishes."""
        self._device, self._stand_ins = device, stand_ins
        self._found = torch.default_generator.get_state()
        self._default: Stream | None = None
        self._explicit: dict[int, Stream] = {}
        """By the identities of the user's generators."""
        self._taken: list[tuple[DrawTree, int]] = []

    def take(self, twin: torch.Generator | None) -> tuple[int, int]:
        """The number of the generator, and how many draws lead to the state that it is in."""
        index, stream = self._stream_of(twin)
        number = stream.take()
        self._taken.append((stream.tree, number))
        return index, stream.tree.depths[number] - 1

    def by_call(self, entries: Sequence[Entry]) -> dict[Entry, tuple[DrawTree, int]]:
        """The random calls among the run's `entries`, each with its tree and its number there."""
        calls = [call for call, event in pairwise(entries) if event.key[0] is Event.DRAW]
        return dict(zip(calls, self._taken))

    def _stream_of(self, twin: torch.Generator | None) -> tuple[int, Stream]:
        for index, stream in enumerate(self._explicit.values(), start=1):
            if stream.twin is twin:
                return index, stream
        if self._default is None:
            generators = [torch.default_generator]
            if self._device.type == "cuda":
                generators.append(torch.cuda.default_generators[self._device.index or 0])
            self.check_state(generators[0])
            self._default = Stream(generators, [self._found], None)
        return 0, self._default

    def twin_of(self, generator: torch.Generator) -> torch.Generator | None:
        known = self._explicit.get(_torch.generator_identity(generator))
        return None if known is None else known.twin

    def add(self, generator: torch.Generator, twin: torch.Generator) -> None:
        self.check_state(generator)
        self._explicit[_torch.generator_identity(generator)] = Stream([generator], [], twin)

    def check_state(self, generator: torch.Generator) -> None:
        """A generator that is about to be drawn from must not have been given a stand-in."""
        with _torch.untraced():
            state = _as_bytes([generator.get_state()])
        if state in self._stand_ins or any(state in each.stand_ins for each in self._streams()):
            raise NoBreakError(_STAND_IN)  # real calls would draw from the wrong state too

    def check_not_read(self, inputs: Collection[Tensor]) -> None:
        """The Python has read values that may follow from these tensors."""
        for stream in self._streams():
            with _torch.untraced():
                states = [t for t in inputs if type(t) is Tensor and _is_like(t, stream.start[0])]
            if any(_as_bytes([state]) in stream.stand_ins for state in states):
                raise NoBreakError(_READS_STAND_IN)

    def _streams(self) -> list[Stream]:
        explicit = list(self._explicit.values())
        return explicit if self._default is None else [*explicit, self._default]

    @property
    def first_states(self) -> States:
        """The generators that the logged calls draw from, with their states before the first."""
        return [pair for stream in self._streams() for pair in stream.tree.first]

    @property
    def explicit_states(self) -> list[Tensor]:
        return [stream.start[0] for stream in self._explicit.values()]

    def rewind(self) -> None:
        if not self.has_begun:
            return
        with _torch.untraced():
            # No mode sees `get_state`. The collector is paused, so its results are still young.
            young = [each for each in gc.get_objects(0) if type(each) is Tensor]
            states = [each for each in young if each.dtype is torch.uint8 and each.is_cpu]
            for stream in self._streams():
                stream.note_saved(states)
                stream.rewind()

    def finish(self) -> None:
        if self.has_begun:
            self._stand_ins.clear()
        for stream in self._streams():
            self._stand_ins |= stream.finish()
        self._default, self._explicit = None, {}

    @property
    def ends_midway(self) -> bool:
        return any(each.tree.is_midway(max(each.tree.trunk, default=0)) for each in self._streams())

    @property
    def has_saved_midway(self) -> bool:
        return any(stream.has_saved_midway for stream in self._streams())

    @property
    def has_begun(self) -> bool:
        return bool(self._default or self._explicit)


def _is_like(tensor: Tensor, state: Tensor) -> bool:
    return (tensor.dtype, tensor.device, tensor.shape) == (state.dtype, state.device, state.shape)


def _as_bytes(states: Sequence[Tensor]) -> bytes:
    with _torch.untraced():
        return b"".join(state.numpy().tobytes() for state in states)
