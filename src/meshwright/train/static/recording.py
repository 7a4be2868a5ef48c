"""A step as it was captured, and one call of it."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.capture.batches import write_back
from meshwright.capture.capture import Captured
from meshwright.capture.conditions import Condition
from meshwright.capture.ir import Graph, Sink, Source
from meshwright.capture.outline import Outline, outline_of
from meshwright.capture.outputs import Key
from meshwright.capture.state.effects import Effects
from meshwright.capture.state.guards import Rebound
from meshwright.capture.state.journal import Reason
from meshwright.capture.state.places import CUT_OFF, Line
from meshwright.eager.agreement import checksum
from meshwright.tensor.nested import replacing_tensors, tensors_of
from meshwright.tensor.sharded import ShardedTensor
from meshwright.train.static.program import Program


@dataclass(eq=False)
class Compiled:
    """The program of all recordings that have one outline."""

    program: Program
    numbers: list[int | float] = field(default_factory=list)
    lifted: frozenset[int] = frozenset()
    """The numbers that have changed, and so are inputs."""
    last_use: int = 0


@dataclass(eq=False)
class Recording:
    outline: Outline
    tensors: dict[tuple[Source, Any], Tensor]
    constants: list[int]
    compared: list[int]
    """The externals that the results depend on, whose values all ranks must share."""
    results: Any
    returned: list[Key]
    kept: list[Key]
    ties: list[str | None]
    """For each kept tensor, what it is cut off from."""
    effects: Effects
    lines: list[Line]
    """Of each node."""
    answers: list[tuple[Condition, Any]]
    microbatches: int
    is_in_parts: bool
    """Whether the model ran on each microbatch by itself."""
    compiled: Compiled = None  # type: ignore[assignment]
    own: Recording | None = None
    """This rank's, if this one has the first rank's graph."""
    uses: int = 0

    def __post_init__(self) -> None:
        externals = [self.tensors[Source.EXTERNAL, index] for index in self.compared]
        sums = [checksum(t, True) for t in externals if not isinstance(t, ShardedTensor)]
        values = repr([self.outline.numbers, sums])
        self.digest = zlib.crc32(values.encode(), zlib.crc32(self.outline.text.encode()))

    def check(self, batch: Any) -> Rebound | Reason:
        """Whether the step's Python would do the same again."""
        checked = self.effects.guards.check()
        for condition, answer in () if isinstance(checked, Reason) else self.answers:
            if repr(condition.answer(tensors_of(batch))) != repr(answer):  # -0.0 is not 0.0
                return Reason("it reads a value that changes with the batch", condition.line)
        return checked

    @staticmethod
    def of(captured: Captured, microbatches: int, is_in_parts: bool) -> Recording:
        graph, sinks = captured.graph, (Sink.RESULT, Sink.GRADIENT)
        decisive = Graph(nodes=graph.nodes)
        decisive.outputs = {key: value for key, value in graph.outputs.items() if key[0] in sinks}
        decisive.prune(effects=False)
        used, externals = decisive.users(), graph.sources(Source.EXTERNAL)
        return Recording(
            outline_of(graph),
            captured.tensors,
            captured.constants,
            [at for at, value in externals.items() if value in used or at in captured.constants],
            captured.results,
            [(Sink.RESULT, index) for index, _ in enumerate(tensors_of(captured.results))],
            [key for key, _ in captured.kept],
            [vars(tensor).get(CUT_OFF) for _, tensor in captured.kept],
            captured.effects,
            [captured.lines[node] for node in captured.graph.nodes],
            captured.answers,
            microbatches,
            is_in_parts,
        )


@dataclass
class StepCall:
    recording: Recording
    batch: Any
    rebound: Rebound = field(default_factory=dict)
    unfilled: list[Tensor] | None = None
    """What the step's Python has kept, if it has just run. Otherwise its writes are replayed."""

    @property
    def program(self) -> Program:
        return self.recording.compiled.program

    @property
    def identity(self) -> int:
        """The same on ranks whose programs fit together."""
        lifted = sorted(self.recording.compiled.lifted)
        return zlib.crc32(repr((self.program.family, lifted)).encode(), self.recording.digest)

    def inputs(self) -> Mapping[tuple[Source, Any], Tensor]:
        recording, rebound = self.recording, self.rebound
        inputs = dict(recording.tensors)
        inputs |= (
            {k: rebound[id(t)] for k, t in inputs.items() if id(t) in rebound} if rebound else {}
        )
        inputs |= {(Source.BATCH, index): t for index, t in enumerate(tensors_of(self.batch))}
        for index in recording.compiled.lifted:
            number = recording.outline.numbers[index]
            dtype = torch.float64 if isinstance(number, float) else torch.int64
            inputs[Source.NUMBER, index] = torch.tensor(number, dtype=dtype, device="cpu")
        return inputs

    def run(self, function: Any = None) -> Any:
        """`function` is the program, generated with other instructions."""
        recording = self.recording
        outputs = self.program(self.inputs(), function)
        for (sink, index), values in outputs.items():
            if sink is Sink.BATCH:
                write_back(self.batch, index, values)
        with torch.no_grad():
            kept = [outputs[key].clone() for key in recording.kept]
        for tensor, tie in zip(kept, recording.ties, strict=True):
            vars(tensor).update({CUT_OFF: tie} if tie else {})
        if self.unfilled is None:
            recording.effects.replay(kept, self.rebound)
        else:
            for empty, tensor in zip(self.unfilled, kept, strict=True):
                _torch.become(empty, tensor)
            recording.effects.forget_run()
            self.unfilled = None
        return replacing_tensors(recording.results, [outputs[key] for key in recording.returned])

    def cancel(self) -> None:
        """The step will not run, so what its Python has done is undone."""
        if self.unfilled is not None:
            self.recording.effects.undo()
            self.unfilled = None
