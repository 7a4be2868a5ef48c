"""Runs a step's Python to log its torch calls, and captures a graph from that log."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.batch import batch_size, sample_tensors
from meshwright.capture.failures import RUN_EAGERLY
from meshwright.errors import CaptureError, MeshwrightError
from meshwright.ir.sizes import Shapes
from meshwright.layout.roles import AxisRole
from meshwright.layout.sharding import even_sizes
from meshwright.model.buffers import check_buffers_filled
from meshwright.model.fast_path import without_fast_path
from meshwright.model.gradients import optimized_parameters
from meshwright.model.parameters import outside_parameters
from meshwright.plan.parallelized import Parallel
from meshwright.rules.constraint import constrain_samples
from meshwright.runtime.recording import Batching, Recording
from meshwright.runtime.request import StepRequest, Task
from meshwright.tensor.fallback import depth_of_user_code
from meshwright.tensor.nested import replacing_tensors, tensors_of
from meshwright.tensor.sharded import ShardedTensor
from meshwright.trace.encoding import Number
from meshwright.trace.graph import Capture
from meshwright.trace.log import Entry
from meshwright.trace.pending import Pending
from meshwright.trace.run import OpenRun, Part, Run, Step, Tracing

_UNFUSED = (
    "attention has dropout, and its masks can be the same on every mesh only if it runs unfused: "
    "in fp32, keeping several tensors of batch x heads x length x length for each layer, which is "
    'slow and can take most of the memory. Plan(random="native") keeps the fused kernel'
)


@dataclass
class Capturer:
    model: nn.Module
    state: Parallel
    optimizer: Any
    seed: Tensor
    """What BACKWARD multiplies the loss by."""
    tracing: Tracing = field(default_factory=Tracing)
    has_warned: bool = False

    def run_python(self, request: StepRequest, in_parts: bool) -> Run:
        with without_fast_path():
            return self.tracing.run(*self._step(request, in_parts))

    def open_run(self, request: StepRequest) -> OpenRun:
        """Begin to log the calls of Python that is running already."""
        step, settings = self._step(request, in_parts=False)
        opened = OpenRun(self.tracing, step)
        with opened.settling():
            opened.begin(settings)
        return opened

    def _step(self, request: StepRequest, in_parts: bool) -> tuple[Step, Any]:
        """With `in_parts`, each microbatch is a batch of its own; a prediction has only one."""
        state, task = self.state, request.task
        parts: list[Part] = []
        if in_parts and task is not Task.PREDICT:
            rows = batch_size(request.batch) or 1
            sizes = even_sizes(rows, self.batching(request, request.shapes, True).microbatches)
            parts = [partial(_rows, *each, rows) for each in zip(accumulate([0, *sizes]), sizes)]
        loss_scale = state.loss_scale.scale if state.loss_scale else None
        step = Step(
            self.model,
            request.function,
            request.batch,
            state.device,
            backward=task.trains,
            accumulates=task is Task.BACKWARD,
            parts=parts,
            scale=self.seed if task is Task.BACKWARD else loss_scale,
            loss_scale=loss_scale,
            split=request.split,
            has_idle_hooks=state.hooks.is_idle,
            is_tentative=request.is_tentative,
            breaks=None if parts else request.breaks,
        )
        optimized = tuple(map(id, optimized_parameters(self.optimizer))) if self.optimizer else ()
        kernels = _torch.allowed_kernels(), torch.are_deterministic_algorithms_enabled()
        return step, (task, in_parts, kernels, optimized)

    def batching(self, request: StepRequest, shapes: Shapes, in_parts: bool = False) -> Batching:
        blanks = [torch.empty(shape, device="meta") for shape in shapes]
        rows, plan = batch_size(blanks) or 1, self.state.plan
        if not in_parts:
            most = -(-rows // self.state.grid.ways(AxisRole.SAMPLES))
            return Batching(sample_tensors(blanks), min(plan.microbatches, most), False, plan.exact)
        if request.task is Task.PREDICT:
            return Batching(sample_tensors(blanks), 1, False, plan.exact)
        return Batching(sample_tensors(blanks), min(plan.microbatches, rows), True, plan.exact)

    def capture(self, run: Run) -> Capture:
        check_buffers_filled(self.model)
        parameters: dict[str, Tensor] = dict(self.model.named_parameters())
        parameters |= outside_parameters(self.model, self.optimizer)
        for name, parameter in parameters.items():
            if isinstance(parameter, Pending):
                raise CaptureError(f"it makes a parameter, {name}: run the model once before")
            if not isinstance(parameter, ShardedTensor):
                raise MeshwrightError(f"{name} is computed from other tensors: {RUN_EAGERLY}")
        if not self.has_warned and any(entry.outcome.is_unfused for entry in run.entries):
            self.has_warned = True
            warnings.warn(_UNFUSED, stacklevel=depth_of_user_code())
        return Capture(run, self.model, parameters)

    def record(
        self,
        run: Run,
        batching: Batching,
        entries: Sequence[Entry] | None = None,
        scalars: Sequence[Number] | None = None,
    ) -> Recording:
        """Capture the run's graph. `entries` and `scalars` replace its own, as for other sizes."""
        captured = self.capture(run)(entries, scalars)
        if captured.segment is not None:  # its Python cannot run again in parts
            batching = replace(batching, is_exact=True)
        return Recording.of(captured, batching)


def _rows(start: int, size: int, total: int, batch: Any) -> tuple[Any, float]:
    rows = sample_tensors(batch)
    tensors = [
        constrain_samples(tensor[start : start + size]) if index in rows else tensor
        for index, tensor in enumerate(tensors_of(batch))
    ]
    return replacing_tensors(batch, tensors), size / total
