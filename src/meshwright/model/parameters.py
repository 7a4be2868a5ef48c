"""Turning a model's parameters into sharded ones, under an optimizer that already holds them."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.comm import world
from meshwright.errors import MeshwrightError, PlanError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid
from meshwright.model.agreement import check_same_sharing
from meshwright.model.offload import offload_parameter
from meshwright.model.precision import move_step_counts
from meshwright.model.sharing import are_same_view, from_first_rank, is_owned_on, sharing_groups
from meshwright.plan.optimizers import OptimizerLike, groups_of, members_of
from meshwright.rules.call import Operand
from meshwright.tensor.gradient_layout import GradientLayout
from meshwright.tensor.memory import Memory, Unfilled
from meshwright.tensor.order import tag_for
from meshwright.tensor.sharded import ShardedTensor, plain
from meshwright.tensor.spec import Spec
from meshwright.tensor.strides import is_dense

_HARMLESS_OVERRIDES = {
    *vars(type("Empty", (), {})),
    *("__new__", "__init__", "__repr__", "__deepcopy__", "__reduce_ex__"),
    *("__annotations__", "__firstlineno__", "__static_attributes__"),
}


def outside_parameters(model: nn.Module, optimizer: OptimizerLike | None) -> dict[str, Tensor]:
    """The optimizer's parameters that are not the model's, named by their position in it."""
    own = set(model.parameters())
    return {
        f"parameter {index} of the optimizer's group {number}": parameter
        for number, group in enumerate(groups_of(optimizer))
        for index, parameter in enumerate(group["params"])
        if parameter not in own
    }


def _referenced(parameters: Mapping[str, Tensor]) -> list[str]:
    """The parameters that `swap_tensors` would refuse, since something else refers to them."""
    return [n for n, p in parameters.items() if _torch.is_referred_to(p) or weakref.getweakrefs(p)]


def held_elsewhere(parameters: Mapping[str, Tensor], grid: Grid) -> dict[str, int]:
    """The parameters that cannot be swapped, each with a rank on which something refers to it."""
    if _referenced(parameters):
        gc.collect()
    reports = world.group(grid.ranks).all_gather_json(_referenced(parameters))
    holders: dict[str, int] = {}
    for rank, names in zip(grid.ranks, reports, strict=True):
        holders |= {name: rank for name in names if name not in holders}
    return holders


def check_swappable(model: nn.Module, parameters: Mapping[str, Tensor], grid: Grid) -> None:
    if _referenced(parameters):
        _detach_attributes(model)
    for name, rank in held_elsewhere(parameters, grid).items():
        scripts = (m for m in model.modules() if isinstance(m, torch.jit.ScriptModule))
        if any(parameters[name] is own for script in scripts for own in script.parameters()):
            raise MeshwrightError(
                f"{name} belongs to a TorchScript module, whose weights cannot be sharded: use "
                "the module as it was before torch.jit.script"
            )
        raise MeshwrightError(
            f"on rank {rank}, an autograd graph, a view or a weak reference still refers to "
            f"{name}: delete earlier outputs and losses before parallelize or a static step"
        )


def _detach_attributes(model: nn.Module) -> None:
    """Drop the graphs behind the weights that pruning and the older weight_norm cache."""
    for module in model.modules():
        for key, value in vars(module).items():
            if isinstance(value, Tensor) and value.grad_fn is not None:
                vars(module)[key] = value.detach().clone()


def shard_parameters(
    parameters: Mapping[str, Tensor],
    others: Mapping[str, Tensor],
    optimizer: OptimizerLike | None,
    layouts: Mapping[str, Layout],
    grid: Grid,
    device: torch.device,
    offloaded: Sequence[str] = (),
) -> None:
    """Turn each parameter, and its optimizer state, into a sharded tensor with rank 0's values.

    `others` are tensors that stay plain. Tensors that share memory still do afterwards.
    """
    layouts, aliases, in_place = _keep_sharing(parameters, others, layouts, grid, device)
    initial_sums = {
        parameter: member.defaults.get("initial_accumulator_value", 0.0)
        for member in members_of(optimizer)
        for parameter in member.state
    }
    for name, parameter in parameters.items():
        layout = layouts[name]
        state = optimizer.state.get(parameter, {}) if optimizer else {}
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and key != "step":
                state[key] = _sharded(value, layout, grid, device)
                if value.is_meta:  # Adagrad's sums, made along with the optimizer
                    sums = state[key]._local.fill_(initial_sums[parameter])
                    state[key] = ShardedTensor(sums, state[key]._spec)
            elif isinstance(value, Tensor) and value.is_meta:
                state[key] = torch.zeros_like(value, device=device)
        if name in aliases:
            original = parameters[aliases[name]]
            assert isinstance(original, ShardedTensor)
            sharded = ShardedTensor(original._local, original._spec, original._memory)
        elif name in in_place or _can_keep_memory(parameter, layout, device):
            sharded = _wrap_in_place(parameter, layout, grid)
        else:
            sharded = _sharded(parameter, layout, grid, device, name)
        sharded._overlaps = name in in_place
        sharded._tag = tag_for(name)
        _swap(parameter, sharded, grid)
        if offloaded:  # at once, since the device may have no room for all of them
            offload_parameter(parameter, offloaded, optimizer)
    if optimizer is not None:
        move_step_counts(optimizer)


def _keep_sharing(
    parameters: Mapping[str, Tensor],
    others: Mapping[str, Tensor],
    planned: Mapping[str, Layout],
    grid: Grid,
    device: torch.device,
) -> tuple[dict[str, Layout], dict[str, str], set[str]]:
    """Change the planned layouts so that tensors which share memory go on sharing it.

    Parameters that are the same view share one shard. Those with any other overlap are replicated.
    Returns the layouts, the original of each alias, and the parameters that must keep their memory.
    """
    layouts, in_place = dict(planned), set()
    aliases: dict[str, str] = {}
    tensors = {**parameters, **others}
    groups = [names for names in sharing_groups(tensors) if names[0] in parameters]
    check_same_sharing(groups, grid)
    for names in groups:
        members = [name for name in names if name in parameters]
        first = min(members, key=lambda name: grid.ranks.index(planned[name].grid.ranks[0]))
        if members == names and are_same_view(tensors[name] for name in names):
            layouts |= dict.fromkeys(names, planned[first])
            aliases |= dict.fromkeys(names[1:], names[0])
            continue
        if members != names and planned[first].grid.parent:
            raise PlanError(
                f"{' and '.join(names)} share memory, but only one pipeline stage holds a "
                "parameter: read the parameter itself, or clone the other tensor"
            )
        if not is_owned_on(tensors[first], device):
            raise PlanError(
                f"{' and '.join(names)} share memory, but it is not this rank's own on {device}: "
                "copy the model there, and then tie them"
            )
        layouts |= {n: Layout.replicated(planned[first].grid, tensors[n].shape) for n in members}
        in_place |= set(members)
    return layouts, aliases, in_place


def _can_keep_memory(parameter: Tensor, layout: Layout, device: torch.device) -> bool:
    """A replicated weight keeps its memory, so that the user's references to that stay valid."""
    return (
        layout.is_replicated
        and type(parameter) is nn.Parameter
        and is_owned_on(parameter, device)
        and is_dense(parameter)
        and parameter.untyped_storage().nbytes() == parameter.nbytes
        and not parameter.is_inference()
    )


