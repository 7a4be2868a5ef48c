"""ZeRO in eager mode: weights are all-gathered in buckets as ops need them, with one prefetched."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from meshwright._torch import in_backward
from meshwright.comm import world
from meshwright.comm.buckets import BUCKET_BYTES, fill_buckets
from meshwright.comm.reshard import Finish, Mover, reshard_local
from meshwright.layout.mesh import Grid
from meshwright.layout.reshard import ReshardStep, plan_reshard
from meshwright.layout.storage import compute_layout
from meshwright.plan.parallelized import DTYPES
from meshwright.plan.plan import Plan
from meshwright.tensor import order
from meshwright.tensor.memory import Memory, Unfilled, ViewOp, Watcher, replay
from meshwright.tensor.sharded import ShardedTensor

_FEWEST_BUCKETS = 8
_gatherer_counts: Counter[Hashable] = Counter()
"""How many gatherers each mesh has had, and how many copies each gatherer. Tags come from it."""


def _gather_steps(parameter: ShardedTensor) -> tuple[ReshardStep, ...]:
    """The all-gathers that a weight needs: one for each axis that ZeRO shards it over."""
    layout = parameter._spec.layout
    return plan_reshard(layout, compute_layout(layout))


def _last_gather_step(parameter: ShardedTensor) -> ReshardStep:
    return _gather_steps(parameter)[-1]


def _bucket_key(parameter: ShardedTensor) -> Hashable:
    axes = [step.axis for step in _gather_steps(parameter)]
    return parameter._spec.layout.grid, parameter.dtype, *axes


def _gathered_bytes(parameter: ShardedTensor) -> int:
    target = _last_gather_step(parameter).target
    return math.prod(target.local_shape(target.grid.ranks[0])) * parameter.element_size()


def gatherers_for(model: nn.Module, plan: Plan, grid: Grid) -> list[Gatherer]:
    """Make gatherers for the matrices that autocast converts, and for the other weights.

    The first kind is gathered in autocast's dtype. If an op then needs one of them in another
    dtype, it gathers that weight alone. Each stored dtype has a gatherer of its own: a layer uses
    them in turns, and ZeRO-3 would drop the one's bucket for the other's.
    """
    dtype = DTYPES.get(plan.precision or "")
    embeddings = {
        module.weight
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
    }
    kinds: dict[tuple[torch.dtype, torch.dtype | None], list[ShardedTensor]] = {}
    for parameter in model.parameters():
        assert isinstance(parameter, ShardedTensor)
        is_converted = parameter.ndim > 1 and parameter not in embeddings
        kinds.setdefault((parameter.dtype, dtype if is_converted else None), []).append(parameter)
    return [Gatherer(members, plan.zero, grid, sent) for (_, sent), members in kinds.items()]


def begin_forward(gatherers: list[Gatherer], grid: Grid, follows_inference: bool) -> None:
    """Free the gathered weights, unless neither this pass nor the last needs gradients.

    Ops tell a gatherer when they write to a weight. A write through `local()` does not, and may
    happen on one rank only, so the ranks first ask each other whether any shard was exposed.
    """
    can_keep = any(gatherer.keeps_all and gatherer.buckets for gatherer in gatherers)
    if can_keep and follows_inference and not torch.is_grad_enabled():
        has_exposed_shard = any(gatherer.has_exposed_shard for gatherer in gatherers)
        if [1] not in world.group(grid.ranks).all_gather_ints([has_exposed_shard]):
            return
    for gatherer in gatherers:
        gatherer.release()


def gathered_shard(weight: ShardedTensor, dtype: torch.dtype) -> Tensor:
    """A weight's shard in its compute layout and in `dtype`, from its gatherer if that has it."""
    watcher, stored = weight._memory.watcher, weight._spec.layout
    if isinstance(watcher, _ZeroWatcher) and watcher.gatherer.dtype_of(watcher.index) in (
        dtype,
        weight.dtype,
    ):
        return watcher.gatherer.gathered(watcher.index, watcher.position)._local.to(dtype)
    return reshard_local(weight._local.to(dtype), stored, compute_layout(stored))


