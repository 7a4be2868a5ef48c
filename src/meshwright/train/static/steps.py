"""Decides, for each call of a static step, whether the model's Python must run again.

It need not if a recording's guards hold. Otherwise the step is captured, and compiled only if its
outline is new.
"""

from __future__ import annotations

import linecache
import warnings
from collections import Counter, OrderedDict, deque
from typing import Any

from torch import nn

from meshwright import _torch
from meshwright.capture.failures import RUN_EAGERLY
from meshwright.capture.state.journal import Reason
from meshwright.capture.state.places import Line
from meshwright.capture.state.stand_ins import Purpose
from meshwright.compiler.spmd.mixing import NeedsWholeBatch
from meshwright.eager.agreement import StepCheck
from meshwright.eager.gradients import optimized_parameters
from meshwright.errors import CaptureError
from meshwright.plan.parallelized import Parallel
from meshwright.train.static import audit
from meshwright.train.static.capturer import Capturer
from meshwright.train.static.consensus import first_ranks_recording
from meshwright.train.static.programs import Programs
from meshwright.train.static.recording import Recording, StepCall
from meshwright.train.static.request import StepRequest, Task
from meshwright.train.static.resizing import Resizing
from meshwright.train.static.sampler import Sampler
from meshwright.train.update import Update

_RECORDINGS_A_SHAPE, _RESIZED_STATES = 4, 6
_CAPTURES_TO_WARN = 5
_MISSES_TO_ENTER = 8
"""Once the cache is full, a program that can be run eagerly must be wanted this often."""
_INDUCTOR_PROGRAMS, _USES_FOR_INDUCTOR, _COUNTED_SHAPES = 8, 32, 4096


