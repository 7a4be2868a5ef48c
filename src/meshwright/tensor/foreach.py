"""The foreach and fused ops of optimizers: one kernel over many shards."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import Args, Kwargs, OpOverload, op_name
from meshwright.comm import world
from meshwright.layout.layout import Layout
from meshwright.rules.call import Operand, bind, leaves, written_arguments
from meshwright.tensor import fallback, order
from meshwright.tensor.sharded import (
    ShardedTensor,
    layout_of,
    overwrite,
    plain,
    shard_of,
    wrap,
)
from meshwright.tensor.spec import Spec

_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"


def is_foreach(op: OpOverload) -> bool:
    name = op_name(op)
    return (name.startswith("_foreach_") and name != "_foreach_mm") or name in (*_FUSED, _UNSCALE)


def run_foreach(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run the op once on all shards. Each list's tensors take the layouts of the first list's."""
    name, arguments = op_name(op), bind(op, args, kwargs)
    if name == "_foreach_norm":
        return _norms(args[0], arguments["ord"], arguments["dtype"])
    if name == "_foreach_powsum":
        return [t.abs().pow(arguments["ord"]).sum(dtype=arguments["dtype"]) for t in args[0]]
    if name == "_foreach_max":
        return [tensor.max() for tensor in args[0]]
    if name == _UNSCALE:
        return _unscale(*args)
    first_list, written = args[0], written_arguments(op)
    if name not in _FUSED:  # unlike other ops, these leave it to their kernels
        for key in written:
            torch.autograd.graph.increment_version(arguments[key])
    if (
        kwargs.get("out")
        or not isinstance(first_list, list)
        or not all(isinstance(tensor, ShardedTensor) for tensor in first_list)
    ):
        return fallback.run_replicated(op, args, kwargs)
    layouts = [layout_of(tensor).reduced() for tensor in first_list]
    lists = {
        key: arg
        for key, arg in arguments.items()
        if isinstance(arg, list) and len(arg) == len(first_list)
    }
    if not all(_can_shard_alike(items, layouts, key in written) for key, items in lists.items()):
        return fallback.run_replicated(op, args, kwargs)
    local = {
        key: plain(arg) if isinstance(arg, ShardedTensor) else arg for key, arg in arguments.items()
    }
    for key, items in lists.items():
        local[key] = [_shard(item, layout) for item, layout in zip(items, layouts, strict=True)]
    rank = world.rank()
    own_indices = [index for index, layout in enumerate(layouts) if rank in layout.grid]
    if name in _FUSED:  # these read memory in order, whatever the strides
        _align_strides(local, lists, own_indices)
    chosen = {**local, **{key: [local[key][index] for index in own_indices] for key in lists}}
    if "scalars" in chosen and isinstance(chosen["scalars"], Tensor):
        chosen["scalars"] = chosen["scalars"][own_indices]
    returned = op(**chosen) if own_indices else []
    for key in written:
        for tensor, shard, layout in zip(lists.get(key, ()), local[key], layouts, strict=False):
            if not isinstance(tensor, ShardedTensor):
                continue
            if shard is tensor._local:
                tensor._memory.note_write()
            else:
                overwrite(tensor, shard, layout if tensor.ndim else _scalar_layout(layout))
    if written:
        return None
    results = dict(zip(own_indices, returned, strict=True))
    return [
        _result(tensor, layout, results.get(index))
        for index, (tensor, layout) in enumerate(zip(first_list, layouts, strict=True))
    ]


def _can_shard_alike(items: list[object], layouts: list[Layout], is_written: bool) -> bool:
    """Whether each item is a scalar, or can be sharded like the first list's tensor."""
    for item, layout in zip(items, layouts, strict=True):
        if isinstance(item, ShardedTensor):
            if item._spec.layout.shape not in (layout.shape, ()):
                return False
        elif isinstance(item, Tensor) and item.ndim and (is_written or item.shape != layout.shape):
            return False
    return True


def _norms(tensors: list[Any], degree: float, dtype: torch.dtype | None) -> list[Tensor]:
    """Every tensor's norm from one all-reduce, where they are alike enough."""
    layouts = [layout_of(t) for t in tensors if isinstance(t, ShardedTensor)]
    if (
        len(layouts) < len(tensors)
        or len({(t._spec.layout.grid, t.dtype, t.device) for t in tensors}) > 1
        or not tensors[0].is_floating_point()
        or not 0 < degree < math.inf
        or layouts[0].grid.parent is not None
        or any(layout.is_partial for layout in layouts)
    ):
        return [torch.linalg.vector_norm(tensor, degree, dtype=dtype) for tensor in tensors]
    grid, rank, dtype = layouts[0].grid, world.rank(), dtype or tensors[0].dtype
    shards = [
        tensor._local if layout.is_first_copy(rank) else tensor._local.new_empty(0)
        for tensor, layout in zip(tensors, layouts, strict=True)
    ]
    wide = torch.promote_types(dtype, torch.float32)
    powers = torch.stack(torch.ops.aten._foreach_norm(shards, degree, dtype=wide)).pow_(degree)
    order.require(grid, order.running_tag(), "a list of norms")
    if rank in grid:
        world.group(grid.ranks).all_reduce(powers).wait()
    spec = Spec(Operand(_scalar_layout(layouts[0]), dtype), powers.device)
    norms = powers.pow_(1 / degree).to(dtype).unbind()
    return [wrap(norm if rank in grid else spec.empty_local(), spec) for norm in norms]


def _scalar_layout(layout: Layout) -> Layout:
    return Layout.replicated(layout.grid, ())


def _shard(item: object, layout: Layout) -> object:
    if isinstance(item, ShardedTensor):
        if item._spec.layout is layout and item._memory.watcher is None:
            return item._local
    elif not isinstance(item, Tensor) or not item.ndim:
        return item
    return shard_of(item, layout if item.ndim else _scalar_layout(layout))


def _align_strides(local: Kwargs, lists: Iterable[str], own_indices: list[int]) -> None:
    """Copy each shard whose strides are not its parameter's."""
    others = [local[key] for key in lists if key not in ("self", "state_steps")]
    for index in own_indices:
        parameter = local["self"][index]
        strides = parameter.stride()
        for items in others:
            if (shard := items[index]).stride() != strides and shard.shape == parameter.shape:
                items[index] = torch.empty_like(parameter, dtype=shard.dtype).copy_(shard)


def _result(like: ShardedTensor, layout: Layout, local: Tensor | None) -> Tensor:
    dtype = like.dtype if local is None else local.dtype
    spec = like._spec.fresh(layout, dtype)
    return ShardedTensor(spec.empty_local() if local is None else spec.conforming(local), spec)


def _unscale(grads: list[Tensor], overflowed: Tensor, inverse_scale: Tensor) -> None:
    """GradScaler's check: every rank must see an overflow on any of them."""
    for grad in leaves(Tensor, [grads], {}):
        overflowed.copy_(torch.maximum(overflowed, (~grad.isfinite()).any()))
        grad.mul_(inverse_scale)
