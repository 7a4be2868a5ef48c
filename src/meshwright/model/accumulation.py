"""Gradient accumulation. Gradients stay partial sums, with no communication, until the update."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from meshwright._torch import foreach_multiply, is_memory_shared
from meshwright.comm import world
from meshwright.comm.buckets import fill_buckets
from meshwright.comm.reshard import Finish, Mover
from meshwright.layout.layout import Layout
from meshwright.layout.reshard import ReshardStep, plan_reshard
from meshwright.layout.storage import update_layout
from meshwright.tensor.gradient_layout import GradientLayout, lay_out_assigned_gradient
from meshwright.tensor.memory import Memory
from meshwright.tensor.sharded import (
    ShardedTensor,
    copy_of,
    current,
    full_of,
    layout_of,
    overwrite,
    take_over,
)

Gradients = Mapping[Tensor, Tensor]
"""Each parameter's gradient."""


@contextlib.contextmanager
def accumulating(zero: int) -> Iterator[None]:
    """Inside, an eager backward reduces only what the ZeRO level has no room to keep partial."""
    GradientLayout.accumulates_at = zero  # autograd's threads would not see a context variable
    try:
        yield
    finally:
        GradientLayout.accumulates_at = None


def take_gradients(parameters: Iterable[Tensor]) -> Gradients:
    """Remove each `.grad`, and return them."""
    taken = {p: p.grad for p in parameters if p.grad is not None}
    for parameter in taken:
        parameter.grad = None
    return taken


def put_gradients(gradients: Gradients) -> None:
    for parameter, gradient in gradients.items():
        parameter.grad = gradient


@torch.no_grad()
def add_gradients(fresh: Gradients) -> None:
    """Add a program's gradients to each `.grad`, in place as PyTorch does."""
    sharers = Counter(p.grad._memory for p in fresh if isinstance(p.grad, ShardedTensor))
    for parameter, gradient in fresh.items():
        assert isinstance(gradient, ShardedTensor)
        earlier, stored = parameter.grad, vars(parameter)["_spec"].layout
        if earlier is None:
            parameter.grad = gradient
        elif not isinstance(earlier, ShardedTensor):  # the user has assigned it
            earlier.add_(full_of(gradient))
        elif layout_of(earlier).is_partial and sharers[earlier._memory] > 1:  # as for `a.T + b.T`
            parameter.grad = copy_of(gradient, stored).add_(earlier)
        elif layout_of(earlier) is layout_of(gradient):
            overwrite(earlier, current(earlier)._local.add_(gradient._local), layout_of(earlier))
        elif layout_of(earlier) is stored:  # as after it was read
            earlier.add_(copy_of(gradient, stored))
        else:  # as after a step that ran eagerly
            parameter.grad = copy_of(gradient, stored).add_(earlier)


@torch.no_grad()
def multiply(gradients: Iterable[Tensor | None], factor: Tensor) -> None:
    """Multiply gradients in place, without reducing any partial sum."""
    if factor.is_cpu and factor.item() == 1:
        return
    held = [each for each in gradients if each is not None]
    if shards := [current(g)._local if isinstance(g, ShardedTensor) else g for g in held]:
        foreach_multiply(shards, factor)


@torch.no_grad()
def reduce_gradients(
    parameters: Iterable[Tensor], shards_update: bool, in_place: bool = True
) -> None:
    """Reduce the gradients that are partial sums, in buckets.

    With `shards_update`, those of large weights are reduce-scattered, as under ZeRO-1.
    """
    targets: dict[Tensor, Layout] = {}
    memories: set[Memory] = set()
    for parameter in parameters:
        if type(parameter.grad) is Tensor:  # the user or a hook has assigned it
            lay_out_assigned_gradient(parameter)
        gradient = parameter.grad
        if not (isinstance(parameter, ShardedTensor) and isinstance(gradient, ShardedTensor)):
            continue
        if layout_of(gradient).is_partial:
            stored = parameter._spec.layout
            target = update_layout(stored, parameter.itemsize) if shards_update else stored
            targets[parameter] = target
            gradient = current(gradient)
            if gradient._memory in memories:  # as for `a.T + b.T`; it would be summed twice
                gradient = copy_of(gradient, layout_of(gradient))
            memories.add(gradient._memory)
            parameter.grad = gradient
    # Each round takes every gradient one collective closer to its target.
    while steps := {
        parameter: plan_reshard(layout, target)[0]
        for parameter, target in targets.items()
        if (layout := _gradient(parameter)._spec.layout) is not target
    }:
        _reshard_gradients(steps, in_place)


def _gradient(parameter: Tensor) -> ShardedTensor:
    assert isinstance(parameter.grad, ShardedTensor)
    return parameter.grad


def _reshard_gradients(steps: Mapping[Tensor, ReshardStep], in_place: bool) -> None:
    def size(parameter: Tensor) -> int:
        layout = steps[parameter].source
        return math.prod(layout.local_shape(layout.grid.ranks[0])) * parameter.itemsize

    def kind(parameter: Tensor) -> Hashable:
        step = steps[parameter]
        return step.move, step.axis, step.source.grid, _gradient(parameter).dtype

    def finish(bucket: list[Tensor], wait: Finish) -> None:
        for parameter, shard in zip(bucket, wait(), strict=True):
            spec = _gradient(parameter)._spec.fresh(steps[parameter].target)
            take_over(_gradient(parameter), ShardedTensor(spec.conforming(shard), spec))

    running = []
    for bucket in fill_buckets(steps, size=size, key=kind):
        first, moves = _gradient(bucket[0]), [steps[parameter] for parameter in bucket]
        # A view of a gradient would take the sum for a term.
        overwrites = in_place and not is_memory_shared(vars(first), "_local")
        mover = Mover(moves, world.rank(), first.dtype, first.device, in_place=overwrites)
        shards = [_gradient(parameter)._local.contiguous() for parameter in bucket]
        running.append((bucket, mover.start(shards)))
        if len(running) > 1:  # one bucket is in flight while the next is packed
            finish(*running.pop(0))
    finish(*running.pop())
