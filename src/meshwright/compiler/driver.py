"""From a captured graph to one rank's program: the passes, in order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshwright.capture.ir import Builtin, Graph, Node, Role, Sink, Source, Value
from meshwright.capture.verifier import verify_graph
from meshwright.compiler.codegen.bucket import bucket
from meshwright.compiler.codegen.fuse import fuse
from meshwright.compiler.pipeline.costs import stage_costs
from meshwright.compiler.pipeline.stages import assign_stages
from meshwright.compiler.pipeline.timing import Timing
from meshwright.compiler.pipeline.unroll import on_ranks, unroll, with_microbatches
from meshwright.compiler.rewrites.idioms import rewrite_idioms
from meshwright.compiler.rewrites.recompute import recompute
from meshwright.compiler.rewrites.row_picks import rewrite_row_picks
from meshwright.compiler.rewrites.simplify import simplify
from meshwright.compiler.rewrites.widen import widen_sums
from meshwright.compiler.spmd.partition import partition
from meshwright.compiler.spmd.propagate import propagate
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import DATA_AXIS, MICROBATCH_AXIS, Grid
from meshwright.layout.placement import Shard, Split
from meshwright.plan.parallelized import Stages
from meshwright.schedule.actions import Schedule
from meshwright.schedule.builders import build_schedule, choose_schedule
from meshwright.schedule.simulator import Costs


@dataclass(frozen=True)
class Setup:
    """All that the compiler needs beside the graph. It involves no ranks and no values."""

    mesh: Grid
    stages: Stages
    layouts: Mapping[tuple[Source, Any], Layout]
    """Of the parameters, each on its stage's grid, and of other inputs that are not replicated."""
    rows: frozenset[int]
    """The batch's tensors that have its rows, by index."""
    microbatches: int = 1
    zero: int = 0
    recomputed: frozenset[str] = frozenset()
    frozen_inputs: frozenset[tuple[Source, Any]] = frozenset()
    """External tensors that are another model's weights."""
    gradient_layouts: Mapping[str, Layout] = field(default_factory=dict)
    """By parameter name, those that differ from the parameter's own."""
    inductor: bool = False
    """It fuses better than our own kernels, which would be in its way."""


@dataclass
class Partitioned:
    """The whole step, for all ranks."""

    graph: Graph
    setup: Setup
    schedule: Schedule
    costs: Costs
    timing: Timing

    def output_layout(self, key: tuple[Sink, Any]) -> Layout:
        rank = self.schedule.stage_ranks[self.timing.destination[key]]
        return on_ranks(self.graph.outputs[key].placed, self.setup.mesh.stage(rank), None)


def partition_step(graph: Graph, setup: Setup) -> Partitioned:
    """Changes `graph`. One that was captured microbatch by microbatch is not cut again."""
    is_unrolled = any(node.microbatch is not None for node in graph.nodes)
    grid = with_microbatches(setup.mesh.stage(0), 1 if is_unrolled else setup.microbatches)
    verify_graph(graph, "capture")
    assign_stages(graph, setup.stages)
    rewrite_row_picks(graph)
    simplify(graph)
    rewrite_idioms(graph)
    recompute(graph, setup.recomputed)
    dtypes = {key: value.dtype for key, value in graph.outputs.items()}
    if setup.microbatches > 1:
        sinks = (Sink.GRADIENT, Sink.RESULT) if is_unrolled else (Sink.GRADIENT,)
        widen_sums(graph, [key for key in graph.outputs if key[0] in sinks])
    verify_graph(graph, "stages, simplify, recompute and widen")
    _lay_out_inputs(graph, setup, grid)
    early = propagate(graph, grid)
    verify_graph(graph, "propagate")
    gradients = {name: value.placed for name, value in graph.sources(Source.PARAMETER).items()}
    gradients |= {name: layout.moved(grid) for name, layout in setup.gradient_layouts.items()}
    partition(graph, early, gradients, dtypes, setup.zero)
    verify_graph(graph, "partition")
    costs = stage_costs(graph, len(setup.stages.ranks), setup.microbatches if is_unrolled else 1)
    schedule = _schedule(graph, setup, costs)
    timing = Timing(graph, _owners(graph, setup), schedule.splits_backward)
    return Partitioned(graph, setup, schedule, costs, timing)


def program_for(step: Partitioned, pipeline_rank: int, updates: Sequence[str]) -> Graph:
    """What each rank of one pipeline rank runs. `updates` names the phases that follow backward."""
    setup = step.setup
    program = unroll(
        step.graph, step.timing, step.schedule, step.costs, setup.mesh, pipeline_rank, setup.zero
    )
    verify_graph(program, "unroll")
    if not setup.inductor:
        fuse(program)
        verify_graph(program, "fuse")
    bucket(program)
    verify_graph(program, "bucket")
    if updates:
        _add_update(program, step.schedule.stage_ranks.index(pipeline_rank), updates)
        verify_graph(program, "update")
    return program


def _add_update(program: Graph, stage: int, phases: Sequence[str]) -> None:
    gradients = program.sinks(Sink.GRADIENT)
    first = Node(Builtin.UPDATE, (list(gradients.values()),), {}, [], Role.OPTIMIZE, "", stage)
    first.detail = "set_gradients", list(gradients)
    later = [first.serving(Builtin.UPDATE, [], [], detail=(phase, [])) for phase in phases]
    program.nodes += [first, *later]
    program.outputs = {key: v for key, v in program.outputs.items() if key[0] is not Sink.GRADIENT}


def _lay_out_inputs(graph: Graph, setup: Setup, grid: Grid) -> None:
    for key, value in graph.inputs.items():
        layout = setup.layouts.get(key) or Layout.replicated(grid, value.shape)
        layout = layout.reduced().moved(grid)
        if key[0] is Source.BATCH and key[1] in setup.rows:
            if not isinstance(layout.on(DATA_AXIS), Split):
                layout = layout.requesting(DATA_AXIS, Shard(0))
            layout = layout.requesting(MICROBATCH_AXIS, Shard(0))
        value.layout = layout
        value.is_weight = key[0] is Source.PARAMETER or key in setup.frozen_inputs


def _owners(graph: Graph, setup: Setup) -> dict[str, int]:
    """For each parameter, a stage of the rank that holds it."""
    stage_of = {setup.mesh.stage(rank): stage for stage, rank in enumerate(setup.stages.ranks)}
    parameters: dict[str, Value] = graph.sources(Source.PARAMETER)
    return {name: stage_of[setup.layouts[Source.PARAMETER, name].grid] for name in parameters}


def _schedule(graph: Graph, setup: Setup, costs: Costs) -> Schedule:
    name, ranks = setup.stages.schedule, max(setup.stages.ranks) + 1
    if name != "auto":
        return build_schedule(name, ranks, setup.microbatches, costs)
    if ranks == 1 or not graph.sinks(Sink.GRADIENT):
        return build_schedule("1f1b", ranks, setup.microbatches, costs)
    return choose_schedule(ranks, setup.microbatches, costs)
