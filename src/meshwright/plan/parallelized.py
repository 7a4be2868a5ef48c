"""What `parallelize` leaves on a model, beside its sharded parameters."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from meshwright.layout.mesh import Grid
from meshwright.plan.plan import Plan
from meshwright.plan.styles import SplitPoint
from meshwright.rules.native_random import Native, drawing_natively

ATTRIBUTE = "_meshwright"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
"""The dtype of each precision's autocast."""

LossFn = Callable[[Any, Any], Any]
"""The user's `loss_fn(model, batch)`, for their own types. It returns a loss or (loss, metrics)."""


@dataclass
class LossScale:
    """Dynamic loss scaling for fp16: plain scalars, the same on every rank."""

    scale: torch.Tensor
    good_steps: torch.Tensor


@dataclass
class Stages:
    """Stage `i + 1` starts at `points[i]`, and runs on pipeline rank `ranks[i + 1]`."""

    points: list[tuple[str, SplitPoint]] = field(default_factory=list)
    ranks: tuple[int, ...] = (0,)
    schedule: str = "1f1b"


class ModelHooks(Protocol):
    """What other folders need of the hooks on a model's modules. `eager/calls.py` has them."""

    root: weakref.ref[torch.nn.Module]

    def install(self, name: str, module: torch.nn.Module) -> None: ...

    @property
    def is_in_call(self) -> bool: ...

    def is_idle(self, module: torch.nn.Module) -> bool: ...

    def forward_pass(
        self, kind: Hashable, inputs: object
    ) -> AbstractContextManager[list[object]]: ...


@dataclass
class Parallel:
    """The state of a parallelized model."""

    grid: Grid
    device: torch.device
    plan: Plan
    stages: Stages
    loss_scale: LossScale | None = None
    loss_fn: LossFn | None = None
    sequence_dims: dict[tuple[int, bool], int] = field(default_factory=dict)
    """The dim that `cp` shards, by a batch tensor's number of dims and whether it holds floats."""
    autocasts_parts: bool = True
    """Whether a submodule that is called directly gets autocast. Under accelerate it gets none."""
    is_accumulating: bool = False
    """Whether any `TrainStep` has left gradients in `backward` that wait for an update."""
    has_warned_of_idling: bool = False
    has_warned_of_repeating: bool = False
    hooks: ModelHooks = None  # type: ignore[assignment]
    """`parallelize` sets them right after it has made this state, which they refer to."""


def autocast(plan: Plan, device: torch.device) -> AbstractContextManager[object]:
    if plan.precision is None:
        return contextlib.nullcontext()
    return torch.autocast(device.type, DTYPES[plan.precision], cache_enabled=False)


def random_mode(plan: Plan) -> AbstractContextManager[object]:
    """Inside, random ops on sharded tensors draw as the plan says."""
    inexact = Native.NONE if plan.exact else Native.ATTENTION
    return drawing_natively(Native.ALL if plan.random == "native" else inexact)


def parallel_state(model: torch.nn.Module) -> Parallel | None:
    return model.__dict__.get(ATTRIBUTE)


def is_parallelized(model: torch.nn.Module) -> bool:
    """Whether the model, or any module inside it, is parallelized."""
    return any(map(parallel_state, model.modules()))
