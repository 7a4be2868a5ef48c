"""Capturing a parallelized model's step: whole, or microbatch by microbatch."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from meshwright.capture.batches import batch_size, row_tensors
from meshwright.capture.capture import Captured, Part, capture
from meshwright.capture.failures import RUN_EAGERLY
from meshwright.capture.garbage import collecting_once
from meshwright.capture.ir import Graph
from meshwright.capture.state.stand_ins import Purpose
from meshwright.eager.hooks import check_buffers_filled
from meshwright.eager.parameters import outside_parameters
from meshwright.errors import MeshwrightError
from meshwright.layout.cut import even_sizes
from meshwright.layout.roles import AxisRole
from meshwright.plan.parallelized import Parallel
from meshwright.rules.constraint import constrain_rows
from meshwright.tensor.nested import replacing_tensors, tensors_of
from meshwright.tensor.sharded import ShardedTensor
from meshwright.tensor.whole import depth_of_user_code
from meshwright.train.static.recording import Recording
from meshwright.train.static.request import StepRequest, Task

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
    loss_fn: Any
    seed: Tensor
    """What BACKWARD multiplies the loss by."""
    unfused: set[Task] = field(default_factory=set)
    pads_attention: bool = False
    """Whether it has met the kernel that pads its operands, to sizes that are no polynomials."""

    @collecting_once()
    def record(
        self, request: StepRequest, batch: Any, purpose: Purpose, in_parts: bool = False
    ) -> tuple[Captured, Recording]:
        """With `in_parts`, each microbatch is a batch of its own; a prediction has only one."""
        rows, most = batch_size(batch) or 1, self.state.plan.microbatches
        microbatches = min(most, -(-rows // self.state.grid.ways(AxisRole.ROWS)))
        parts: list[Part] = []
        if in_parts and request.task is Task.PREDICT:
            microbatches = 1
        elif in_parts:
            sizes = even_sizes(rows, microbatches := min(most, rows))
            starts = accumulate(sizes, initial=0)
            parts = [partial(_rows, at, size, rows) for at, size in zip(starts, sizes)]
        captured = self.run_python(request, batch, purpose, parts=parts)
        return captured, Recording.of(captured, microbatches, bool(parts))

    def run_python(
        self, request: StepRequest, batch: Any, purpose: Purpose, **options: Any
    ) -> Captured:
        model, state = self.model, self.state
        check_buffers_filled(model)
        parameters = dict(model.named_parameters()) | outside_parameters(model, self.optimizer)
        for name, parameter in parameters.items():
            if not isinstance(parameter, ShardedTensor):
                raise MeshwrightError(f"{name} is computed from other tensors: {RUN_EAGERLY}")
        is_unfused = request.task in self.unfused
        scale = state.loss_scale.scale if state.loss_scale else None
        captured = capture(
            model,
            request.function,
            batch,
            state.device,
            purpose=purpose,
            roots=[self.loss_fn],
            parameters=parameters,
            backward=request.task.trains,
            scale=self.seed if request.task is Task.BACKWARD else scale,
            unfused=is_unfused or (self.pads_attention and "domain" in options),
            **options,
        )
        self.pads_attention |= has_padded_attention(captured.graph)
        if captured.is_unfused and "domain" not in options:
            if not self.unfused:
                warnings.warn(_UNFUSED, stacklevel=depth_of_user_code())
            self.unfused.add(request.task)
        return captured


def has_padded_attention(graph: Graph) -> bool:
    return any("efficient_attention" in node.name for node in graph.nodes)


def _rows(start: int, size: int, total: int, batch: Any) -> tuple[Any, float]:
    rows = row_tensors(batch)
    tensors = [
        constrain_rows(tensor[start : start + size]) if index in rows else tensor
        for index, tensor in enumerate(tensors_of(batch))
    ]
    return replacing_tensors(batch, tensors), size / total
