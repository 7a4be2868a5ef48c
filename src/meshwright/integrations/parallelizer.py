"""Parallelizing the models that a trainer or an accelerate loop hands over."""

from __future__ import annotations

import dataclasses
import json
import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from meshwright._torch import Args, Kwargs
from meshwright.autoplan.auto import find_plan
from meshwright.autoplan.cluster import local_cluster
from meshwright.batch import Batch, StepFunction, call_on_inputs
from meshwright.comm import world
from meshwright.errors import CaptureError, MeshwrightError, PlanError
from meshwright.integrations import meta
from meshwright.integrations.head import shard_trl_head
from meshwright.layout.mesh import Grid, Mesh
from meshwright.layout.roles import AxisRole
from meshwright.model.adoption import state_of
from meshwright.placement.arrange import needs_graph
from meshwright.plan.parallelized import Parallel
from meshwright.plan.plan import Plan
from meshwright.quantization.convert import can_quantize, quantized_on_meta
from meshwright.tensor.nested import tensors_of
from meshwright.tensor.spec import world_grid
from meshwright.train.parallelize import parallelize

_PLANNED = ("zero", "sequence", "microbatches", "schedule", "recompute", "offload")
_EXAMPLE_LENGTH = 13
_log = logging.getLogger("meshwright")


class _NoExampleError(Exception):
    pass


class _WaitingModel(NamedTuple):
    """A model whose plan needs an example that no loader can give."""

    optimizers: dict[Optimizer, None]
    modules: set[nn.Module]
    is_trained: bool


class _LoadersFeed:
    """Calls a model on a loader's batch, which may not be its input."""

    has_failed = False

    def __call__(self, model: nn.Module, batch: Batch) -> object:
        self.has_failed = True
        output = call_on_inputs(model, batch)
        self.has_failed = False
        return output


def check_mesh_and_plan(mesh: object, plan: object) -> None:
    for name, given, kind in (("mesh", mesh, Mesh), ("plan", plan, Plan)):
        if not isinstance(given, kind | None):
            raise MeshwrightError(
                f"{name} must be a {kind.__name__} or None, not {type(given).__name__}"
            )


