"""`parallelize`: plan, shard the parameters, hook the modules."""

from __future__ import annotations

import warnings
from typing import TypeVar

import torch
from torch import nn

from meshwright import _torch
from meshwright._torch import without_weak_weights
from meshwright.batch import Batch
from meshwright.capture.autocast import autocast_grouped_matmuls
from meshwright.comm import world
from meshwright.compiler.spmd.sequence import sequence_dims
from meshwright.eager.calls import CallHooks
from meshwright.eager.hooks import install_stage_hooks
from meshwright.eager.recompute import recompute_eagerly
from meshwright.eager.styles import check_styles, install_styles
from meshwright.eager.zero import gatherers_for
from meshwright.errors import CaptureError, MeshwrightError, PlanError
from meshwright.generation.install import install_generate
from meshwright.ir.garbage import collecting_once
from meshwright.ir.graph import Graph, Source
from meshwright.layout.mesh import Grid, Mesh
from meshwright.layout.roles import AxisRole
from meshwright.model import agreement, precision
from meshwright.model.buffers import share_buffers
from meshwright.model.inputs import takes_local_inputs
from meshwright.model.offload import offload_model
from meshwright.model.parameters import (
    check_swappable,
    outside_parameters,
    shard_parameters,
)
from meshwright.placement.arrange import arrange, needs_graph, recomputed_ops
from meshwright.placement.fp8 import NO_FP8, fp8_modules, multiply_in_fp8
from meshwright.plan.optimizers import JointOptimizer, OptimizerLike, Optimizers, joined, members_of
from meshwright.plan.parallelized import (
    ATTRIBUTE,
    LossFn,
    LossScale,
    Parallel,
    is_parallelized,
)
from meshwright.plan.plan import Plan
from meshwright.quantization.convert import quantizing
from meshwright.runtime.consensus import first_ranks_graph
from meshwright.target import target_of
from meshwright.tensor import order, outside
from meshwright.tensor.sharded import ShardedTensor
from meshwright.trace.planning import trace_forward
from meshwright.train.stock_trainers import refuse_stock_trainers

Model = TypeVar("Model", bound=nn.Module)
UserOptimizers = TypeVar("UserOptimizers", bound=Optimizers)


@_torch.unprofiled()
def parallelize(
    model: Model,
    optimizer: UserOptimizers,
    mesh: Mesh,
    plan: Plan | None = None,
    *,
    example: Batch = None,
    loss_fn: LossFn | None = None,
) -> tuple[Model, UserOptimizers]:
    """Shard a model and its optimizer over a mesh, in place. All ranks call it.

    All ranks get rank 0's weights. Parameters' names, tied weights, hooks, the optimizer's groups
    and state, and LR schedulers keep working. Any refusal comes before the model changes.

    Args:
        model: Any module. One on the meta device is filled afterwards, with `load`.
        optimizer: An optimizer of its parameters, a list of them, or None.
        mesh: The ranks and their axes.
        plan: How to use the mesh. The default is `Plan()`.
        example: A batch, from which an automatic plan finds the heads, layers and experts. It is
            needed where `tp`, `pp` or `ep` exceeds 1.
        loss_fn: As for `TrainStep`, whose default it becomes.

    Returns:
        The same model and optimizer.
    """
    plan = Plan() if plan is None else plan
    joint = joined(optimizer)
    _check_arguments(model, joint, mesh, plan)
    grid, device = Grid.of(mesh, world.world_size()), world.local_device(mesh.device)
    grid = grid.sharing(plan.shares)
    if world.rank() not in grid:
        raise PlanError(
            f"rank {world.rank()} is not part of {grid}: only its ranks may parallelize"
        )
    order.set_check(None)
    agreement.follow_first_order(model, joint, grid)
    agreement.check_setup(model, joint, grid, plan)
    if device.type == "cuda":  # two stages may exchange before the others first communicate
        world.group(grid.ranks).connect(device)
    if target_of(device).autocasts_grouped_matmuls:
        autocast_grouped_matmuls(device.type)
    dp_size = grid.ways(AxisRole.SAMPLES)
    is_data_parallel = len(grid.ranks) == dp_size and not needs_graph(grid, plan)
    # An example of each rank's own chunks does not fit the plain model.
    has_local_inputs = takes_local_inputs(plan) and not needs_graph(grid, plan)

    def trace_example() -> Graph | None:
        if example is None or is_data_parallel or has_local_inputs:
            return None
        try:
            return first_ranks_graph(trace_forward(model, example, loss_fn, device), grid, device)
        except CaptureError:
            if needs_graph(grid, plan):
                raise
            return None

    with quantizing(model, joint, plan.quantize, device):
        in_fp8 = _fp8_modules(model, grid, device) if plan.precision == "fp8" else []
        with collecting_once():
            graph = trace_example()
            arrangement = arrange(model, grid, plan, graph, example, target_of(device))
        agreement.check_layouts(arrangement.layouts, grid)
        if not isinstance(plan.tensor, str):
            check_styles(model, arrangement.styles, grid, trace_example)
        parameters = dict(model.named_parameters())
        with without_weak_weights(model):
            check_swappable(model, parameters, grid)
    with without_weak_weights(model):
        plain = _plain_tensors(model)
        shard_parameters(parameters, plain, joint, arrangement.layouts, grid, device, plan.offload)
    offload_model(model, plan, joint)
    share_buffers(model.modules(), grid, device)
    for parameter in outside_parameters(model, joint).values():
        if not isinstance(parameter, ShardedTensor) and not parameter.is_meta:
            outside.equalize(parameter, grid)
    state = Parallel(grid, device, plan, arrangement.stages, loss_fn=loss_fn)
    if grid.ways(AxisRole.SEQUENCE) > 1:
        state.sequence_dims = _sequence_dims_by_kind(graph)
    if plan.precision == "fp16":
        state.loss_scale = LossScale(*precision.initial_scale(device))
    setattr(model, ATTRIBUTE, state)
    install_styles(model, arrangement.styles, grid)
    for module in in_fp8:
        multiply_in_fp8(module)
    recompute_eagerly(model, {name for name, _ in recomputed_ops(model, plan)})
    state.hooks = hooks = CallHooks(model, state, gatherers_for(model, plan, grid))
    for name, module in model.named_modules():
        state.hooks.install(name, module)
    install_stage_hooks(model, state)
    install_generate(model, hooks)
    refuse_stock_trainers(model)
    return model, optimizer


