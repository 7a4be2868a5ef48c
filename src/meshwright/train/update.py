"""What follows backward, in both modes: unscale, measure, clip, and call the stock optimizer."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from meshwright._torch import gradient_hooks
from meshwright.eager.gradients import gradient_norm, scale_gradients
from meshwright.eager.precision import adjust_scale
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import DATA_AXIS
from meshwright.plan.parallelized import Parallel
from meshwright.tensor.sharded import ShardedTensor
from meshwright.train.shared_update import own_rows_only
from meshwright.train.unused import UnusedGradients


class Update:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        state: Parallel,
        clip_norm: float | None,
    ) -> None:
        self.model, self.optimizer, self.state, self.clip_norm = model, optimizer, state, clip_norm
        self.norm: Tensor | None = None
        self.parameters: list[Tensor] = []
        self.overflowed = False
        self.unused = UnusedGradients(model, optimizer)

    def phases(self) -> list[str]:
        """The methods to call, in order. Each is a node of the static program."""
        if self.state.loss_scale is None:
            measuring = ["measure_norm"]
        else:
            measuring = ["unscale", "measure_norm", "check_overflow"]
        return [*measuring, *["clip"] * (self.clip_norm is not None), "step_optimizer"]

    def begin(self, parameters: list[Tensor]) -> None:
        self.parameters, self.overflowed = parameters, False
        self.unused.clear(parameters)

    def run_hooks(self) -> None:
        """Autograd did not accumulate the static step's gradients, so it did not call these."""
        for parameter in self.parameters:
            for hook in gradient_hooks(parameter)[1] if parameter.grad is not None else ():
                hook(parameter)

    def unscale(self) -> None:
        assert self.state.loss_scale is not None
        scale_gradients(self.parameters, 1 / self.state.loss_scale.scale, self.state)

    def measure_norm(self) -> None:
        self.norm = gradient_norm(self.parameters, self.state)

    def check_overflow(self) -> None:
        assert self.state.loss_scale is not None and self.norm is not None
        self.overflowed = not adjust_scale(self.state.loss_scale, self.norm)

    def clip(self) -> None:
        assert self.norm is not None and self.clip_norm is not None
        factor = (self.clip_norm / (self.norm + 1e-6)).clamp(max=1.0)  # as clip_grad_norm_ does
        scale_gradients(self.parameters, factor, self.state)

    def step_optimizer(self) -> None:
        if not self.overflowed:
            with own_rows_only(self.optimizer, self._scattered()):
                self.optimizer.step()
        self.unused.stepped.add(self.optimizer)  # skipping an overflow is no loss
        self.unused.clear(self.parameters)

    def _scattered(self) -> dict[Tensor, Layout]:
        """The parameters of whose gradients the static program left each rank only some rows."""
        return {
            parameter: grad._spec.layout
            for parameter in self.parameters
            if isinstance(grad := parameter.grad, ShardedTensor)
            and isinstance(parameter, ShardedTensor)
            and grad._spec.layout.on(DATA_AXIS) != parameter._spec.layout.on(DATA_AXIS)
        }
