"""What follows backward, in both modes: unscale, measure, clip, and call the stock optimizer."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from meshwright.comm import world
from meshwright.errors import MeshwrightError
from meshwright.model.accumulation import reduce_gradients
from meshwright.model.gradients import gradient_norm, optimized_parameters, scale_gradients
from meshwright.model.inputs import in_train_step, setting
from meshwright.model.precision import check_overflow
from meshwright.model.shared_update import sharing_updates
from meshwright.model.unused import UnusedGradients
from meshwright.placement.arrange import shards_update
from meshwright.plan.optimizers import OptimizerLike, members_of
from meshwright.plan.parallelized import Parallel
from meshwright.target import target_of


class Update:
    """Turns the gradients in `.grad` into an optimizer step."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerLike | None,
        state: Parallel,
        clip_norm: float | None,
        static: bool,
    ) -> None:
        if clip_norm is not None and not clip_norm > 0:
            raise MeshwrightError(f"clip_norm must be positive, or None, not {clip_norm!r}")
        members = members_of(optimizer)
        if any(isinstance(member, torch.optim.LBFGS) for member in members):
            raise MeshwrightError(
                "LBFGS evaluates the loss several times a step, which TrainStep does not: call "
                "optimizer.step(closure) in an ordinary loop"
            )
        for member in members:
            if vars(member).get("is_paged") and len(state.grid.ranks) > 1:
                vars(member)["is_paged"] = False  # bitsandbytes' paged state is never sharded
        self.model, self.optimizer, self.state, self.clip_norm = model, optimizer, state, clip_norm
        self.norm: Tensor | None = None
        self.parameters: list[Tensor] = []
        self.overflowed = False
        self.unused = UnusedGradients(model, optimizer)
        kinds: list[type] = [type(member) for member in members] or [type(None)]
        target = target_of(state.device)
        self.overlaps = target.is_gpu or world.group(state.grid.ranks).is_asynchronous(state.device)
        """Whether the mesh's collectives go on while its ranks compute."""
        may_share = all(shards_update(kind, target, self.overlaps) for kind in kinds)
        self._sharers = members if may_share else []  # a trainer's own step makes the gradients
        self.is_shared = static and may_share
        """Whether ranks that hold the same large weight each update some of its rows."""
        self.seed = torch.ones((), dtype=torch.float64, device=state.device)
        """The weight of a batch that is one of several, times the loss scale."""
        self.is_open = False
        """Whether such batches have left gradients. They are unscaled, but may be partial sums."""

    def settings(self) -> dict[str, str]:
        """What all ranks must agree on before they train."""
        if self.optimizer is None:
            raise MeshwrightError(
                "this TrainStep has no optimizer: it can only evaluate and predict"
            )
        rates = [group.get("lr") for group in self.optimizer.param_groups]
        rates = [rate for rate in rates if not isinstance(rate, Tensor)]
        return {"the learning rates": str(rates), "clip_norm": str(self.clip_norm)}

    def phases(self) -> list[Callable[[], None]]:
        """The parts of this update, in order. They are separate so that a profile can time each."""
        is_scaled = self.state.loss_scale is not None
        phases: list[Callable[[], None]] = []
        if self.is_open:  # accumulated gradients are unscaled already
            phases.append(self.reduce)
        elif is_scaled:
            phases.append(self.unscale)
        phases.append(self.measure_norm)
        if is_scaled:
            phases.append(self.check_overflow)
        if self.clip_norm is not None:
            phases.append(self.clip)
        phases.append(self.step_optimizer)
        return phases

    def begin(self, parameters: list[Tensor] | None = None, keeps: bool = False) -> None:
        """Prepare for backward. `parameters` are the model's and the optimizer's, if known.

        With `keeps`, backward adds to the gradients that there are.
        """
        if parameters is None:
            parameters = self.all_parameters()
        self.parameters, self.overflowed = list(dict.fromkeys(parameters)), False
        self.is_open = keeps
        if not keeps:
            self.state.is_accumulating = False
            self.unused.clear(self.parameters)

    def all_parameters(self) -> list[Tensor]:
        return [*self.model.parameters(), *optimized_parameters(self.optimizer)]

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.all_parameters())

    def reduce(self) -> None:
        reduce_gradients(self.parameters, self.is_shared)

    @torch.no_grad()
    def unscale(self) -> None:
        assert self.state.loss_scale is not None
        scale_gradients(self.parameters, 1 / self.state.loss_scale.scale, self.state)

    @torch.no_grad()
    def measure_norm(self) -> None:
        self.norm = gradient_norm(self.parameters, self.state)

    def check_overflow(self) -> None:
        assert self.state.loss_scale is not None and self.norm is not None
        assert self.optimizer is not None
        self.overflowed = not check_overflow(self.state.loss_scale, self.norm, self.optimizer)

    @torch.no_grad()
    def clip(self) -> None:
        assert self.norm is not None and self.clip_norm is not None
        factor = (self.clip_norm / (self.norm + 1e-6)).clamp(max=1.0)  # as clip_grad_norm_ does
        scale_gradients(self.parameters, factor, self.state)

    def step_optimizer(self) -> None:
        self.call_optimizer()
        torch.clear_autocast_cache()  # an autocast around the loop would keep the old weights
        self.unused.stepped.update(members_of(self.optimizer))  # skipping an overflow is no loss
        self.unused.clear(self.parameters)
        self.is_open = self.state.is_accumulating = False

    @torch.no_grad()
    def call_optimizer(self) -> None:
        assert self.optimizer is not None
        if self.overflowed:
            return
        autocast = torch.autocast(self.state.device.type, enabled=False)
        # An ordinary loop's hook would check for overflow once more.
        checked = setting(in_train_step, self.state.loss_scale is not None)
        with autocast, checked, sharing_updates(self._sharers):
            self.optimizer.step()
        vars(self.optimizer).pop("found_inf", None)  # `check_overflow` set it for this step
