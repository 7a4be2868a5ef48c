"""The ways to run one batch through the model: eagerly, as a program, or with graph breaks.

`TrainStep` picks a mode once for each batch, and calls one of its methods. The optimizer's update
follows in the same way for every mode.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from meshwright.batch import Batch, Metrics, StepFunction, loss_and_metrics
from meshwright.errors import MeshwrightError
from meshwright.model.accumulation import (
    Gradients,
    accumulating,
    add_gradients,
    multiply,
    put_gradients,
    reduce_gradients,
    take_gradients,
)
from meshwright.model.fast_path import without_fast_path
from meshwright.model.input_shards import writing_back
from meshwright.model.inputs import plain_scalar, split_batch
from meshwright.model.update import Update
from meshwright.plan.parallelized import Parallel
from meshwright.runtime.call import StepCall
from meshwright.runtime.profiling import StepTrace
from meshwright.tensor.gradient_layout import lay_out_assigned_gradient
from meshwright.tensor.nested import map_tensors

Adding = contextlib.AbstractContextManager[object]
"""Wraps the part of a step that adds to `.grad`, which comes after the user's forward."""


class StepMode(Protocol):
    """Runs one batch. The loss that a method returns is a plain, detached scalar."""

    def train(self) -> tuple[Tensor, Metrics]:
        """Replace each `.grad` with the loss's gradient, reduced and times the loss scale."""

    def accumulate(self, adding: Adding) -> tuple[Tensor, Metrics]:
        """Add the weighted loss's gradient to each `.grad`, unscaled and maybe not yet reduced."""

    def evaluate(self) -> tuple[Tensor, Metrics]:
        """Compute the loss, with grad mode off."""

    def predict(self) -> object:
        """Compute the model's outputs, with grad mode off."""


class EagerMode:
    """Runs the user's Python on sharded tensors, and autograd for backward."""

    def __init__(
        self,
        model: nn.Module,
        state: Parallel,
        update: Update,
        function: StepFunction,
        batch: Batch,
        kind: Hashable,
    ) -> None:
        """Passes of the same `kind` are expected to run their ops in the same order."""
        self._model, self._state, self._update = model, state, update
        self._function, self._kind = function, kind
        self._batch, self._sharded_batch = batch, split_batch(batch, state)

    @torch.enable_grad()
    def train(self) -> tuple[Tensor, Metrics]:
        self._update.begin()
        loss, metrics = self._differentiable_loss()
        _scaled(loss, self._state, self._update).backward()
        with torch.no_grad():
            for parameter in self._update.parameters:  # a hook may have assigned a gradient
                lay_out_assigned_gradient(parameter)
        return loss.detach(), metrics

    @torch.enable_grad()
    def accumulate(self, adding: Adding) -> tuple[Tensor, Metrics]:
        self._update.begin(keeps=True)
        loss, metrics = self._differentiable_loss()
        with adding:
            _accumulate(loss, self._state, self._update)
        return loss.detach(), metrics

    @torch.no_grad()
    def evaluate(self) -> tuple[Tensor, Metrics]:
        loss, metrics = self._loss()
        return loss.detach(), metrics

    @torch.no_grad()
    def predict(self) -> object:
        return self.forward()

    def forward(self) -> object:
        """What the step's function returns, under the caller's grad mode."""
        with self._forward_pass() as outputs:
            result = self._function(self._model, self._sharded_batch)
            outputs.append(result)
        return result

    def _loss(self) -> tuple[Tensor, Metrics]:
        with self._forward_pass() as outputs:
            loss, metrics = loss_and_metrics(self._function(self._model, self._sharded_batch))
            loss = plain_scalar(loss, self._state.grid)
            outputs.append(loss)
        return loss, metrics

    def _differentiable_loss(self) -> tuple[Tensor, Metrics]:
        loss, metrics = self._loss()
        return _differentiable(loss), metrics

    @contextlib.contextmanager
    def _forward_pass(self) -> Iterator[list[object]]:
        """Yield a list for the outputs, from which the ranks check that they ran the same ops."""
        with (
            without_fast_path(),
            writing_back(self._batch, self._sharded_batch),
            self._state.hooks.forward_pass(self._kind, self._sharded_batch) as outputs,
        ):
            yield outputs


