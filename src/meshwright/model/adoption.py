"""Parameters that `parallelize` did not see: added to the model since, or only in the optimizer."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping

from torch import Tensor, nn

from meshwright._torch import own_modules, own_tensors
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid
from meshwright.model import agreement
from meshwright.model.buffers import share_buffers
from meshwright.model.parameters import (
    check_swappable,
    held_elsewhere,
    outside_parameters,
    shard_parameters,
)
from meshwright.plan.optimizers import OptimizerLike, groups_of
from meshwright.plan.parallelized import ATTRIBUTE, Parallel, parallel_state
from meshwright.tensor import outside
from meshwright.tensor.sharded import ShardedTensor

KNOWN = "_meshwright_tag"
"""The attribute of a module that has been adopted. Its value identifies it on every rank."""


def state_of(model: nn.Module) -> Parallel | None:
    """The state of a parallelized model, or of a wrapper around one, such as a PeftModel."""
    if state := parallel_state(model):
        return state
    found = [(name, state) for name, m in model.named_modules() if (state := parallel_state(m))]
    if not found or not all(name.startswith(f"{found[0][0]}.") for name, _ in found[1:]):
        return None
    # The wrapper gets a copy of the state, with module names that start from it.
    prefix, state = found[0]

    def inside(name: str) -> str:
        return f"{prefix}.{name}" if name else prefix

    plan, points = state.plan, [(inside(name), at) for name, at in state.stages.points]
    styles = plan.tensor
    if not isinstance(styles, str):
        styles = {inside(name): style for name, style in styles.items()}
    state = dataclasses.replace(
        state,
        plan=dataclasses.replace(plan, tensor=styles, recompute=[*map(inside, plan.recompute)]),
        stages=dataclasses.replace(state.stages, points=points),
    )
    setattr(model, ATTRIBUTE, state)
    state.hooks.root = weakref.ref(model)
    return state


def adopt(
    model: nn.Module, optimizer: OptimizerLike | None, state: Parallel, static: bool = False
) -> None:
    """Turn new parameters into sharded tensors with rank 0's values, replicated on one stage.

    A parameter that an autograd graph refers to cannot change its class. Eager mode leaves it
    plain, and a `static` step refuses it.
    """
    if not _has_anything_new(model, optimizer, static):
        return
    modules = {name: m for name, m in model.named_modules() if KNOWN not in vars(m)}
    has_parameters = any(_is_new(p, static) for p in _all_parameters(model, optimizer).values())
    has_buffers = any(own_tensors(module)[1] for module in modules.values())
    if has_parameters or has_buffers:
        agreement.check_all_adopt(state.grid)
        agreement.follow_first_order(model, optimizer, state.grid)
        _shard_new_tensors(model, optimizer, state, static)
    for name, module in modules.items():
        state.hooks.install(name, module)


def _shard_new_tensors(
    model: nn.Module, optimizer: OptimizerLike | None, state: Parallel, static: bool
) -> None:
    grid = state.grid
    modules = {name: m for name, m in model.named_modules() if KNOWN not in vars(m)}
    buffers = dict(b for name, m in modules.items() for b in m.named_buffers(name, recurse=False))
    new = {name: p for name, p in _all_parameters(model, optimizer).items() if _is_new(p, static)}
    agreement.check_new_tensors(new | buffers, grid)
    if static:
        check_swappable(model, new, grid)
    else:
        for name in held_elsewhere(new, grid):
            outside.equalize(new.pop(name), grid, was_used=True)
    layouts = {
        name: Layout.replicated(_stage(model, name, grid), p.shape) for name, p in new.items()
    }
    shard_parameters(new, buffers, optimizer, layouts, grid, state.device)
    share_buffers(modules.values(), grid, state.device)


def _all_parameters(model: nn.Module, optimizer: OptimizerLike | None) -> Mapping[str, Tensor]:
    return dict(model.named_parameters()) | outside_parameters(model, optimizer)


def _is_new(parameter: Tensor | None, static: bool) -> bool:
    if parameter is None or isinstance(parameter, ShardedTensor):
        return False
    is_trainable = parameter.is_leaf and parameter.requires_grad
    if not (isinstance(parameter, nn.Parameter) or is_trainable):
        return False  # functional_call has put another value in a parameter's place
    return static or not outside.is_pinned(parameter)


def _has_anything_new(model: nn.Module, optimizer: OptimizerLike | None, static: bool) -> bool:
    """This runs on every step, so it walks the modules itself: `model.parameters()` is slow."""
    waiting, seen = [model], {model}
    for module in waiting:
        if KNOWN not in module.__dict__:
            return True
        for parameter in own_tensors(module)[0].values():
            if not isinstance(parameter, ShardedTensor) and _is_new(parameter, static):
                return True
        for child in own_modules(module):
            if child is not None and child not in seen:
                seen.add(child)
                waiting.append(child)
    return any(
        not isinstance(parameter, ShardedTensor) and _is_new(parameter, static)
        for group in groups_of(optimizer)
        for parameter in group["params"]
    )


def _stage(model: nn.Module, name: str, grid: Grid) -> Grid:
    """Choose the stage of a new parameter: the first among those of its nearest neighbours.

    It must be the first, since a weight is only ever sent to later stages.
    """
    if grid.stage(0).parent is None:  # there is no pipeline
        return grid.stage(0)
    modules = dict(model.named_modules())
    while name:
        name = name.rpartition(".")[0]
        if name not in modules:
            continue
        stages = [
            parameter._spec.layout.grid
            for parameter in modules[name].parameters()
            if isinstance(parameter, ShardedTensor) and parameter._spec.layout.grid.parent == grid
        ]
        if stages:
            return min(stages, key=lambda stage: grid.ranks.index(stage.ranks[0]))
    return grid.stage(0)