def _wrap_in_place(parameter: Tensor, layout: Layout, grid: Grid) -> ShardedTensor:
    local = parameter.data
    spec = Spec(Operand(layout, local.dtype, is_weight=True), local.device, local.stride())
    first = from_first_rank(local, layout, grid)
    if world.rank() not in layout.grid:
        return ShardedTensor(spec.empty_local(), spec)
    return ShardedTensor(local if _torch.shares_memory(first, local) else local.copy_(first), spec)


def _sharded(
    tensor: Tensor, layout: Layout, grid: Grid, device: torch.device, name: str = ""
) -> ShardedTensor:
    spec = Spec(Operand(layout, tensor.dtype, is_weight=True), device, tensor.stride())
    if tensor.is_meta:
        unfilled = Unfilled(name, _torch.write_count(tensor))
        return ShardedTensor(spec.empty_local(), spec, Memory(unfilled))
    if isinstance(tensor, ShardedTensor):  # a plain parameter's gradient, or state made from it
        tensor = plain(tensor)
    shard = from_first_rank(tensor.to(device), layout, grid)
    if _torch.shares_memory(shard, tensor) or shard.untyped_storage().nbytes() > shard.nbytes:
        shard = spec.empty_local().copy_(shard)
    return ShardedTensor(spec.conforming(shard), spec)


@cache
def _sharded_class(kind: type[Tensor]) -> type[ShardedTensor]:
    """The class for a sharded parameter that was of class `kind`.

    A user may mark parameters by a subclass, as for a penalty. It is kept unless it changes ops.
    """
    own = [each for each in kind.__mro__ if each not in nn.Parameter.__mro__]
    overrides = {name for each in own for name in vars(each) if hasattr(Tensor, name)}
    if not own or not issubclass(kind, nn.Parameter) or overrides - _HARMLESS_OVERRIDES:
        return ShardedTensor
    marked = type(kind.__name__, (ShardedTensor, kind), {"__module__": kind.__module__})
    _torch.allow_foreach(marked)
    return marked


def _swap(parameter: Any, sharded: ShardedTensor, grid: Grid) -> None:
    """Turn `parameter` into `sharded`, keeping the Python object that the optimizer holds.

    `swap_tensors` loses hooks, attributes and the gradient, so they are put back.
    """
    (before, after), attributes = _torch.gradient_hooks(parameter), dict(vars(parameter))
    gradient, requires_grad, parameter.grad = parameter.grad, parameter.requires_grad, None
    grad_dtype = parameter.grad_dtype
    can_learn = parameter.is_floating_point() or parameter.is_complex()
    sharded._is_param = True
    sharded.__class__ = _sharded_class(parameter.__class__)
    torch.utils.swap_tensors(parameter, sharded)
    _torch.forget_gradient_hooks(parameter)
    vars(parameter).update(attributes | vars(parameter))
    if can_learn:  # a frozen parameter gets its hooks too, in case it is unfrozen later
        parameter.requires_grad_(True)
        if grad_dtype is not parameter.dtype:  # once it is set, it no longer follows the dtype
            parameter.grad_dtype = grad_dtype
        for hook in before:
            if not isinstance(hook, GradientLayout):
                parameter.register_hook(hook)
        for hook in after:
            parameter.register_post_accumulate_grad_hook(hook)
        parameter.requires_grad = requires_grad
    if gradient is not None:
        parameter.grad = _sharded(gradient, parameter._spec.layout, grid, parameter.device)
