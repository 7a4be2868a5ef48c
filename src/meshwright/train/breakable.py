"""The forward of a static step: all of it as one program if possible, or else up to each break."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable

import torch

from meshwright.batch import Batch, StepFunction
from meshwright.capture.failures import RUN_EAGERLY, explained
from meshwright.model.agreement import StepCheck
from meshwright.model.update import Update
from meshwright.runtime.breaks import Breaks
from meshwright.runtime.call import StepCall
from meshwright.runtime.program import Program
from meshwright.runtime.request import StepRequest, Task
from meshwright.runtime.segments import OpenSegment
from meshwright.runtime.sites import Level, RunSite
from meshwright.runtime.steps import StaticSteps
from meshwright.trace.casts import refusing_stale_casts
from meshwright.trace.run import FinishedEagerly
from meshwright.train.modes import EagerMode


class BreakableSteps:
    def __init__(self, steps: StaticSteps, update: Update, check: StepCheck) -> None:
        self.steps, self._update, self._check = steps, update, check
        self.breaks = Breaks(steps.programs.inductor)
        self._sites: dict[Task, RunSite] = {}

    @property
    def largest_program(self) -> Program | None:
        """Of those that have run in the last step, which had a break."""
        programs = self.breaks.findings.programs
        return max(programs, key=lambda program: program.size, default=None)

    def run(
        self,
        task: Task,
        function: StepFunction,
        batch: Batch,
        facts: dict[str, str],
        kind: Hashable,
    ) -> StepCall | None:
        """Like `StaticSteps.agree`. After a break, it raises `FinishedEagerly` with the result.

        Eager passes of the same `kind` are expected to run their ops in the same order.
        """
        steps, breaks = self.steps, self.breaks
        if task not in self._sites:
            self._sites[task] = RunSite(steps, breaks.findings, Level.WHOLE, self._check)
        if (site := self._sites[task]).level is Level.EAGER:
            self._check(batch, facts, eager=True)
            self._prepare_gradients(task)
            eager = EagerMode(steps.model, steps.state, self._update, function, batch, kind)
            with torch.set_grad_enabled(task.trains), explained(RUN_EAGERLY), breaks.running():
                breaks.findings.has_made_real_calls = True
                with refusing_stale_casts():
                    result = eager.forward()
            raise FinishedEagerly(result)
        with contextlib.ExitStack() as stack, refusing_stale_casts():
            outputs: list[list[object]] = []

            def before_real_calls() -> None:
                self._prepare_gradients(task)
                with torch.set_grad_enabled(task.trains):
                    outputs.append(stack.enter_context(steps.state.hooks.forward_pass(kind, batch)))

            segment = OpenSegment(
                site, StepRequest.of(task, function, batch), facts, before_real_calls
            )
            stack.callback(segment.detach)
            try:
                with breaks.running(segment):
                    return steps.agree(task, function, batch, self._check, facts, False, segment)
            except FinishedEagerly as finished:
                outputs[0].append(result := finished.result)
        raise FinishedEagerly(result)

    def _prepare_gradients(self, task: Task) -> None:
        """Before the first real call, since the Python may go on to run a backward pass."""
        if task.trains:
            self._update.begin(keeps=task is Task.BACKWARD)
