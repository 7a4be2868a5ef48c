"""From a mesh and a plan to each parameter's layout. Needs no ranks and no weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from meshwright.capture.batches import batch_size, call_on_inputs
from meshwright.capture.capture import capture
from meshwright.capture.garbage import collecting_once
from meshwright.capture.ir import Graph
from meshwright.errors import CaptureError, PlanError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import DATA_AXIS, PIPELINE_AXIS, TENSOR_AXIS, Grid
from meshwright.layout.placement import Shard
from meshwright.placement.sequence import sequence_constraints
from meshwright.placement.split import Splitter
from meshwright.placement.styled import styled_cuts, styles_by_module
from meshwright.placement.tensor_cuts import TensorCuts, plan_tensor_cuts
from meshwright.plan.parallelized import Stages
from meshwright.plan.patterns import matching
from meshwright.plan.plan import Plan
from meshwright.plan.styles import Style
from meshwright.rules.attention import native_dropout_allowed
from meshwright.schedule.builders import stage_ranks
from meshwright.tensor.nested import map_tensors
from meshwright.tensor.sharded import full_of

AXES = (DATA_AXIS, PIPELINE_AXIS, TENSOR_AXIS)


@dataclass
class Arrangement:
    layouts: dict[str, Layout]
    styles: dict[str, list[Style]]
    """By module name, those of the plan and those that `sequence=True` adds."""
    stages: Stages


def needs_graph(grid: Grid, plan: Plan) -> bool:
    cuts = grid.size(TENSOR_AXIS) > 1 and (plan.tensor == "auto" or plan.sequence)
    return cuts or (grid.size(PIPELINE_AXIS) > 1 and plan.split == "auto")


def arrange(
    model: nn.Module,
    grid: Grid,
    plan: Plan,
    graph: Graph | None,
    example: Any,
    cuts: TensorCuts | None = None,
) -> Arrangement:
    """`graph` is the model's forward on `example`, from `sketch`; `cuts` are its, if known."""
    if unknown := [name for name in grid.names if name not in AXES]:
        raise PlanError(f"a model is parallelized over dp, pp and tp, but the mesh has {unknown}")
    if graph is None and needs_graph(grid, plan):
        is_sequence = plan.sequence and grid.size(TENSOR_AXIS) > 1
        raise PlanError(
            f"on {grid}, this plan is derived from the model's graph: pass example=batch, or "
            f"write Plan's tensor and split by hand{', with sequence=False' * is_sequence}"
        )
    recomputed_modules(model, plan)
    ranks = grid.size(TENSOR_AXIS)
    if cuts is None:
        cuts = plan_tensor_cuts(graph, ranks) if graph and ranks > 1 else TensorCuts({}, {}, [])
    styles: dict[str, list[Style]] = {}
    chosen = cuts.chosen
    if not isinstance(plan.tensor, str):
        styles = styles_by_module(model, plan.tensor)
        chosen = styled_cuts(model, styles, ranks, cuts.possible)
    if graph and plan.sequence:
        for name, style in sequence_constraints(
            graph, cuts, chosen, batch_size(example) or 1
        ).items():
            styles.setdefault(name, []).append(style)
    placed = stage_ranks(
        "1f1b" if plan.schedule == "auto" else plan.schedule, grid.size(PIPELINE_AXIS)
    )
    if grid.size(PIPELINE_AXIS) == 1:
        placed, schedule = (0,), "1f1b"
    else:
        schedule = plan.schedule
    splitter = Splitter(model, graph)
    points = splitter.points(plan.split, len(placed))
    owners, layouts = splitter.owners(points), {}
    for name, parameter in model.named_parameters():
        layout = Layout.replicated(grid.stage(placed[owners[name]]), parameter.shape)
        layout = layout.placing(TENSOR_AXIS, chosen[name]) if name in chosen else layout
        layouts[name] = _zero_sharded(layout) if plan.zero else layout
    return Arrangement(layouts, styles, Stages(points, placed, schedule))


def _zero_sharded(layout: Layout) -> Layout:
    """Rows, which gather without a copy, unless another dim is cut much more evenly."""
    ranks = layout.grid.size(DATA_AXIS)
    if ranks == 1 or not layout.shape:
        return layout
    held = layout.local_shape(layout.grid.ranks[0])
    dim = 0 if held[0] >= 8 * ranks or held[0] % ranks == 0 else held.index(max(held))
    return layout.requesting(DATA_AXIS, Shard(dim))


def recomputed_modules(model: nn.Module, plan: Plan) -> frozenset[str]:
    modules = dict(model.named_modules())
    found: set[str] = set()
    waiting = [n for pattern in plan.recompute for n in matching(pattern, modules, "recompute")]
    while waiting:  # a list of layers never runs itself: it stands for its layers
        name = waiting.pop()
        if isinstance(modules[name], nn.ModuleList | nn.ModuleDict):
            waiting += [f"{name}.{child}" for child, _ in modules[name].named_children()]
        else:
            found.add(name)
    return frozenset(found)


@collecting_once()
def sketch(model: nn.Module, example: Any, loss_fn: Any, device: torch.device) -> Graph:
    """The forward graph of a plain model, to plan from. It is never run."""

    def forward(model: nn.Module, batch: Any) -> Any:
        if loss_fn is not None:
            return loss_fn(model, batch)
        return call_on_inputs(model, batch)

    def record(batch: Any, real: bool = False) -> Graph:
        try:
            return capture(model, forward, batch, device, roots=[loss_fn], real=real).graph
        except RuntimeError as error:
            if "require grad" not in str(error):
                raise
        # The model differentiates in its forward, as a gradient penalty does.
        forward_with_grad = torch.enable_grad()(forward)
        return capture(model, forward_with_grad, batch, device, roots=[loss_fn], real=real).graph

    example = map_tensors(example, full_of)
    token = native_dropout_allowed.set(True)
    try:
        with contextlib.suppress(CaptureError):
            return record(example)
        with evaluating(model):  # LayerDrop and its like branch only in training
            with contextlib.suppress(CaptureError):
                return record(example)
            weight = next(model.parameters())
            example = (
                example if weight.is_meta else map_tensors(example, lambda t: t.to(weight.device))
            )
            return record(example, real=not weight.is_meta)
    finally:
        native_dropout_allowed.reset(token)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    flags = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(flags[0][1])  # a module may do more in `train` than set its flag
        for module, flag in flags:
            module.training = flag
