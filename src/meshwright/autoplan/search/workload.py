"""A model and a batch, partitioned for any mesh and plan as `TrainStep` would, but on no ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshwright.autoplan.search.layers import Stack, shortened
from meshwright.capture.batches import checked_loss, default_loss, row_tensors
from meshwright.capture.capture import capture
from meshwright.capture.ir import Graph, Source, Value
from meshwright.compiler.driver import Partitioned, Setup, partition_step
from meshwright.compiler.rewrites.causal import find_causal_attention
from meshwright.errors import InexactError
from meshwright.layout.mesh import TENSOR_AXIS, Grid
from meshwright.placement.arrange import Arrangement, arrange, recomputed_modules, sketch
from meshwright.placement.storage import shared_rows
from meshwright.placement.tensor_cuts import TensorCuts, plan_tensor_cuts
from meshwright.plan.plan import Plan
from meshwright.plan.styles import Constrain
from meshwright.rules.constraint import Constrained
from meshwright.tensor.nested import replacing_tensors, tensors_of

LossFunction = Callable[[Any, Any], Tensor]
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclasses.dataclass
class Workload:
    model: nn.Module
    example: Any
    loss_fn: LossFunction | None
    precision: str | None
    device: torch.device
    shares_update: bool = False
    stacks: list[Stack] = dataclasses.field(default_factory=list)
    """The lists of layers that are cut short while the model is looked at."""

    def __post_init__(self) -> None:
        self._cuts: dict[int, TensorCuts] = {1: TensorCuts({}, {}, [])}
        self._graphs: dict[Any, Graph] = {}

    @cached_property
    def forward(self) -> Graph:
        with shortened(self.model, self.stacks):
            return sketch(self.model, self.example, self.loss_fn, self.device)

    def cuts(self, ranks: int) -> TensorCuts:
        if ranks not in self._cuts:
            self._cuts[ranks] = plan_tensor_cuts(self.forward, ranks)
        return self._cuts[ranks]

    def arranged(self, grid: Grid, plan: Plan) -> Arrangement:
        graph = self.forward if len(grid.ranks) > grid.size("dp") else None
        cuts = self.cuts(grid.size(TENSOR_AXIS))
        with shortened(self.model, self.stacks):
            return arrange(self.model, grid, plan, graph, self.example, cuts)

    def graph(self, arrangement: Arrangement | None = None) -> Graph:
        """Forward and backward, with the constraints that `sequence=True` adds. It is shared."""
        styles = arrangement.styles if arrangement else {}
        wanted = tuple(
            (name, style.outputs)
            for name, listed in styles.items()
            for style in listed
            if isinstance(style, Constrain)
        )
        if wanted not in self._graphs:
            with shortened(self.model, self.stacks), _constrained(self.model, wanted):
                self._graphs[wanted] = self._capture()
            find_causal_attention(self._graphs[wanted])
        return self._graphs[wanted]

    def _capture(self) -> Graph:
        record = partial(capture, self.model, self._loss, self.example, self.device, backward=True)
        record = partial(record, roots=[self.loss_fn])
        with contextlib.suppress(InexactError):
            return record().graph
        with sdpa_kernel(SDPBackend.MATH):
            return record().graph

    def _loss(self, model: nn.Module, batch: Any) -> Tensor:
        dtype = _DTYPES.get(self.precision or "")
        with torch.autocast(self.device.type, dtype, bool(dtype), cache_enabled=False):
            return checked_loss((self.loss_fn or default_loss)(model, batch))

    def partitioned(self, grid: Grid, plan: Plan, schedule: str | None = None) -> Partitioned:
        """`schedule` holds even for a pipeline of one rank."""
        arrangement = self.arranged(grid, plan)
        stages = arrangement.stages
        with shortened(self.model, self.stacks):
            recomputed = recomputed_modules(self.model, plan)
        setup = Setup(
            grid,
            dataclasses.replace(stages, schedule=schedule or stages.schedule),
            {(Source.PARAMETER, name): layout for name, layout in arrangement.layouts.items()},
            row_tensors(self.example),
            plan.microbatches,
            plan.zero,
            recomputed,
            gradient_layouts={
                name: rows
                for name, layout in arrangement.layouts.items()
                if self.shares_update
                and (rows := shared_rows(layout, self.model.get_parameter(name).element_size()))
            },
        )
        graph = _copy(self.graph(arrangement))
        with warnings.catch_warnings():  # those of a plan belong to the run that takes it
            warnings.simplefilter("ignore")
            return partition_step(graph, setup)


@contextlib.contextmanager
def _constrained(model: nn.Module, wanted: tuple[tuple[str, Any], ...]) -> Iterator[None]:
    def constrain(placement: Any, module: nn.Module, args: Any, output: Any) -> Any:
        first, *others = tensors_of(output)
        return replacing_tensors(output, [Constrained.apply(first, placement), *others])

    with contextlib.ExitStack() as stack:
        for name, placement in wanted:
            module = model.get_submodule(name)
            stack.enter_context(module.register_forward_hook(partial(constrain, placement)))
        yield


def _copy(graph: Graph) -> Graph:
    twins: dict[Value, Value] = {value: value.twin() for value in graph.inputs.values()}
    nodes = []
    for node in graph.nodes:
        nodes.append(node.copied([twins[operand] for operand in node.operands]))
        twins.update(zip(node.made, nodes[-1].made, strict=True))
    for twin in twins.values():
        twin.like = twin.like and twins.get(twin.like)
    inputs = {key: twins[value] for key, value in graph.inputs.items()}
    outputs = {key: twins[value] for key, value in graph.outputs.items()}
    calls = [c._replace(outputs=[twins.get(v, v) for v in c.outputs]) for c in graph.calls]
    return Graph(inputs, nodes, outputs, calls)