class StaticSteps:
    def __init__(
        self, model: nn.Module, state: Parallel, update: Update, loss_fn: Any, inductor: bool
    ) -> None:
        self.state, self.optimizer = state, update.optimizer
        self.capturer = Capturer(model, state, update.optimizer, loss_fn, update.seed)
        self.programs = Programs(model, state, update, inductor)
        self.recordings: dict[Any, list[Recording]] = {}
        self.resizings: deque[tuple[Any, Resizing]] = deque(maxlen=_RESIZED_STATES)
        self.uses: Counter[int] = Counter()
        self.misses: deque[int] = deque(maxlen=2 * _MISSES_TO_ENTER)
        self.captures_in_a_row: Counter[Task] = Counter()
        self.has_warned = False
        self.untrusted: Reason | None = None
        """An audit has failed, so guards are not enough for this model."""
        self.in_parts: OrderedDict[Any, None] = OrderedDict()

    def agree(
        self,
        task: Task,
        function: Any,
        batch: Any,
        check: StepCheck,
        facts: dict[str, str],
        exact: bool,
    ) -> StepCall | None:
        """A call that fits those of all other ranks; or None, if all are to run eagerly.

        With `exact`, its program is one that was compiled for these very shapes.
        """
        optimized = optimized_parameters(self.optimizer) if self.optimizer else ()
        settings = _torch.ambient_settings(self.state.device.type), *map(id, optimized)
        request = StepRequest.of(task, function, batch, settings)

        def agrees(call: StepCall | None) -> bool:
            return check(batch, facts, eager=call is None, family=call.identity if call else -1)

        call = self._prepare(request, exact)
        try:
            if agrees(call):
                return call
            if call is None or call.program.family:  # its Python has not run yet
                call = self._prepare(request, exact=True)
            if not agrees(call) and call is not None:
                check(batch, facts)
                self._follow_first_rank(request, call)
            return call
        except BaseException:
            if call is not None:
                call.cancel()
            raise

    def _prepare(self, request: StepRequest, exact: bool) -> StepCall | None:
        """None if running eagerly is wiser than compiling yet again."""
        known, reason = self.recordings.get(request.key, []), self.untrusted
        for recording in () if reason else known:
            if isinstance(checked := recording.check(request.batch), Reason):
                reason = reason or checked
                continue
            known.insert(0, known.pop(known.index(recording)))
            self.captures_in_a_row[request.task] = 0
            self.programs.touch(recording.compiled)
            replay = StepCall(recording, request.batch, checked)
            recording.uses += 1
            return self._audited(request, replay) if audit.is_due(recording.uses) else replay
        may_resize = not (exact or self.untrusted or self._deserves_inductor(request.key))
        resizing = self._resizing(request) if may_resize else None
        sampler = Sampler(self.capturer, self.programs, request)
        if resizing and (resized := resizing.get(request.shapes, sampler)):
            checked = resized.effects.guards.check()
            if not isinstance(checked, Reason):
                self.captures_in_a_row[request.task] = 0
                return StepCall(resized, request.batch, checked)
        if not exact and request.key not in self.recordings and self._should_wait(request.key):
            return None
        call = self._record(request, may_wait=not exact and request.key in self.recordings)
        if call is None:
            return None
        effects = call.recording.effects
        if may_resize and resizing is None and not effects.volatile:
            self.resizings.appendleft((request.kind, Resizing(effects.guards, request.shapes)))
        self._count_capture(request.task, effects.volatile or reason)
        return call

    def _follow_first_rank(self, request: StepRequest, call: StepCall) -> None:
        own, grid = call.recording, self.state.grid
        call.recording, lifted = first_ranks_recording(own, grid, self.state.device)
        self._compile(request, call.recording, lifted)
        self._remember(request, call.recording, replaces=own)

    def _record(self, request: StepRequest, may_wait: bool = False) -> StepCall | None:
        """Run the step's Python, for good."""
        in_parts = request.key in self.in_parts
        captured, recording = self.capturer.record(request, request.batch, Purpose.STEP, in_parts)
        call = StepCall(recording, request.batch, unfilled=[tensor for _, tensor in captured.kept])
        try:
            key = self.programs.key(recording, call.batch, request.task)
            is_new = key not in self.programs.cache
            if may_wait and is_new and not recording.effects.volatile and self._should_wait(key):
                call.cancel()
                return None
            self._compile(request, recording)
        except NeedsWholeBatch:
            call.cancel()
            if self.state.plan.exact or in_parts or not recording.effects.can_undo:
                raise
            self.in_parts[request.key] = None
            if len(self.in_parts) > _COUNTED_SHAPES:
                self.in_parts.popitem(last=False)
            return self._record(request)
        except BaseException:
            call.cancel()
            raise
        self._remember(request, recording)
        return call

    def _compile(self, request: StepRequest, recording: Recording, *lifted: frozenset[int]) -> None:
        evicted = self.programs.compile(recording, request.batch, request.task, *lifted)
        self.programs.touch(recording.compiled)
        for key, known in list(self.recordings.items()) if evicted else ():
            known[:] = [each for each in known if each.compiled is not evicted]
            if not known:
                del self.recordings[key]

    def _remember(self, request: StepRequest, new: Recording, replaces: Any = None) -> None:
        known = self.recordings.pop(request.key, [])
        others = [each for each in known if each is not replaces and each is not new]
        self.recordings[request.key] = [new] * (not new.effects.volatile) + others
        del self.recordings[request.key][_RECORDINGS_A_SHAPE:]
        if len(self.recordings) > 2 * len(self.programs.cache) + _RECORDINGS_A_SHAPE:
            del self.recordings[next(iter(self.recordings))]  # a number in the batch is changing

    def _audited(self, request: StepRequest, expected: StepCall) -> StepCall:
        call = self._record(request)
        assert call is not None
        self._remember(request, old := expected.recording, replaces=call.recording)
        if (line := audit.first_difference(expected, call.recording, self.state.device)) is None:
            return call
        call.cancel()
        self.untrusted = Reason("its changes cannot be seen", line)
        raise CaptureError(
            "the step computes something else than when it was captured, though nothing that it "
            f"was seen to read has changed{_shown(self.untrusted.line)}\nSteps since its use "
            f"{audit.last_passed(old.uses)} may have used an old "
            f"value. Pass that value in the batch. {RUN_EAGERLY}"
        )

    def _count_capture(self, task: Task, reason: Reason | None) -> None:
        self.captures_in_a_row[task] += reason is not None
        if reason and self.captures_in_a_row[task] >= _CAPTURES_TO_WARN and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"the model is captured again on every step, which is right but slow: "
                f"{reason.text}{_shown(reason.line)}\nKeep changing numbers in tensors, and "
                "logging outside the step, or use TrainStep(static=False)",
                stacklevel=6,
            )

    def _should_wait(self, key: Any) -> bool:
        if not self.programs.is_full():
            return False
        if not self.misses:
            warnings.warn(
                f"the model was compiled {len(self.programs.cache)} times, since its shapes or its "
                "ops keep changing, and further ones will be slower. Pad to a few lengths, or use "
                "TrainStep(static=False)",
                stacklevel=6,
            )
        self.misses.append(hash(key))
        # Eager mode has no microbatches, so it might not fit in memory.
        return self.state.plan.microbatches == 1 and self.misses.count(hash(key)) < _MISSES_TO_ENTER

    def _deserves_inductor(self, key: Any) -> bool:
        """Resized programs have no compiled regions, so a few common shapes get their own."""
        if not self.programs.inductor or len(self.programs.cache) >= _INDUCTOR_PROGRAMS:
            return False
        if len(self.uses) > _COUNTED_SHAPES:
            self.uses.clear()
        self.uses[hash(key)] += 1
        return self.uses[hash(key)] > _USES_FOR_INDUCTOR

    def _resizing(self, request: StepRequest) -> Resizing | None:
        found = (
            r for kind, r in self.resizings if kind == request.kind and r.suits(request.shapes)
        )
        return next(found, None)


def _shown(line: Line) -> str:
    path, number = line
    text = linecache.getline(path, number).strip()
    return f'\n  File "{path}", line {number}\n    {text}' if path else "."
