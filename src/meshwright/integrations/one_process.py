"""What tells accelerate and transformers that there is one process, with the whole batch."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import DistributedType, PartialState

from meshwright.comm import world
from meshwright.eager.agreement import StepCheck
from meshwright.errors import PlanError
from meshwright.tensor.spec import world_grid

_ALONE = {"distributed_type": DistributedType.NO, "num_processes": 1}
_ROW_RANKS = "_meshwright_row_ranks"


@contextlib.contextmanager
def one_process() -> Iterator[None]:
    """accelerate's free functions, such as `gather_object`, then hand back what they are given."""
    state = vars(PartialState())
    before = {key: state[key] for key in _ALONE if state[key] != _ALONE[key]}
    state.update({key: _ALONE[key] for key in before})
    try:
        yield
    finally:
        state.update(before)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK") or 0)


def barrier() -> None:
    world.group(world_grid().ranks).barrier()


def share_generators(device: torch.device) -> None:
    """Every rank draws the whole batch, so all take rank 0's generators."""
    StepCheck(world_grid(), device)(None, {}, eager=True)


def arguments_for_one_process(given: Any, device: torch.device) -> Any:
    """A copy of `TrainingArguments` that knows its rank, so that only one saves and logs."""
    args, state = copy.copy(given), object.__new__(PartialState)
    ranks = {"process_index": world.rank(), "local_process_index": local_rank()}
    vars(state).update(vars(given.distributed_state) | _ALONE | ranks, device=device)
    vars(args).update(distributed_state=state, _setup_devices=device, _n_gpu=min(given.n_gpu, 1))
    return args


def scale_batches(args: Any, row_ranks: int, counted: int, is_whole: bool = False) -> None:
    """Make the sizes those of the whole batch. `args` was made in a world of `counted` ranks."""
    row_ranks = 1 if args.accelerator_config.split_batches else row_ranks
    if is_whole:
        setattr(args, _ROW_RANKS, row_ranks)
    earlier = getattr(args, _ROW_RANKS, 1)
    per_device = args.per_device_train_batch_size // earlier
    args.per_device_train_batch_size = per_device * row_ranks
    args.per_device_eval_batch_size = args.per_device_eval_batch_size // earlier * row_ranks
    if getattr(args, "steps_per_generation", None):
        _scale_generation(args, is_known=hasattr(args, _ROW_RANKS) or counted == row_ranks)
    setattr(args, _ROW_RANKS, row_ranks)


def _scale_generation(args: Any, is_known: bool) -> None:
    """TRL derives one of two sizes from the other and the world size, and forgets which."""
    rows, steps = args.per_device_train_batch_size, args.steps_per_generation
    is_default = steps == args.gradient_accumulation_steps
    if not (is_known or is_default or args.generation_batch_size == rows * steps):
        raise PlanError(
            f"TRL has counted every rank as loading rows, but the mesh's batch is {rows} rows. "
            "Once the config is made, set its generation_batch_size and steps_per_generation so "
            f"that the first is {rows} times the second"
        )
    args.generation_batch_size = rows * steps
    if args.generation_batch_size % args.num_generations:
        raise PlanError(
            f"on this mesh {rows * steps} completions are generated at a time, which "
            f"num_generations={args.num_generations} does not divide: change "
            "per_device_train_batch_size"
        )
