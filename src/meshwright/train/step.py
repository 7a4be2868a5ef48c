"""`TrainStep`: find a batch's gradients in one of the modes of `modes.py`, and then update."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from meshwright.allocator import keep_freed_memory
from meshwright.batch import Batch, Metrics, StepFunction, call_on_inputs, loss_function
from meshwright.eager.styles import join_batch_chunks
from meshwright.errors import MeshwrightError
from meshwright.model.adoption import adopt, state_of
from meshwright.model.agreement import StepCheck
from meshwright.model.inputs import in_train_step, setting, takes_local_inputs, warn_if_idle
from meshwright.model.offload import offload_model
from meshwright.model.update import Update
from meshwright.plan.optimizers import Optimizers, joined
from meshwright.plan.parallelized import LossFn, random_mode
from meshwright.runtime.profiling import StepTrace
from meshwright.runtime.program import Program
from meshwright.runtime.request import Task
from meshwright.runtime.steps import StaticSteps
from meshwright.tensor import order
from meshwright.tensor.sharded import plain
from meshwright.trace.planning import evaluating
from meshwright.trace.run import FinishedEagerly
from meshwright.train.breakable import BreakableSteps
from meshwright.train.modes import Adding, BrokenMode, EagerMode, StaticMode, StepMode

_step_numbers = itertools.count()


class TrainStep:
    """Forward, backward, clipping and update: `loss = step(batch)`.

    Every rank passes the same global batch, and gets the loss as a plain scalar.

    Args:
        model: A model that `parallelize` has returned.
        optimizer: Its optimizer, or a list of them, which step in order.
        loss_fn: `loss_fn(model, batch)` returns the loss, or `(loss, metrics)`. The default is the
            one given to `parallelize`, or else `model(**batch).loss`.
        static: Capture forward and backward as a program, or after a graph break as several.
            False runs them op by op, with no microbatches.
        compile: Also compile the program's compute with Inductor.
        clip_norm: The largest global 2-norm of the model's and the optimizer's gradients. None
            clips nothing.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        loss_fn: LossFn | None = None,
        *,
        static: bool = True,
        compile: bool = False,
        clip_norm: float | None = None,
    ) -> None:
        state = state_of(model) if isinstance(model, nn.Module) else None
        if state is None:
            raise MeshwrightError("TrainStep needs a model that mw.parallelize has returned")
        if compile and not static:
            raise MeshwrightError(
                "compile=True compiles the static program, so it needs static=True"
            )
        if not static and state.plan.microbatches > 1:
            warnings.warn(
                "static=False runs the whole batch at once, "
                f"not {state.plan.microbatches} microbatches",
                stacklevel=2,
            )
        if state.device.type == "cpu":
            keep_freed_memory()
        loss_fn = loss_fn or state.loss_fn
        self._model, self._state, self._number = model, state, next(_step_numbers)
        self._loss = loss_function(loss_fn, state.plan, state.device)
        self._update = Update(model, joined(optimizer), state, clip_norm, static)
        self._check = StepCheck(state.grid, state.device)
        steps = StaticSteps(model, state, self._update, compile) if static else None
        self._static = BreakableSteps(steps, self._update, self._check) if steps else None
        self._program: Program | None = None
        self._metrics: Metrics = {}

    @property
    def metrics(self) -> dict[str, Tensor]:
        """What `loss_fn` last returned beside the loss, as full, plain and detached tensors."""
        return self._metrics

    @property
    def grad_norm(self) -> Tensor | None:
        """The 2-norm of the last step's gradients, before clipping."""
        return self._update.norm

    @property
    def program(self) -> Program | None:
        """This rank's program for the last call, printable. None before it, and if not static.

        After a graph break it is the largest of the step's programs.
        """
        return self._program

    def __call__(self, batch: Batch) -> Tensor:
        loss = self.backward(batch) if self._has_pending_gradients() else self._train(batch)
        for phase in self._update.phases():
            phase()
        return loss

    def backward(self, batch: Batch, weight: float | Tensor = 1.0) -> Tensor:
        """Add the gradient of `weight * loss` to each `.grad`, and return the loss.

        Args:
            batch: A global batch.
            weight: The loss's factor, such as 1/4 to accumulate over four batches.
        """
        is_scalar = isinstance(weight, Tensor) and weight.numel() == 1 and not weight.requires_grad
        if not (is_scalar or isinstance(weight, numbers.Real)):
            raise MeshwrightError(f"weight must be a number, not {weight!r}")
        self._state.is_accumulating = True
        return self._accumulate(batch, float(weight), contextlib.nullcontext())

    def update(self) -> None:
        """Clip the gradients that `backward` has added up, step the optimizer, and clear them."""
        update = self._update
        self._check(None, {"the call": "update", **update.settings()})
        update.begin(keeps=True)
        if not update.has_gradients():
            raise MeshwrightError("there are no gradients to update with: call step.backward first")
        for phase in update.phases():
            phase()

    def profile(self, batch: Batch, path: str | os.PathLike[str]) -> Tensor:
        """Train one step, and write what all ranks did in it as a Perfetto trace.

        Args:
            batch: A global batch.
            path: The JSON file, which the mesh's first rank writes.
        """
        if self._static is None:
            raise MeshwrightError("only a static step can be profiled; this one is eager")
        trace = StepTrace(path, self._state)
        if self._has_pending_gradients():
            raise MeshwrightError("only a whole step can be profiled: call step.update() first")
        loss = self._train(batch, trace)
        for phase in self._update.phases():
            trace.time(phase)
        trace.write()
        return loss

    def evaluate(self, batch: Batch) -> Tensor:
        """The loss on a global batch, in eval mode."""
        with evaluating(self._model), self._running():
            mode = self._mode(Task.EVALUATE, self._loss, batch)
            return self._keep_metrics(*mode.evaluate())

    def predict(self, batch: Batch) -> Any:
        """The model's outputs, in eval mode. Scalars are plain; other tensors stay sharded."""
        with evaluating(self._model), self._running():
            return self._mode(Task.PREDICT, call_on_inputs, batch).predict()

    def _has_pending_gradients(self) -> bool:
        """Whether `backward` has left gradients that wait for an update."""
        return self._state.is_accumulating and self._update.has_gradients()

    def _train(self, batch: Batch, trace: StepTrace | None = None) -> Tensor:
        """Replace each `.grad` with this batch's gradient, and return the loss."""
        with self._running():
            mode = self._mode(Task.TRAIN, self._loss, batch, trace=trace)
            return self._keep_metrics(*mode.train())

    def _accumulate(self, batch: Batch, weight: float, adding: Adding) -> Tensor:
        """Add this batch's gradient to each `.grad`, and return the loss."""
        scale = self._state.loss_scale
        self._update.seed.fill_(weight).mul_(scale.scale if scale else 1)
        with self._running():
            mode = self._mode(Task.BACKWARD, self._loss, batch, {"the weight": repr(weight)})
            return self._keep_metrics(*mode.accumulate(adding))

    def _keep_metrics(self, loss: Tensor, metrics: Metrics) -> Tensor:
        self._metrics = {name: plain(metric) for name, metric in metrics.items()}
        return loss

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        model, state = self._model, self._state
        order.set_check(None)  # left by a forward pass that got no backward
        adopt(model, self._update.optimizer, state, static=self._static is not None)
        offload_model(model, state.plan)
        with setting(in_train_step, True), random_mode(state.plan):
            yield

    def _mode(
        self,
        task: Task,
        function: StepFunction,
        batch: Batch,
        arguments: Mapping[str, str] | None = None,
        trace: StepTrace | None = None,
    ) -> StepMode:
        """The mode that runs this batch, once the ranks are known to make the same call.

        `arguments` describes the call's other arguments, which the ranks compare too.
        """
        model, state, update = self._model, self._state, self._update
        facts = {"the call": task.value, "training mode": str(model.training), **(arguments or {})}
        if task.trains:
            facts |= update.settings()
            warn_if_idle(batch, state)
        return self._choose_mode(task, function, batch, facts, trace)

    def _choose_mode(
        self,
        task: Task,
        function: StepFunction,
        batch: Batch,
        facts: dict[str, str],
        trace: StepTrace | None,
    ) -> StepMode:
        """All ranks choose alike. Even a static step runs some batches eagerly."""
        model, state, update = self._model, self._state, self._update
        has_local_inputs, kind = (
            takes_local_inputs(state.plan),
            (task, self._number, model.training),
        )
        if self._static is None:
            self._check(None if has_local_inputs else batch, facts, eager=True)
            return EagerMode(model, state, update, function, batch, kind)
        if has_local_inputs:
            batch = join_batch_chunks(model, batch, state)
        if trace is not None:  # only a whole step can be profiled
            call = self._static.steps.agree(task, function, batch, self._check, facts, exact=True)
        else:
            try:
                call = self._static.run(task, function, batch, facts, kind)
            except FinishedEagerly as finished:
                self._program = self._static.largest_program
                return BrokenMode(state, update, finished.result)
        self._program = call.program if call else None
        if call is not None:
            return StaticMode(state, update, call, trace)
        return EagerMode(model, state, update, function, batch, kind)
