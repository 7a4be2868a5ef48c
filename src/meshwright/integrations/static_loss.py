"""A trainer's `compute_loss` as a static step.

The step runs forward and backward at once. Its gradients are held back until the trainer calls
backward on the loss, and then get whatever factor the trainer has given that.
"""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from meshwright._torch import gradient_hooks
from meshwright.capture.conditions import may_read_batch
from meshwright.comm import world
from meshwright.eager.hooks import setting
from meshwright.errors import CaptureError, InexactError, MeshwrightError
from meshwright.integrations.accelerator import unwrapped_optimizer
from meshwright.train.accumulation import (
    Gradients,
    add_gradients,
    multiply,
    put_gradients,
    take_gradients,
)
from meshwright.train.static.request import Task
from meshwright.train.step import TrainStep

_PER_TOKEN = ("log_probs", "entropy", "is_top1", "label_mask")
_FOR_FLASH_ONLY = ("max_length_q", "max_length_k")
"""Numbers in a packed batch. Each new value would be captured again."""


class StaticLoss:
    def __init__(self, trainer: Any, compute_loss: Callable[..., Any], compile: bool) -> None:
        """`compute_loss` is that of the class which `trainer` was made from."""
        self.trainer, self.compute_loss = trainer, compute_loss
        self.is_sft = (
            compute_loss.__qualname__ == "SFTTrainer.compute_loss"
            and compute_loss.__module__.startswith("trl.")
            and trainer.compute_loss_func is None
            and trainer.label_smoother is None
        )
        optimizer = unwrapped_optimizer(trainer.optimizer)
        self.step = TrainStep(trainer.model, optimizer, self._loss, compile=compile)
        self.is_eager = False
        trainer.accelerator.shards_update = self.step._update.is_shared
        if any(gradient_hooks(parameter)[1] for parameter in trainer.model.parameters()):
            self._go_eager("a parameter has a hook that reads its accumulated gradient")

    def __call__(self, inputs: Any, options: dict[str, Any]) -> Tensor:
        if not self.is_eager:
            try:
                # A count of tokens would cost a capture on every step, and running eagerly less.
                with setting(may_read_batch, False):
                    loss, gradients, weight = self._differentiate(inputs, options)
            except (CaptureError, InexactError) as error:
                assert self.step._static is not None
                if self.step._static.untrusted:  # earlier steps are in doubt
                    raise
                self._go_eager(str(error).split("\nRun it eagerly")[0])
            else:
                if self.is_sft:
                    self._log_sft(loss, inputs, options)
                return _carrying(loss, gradients, weight)
        return self.compute_loss(self.trainer.model, inputs, **options)

    def _go_eager(self, reason: str) -> None:
        self.is_eager = self.step._state.hooks.has_warned = True
        self.trainer.accelerator.shards_update = False
        if world.rank() == 0:
            warnings.warn(
                f"{type(self.trainer).__name__} runs eagerly: as exact, but slower, and with no "
                f"microbatches or pipeline schedule, because {reason}",
                stacklevel=2,
            )

    def _differentiate(self, inputs: Any, options: dict[str, Any]) -> tuple[Tensor, Any, float]:
        trainer, step, state = self.trainer, self.step, self.step._state
        config = getattr(trainer.model, "config", None)
        if (
            getattr(config, "_attn_implementation", None) in ("sdpa", "eager")
            and type(inputs) is dict
        ):
            inputs = {key: value for key, value in inputs.items() if key not in _FOR_FLASH_ONLY}
        batch = inputs, options, torch.is_autocast_enabled(state.device.type)
        parameters = [*trainer.model.parameters(), *step._update.parameters]
        earlier, weight = take_gradients(parameters), self._expected_weight(options)
        try:
            if trainer.args.gradient_accumulation_steps > 1 or state.loss_scale:
                loss = step.backward(batch, weight)
            else:  # its reductions overlap backward
                loss = step._run_loss(Task.TRAIN, batch)
            return loss, take_gradients(step._update.parameters), weight
        finally:
            put_gradients(earlier)

    def _expected_weight(self, options: dict[str, Any]) -> float:
        """As `Trainer.training_step` finds it, so that the gradients seldom need another factor."""
        trainer = self.trainer
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            has_count = options.get("num_items_in_batch") is not None
            is_scaled = (
                trainer.model_accepts_loss_kwargs and has_count
            ) or trainer.compute_loss_func
        return 1.0 if is_scaled else 1 / trainer.current_gradient_accumulation_steps

    def _loss(self, model: nn.Module, batch: Any) -> Any:
        inputs, options, is_autocast = batch
        # In a trainer only the model runs under autocast, and not its loss.
        outside = torch.autocast(self.step._state.device.type, enabled=False)
        with contextlib.nullcontext() if is_autocast else outside:
            if self.is_sft:
                return self._sft_loss(model, inputs, options.get("num_items_in_batch"))
            return self.compute_loss(model, copy.copy(inputs), **options)

    def _sft_loss(self, model: nn.Module, inputs: Any, count: Any) -> Any:
        """SFTTrainer's, without the logging that reads values. `_log_sft` checks that it is."""
        trainer = self.trainer
        extra = {"use_cache": False, "fused_lm_head": True}
        extra |= {"output_router_logits": True} if trainer.aux_loss_enabled else {}
        outputs = model(**{**inputs, **extra})
        terms, metrics = -outputs.log_probs, {name: outputs[name] for name in _PER_TOKEN}
        if trainer.args.loss_type == "dft":
            terms = terms * outputs.log_probs.exp().detach()
        tokens = outputs.label_mask.sum() if count is None else torch.as_tensor(count)
        loss = terms.sum() / tokens.clamp(min=1)
        if trainer.aux_loss_enabled:
            steps = 1 if count is None else trainer.current_gradient_accumulation_steps
            loss = loss + trainer.router_aux_loss_coef * outputs.aux_loss / steps
            metrics["aux_loss"] = outputs.aux_loss
        return loss, metrics

    def _log_sft(self, loss: Tensor, inputs: Any, options: dict[str, Any]) -> None:
        """TRL's own code keeps its books, on the outputs that the step has computed."""
        outputs = SimpleNamespace(**self.step.metrics)
        theirs = self.compute_loss(lambda **_: outputs, inputs, **options)
        if not torch.allclose(theirs, loss, rtol=1e-4, atol=1e-6, equal_nan=True):
            raise InexactError(
                f"this version of SFTTrainer computes the loss {theirs.item()}, and the static "
                f"step {loss.item()}. A subclass whose compute_loss calls super() runs eagerly"
            )


def _carrying(loss: Tensor, gradients: Gradients, weight: float) -> Tensor:
    """The loss, whose backward adds `gradients`, which are those of `weight * loss`."""
    waiting = [gradients]

    def deliver(factor: Tensor) -> None:
        if not waiting:
            raise MeshwrightError("a static step's loss can be differentiated only once")
        fresh = waiting.pop()
        multiply(fresh.values(), factor / torch.full_like(factor, weight))
        add_gradients(fresh)

    leaf = loss.clone().requires_grad_()
    leaf.register_hook(deliver)
    return leaf.clone()
