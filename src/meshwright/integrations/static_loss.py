"""A trainer's `compute_loss` as a static step.

The step runs forward and backward at once, with or without graph breaks. Its gradients are held
back until the trainer calls backward on the loss, and then get the factor that it has given that.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from meshwright._torch import Kwargs, gradient_hooks
from meshwright.batch import Metrics
from meshwright.capture.failures import RUN_EAGERLY
from meshwright.errors import CaptureError, InexactError, MeshwrightError
from meshwright.integrations.accelerator import unwrapped_optimizer
from meshwright.model.accumulation import (
    Gradients,
    add_gradients,
    multiply,
    put_gradients,
    take_gradients,
)
from meshwright.model.update import Update
from meshwright.trace.rollback import Snapshot, is_installed
from meshwright.train.step import TrainStep

if TYPE_CHECKING:
    from transformers import Trainer

_PER_TOKEN = ("log_probs", "entropy", "is_top1", "label_mask")
_KNOWN_LIBRARIES = ("transformers", "trl", "accelerate", "meshwright")
_TOO_LATE = "The step can neither break here nor start again: use mw.trainer(..., static=False)"


class StaticLoss:
    def __init__(self, trainer: Trainer, compute_loss: Callable[..., Any], compile: bool) -> None:
        """`compute_loss` is that of the class which `trainer` was made from."""
        self.trainer, self.compute_loss = trainer, compute_loss
        optimizer = unwrapped_optimizer(trainer.optimizer)
        self.step = TrainStep(trainer.model, optimizer, self._loss, compile=compile)
        static = self.step._static
        assert static is not None
        static.steps.is_tentative, static.breaks = True, trainer.accelerator.programs.breaks
        self._findings = static.breaks.findings
        trainer.accelerator.shards_update = self.step._update.is_shared
        self.is_on, self.has_run = True, False
        """When it is off, the trainer's own backward runs the programs of the module calls."""

    @property
    def is_sft(self) -> bool:
        return (
            self.compute_loss.__qualname__ == "SFTTrainer.compute_loss"
            and self.compute_loss.__module__.startswith("trl.")
            and self.trainer.compute_loss_func is None
            and self.trainer.label_smoother is None
        )

    def __call__(self, inputs: Kwargs, options: Kwargs) -> Tensor:
        model, update = self.trainer.model, self.step._update
        if self.is_on and any(gradient_hooks(weight)[1] for weight in update.all_parameters()):
            self._turn_off("a parameter has a hook that reads its accumulated gradient.")
        if self.is_on and self.step._state.loss_scale and self._has_own_loss():
            self._turn_off("in fp16, the loss's own tensors and hooks must get unscaled gradients.")
        if not self.is_on:
            return self.compute_loss(model, inputs, **options)
        # If the first step is refused, its Python has to run again.
        snapshot = None if self.has_run else Snapshot([self.trainer, inputs])
        unpopped = copy.copy(inputs)  # the stock loss may pop the labels
        try:
            loss, gradients, weight = self._differentiate(inputs, options)
        except (CaptureError, InexactError) as error:
            reason = str(error).removesuffix(f"\n{RUN_EAGERLY}")
            if self._findings.has_made_real_calls or not (snapshot or self._is_stock()):
                raise type(error)(f"{reason}\n{_TOO_LATE}") from error
            if snapshot is not None:
                snapshot.restore()
            else:
                inputs = unpopped
            self._turn_off(reason)
        else:
            self.has_run = True
            if self.is_sft:
                self._log_sft(loss, self.step.metrics, inputs, options)
            return _LossWithGradients.apply(loss.requires_grad_(), gradients, weight)
        finally:
            if snapshot is not None:
                snapshot.close()
        return self.compute_loss(model, inputs, **options)

    def _turn_off(self, reason: str) -> None:
        self.is_on = False
        self._findings.warn_of_break(reason)

    def _is_stock(self) -> bool:
        """Whether only libraries' code computes the loss, which can then be run twice."""
        forwards = [type(module).forward for module in self.trainer.model.modules()]
        return not self._has_own_loss() and all(map(_is_installed, forwards))

    def _has_own_loss(self) -> bool:
        return self.trainer.compute_loss_func is not None or not _is_installed(self.compute_loss)

    def _differentiate(self, inputs: Kwargs, options: Kwargs) -> tuple[Tensor, Gradients, float]:
        """Return the loss, the gradients of a multiple of it, and that multiple."""
        trainer, step, state = self.trainer, self.step, self.step._state
        batch = inputs, options, torch.is_autocast_enabled(state.device.type)
        gradients: dict[Tensor, Tensor] = {}
        update, weight = step._update, self._expected_weight(options)
        accumulates = trainer.args.gradient_accumulation_steps > 1 or update.has_gradients()
        if accumulates or state.loss_scale:
            loss = step._accumulate(batch, weight, _holding_back(update, gradients))
        else:
            with _holding_back(update, gradients):
                loss = step._train(batch)  # its reductions overlap backward
        return loss, gradients, weight

    def _expected_weight(self, options: Kwargs) -> float:
        """The factor that `training_step` will give the loss, so that gradients need no other."""
        trainer = self.trainer
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            has_count = options.get("num_items_in_batch") is not None
            is_scaled = (
                trainer.model_accepts_loss_kwargs and has_count
            ) or trainer.compute_loss_func
        return 1.0 if is_scaled else 1 / trainer.current_gradient_accumulation_steps

    def _loss(self, model: nn.Module, batch: Any) -> object:
        inputs, options, is_autocast = batch
        # In a trainer only the model runs under autocast, and not its loss.
        outside = torch.autocast(self.step._state.device.type, enabled=False)
        with contextlib.nullcontext() if is_autocast else outside:
            if self.is_sft:
                return self._sft_loss(model, inputs, options.get("num_items_in_batch"))
            return self.compute_loss(model, inputs, **options)

    def _sft_loss(
        self, model: nn.Module, inputs: Kwargs, count: Tensor | int | None
    ) -> tuple[Tensor, Metrics]:
        """SFTTrainer's loss, without the logging that reads values. `_log_sft` compares the two."""
        trainer = self.trainer
        extra = {"use_cache": False, "fused_lm_head": True}
        if trainer.aux_loss_enabled:
            extra["output_router_logits"] = True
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

    def _log_sft(self, loss: Tensor, metrics: Metrics, inputs: Kwargs, options: Kwargs) -> None:
        """Run TRL's own function on the step's outputs, for its log and to check the loss."""
        outputs = SimpleNamespace(**metrics)
        theirs = self.compute_loss(lambda **_: outputs, inputs, **options)
        if not torch.allclose(theirs, loss, rtol=1e-4, atol=1e-6, equal_nan=True):
            raise InexactError(
                f"this version of SFTTrainer computes the loss {theirs.item()}, and the static "
                f"step {loss.item()}. Subclass it, with a compute_loss that calls super()"
            )