def _differentiable(loss: Tensor) -> Tensor:
    if not loss.requires_grad:
        raise MeshwrightError("the loss depends on no parameter that requires grad")
    return loss


def _scaled(loss: Tensor, state: Parallel, update: Update) -> Tensor:
    """The loss times the loss scale. The gradients of a backward inside forward get it too."""
    if state.loss_scale is None:
        return loss
    multiply((p.grad for p in update.parameters), state.loss_scale.scale)
    return loss * state.loss_scale.scale


def _accumulate(loss: Tensor, state: Parallel, update: Update) -> None:
    """Autograd adds scaled gradients to `.grad`, which is kept unscaled between batches."""
    loss_scale = state.loss_scale
    if loss_scale is not None:
        multiply((p.grad for p in update.parameters), loss_scale.scale)
    try:
        with accumulating(state.plan.zero):
            (loss * update.seed).backward()
    finally:
        if loss_scale is not None:
            multiply((p.grad for p in update.parameters), 1 / loss_scale.scale)


class BrokenMode:
    """Runs backward for a step with graph breaks. Its forward has run, and returned `result`."""

    def __init__(self, state: Parallel, update: Update, result: object) -> None:
        self._state, self._update, self._result = state, update, result

    @torch.enable_grad()
    def train(self) -> tuple[Tensor, Metrics]:
        loss, metrics = self._differentiable_loss()
        update = self._update
        with accumulating(self._state.plan.zero):  # so that they are reduced in buckets
            _scaled(loss, self._state, update).backward()
        reduce_gradients(update.parameters, update.is_shared)
        return loss.detach(), metrics

    @torch.enable_grad()
    def accumulate(self, adding: Adding) -> tuple[Tensor, Metrics]:
        loss, metrics = self._differentiable_loss()
        with adding:
            _accumulate(loss, self._state, self._update)
        return loss.detach(), metrics

    def evaluate(self) -> tuple[Tensor, Metrics]:
        loss, metrics = loss_and_metrics(self._result)
        return plain_scalar(loss, self._state.grid).detach(), metrics

    def predict(self) -> object:
        return map_tensors(self._result, lambda tensor: plain_scalar(tensor, self._state.grid))

    def _differentiable_loss(self) -> tuple[Tensor, Metrics]:
        loss, metrics = loss_and_metrics(self._result)
        return _differentiable(plain_scalar(loss, self._state.grid)), metrics


class StaticMode:
    """Runs a compiled program that holds both forward and backward."""

    def __init__(
        self, state: Parallel, update: Update, call: StepCall, trace: StepTrace | None
    ) -> None:
        self._state, self._update, self._call, self._trace = state, update, call, trace
        self._parameters: list[Tensor] = list(call.program.parameters.values())

    def train(self) -> tuple[Tensor, Metrics]:
        self._update.begin(self._parameters)
        result, gradients = self._run_with_gradients(self._update.parameters)
        self._add(gradients)
        return loss_and_metrics(result)

    def accumulate(self, adding: Adding) -> tuple[Tensor, Metrics]:
        self._update.begin(self._parameters, keeps=True)
        result, gradients = self._run_with_gradients(self._update.parameters)
        if loss_scale := self._state.loss_scale:
            multiply(gradients.values(), 1 / loss_scale.scale)
        with adding:
            self._add(gradients)
        return loss_and_metrics(result)

    def evaluate(self) -> tuple[Tensor, Metrics]:
        return loss_and_metrics(self.predict())

    def predict(self) -> object:
        if not self._call.program.has_gradients:
            return self._call.run()
        # The user's code has called backward() itself.
        result, gradients = self._run_with_gradients(self._parameters)
        self._add(gradients)
        return result

    def _run_with_gradients(self, parameters: Sequence[Tensor]) -> tuple[object, Gradients]:
        """Return the program's result and its gradients, and leave each `.grad` as it was."""
        timed = self._trace.timed(self._call.program) if self._trace else None
        earlier = take_gradients(parameters)
        try:
            result = self._call.run(timed)
        finally:
            gradients = take_gradients(parameters)
            put_gradients(earlier)
        return result, gradients

    def _add(self, gradients: Gradients) -> None:
        add_gradients(gradients)
        self._call.run_deferred_hooks()
