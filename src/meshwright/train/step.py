"""`TrainStep`: forward, backward, clipping and update, as a static program or eagerly."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.capture.batches import call_on_inputs, checked_loss, default_loss
from meshwright.eager.adoption import adopt, state_of
from meshwright.eager.agreement import StepCheck
from meshwright.eager.gradients import optimized_parameters
from meshwright.eager.hooks import (
    in_train_step,
    plain_scalar,
    setting,
    split_batch,
    takes_local_inputs,
)
from meshwright.eager.precision import autocast
from meshwright.eager.styles import join_batch_chunks
from meshwright.errors import MeshwrightError
from meshwright.placement.arrange import evaluating
from meshwright.tensor import order
from meshwright.tensor.sharded import lay_out_like
from meshwright.train.allocator import keep_freed_memory
from meshwright.train.shared_update import shared_layouts
from meshwright.train.static.program import Program
from meshwright.train.static.recording import Call
from meshwright.train.static.steps import Request, StaticSteps, Task
from meshwright.train.static.trace import run_traced
from meshwright.train.update import Update

_numbers = itertools.count()


class TrainStep:
    """`step(batch)` trains on one global batch, and returns the loss as a plain scalar.

    `loss_fn(model, batch)` defaults to the one given to `parallelize`, or `model(**batch).loss`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        loss_fn: Callable[[Any, Any], Tensor] | None = None,
        *,
        static: bool = True,
        compile: bool = False,
        clip_norm: float | None = None,
    ) -> None:
        state = state_of(model) if isinstance(model, nn.Module) else None
        if state is None:
            raise MeshwrightError("TrainStep needs a model that mw.parallelize has returned")
        if clip_norm is not None and not clip_norm > 0:
            raise MeshwrightError(f"clip_norm must be positive, or None, not {clip_norm!r}")
        if compile and not static:
            raise MeshwrightError(
                "compile=True compiles the static program, so it needs static=True"
            )
        if isinstance(optimizer, torch.optim.LBFGS):
            raise MeshwrightError(
                "LBFGS evaluates the loss several times a step, which TrainStep does not: call "
                "optimizer.step(closure) in an ordinary loop"
            )
        if not static and state.plan.microbatches > 1:
            warnings.warn(
                "static=False runs the whole batch at once, "
                f"not {state.plan.microbatches} microbatches",
                stacklevel=2,
            )
        overlapping = {n: p for n, p in model.named_parameters() if getattr(p, "_overlaps", False)}
        for name in shared_layouts(optimizer, overlapping) if static and optimizer else ():
            raise MeshwrightError(
                f"{name} shares memory with another tensor, and the ranks of a static step would "
                "each update only some of it: use TrainStep(static=False)"
            )
        if state.device.type == "cpu":
            keep_freed_memory()
        self._model, self._optimizer, self._state = model, optimizer, state
        self._loss_fn: Any = loss_fn or state.loss_fn or default_loss
        self._update = Update(model, optimizer, state, clip_norm) if optimizer else None
        self._static = (
            StaticSteps(model, state, self._update, self._loss_fn, compile) if static else None
        )
        self._number = next(_numbers)
        self._check = StepCheck(state.grid, state.device)
        self._program: Program | None = None

    @property
    def grad_norm(self) -> Tensor | None:
        """The 2-norm of the last step's gradients, before clipping."""
        return self._update.norm if self._update else None

    @property
    def program(self) -> Program | None:
        """This rank's program for the last call, printable. None before it, and if not static."""
        return self._program

    def __call__(self, batch: Any) -> Tensor:
        if self._update is None:
            raise MeshwrightError(
                "this TrainStep has no optimizer: it can only evaluate and predict"
            )
        return self._run(Task.TRAIN, self._loss, batch)

    def profile(self, batch: Any, path: str | os.PathLike[str]) -> Tensor:
        """Train one step, and write what all ranks did in it as a Perfetto trace."""
        if self._update is None:
            raise MeshwrightError("this TrainStep has no optimizer, so it has no step to profile")
        return self._run(Task.TRAIN, self._loss, batch, path)

    def evaluate(self, batch: Any) -> Tensor:
        """The loss, in eval mode."""
        with evaluating(self._model):
            return self._run(Task.EVALUATE, self._loss, batch)

    def predict(self, batch: Any) -> Any:
        """The model's outputs, in eval mode. Scalars are plain; other tensors stay sharded."""
        with evaluating(self._model):
            return self._run(Task.PREDICT, call_on_inputs, batch)

    def _loss(self, model: nn.Module, batch: Any) -> Tensor:
        with autocast(self._state):
            return checked_loss(self._loss_fn(model, batch))

    def _run(self, task: Task, function: Any, batch: Any, trace: Any = None) -> Any:
        order.set_watch(None)  # left by a forward pass that got no backward
        adopt(self._model, self._optimizer, self._state, static=self._static is not None)
        facts = {"the call": task.value, "training mode": str(self._model.training)}
        if task is Task.TRAIN and self._optimizer and self._update:
            rates = [group.get("lr") for group in self._optimizer.param_groups]
            facts["the learning rates"] = str([lr for lr in rates if not isinstance(lr, Tensor)])
            facts["clip_norm"] = str(self._update.clip_norm)
        with setting(in_train_step, True):
            is_local = takes_local_inputs(self._state.plan)
            if self._static is not None:
                batch = join_batch_chunks(self._model, batch, self._state) if is_local else batch
                call = self._agreed_call(self._static.request(task, function, batch), facts, trace)
                self._program = call.program if call else None
                if call is not None:
                    return call.run() if trace is None else run_traced(trace, self._state, call)
            elif trace is not None:
                raise MeshwrightError("only a static step can be profiled; this one is eager")
            else:
                self._check(None if is_local else batch, facts, eager=True)
            return self._run_eagerly(task, function, split_batch(batch, self._state))

    def _agreed_call(self, request: Request, facts: dict[str, str], trace: Any) -> Call | None:
        """None if all ranks are to run eagerly."""
        static = self._static
        assert static is not None

        def agree() -> bool:
            identity = call.identity if call else -1
            return self._check(request.batch, facts, eager=call is None, family=identity)

        call = static.prepare(request, exact=trace is not None)
        try:
            if agree():
                return call
            if call is None or call.program.family:  # its Python has not run yet
                call = static.prepare(request, exact=True)
            if not agree():
                assert call is not None
                self._check(request.batch, facts)
                static.reconcile(request, call)
            return call
        except BaseException:
            if call is not None:
                call.cancel()
            raise

    def _forward(self, task: Task, function: Any, batch: Any) -> Any:
        kind = task, self._number, self._model.training
        with self._state.hooks.lockstep.forward(kind, batch) as outputs:
            result = function(self._model, batch)
            outputs.append(
                result if task is Task.PREDICT else plain_scalar(result, self._state.grid)
            )
        return outputs[0]

    def _run_eagerly(self, task: Task, function: Any, batch: Any) -> Any:
        update, state = self._update, self._state
        if task is not Task.TRAIN or update is None:
            with torch.no_grad():
                return self._forward(task, function, batch)
        update.begin(
            list(
                dict.fromkeys([*self._model.parameters(), *optimized_parameters(update.optimizer)])
            )
        )
        with torch.enable_grad():
            loss = self._forward(task, function, batch)
            if not loss.requires_grad:
                raise MeshwrightError("the loss depends on no parameter that requires grad")
            (loss * state.loss_scale.scale if state.loss_scale else loss).backward()
        with torch.no_grad():
            for parameter in update.parameters:  # a hook may have assigned one
                lay_out_like(parameter)
            for phase in update.phases():
                getattr(update, phase)()
        return loss.detach()
