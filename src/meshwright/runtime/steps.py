"""Finds the program for each call of a static step.

The step's Python runs, and its torch calls are matched against the log, a tree of all earlier ones.
The entry where it ends tells which graph it has. A new path is replayed to capture its graph, which
is compiled only if its graph key is new too. To run "in parts" is to run the Python once for each
microbatch, which a loss that mixes samples may need under `Plan(exact=False)`.
"""

from __future__ import annotations

import warnings
from collections import Counter, OrderedDict, deque
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.capture.failures import RUN_EAGERLY, explained
from meshwright.compiler.spmd.mixing import NeedsFullBatch
from meshwright.errors import CommunicationError
from meshwright.ir.garbage import collecting_once
from meshwright.model.agreement import StepCheck
from meshwright.model.inputs import split_batch
from meshwright.model.update import Update
from meshwright.plan.parallelized import Parallel
from meshwright.runtime.call import StepCall
from meshwright.runtime.capturer import Capturer
from meshwright.runtime.consensus import first_ranks_recording
from meshwright.runtime.outside import OutsideTensors
from meshwright.runtime.programs import Programs
from meshwright.runtime.recording import Compiled, Recording
from meshwright.runtime.request import StepHandler, StepRequest, Task
from meshwright.runtime.resizing import Resizing
from meshwright.runtime.variants import variants_of
from meshwright.tensor.fallback import depth_of_user_code
from meshwright.tensor.nested import tensors_of
from meshwright.trace.rollback import Snapshot
from meshwright.trace.run import Run

_CAPTURES_TO_WARN = 5
_MISSES_TO_ENTER = 8
"""Once the cache is full, a step runs eagerly, if it can, until it has missed this often."""
_INDUCTOR_PROGRAMS, _USES_FOR_INDUCTOR, _COUNTED_SHAPES = 8, 32, 4096