class Parallelizer:
    """Holds a trainer's mesh and plan, and parallelizes each model that it is given."""

    def __init__(self, mesh: Mesh | None, plan: Plan | None) -> None:
        check_mesh_and_plan(mesh, plan)
        size = world.world_size()
        self.has_mesh = mesh is not None or size == 1
        self.mesh, self.plan = mesh or Mesh(dp=size), plan or Plan()
        self.device = world.local_device(self.mesh.device)
        self.precision: str | None = None
        self.dp_size = self.grid.ways(AxisRole.SAMPLES)
        """The global batch is this many times a device's. With no mesh, it is the world size."""
        self.named_source: meta.WeightSource | None = None
        """The files of a model that TRL has been told to leave on the meta device."""
        self._first_class: type | None = None
        self._waiting: dict[nn.Module, _WaitingModel] = {}
        if self.grid.ranks != world_grid().ranks:
            raise PlanError(f"a trainer runs on all ranks, in order: drop ranks= from {mesh}")

    @property
    def grid(self) -> Grid:
        return Grid.of(self.mesh, world.world_size())

    def use_precision(self, precision: str | None) -> None:
        autocast = "bf16" if self.plan.precision == "fp8" else self.plan.precision
        if precision and autocast not in (None, precision):
            raise PlanError(
                f"the plan's precision is {self.plan.precision}, but the trainer's is {precision}: "
                "set only one"
            )
        self.precision = precision

    def parallelize_model(
        self,
        model: nn.Module,
        optimizers: list[Optimizer],
        example: Callable[[], Batch],
        is_trained: bool = True,
    ) -> None:
        shard_trl_head(model)
        if state := state_of(model):
            return self._adopt_mesh_of(model, state)
        if waiting := self._waiting.get(model):
            waiting.optimizers.update(dict.fromkeys(optimizers))
            return
        feed = _LoadersFeed()
        try:
            self._parallelize(model, optimizers, example, feed, is_trained)
        except Exception as error:
            if not (feed.has_failed or isinstance(error, _NoExampleError)):
                raise
            _log.debug("the plan waits for the model's first call", exc_info=True)
            self._waiting[model] = _WaitingModel(
                dict.fromkeys(optimizers), set(model.modules()), is_trained
            )

    def before_call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """If a model's plan is waiting for its first call, make it from this one."""
        model = next((m for m, each in self._waiting.items() if module in each.modules), None)
        if model is None:
            return
        optimizers, _, is_trained = self._waiting.pop(model)
        example, feed = lambda: (args, kwargs), partial(_repeat, module)
        with torch.inference_mode(False), torch.enable_grad():
            self._parallelize(model, list(optimizers), example, feed, is_trained)

    def _parallelize(
        self,
        model: nn.Module,
        optimizers: list[Optimizer],
        example: Callable[[], Batch],
        feed: StepFunction,
        is_trained: bool,
    ) -> None:
        """`feed(model, batch)` calls the model on an example."""
        source = meta.source_of(model, self.named_source)
        if not self.has_mesh:
            self._ask_planner(model, optimizers, self._example(model, example), feed)
        plan, batch = self._plan_for(model), None
        if not is_trained and not can_quantize(model):  # a reward model need not be frozen
            plan = dataclasses.replace(plan, quantize=None)
        is_required = needs_graph(self.grid, plan)
        if is_required or self.grid.ways(AxisRole.SAMPLES) != world.world_size():
            batch = self._example(model, example, is_required)
        parallelize(model, optimizers or None, self.mesh, plan, example=batch, loss_fn=feed)
        if state := state_of(model):
            state.loss_fn = None  # it has served only the plan
            state.autocasts_parts = self.precision is None
        if source:
            source.fill(model)

    def _adopt_mesh_of(self, model: nn.Module, state: Parallel) -> None:
        """A model that is parallelized already keeps its mesh and its plan."""
        if self.has_mesh and state.grid != self.grid:
            raise PlanError(f"the model is parallelized on {state.grid}, not on {self.mesh}")
        if self._first_class is None:
            same = dataclasses.replace(state.plan, precision=self.plan.precision)
            if self.plan not in (Plan(), same):
                raise PlanError(f"the model is parallelized already, with {state.plan}")
            axes: dict[str, Any] = dict(zip(state.grid.names, state.grid.sizes))
            self._first_class = type(model)
            self._choose(Mesh(**axes, device=self.mesh.device), state.plan)

    def _plan_for(self, model: nn.Module) -> Plan:
        plan, self._first_class = self.plan, self._first_class or type(model)
        if type(model) is not self._first_class and not isinstance(plan.tensor, str):
            plan = dataclasses.replace(plan, tensor="auto")  # its modules have other names
        return dataclasses.replace(plan, precision=self._precision_for(model))

    def _precision_for(self, model: nn.Module) -> str | None:
        """Half-precision weights have no master copy, so they get only accelerate's autocast."""
        is_fp32 = all(p.dtype == torch.float32 for p in model.parameters() if p.requires_grad)
        if self.plan.precision:
            return self.plan.precision
        return self.precision if is_fp32 or self.precision == "fp16" else None

    def _example(
        self, model: nn.Module, example: Callable[[], Batch], is_required: bool = True
    ) -> Batch:
        batch = example()
        if batch is None and getattr(model, "main_input_name", None) == "input_ids":
            tokens = torch.zeros(world.world_size() + 1, _EXAMPLE_LENGTH, dtype=torch.long)
            batch = {"input_ids": tokens}
            if getattr(model.config, "is_encoder_decoder", False):
                batch["decoder_input_ids"] = tokens
        if batch is None and is_required:
            raise _NoExampleError
        return batch

    def _ask_planner(
        self, model: nn.Module, optimizers: list[Optimizer], batch: Batch, feed: StepFunction
    ) -> None:
        """Have the planner choose the mesh, and whatever the given plan leaves at its default."""
        given = {k: v for k, v in vars(self.plan).items() if v != getattr(Plan(), k)}
        fixed = {name: given[name] for name in _PLANNED if name in given}
        cluster, precision = local_cluster(world.world_size()), self._precision_for(model)
        optimizer = optimizers[0] if len(optimizers) == 1 else None
        loss = partial(_stand_in_loss, feed)
        try:
            with quantized_on_meta(model, self.plan.quantize if can_quantize(model) else None):
                planned = find_plan(model, batch, cluster, loss, optimizer, precision, fixed)
        except CaptureError as error:
            raise PlanError(f"the planner cannot choose, so give a mesh: {error}") from error
        own = [json.dumps(planned.choice.mesh.axes), planned.plan.to_json()]
        axes, text = world.group(world_grid().ranks).all_gather_json(own)[0]
        plan = dataclasses.replace(Plan.from_json(text), **given)
        plan = dataclasses.replace(plan, precision=self.plan.precision)  # chosen for each model
        self._choose(Mesh(**json.loads(axes)), plan)
        if world.rank() == 0:
            warnings.warn(f"the planner chose {self.mesh} with {plan}", stacklevel=2)

    def _choose(self, mesh: Mesh, plan: Plan) -> None:
        self.mesh, self.plan, self.has_mesh = mesh, plan, True


def _repeat(module: nn.Module, model: nn.Module, inputs: Any) -> object:
    args, kwargs = inputs
    return module(*args, **kwargs)


def _stand_in_loss(feed: StepFunction, model: nn.Module, batch: Batch) -> torch.Tensor:
    """A loss for the planner, from the model's output. The real one is inside the trainer."""
    output = tensors_of(feed(model, batch))[0]
    return output.float().logsumexp(-1).sum() if output.ndim else output
