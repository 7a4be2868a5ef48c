"""What both modes do before forward: shard the batch, and check the model's buffers."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.batch import Batch, batch_size, sample_tensors
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid
from meshwright.layout.placement import Shard
from meshwright.layout.roles import AxisRole, axis_for
from meshwright.plan.parallelized import Parallel
from meshwright.plan.plan import Plan
from meshwright.plan.styles import Rowwise
from meshwright.tensor.fallback import depth_of_user_code
from meshwright.tensor.marks import memory_identity
from meshwright.tensor.nested import Nested, map_tensors, replacing_tensors, tensors_of
from meshwright.tensor.sharded import ShardedTensor, layout_of, relayout, users_attributes

in_train_step = ContextVar("in_train_step", default=False)
"""True inside a `TrainStep`, which has checked and sharded the batch, and scales the loss."""


@contextlib.contextmanager
def setting(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    """Set a context variable for the length of a `with` block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def takes_local_inputs(plan: Plan) -> bool:
    """Under `Rowwise(input="local")` the ranks may pass different tensors, which stay plain."""
    tensor = plan.tensor
    return not isinstance(tensor, str) and Rowwise(input="local") in tensor.values()


def split_batch(batch: Nested, state: Parallel) -> Nested:
    """Move a batch to this rank's device, and shard it over samples and along the sequence."""
    if takes_local_inputs(state.plan):
        return map_tensors(batch, lambda tensor: tensor.to(state.device))
    with_samples, tensors = sample_tensors(batch), tensors_of(batch)
    shards = {id(tensor): tensor for tensor in _staying(tensors, state)}
    for index, tensor in enumerate(tensors):
        if id(tensor) not in shards:  # attention asks whether `query is key`
            shard = shards[id(tensor)] = _shard_input(tensor, index in with_samples, state)
            vars(shard).update(users_attributes(tensor))
    return replacing_tensors(batch, [shards[id(tensor)] for tensor in tensors])


def _staying(tensors: Sequence[Tensor], state: Parallel) -> Iterator[Tensor]:
    """Forward may ask for a tensor's class, or write to a buffer and read it by its other name."""
    plain = [t for t in tensors if not isinstance(t, ShardedTensor) and t.device == state.device]
    model = state.hooks.root()
    buffers = model.buffers() if plain and model is not None else ()
    memories = {memory_identity(buffer) for buffer in buffers if _is_ordinary(buffer)}
    for tensor in plain:
        is_marked = type(tensor) is not Tensor and not _torch.passes_its_class_on(type(tensor))
        if is_marked or (_is_ordinary(tensor) and memory_identity(tensor) in memories):
            yield tensor


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided


def _shard_input(tensor: Tensor, has_samples: bool, state: Parallel) -> Tensor:
    grid = state.grid
    sequence_dim = state.sequence_dims.get((tensor.ndim, tensor.is_floating_point()))
    is_plain = not isinstance(tensor, ShardedTensor)
    # `shard_loader` shards evenly, since it does not know the plan's unequal shares.
    if is_plain or (grid.unequal and layout_of(tensor).grid == grid.sharing({})):
        tensor = tensor.to(state.device, non_blocking=tensor.is_cpu)
        layout = Layout.replicated(grid, tensor.shape)
        if has_samples:
            layout = layout.sharded_over(AxisRole.SAMPLES, Shard(0))
    elif sequence_dim is None or layout_of(tensor).is_partial:
        return tensor
    else:
        layout = layout_of(tensor)
    if has_samples and sequence_dim is not None:
        layout = layout.sharded_along_sequence(sequence_dim)
    return relayout(tensor, layout, keeps_strides=True)


def warn_if_idle(batch: Batch, state: Parallel) -> None:
    """Warn, once, if a batch is too small to give every rank a shard."""
    dp_size, cp_size = state.grid.ways(AxisRole.SAMPLES), state.grid.ways(AxisRole.SEQUENCE)
    if state.has_warned_of_idling or dp_size * cp_size == 1:
        return
    samples = batch_size(batch)
    if not samples:
        return
    length = max(max(tensor.shape[1:], default=1) for tensor in tensors_of(batch))
    if samples < dp_size:
        problem = f"{samples} samples for {dp_size} ranks"
        advice = f"shard the sequence instead, with the axis {axis_for(AxisRole.SEQUENCE)}"
    elif length < cp_size:
        problem = f"sequences of {length} for {cp_size} ranks"
        advice = f"shard the samples instead, with the axis {axis_for(AxisRole.SAMPLES)}"
    else:
        return
    state.has_warned_of_idling = True
    warnings.warn(
        f"the batch has {problem}, so some are left without work. If most batches are like it, "
        f"{advice}",
        stacklevel=depth_of_user_code(),
    )


def plain_scalar(tensor: Tensor, grid: Grid) -> Tensor:
    """Turn a sharded scalar into a plain one, differentiably. Other tensors are left alone."""
    if tensor.ndim or not isinstance(tensor, ShardedTensor):
        return tensor
    return relayout(tensor, Layout.replicated(grid, ())).local()
