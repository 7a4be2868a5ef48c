"""Keeping views consistent with their base where sharing the shards' memory is not enough."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from meshwright._torch import Args, Kwargs, OpOverload
from meshwright.comm import world
from meshwright.comm.reshard import Mover, reshard_local
from meshwright.errors import InexactError
from meshwright.layout.layout import Layout
from meshwright.layout.placement import REPLICATE, Partial
from meshwright.layout.reshard import plan_reshard
from meshwright.tensor import order
from meshwright.tensor.memory import Memory, ViewOp, Watcher, replay
from meshwright.tensor.sharded import (
    ShardedTensor,
    copy_of,
    overwrite,
    shard_of,
    wrap,
)
from meshwright.tensor.strides import without_repeats


def _version(tensor: ShardedTensor) -> int:
    """A count that rises whenever the values change, also through a resharded view's base."""
    watcher = tensor._memory.watcher
    return _version(watcher.base) if isinstance(watcher, ReshardedView) else tensor._memory.writes


class ReshardedView(Watcher):
    """A view that needed a reshard is a copy. This refreshes it, and writes back to its base."""

    __slots__ = ("base", "base_version", "layout", "local", "view_op")

    def __init__(self, base: ShardedTensor, view: ShardedTensor, view_op: ViewOp) -> None:
        self.base = ShardedTensor(base._local, base._spec, base._memory)
        self.view_op, self.base_version = view_op, _version(base)
        self.local, self.layout = view._local, view._spec.layout

    def read(self, tensor: ShardedTensor, for_activation: bool = False) -> ShardedTensor:
        if self.base_version != _version(self.base):
            fresh = shard_of(replay(self.view_op, self.base), self.layout)
            with torch.inference_mode():  # the copy may have been made in that mode
                without_repeats(self.local, self.local).copy_(without_repeats(fresh, self.local))
            self.base_version = _version(self.base)
        return tensor

    def peek(self, tensor: ShardedTensor) -> None:
        if self.base_version != _version(self.base):
            raise InexactError(
                "this view had to be resharded and its base has changed since. local() cannot "
                "communicate to follow it: take the view again"
            )

    def written(self) -> None:
        grid = self.base._spec.layout.grid.parent or self.base._spec.layout.grid
        order.require(grid, 0, "a write through a view")
        values = reshard_local(self.local, self.layout, Layout.replicated(grid, self.layout.shape))
        compact: Any = without_repeats(self.base, self.base)
        replicated = Layout.replicated(grid, compact.shape)
        base = copy_of(compact, replicated)._local
        if world.rank() in grid:
            target = replay(self.view_op, base.expand(self.base.shape))
            distinct = without_repeats(target, target)
            if compact is not self.base and distinct is not target:
                raise InexactError(
                    "cannot write through a resharded view of an expanded tensor: clone() it first"
                )
            distinct.copy_(without_repeats(values, target))
        overwrite(compact, base, replicated)
        self.base_version = _version(self.base)


def tied_to_base(views: Any, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Tie the results of a view op, made from a copy, to the op's first argument."""

    def tied(index: int | None, view: ShardedTensor) -> ShardedTensor:
        watcher = ReshardedView(args[0], view, (op, tuple(args[1:]), kwargs, index))
        return _watched_view(watcher, view, args[0])

    if isinstance(views, list | tuple):
        return [tied(index, view) for index, view in enumerate(views)]
    return tied(None, views)


def _watched_view(
    watcher: ReshardedView, copy: ShardedTensor, base: ShardedTensor
) -> ShardedTensor:
    with torch.inference_mode(base.is_inference()):  # autograd ties a view to its base's version
        return wrap(copy._local, copy._spec, Memory(watcher))


class _ConjOrNegView(ReshardedView):
    """Conjugating or negating undoes itself, so the same op writes back."""

    __slots__ = ("view",)

    view: ShardedTensor

    def written(self) -> None:
        self.base.copy_(replay(self.view_op, self.view))
        self.base_version = _version(self.base)


def flipped(op: OpOverload, args: Args, kwargs: Kwargs) -> ShardedTensor:
    """Run `_conj` or `_neg_view` as a copy: kernels below dispatch ignore the flags they set."""
    aten = torch.ops.aten
    physical = aten._conj_physical.default if op is aten._conj.default else aten.neg.default
    view = physical(args[0])
    watcher = _ConjOrNegView(args[0], view, (physical, (), {}, None))
    watcher.view = view
    return _watched_view(watcher, view, args[0])


class ReducedInPlace(Watcher):
    """Memory that was all-reduced in place. Each view updates its layout when next used."""

    __slots__ = ("axes",)

    def __init__(self, axes: list[str]) -> None:
        self.axes = axes

    def peek(self, tensor: ShardedTensor) -> None:
        layout = tensor._spec.layout
        if layout.is_partial:
            for axis in self.axes:
                layout = layout.placing(axis, REPLICATE)
            tensor._spec = tensor._spec.relaid(layout)


@lru_cache(maxsize=1024)
def _reducers(
    source: Layout, dtype: torch.dtype, device: torch.device, terms: torch.dtype
) -> list[Mover]:
    steps = plan_reshard(source, source.reduced())
    return [Mover([s], world.rank(), dtype, device, in_place=True, terms=terms) for s in steps]


def reduce_in_place(tensor: ShardedTensor, axes: list[str]) -> None:
    """All-reduce a partial result once, for all of its views and all of their users."""
    memory, layout, shard = tensor._memory, tensor._spec.layout, tensor._memory.partial_shard
    assert shard is not None
    order.before_reshard(tensor, layout, layout.reduced())
    # The move is the same whatever the shape, so it is planned on the flat memory.
    flat = shard.as_strided([shard.numel()], [1])
    placements = [
        p if isinstance(p, Partial) and name in axes else REPLICATE
        for name, p in zip(layout.grid.names, layout.placements, strict=True)
    ]
    source = Layout(layout.grid, flat.shape, placements)
    for mover in _reducers(source, flat.dtype, flat.device, tensor._spec.terms):
        (reduced,) = mover.start([flat])()
        if reduced is not flat and world.rank() in layout.grid:
            flat.copy_(reduced)
    earlier = memory.watcher.axes if isinstance(memory.watcher, ReducedInPlace) else []
    memory.watcher = ReducedInPlace([*earlier, *axes])