def _is_installed(function: Callable[..., Any]) -> bool:
    return is_installed(inspect.getsourcefile(inspect.unwrap(function)))


@contextlib.contextmanager
def _holding_back(update: Update, held: dict[Tensor, Tensor]) -> Iterator[None]:
    """The gradients that are made inside go to `held`, and each `.grad` stays as it was."""
    earlier = take_gradients(update.all_parameters())
    try:
        yield
        held.update(take_gradients(update.parameters))
    finally:
        put_gradients(earlier)


def user_gets_the_loss(trainer: Trainer) -> bool:
    """Whether the user's code lies between our `compute_loss` and autograd, by class or by patch.

    It may do anything with the loss, so that needs a real autograd graph.
    """
    on_the_way = [
        _definitions(trainer, "compute_loss")[0],
        *_definitions(trainer, "compute_loss_context_manager"),
        *_definitions(trainer, "autocast_smart_context_manager"),
        *_definitions(trainer, "training_step"),
        *_definitions(trainer.accelerator, "backward"),
    ]
    return not all(map(_is_from_a_known_library, on_the_way))


def _definitions(owner: object, name: str) -> list[Any]:
    """Of a method, the outermost first."""
    return [vars(each)[name] for each in (owner, *type(owner).__mro__) if name in vars(each)]


def _is_from_a_known_library(function: Any) -> bool:
    """By its globals, since a wrapper may have copied the module's name from what it wraps."""
    home = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    wrapped = getattr(function, "__wrapped__", None)
    return home in _KNOWN_LIBRARIES and (wrapped is None or _is_from_a_known_library(wrapped))


class _LossWithGradients(torch.autograd.Function):
    """The loss, whose backward adds `gradients`, which are those of `weight * loss`."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Gradients, weight: float) -> Tensor:
        ctx.gradients, ctx.weight = gradients, weight
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[None, None, None]:
        if ctx.gradients is None or torch.is_grad_enabled():
            raise MeshwrightError(
                "a static step's loss can be differentiated only once, and without create_graph: "
                "do that in a training_step of your own"
            )
        fresh, ctx.gradients = ctx.gradients, None
        multiply(fresh.values(), factor / torch.full_like(factor, ctx.weight))
        add_gradients(fresh)
        return None, None, None