class Gatherer:
    """All-gathers a set of weights.

    ZeRO-1 and ZeRO-2 keep them until the weights change. ZeRO-3 keeps two buckets at a time.
    """

    def __init__(
        self,
        parameters: Sequence[ShardedTensor],
        level: int,
        grid: Grid,
        dtype: torch.dtype | None = None,
        tag: int = 0,
    ) -> None:
        """Weights in fp32 are sent as `dtype`, if given. A copy gets the original's `tag`."""
        self.level, self.keeps_all, self.grid, self.dtype = level, level < 3, grid, dtype
        _gatherer_counts[tag or grid.ranks] += 1
        self.tag = order.tag_for((tag, grid.ranks, _gatherer_counts[tag or grid.ranks]))
        order.gatherers[self.tag] = self
        distinct = {p._memory: p for p in parameters}.values()  # some share their memory
        sharded = [p for p in distinct if p._spec.layout is not compute_layout(p._spec.layout)]
        limit = min(BUCKET_BYTES, sum(map(_gathered_bytes, sharded)) // _FEWEST_BUCKETS)
        self.buckets = fill_buckets(sharded, size=_gathered_bytes, key=_bucket_key, limit=limit)
        self.started: dict[int, Finish] = {}
        self.ready: dict[int, list[ShardedTensor]] = {}
        self.movers: dict[Hashable, list[Mover]] = {}
        self.has_exposed_shard = False
        """Whether `local()` has handed out a shard, which may then be written at any time."""
        for index, members in enumerate(self.buckets):
            for position, parameter in enumerate(members):
                watcher, memory = _ZeroWatcher(self, index, position), parameter._memory
                if isinstance(memory.watcher, Unfilled):
                    memory.watcher.successor = watcher
                else:
                    memory.watcher = watcher

    def __deepcopy__(self, memo: dict[int, Any]) -> Gatherer:
        parameters = copy.deepcopy([p for members in self.buckets for p in members], memo)
        return Gatherer(parameters, self.level, self.grid, self.dtype, self.tag)

    def dtype_of(self, index: int) -> torch.dtype:
        stored = self.buckets[index][0].dtype
        return self.dtype if self.dtype and stored == torch.float32 else stored

    def gathered(self, index: int, position: int) -> ShardedTensor:
        if index not in self.ready and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # what is gathered outlives that mode
                return self.gathered(index, position)
        if index not in self.ready:
            prefetched = index - 1 if in_backward() else index + 1
            if not self.keeps_all:
                self.release(keep=(index, prefetched))
            if check := order.check_over(self.grid):
                check.vote(order.Need.WEIGHTS, self.tag, index)
            else:
                self.serve(index, is_wanted=True)
                exists = 0 <= prefetched < len(self.buckets)
                if exists and prefetched not in self.started | self.ready:
                    self.started[prefetched] = self._start(prefetched)
        return self.ready[index][position]

    def serve(self, index: int, is_wanted: bool) -> None:
        """Gather a bucket. If not `is_wanted`, this rank takes part only for the others' sake."""
        shards = (self.started.pop(index, None) or self._start(index))()
        if is_wanted or self.keeps_all:
            self.ready[index] = []
            for member, local in zip(self.buckets[index], shards, strict=True):
                spec = member._spec.fresh(_last_gather_step(member).target, local.dtype)
                self.ready[index].append(ShardedTensor(spec.conforming(local), spec))

    def _start(self, index: int) -> Finish:
        members = self.buckets[index]
        key = (index, self.dtype_of(index), members[0].device)
        if key not in self.movers:
            steps = zip(*map(_gather_steps, members), strict=True)
            self.movers[key] = [Mover(each, world.rank(), *key[1:]) for each in steps]
        first, *later = self.movers[key]
        finish = first.start([member._local for member in members])

        def finish_all() -> list[Tensor]:
            shards = finish()
            for mover in later:
                shards = mover.start(shards)()
            return shards

        return finish_all

    def release(self, keep: tuple[int, ...] = ()) -> None:
        for index in [index for index in self.started if index not in keep]:
            self.started.pop(index)()
        self.ready = {index: self.ready[index] for index in keep if index in self.ready}


class _ZeroWatcher(Watcher):
    """Hands ops the gathered weight in place of its shard.

    A view of the shard remembers the ops that made it, which are replayed on the gathered weight.
    """

    __slots__ = ("gatherer", "index", "position")

    def __init__(self, gatherer: Gatherer, index: int, position: int) -> None:
        self.gatherer, self.index, self.position = gatherer, index, position

    def read(self, tensor: ShardedTensor, for_activation: bool = False) -> ShardedTensor:
        is_gathered = for_activation and tensor.dtype == self.gatherer.dtype_of(self.index)
        return self.full(tensor) if is_gathered and tensor._memory is self.memory() else tensor

    def peek(self, tensor: ShardedTensor) -> None:
        self.gatherer.has_exposed_shard = True

    def memory(self) -> Memory:
        return self.gatherer.buckets[self.index][self.position]._memory

    def full(self, tensor: ShardedTensor) -> ShardedTensor:
        full: Any = self.gatherer.gathered(self.index, self.position)
        if full.dtype != tensor.dtype:
            full = torch.ops.aten._to_copy.default(full, dtype=tensor.dtype)
        for view_op in getattr(tensor, "_view_ops", ()):
            full = replay(view_op, full)
        return full

    def converted(self, source: ShardedTensor, copy: ShardedTensor) -> None:
        gathered_dtype = self.gatherer.dtype_of(self.index)
        is_gathered = gathered_dtype == copy.dtype or (
            gathered_dtype == source.dtype and source.ndim < 2
        )
        if is_gathered and source._memory is self.memory() and source.is_floating_point():
            copy._view_ops = getattr(source, "_view_ops", ())
            copy._memory.watcher = _CopyWatcher(self)

    def viewed(self, base: ShardedTensor, view: ShardedTensor, view_op: ViewOp) -> None:
        view._view_ops = (*getattr(base, "_view_ops", ()), view_op)

    def written(self) -> None:
        if self.gatherer.ready or self.gatherer.started:
            self.gatherer.release()


class _CopyWatcher(Watcher):
    """Serves autocast's copy of a weight from the gathered buckets too, until either changes."""

    __slots__ = ("original", "version")

    def __init__(self, original: _ZeroWatcher) -> None:
        self.original = original
        self.version: tuple[Memory, int] | None = original.memory(), original.memory().writes

    def read(self, tensor: ShardedTensor, for_activation: bool = False) -> ShardedTensor:
        is_current = self.version == ((memory := self.original.memory()), memory.writes)
        return self.original.full(tensor) if for_activation and is_current else tensor

    def viewed(self, base: ShardedTensor, view: ShardedTensor, view_op: ViewOp) -> None:
        self.original.viewed(base, view, view_op)

    def written(self) -> None:
        self.version = None
