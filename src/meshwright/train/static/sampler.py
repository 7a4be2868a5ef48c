"""Capturing and compiling a step on other shapes than those that it was called with."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from meshwright import _torch
from meshwright.capture.batches import row_tensors
from meshwright.capture.ir import Graph
from meshwright.capture.sizes import Domain, Pattern, Point, Shapes
from meshwright.capture.state.guards import Guards
from meshwright.capture.state.stand_ins import Purpose
from meshwright.compiler.dynamic_shapes.interpolate import UnlikeError
from meshwright.layout.roles import AxisRole
from meshwright.tensor.nested import replacing_tensors, tensors_of
from meshwright.train.static.capturer import Capturer, has_padded_attention
from meshwright.train.static.programs import Programs
from meshwright.train.static.recording import Compiled, Recording
from meshwright.train.static.request import StepRequest


@dataclass
class Sampler:
    capturer: Capturer
    programs: Programs
    request: StepRequest

    def trace(self, domain: Domain) -> tuple[Graph, Guards]:
        request = self.request
        with _torch.symbolic_kernels():
            traced = self.capturer.run_python(request, request.batch, Purpose.SAMPLE, domain=domain)
        return traced.graph, traced.effects.guards

    def compile(self, shapes: Shapes) -> Recording:
        request = self.request
        blanks = [
            each if each.shape == shape else torch.empty(shape, dtype=each.dtype, device="meta")
            for each, shape in zip(tensors_of(request.batch), shapes, strict=True)
        ]
        blank = replacing_tensors(request.batch, blanks)
        _, recording = self.capturer.record(request, blank, Purpose.SAMPLE)
        recording.effects.forget_run()
        if recording.effects.volatile:
            raise UnlikeError
        program = self.programs.build(recording, blank, request.task, is_sample=True)
        if has_padded_attention(program.graph):  # the trace was made without it
            raise UnlikeError
        recording.compiled = Compiled(program)
        return recording

    def periods(self, pattern: Pattern) -> list[Point]:
        """To try in turn: for each symbol, the step in which its cuts grow evenly."""
        grid, plan = self.capturer.state.grid, self.capturer.state.plan
        rows = {pattern.dims[index][0][0] for index in row_tensors(self.request.batch)}
        parts, tp = grid.ways(AxisRole.ROWS) * plan.microbatches, grid.ways(AxisRole.TENSOR)
        pieces = 2 * cp if (cp := grid.ways(AxisRole.SEQUENCE)) > 1 else 1
        return [
            tuple(parts if symbol in rows else pieces * other for symbol in range(pattern.symbols))
            for other in dict.fromkeys([tp] if plan.sequence else [1, tp])
        ]
