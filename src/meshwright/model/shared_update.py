"""Ranks that hold the same large weight each update some of its rows, and then all-gather them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from meshwright import _torch
from meshwright._torch import Args, Kwargs
from meshwright.comm import world
from meshwright.layout.roles import AxisRole
from meshwright.layout.storage import update_layout
from meshwright.model.gradients import optimized_parameters
from meshwright.tensor.sharded import ShardedTensor, copy_of, take_over
from meshwright.tensor.spec import Spec

_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


@contextlib.contextmanager
def sharing_updates(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Around their steps. The user's hooks, wrappers and closures see whole weights."""
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as sharded:

        def before(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> Any:
            sharding = _sharded_like_gradients(optimizer, optimized_parameters(optimizer))
            if (closure := args[1] if len(args) > 1 else kwargs.get("closure")) is None:
                return sharded.enter_context(sharding)

            def then_shard() -> object:
                loss = closure()
                sharded.enter_context(sharding)
                return loss

            return (optimizer, then_shard), {}

        for optimizer in optimizers:
            hooks.enter_context(optimizer.register_step_pre_hook(before))
            hooks.enter_context(
                _torch.prepend_step_post_hook(optimizer, lambda *_: sharded.close())
            )
        yield


@contextlib.contextmanager
def _sharded_like_gradients(optimizer: Optimizer, weights: Sequence[Tensor]) -> Iterator[None]:
    """Inside, a weight whose gradient came in ZeRO-1's layout has that layout too."""
    rank, originals, to_gather = world.rank(), [], []
    for weight in weights:
        if not (isinstance(weight, ShardedTensor) and isinstance(weight.grad, ShardedTensor)):
            continue
        stored, sharded = weight._spec.layout, weight.grad._spec.layout
        if sharded is stored or sharded is not update_layout(stored, weight.itemsize):
            continue
        state = optimizer.state.get(weight, {})
        for moment in map(state.get, _MOMENTS):
            if isinstance(moment, ShardedTensor) and moment._spec.layout is not sharded:
                take_over(moment, copy_of(moment, sharded))
        rows = weight._local.contiguous()
        originals.append((weight, weight._local, rows, weight._spec))
        weight._spec = Spec(weight._spec.relaid(sharded).operand, weight.device)
        if rank in sharded.grid:
            peers = sharded.grid.peers(rank, AxisRole.STORAGE)
            peers = tuple(peer for peer in peers if stored.region(peer) == stored.region(rank))
            pieces = rows.split([sharded.local_shape(peer)[0] for peer in peers])
            weight._local = pieces[peers.index(rank)]
            to_gather.append((peers, list(pieces)))
    try:
        yield
    finally:
        for weight, local, _, spec in originals:
            weight._local, weight._spec = local, spec
    gathers = [
        world.group(peers).all_gather(pieces, pieces[peers.index(rank)])
        for peers, pieces in to_gather
    ]
    for gather in gathers:
        gather.wait()
    for _, local, rows, _ in originals:
        if rows is not local:
            local.copy_(rows)
