"""`StepCall`: a run of a step's Python, with the program that computes it."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from meshwright.batch import write_back
from meshwright.errors import CaptureError, MeshwrightError
from meshwright.ir.graph import InputKey, Sink, Source
from meshwright.runtime.program import Program
from meshwright.runtime.recording import Compiled, Recording
from meshwright.tensor.checksum import checksum
from meshwright.tensor.marks import aliased_among
from meshwright.trace.inputs import is_parameter
from meshwright.trace.kept import OutputKey, as_on_one_device
from meshwright.trace.run import Run
from meshwright.trace.segment import SegmentPlan

_FROM_A_KERNEL = (
    "A static step's kernels run after its Python, so a `try` inside the step cannot catch this. "
    "With TrainStep(static=False) it is raised at the line that causes it."
)


@dataclass
class StepCall:
    python: Run
    recording: Recording

    @cached_property
    def _compiled(self) -> Compiled:
        """Before this call's backward, a later call may replace the shared program, or evict it."""
        return copy.copy(self.recording.compiled)

    @property
    def program(self) -> Program:
        assert self._compiled.program is not None
        return self._compiled.program

    @property
    def segment_plan(self) -> SegmentPlan:
        assert self.recording.segment is not None
        return self.recording.segment

    @cached_property
    def tensors(self) -> dict[InputKey, Tensor]:
        given = {key: self.python.inputs[ref] for key, ref in self.recording.inputs.items()}
        return self.recording.fixed | given

    def identity(self, marks: list[int]) -> int:
        """A hash for ranks to compare: of the program, and of `marks`, the tensors' checksums."""
        recording = self.recording
        sums = marks + [checksum(state, True) for state in self.python.draws.explicit_states]
        dynamic_scalars = [
            (at, recording.graph_key.numbers[at]) for at in sorted(self._compiled.dynamic_scalars)
        ]
        facts = self.program.family, self._compiled.digest, dynamic_scalars
        return zlib.crc32(repr((facts, sums)).encode(), recording.text_digest)

    def check_writes(self) -> None:
        """Refuse a write to an aliased tensor, since the program writes only when it ends."""
        if not self.recording.written:
            return
        tensors = self.tensors | {(Source.EXTERNAL, ref): t for ref, t in self._read_only().items()}
        aliased = aliased_among(tensors)
        for source, name in self.recording.written:
            if (source, name) in aliased:
                label = name if source is Source.BUFFER else "a tensor from outside the model"
                raise CaptureError(f"it changes {label}, whose memory another tensor shares")

    def _read_only(self) -> dict[Any, Tensor]:
        """The plain tensors that the Python has read, but the program does not."""
        used, inputs = set(self.recording.inputs.values()), self.python.inputs
        return {r: t for r, t in inputs.items() if r not in used and not is_parameter(t)}

    @torch.no_grad()
    def run_deferred_hooks(self) -> None:
        """Call the post-accumulate hooks, once each `.grad` has the program's gradient."""
        for tensor, hooks in self.python.deferred_hooks.items():
            for hook in hooks if tensor.grad is not None else ():
                hook(tensor)

    def run(self, function: Any = None) -> Any:
        """Run the program, or `function`: a variant of it, such as the profiler's."""
        with self.python.progress.ending():
            return self._run(function)

    def numbers(self) -> dict[InputKey, Tensor]:
        """The Python numbers that are inputs of the program."""
        recording, inputs = self.recording, {}
        for index in self._compiled.dynamic_scalars:
            number = recording.graph_key.numbers[index]
            dtype = torch.float64 if isinstance(number, float) else torch.int64
            inputs[Source.NUMBER, index] = torch.tensor(number, dtype=dtype, device="cpu")
        return inputs

    def write_batch(self, outputs: Mapping[OutputKey, Tensor]) -> None:
        inputs = self.python.inputs
        for (sink, index), values in outputs.items():
            if sink is Sink.BATCH:
                position = list(inputs).index(self.python.batch[index])
                write_back(list(inputs.values()), position, values)

    def _run(self, function: Any) -> Any:
        recording, python = self.recording, self.python
        try:
            outputs = self.program(self.tensors | self.numbers(), function)
        except (RuntimeError, IndexError) as error:
            if not isinstance(error, MeshwrightError):
                error.add_note(_FROM_A_KERNEL)
            raise
        python.draws.finish()
        self.write_batch(outputs)
        if python.kept or recording.kept.outputs or recording.kept.histories:
            recording.kept.fill(python, outputs)
        results = as_on_one_device(python, [outputs[key] for key in recording.returned])
        return python.returning(results)