class StaticSteps:
    def __init__(self, model: nn.Module, state: Parallel, update: Update, inductor: bool) -> None:
        self.model, self.state = model, state
        self.capturer = Capturer(model, state, update.optimizer, update.seed)
        self.programs = Programs(model, state, update, inductor)
        self.resizing = Resizing(self.capturer, self.programs)
        scales = [state.loss_scale.scale] if state.loss_scale else []
        self.outside = OutsideTensors(state.grid, [update.seed, *scales])
        self.last: OrderedDict[Any, tuple[Compiled, bool]] = OrderedDict()
        """By a request's key: the program that it last had, and whether it ran in parts."""
        self.uses: Counter[Any] = Counter()
        self.misses: deque[Any] = deque(maxlen=2 * _MISSES_TO_ENTER)
        self.captures_in_a_row = 0
        self.has_warned = False
        self.misses_in_a_row = 0
        """How many runs in a row have needed a capture, whatever their shapes."""
        self.is_tentative = False
        """Whether the caller runs a refused step again, eagerly."""

    def agree(
        self,
        task: Task,
        function: Any,
        batch: Any,
        check: StepCheck,
        facts: dict[str, str],
        exact: bool,
        breaks: StepHandler | None = None,
    ) -> StepCall | None:
        """Returns a call that matches those of all other ranks, or None if all are to run eagerly.

        With `exact`, its program is one that was compiled for these very shapes. With `breaks`, a
        graph break ends in `FinishedEagerly` instead of a refusal.
        """
        request = StepRequest.of(task, function, batch)
        contents = request.contents
        is_new = request.key not in self.last

        def agrees(call: StepCall | None, may_wait: bool = False) -> bool:
            family = call.identity(self.outside.marks(call, task, may_wait)) if call else -1
            return check(contents, facts, eager=call is None, family=family)

        def split() -> dict[int, Tensor]:
            if not agrees(None):
                raise CommunicationError("the ranks disagree on whether this step can be static")
            pairs = zip(tensors_of(batch), tensors_of(split_batch(batch, self.state)))
            return {id(whole): shard for whole, shard in pairs}

        request.split, request.is_tentative, request.breaks = split, self.is_tentative, breaks
        call = self._prepare(request, exact) if exact or not self._is_eager(request) else None
        try:
            while not agrees(call, may_wait=is_new):
                if not (breaks and breaks.serve_reader(call.python if call else None)):
                    break
            else:
                return call
            if call is None:
                call = self._prepare(request, exact=True)
            else:
                _, in_parts = self.last[request.key]
                call = StepCall(call.python, self._own_recording(request, call.python, in_parts))
            self.outside.compare_closely(call)
            if not agrees(call, may_wait=True):
                check(contents, facts)
                call = self._follow_first_rank(request, call)
            return call
        except BaseException:
            if call is not None:
                call.python.abandon()
            raise

    def foresee(self, request: StepRequest) -> None:
        """Before the Python of a segment that `agree` does not run."""
        self.resizing.foresee(request)

    def segment_call(self, request: StepRequest, run: Run, exact: bool) -> StepCall:
        """The call for a run that a graph break has ended. The caller has the ranks compare it."""
        run.check_global_state()
        if exact:
            call = StepCall(run, self._own_recording(request, run, in_parts=False))
        else:
            may_resize = not self._deserves_inductor(request.key)
            call = StepCall(run, self._recording(request, run, False, may_resize))
        call.check_writes()
        self._remember(request, call, in_parts=False)
        return call

    def _is_eager(self, request: StepRequest) -> bool:
        """Whether to run eagerly: for anomaly detection, or because the program cache is full."""
        if request.task.trains and torch.is_anomaly_enabled():
            return True
        known = self.last.get(request.key)
        if not self.programs.is_full() or (known and known[0].program):
            return False
        if self.resizing.covers(request):
            return False
        if not self.misses:
            warnings.warn(
                f"the model was compiled {len(self.programs.cache)} times, since its shapes or its "
                "ops keep changing, and further ones will be slower. Pad to a few lengths, or use "
                "TrainStep(static=False)",
                stacklevel=depth_of_user_code(),
            )
        self.misses.append(request.key)
        # Eager mode has no microbatches, so it might not fit in memory.
        has_one = self.state.plan.microbatches == 1
        return has_one and self.misses.count(request.key) < _MISSES_TO_ENTER

    def _prepare(self, request: StepRequest, exact: bool) -> StepCall:
        """Run the Python. If the compiler then asks for it in parts, undo it and run it again."""
        plan, known = self.state.plan, self.last.get(request.key)
        if known or plan.exact or plan.microbatches == 1:
            return self._call(request, exact, in_parts=bool(known and known[1]))
        snapshot = Snapshot([self.model, request.function, request.batch])
        try:
            call = self._call(replace(request, is_tentative=True), exact, in_parts=False)
        except NeedsFullBatch:
            snapshot.restore()
        else:
            return call
        finally:
            snapshot.close()
        return self._call(request, exact, in_parts=True)

    def _call(self, request: StepRequest, exact: bool, in_parts: bool) -> StepCall:
        may_resize = not (exact or in_parts or self._deserves_inductor(request.key))
        if may_resize:
            self.resizing.foresee(request)
        with explained(RUN_EAGERLY):
            run = self.capturer.run_python(request, in_parts)
            try:
                run.check_global_state()
                call = StepCall(run, self._recording(request, run, in_parts, may_resize))
                call.check_writes()
            except BaseException as error:
                if request.breaks and not in_parts:
                    request.breaks.finish_eagerly(run, error)
                run.abandon(error)
                raise
        self._remember(request, call, in_parts)
        return call

    def _remember(self, request: StepRequest, call: StepCall, in_parts: bool) -> None:
        self.last[request.key] = call.recording.compiled, in_parts
        if len(self.last) > _COUNTED_SHAPES:
            self.last.popitem(last=False)

    def _recording(
        self, request: StepRequest, run: Run, in_parts: bool, may_resize: bool
    ) -> Recording:
        variants = variants_of(run.end)
        recording = variants.adopted(run.scalars) or variants.find(run.scalars)
        if recording is None and may_resize and (resized := self.resizing.find(request, run)):
            self.captures_in_a_row = self.misses_in_a_row = 0
            return resized
        if recording is None:
            recording = self._own_recording(request, run, in_parts)
            if may_resize:
                self.resizing.note(request, run)
            return recording
        self.captures_in_a_row = self.misses_in_a_row = 0
        self._compile(request, run, recording)
        return recording

    @collecting_once()
    def _own_recording(self, request: StepRequest, run: Run, in_parts: bool) -> Recording:
        """The recording of this rank's own graph, compiled for exactly these shapes."""
        variants = variants_of(run.end)
        if (recording := variants.find(run.scalars)) is not None:
            self._compile(request, run, recording)
            return recording
        batching = self.capturer.batching(request, request.shapes, in_parts)
        recording = self.capturer.record(run, batching)
        try:
            self._compile(request, run, recording)
        except NeedsFullBatch:
            if batching.is_exact or request.key not in self.last:
                raise
            # The loss has begun to mix samples, and the Python cannot run again in parts.
            recording.batching = replace(batching, is_exact=True)
            self._compile(request, run, recording)
        variants.add(run.scalars, recording)
        self._count_capture(request, run)
        return recording

    def _compile(self, request: StepRequest, run: Run, recording: Recording) -> None:
        if recording.compiled.program is None:
            self.programs.compile(StepCall(run, recording), request.task)
        self.programs.touch(recording.compiled)

    def _follow_first_rank(self, request: StepRequest, own: StepCall) -> StepCall:
        recording, dynamic_scalars = first_ranks_recording(own, self.state.grid, self.state.device)
        call = StepCall(own.python, recording)
        self.programs.compile(call, request.task, dynamic_scalars)
        variants_of(own.python.end).adopt(own.python.scalars, recording)
        return call

    def _count_capture(self, request: StepRequest, run: Run) -> None:
        self.misses_in_a_row += 1
        self.captures_in_a_row += request.key in self.last
        if self.captures_in_a_row >= _CAPTURES_TO_WARN and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                "the model is captured again on every step, which is right but slow: its calls to "
                f"PyTorch keep changing{run.departure or '.'}\nKeep what changes in a tensor, or "
                "use TrainStep(static=False)",
                stacklevel=depth_of_user_code(),
            )

    def _deserves_inductor(self, key: Any) -> bool:
        """Resized programs have no compiled regions, so a few common shapes get their own."""
        if not self.programs.inductor or len(self.programs.cache) >= _INDUCTOR_PROGRAMS:
            return False
        if len(self.uses) > _COUNTED_SHAPES:
            self.uses.clear()
        self.uses[key] += 1
        return self.uses[key] > _USES_FOR_INDUCTOR