def _fp8_modules(model: nn.Module, grid: Grid, device: torch.device) -> list[nn.Module]:
    """All ranks refuse if one of their GPUs has no FP8."""
    target = target_of(device)
    if None in world.group(grid.ranks).all_gather_json(target.smallest_fp8_weight):
        raise PlanError(NO_FP8)
    if not (modules := fp8_modules(model, target)):
        warnings.warn(
            'precision="fp8" is the same as "bf16" for this model: no linear layer in a ModuleList '
            f"or Sequential has sizes of at least {target.smallest_fp8_weight} that 16 divides",
            stacklevel=3,
        )
    return modules


def _sequence_dims_by_kind(graph: Graph | None) -> dict[tuple[int, bool], int]:
    """Find the sequence dim of each kind of batch tensor: (number of dims, holds floats).

    Kinds are used because an eager call may get other arguments than the example's. A wrong guess
    costs only speed, since sharding any dim gives the right result.
    """
    if graph is None:
        return {(2, False): 1, (3, True): 1}  # token ids, and embeddings
    found = [(graph.inputs[Source.BATCH, at], dim) for at, dim in sequence_dims(graph).items()]
    return {(len(value.shape), value.dtype.is_floating_point): dim for value, dim in found}


def _plain_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's buffers, and the tensors that its modules keep as attributes."""
    attributes = {
        f"{name}.{key}".lstrip("."): value
        for name, module in model.named_modules()
        for key, value in vars(module).items()
        if type(value) is torch.Tensor and not value.requires_grad
    }
    return dict(model.named_buffers()) | attributes


def _check_arguments(
    model: nn.Module, optimizer: OptimizerLike | None, mesh: Mesh, plan: Plan
) -> None:
    expected = {
        "model": (model, nn.Module, "an nn.Module"),
        "optimizer": (
            optimizer,
            torch.optim.Optimizer | JointOptimizer | None,
            "a torch optimizer, a list of them or None",
        ),
        "mesh": (mesh, Mesh, "a Mesh"),
        "plan": (plan, Plan, "a Plan"),
    }
    for name, (given, kind, description) in expected.items():
        if not isinstance(given, kind):
            raise MeshwrightError(
                f"parallelize(model, optimizer, mesh, plan): {name} must be {description}, "
                f"not {type(given).__name__}"
            )
    if is_parallelized(model):
        raise MeshwrightError("the model is parallelized already; for another mesh, save and load")
    if any(isinstance(member, torch.optim.SparseAdam) for member in members_of(optimizer)):
        raise PlanError("SparseAdam needs sparse gradients, which cannot be sharded: use Adam")
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise PlanError(
                f"{name} has sparse gradients, which cannot be sharded: set sparse=False"
            )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise PlanError(f"{name} has no shape yet: run the model once before parallelize")
        if plan.precision and parameter.requires_grad and parameter.dtype != torch.float32:
            raise PlanError(
                f"precision={plan.precision!r} keeps fp32 master weights, but {name} is "
                f"{parameter.dtype}: call model.float() first"
            )
