"""Mixed precision: autocast over fp32 master weights, and dynamic loss scaling for fp16."""

from __future__ import annotations

import torch
from torch import Tensor

from meshwright.plan.parallelized import LossScale

# The defaults of torch.amp.GradScaler.
_INITIAL_SCALE, _GROWTH_INTERVAL = 2.0**16, 2000


def initial_scale(device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.tensor(_INITIAL_SCALE, device=device), torch.tensor(0, device=device)


def adjust_scale(loss_scale: LossScale, norm: Tensor) -> bool:
    """Say whether the step may go on. `norm` is the same on every rank, so all decide alike."""
    is_finite = bool(norm.isfinite())
    loss_scale.good_steps.add_(1).mul_(is_finite)
    if not is_finite:
        loss_scale.scale.div_(2)
    elif loss_scale.good_steps >= _GROWTH_INTERVAL:
        loss_scale.scale.mul_(2)
        loss_scale.good_steps.zero_()
    return is_finite
