"""What happens at a graph break: the calls so far run, and the Python goes on with real tensors.

The calls are a *segment*. It runs as a forward program whose backward autograd calls later, or
eagerly if it has no program. Either way, all ranks have first made sure that they are at one place.
"""

from __future__ import annotations

import contextlib
import logging
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.capture.failures import cause_and_line, stops_capture
from meshwright.errors import CommunicationError, InexactError, is_our_fault
from meshwright.plan.parallelized import random_mode
from meshwright.runtime.call import StepCall
from meshwright.runtime.overwrites import repeat_writes_before_backward
from meshwright.runtime.readers import Meeting, name_of_entry, serve_first_reader
from meshwright.runtime.request import StepRequest
from meshwright.runtime.segment_outputs import run_segment
from meshwright.runtime.sites import Level, RunSite
from meshwright.tensor import order
from meshwright.trace.draw_tree import drawing_from
from meshwright.trace.eager import Callbacks, can_replay_forward, fill_kept, replay_forward
from meshwright.trace.encoding import Ref
from meshwright.trace.inputs import is_parameter
from meshwright.trace.kept import as_views, views_of_batch
from meshwright.trace.log import Expectation
from meshwright.trace.run import FinishedEagerly, OpenRun, Run

_MISSES_TO_GIVE_UP = 8
_NO_PROGRAM = -1
_HOOKED = "a parameter has a hook on its gradient."
_SAVED_STATE = "it holds the state that a generator had between two random ops."
_log = logging.getLogger("meshwright")


class OpenSegment:
    """Handles the breaks of one run."""

    def __init__(
        self,
        site: RunSite,
        request: StepRequest,
        facts: Mapping[str, str],
        before_real_calls: Callable[[], None] = lambda: None,
        fewest_calls: int = 0,
    ) -> None:
        """The ranks compare `facts`. A log of under `fewest_calls` is not worth a program."""
        self._site, self._request, self._facts = site, request, facts
        self._before_real_calls, self._fewest_calls = before_real_calls, fewest_calls
        self.state, self.is_segment = site.state, site.level is not Level.WHOLE
        self.shard_batch = site.shard_batch
        self.opened: OpenRun | None = None
        self._is_in_module = False
        site.begin_run()

    @property
    def changes_weights(self) -> bool:
        return self._site.findings.changes_weights

    def attach(self, opened: OpenRun) -> None:
        self.opened = opened

    def enter_module(self, module: nn.Module) -> None:
        """For a run that begins inside a module's call, of which the log must be told."""
        assert self.opened is not None
        self.opened.tracer.modules.enter(module)
        self._is_in_module = True

    def leave_module(self, output: object) -> None:
        """Some module's call has returned. It is that one, if no other is running."""
        if self._is_in_module and self.opened and len(self.opened.tracer.modules.running) == 1:
            self.opened.tracer.modules.leave(output)
            self._is_in_module = False

    def close(self, error: BaseException | None = None) -> None:
        """Leave the run's modes. It ends here, unless a break or `error` has ended it."""
        if (opened := self.opened) is None:
            return
        try:
            with opened.settling(), opened.modes:
                if error is not None:
                    raise error
                if not opened.tracer.has_ended:
                    opened.tracer.end_segment()
        except BaseException:
            if error is None:  # else the caller is passing that on
                raise
        finally:
            self.detach()

    def detach(self) -> None:
        """Autograd keeps this segment for as long as its node, but needs no more of the run."""
        self.opened, self._before_real_calls = None, lambda: None
        self._request = replace(self._request, batch=None, contents=None, split=None, breaks=None)

    def handle(self, cause: str | None, wanted: Sequence[Ref] = ()) -> list[Tensor] | None:
        opened, site = self.opened, self._site
        assert opened is not None
        can_end, obstacle = opened.tracer.can_end(), None
        if cause is not None:
            site.findings.warn_of_break(cause)
        with _for_real():
            while not (is_together := self._meet(opened.so_far(), can_end)) or not can_end:
                meeting = self._serve(opened.so_far(), wanted, is_finished=False)
                if is_together or meeting.reads_scalars:
                    site.set_back(self._next_level if is_together else Level.EAGER)
                if meeting.values is not None:
                    return meeting.values
                if not meeting.has_reader:
                    _require_all_stopped(meeting, cause)
                    obstacle = "the ranks make different calls"
                    break
        with _torch.outside_function_modes():
            self._end(opened, obstacle or opened.tracer.callbacks.users_code())
        return None

    @property
    def _next_level(self) -> Level:
        return Level.EAGER if self.is_segment else Level.SEGMENT

    def _meet(self, run: Run, can_end: bool) -> bool:
        """Whether all ranks have stopped here. Those at the end of a whole step answer too."""
        order.require(self.state.grid, 0, "a graph break")
        place = _NO_PROGRAM - 1 - (2 * _place_of(run) + can_end)
        with drawing_from(run.draws.first_states):  # the check may sync the generators
            return self._site.check(self._request.contents, self._facts, family=place)

    def _serve(self, run: Run | None, wanted: Sequence[Ref], is_finished: bool) -> Meeting:
        return serve_first_reader(run, wanted, is_finished, self.state.grid, self.shard_batch)

    def serve_reader(self, run: Run | None) -> bool:
        meeting = self._serve(run, (), is_finished=True)
        if meeting.reads_scalars:
            self._site.set_back(Level.EAGER)
        return meeting.has_reader

    def _end(self, opened: OpenRun, obstacle: str | None) -> None:
        """End the run, and compute what it has logged."""
        opened.tracer.check()
        opened.tracer.modules.stop()
        if obstacle is None:
            try:
                opened.log_backward()
            except Exception as error:
                obstacle = _as_obstacle(error)
        callbacks = dict(opened.tracer.callbacks.by_position) if obstacle else None
        has_checkpoints = opened.tracer.callbacks.first_checkpoint() is not None
        run = opened.cut(self._site.expectations)
        if run.draws.has_saved_midway and not has_checkpoints:  # the program needs none of theirs
            obstacle = obstacle or _SAVED_STATE
        self._site.findings.has_made_real_calls = True
        self._site.findings.changes_weights |= opened.tracer.changes_weights
        with _for_real(), run.progress.ending():
            self._before_real_calls()
            call = self._agreed_call(run, obstacle)
            if call is None:
                self._run_eagerly(run, (), callbacks)
            else:
                self._site.findings.programs.append(call.program)
                run_segment(call, self)

    def _agreed_call(self, run: Run, obstacle: str | None) -> StepCall | None:
        """The call that all ranks run, or None if they all replay the log eagerly."""
        site, is_worthwhile = self._site, self._is_worthwhile(run)
        if obstacle is None and _reaches_hooked_leaf(run):
            obstacle = _HOOKED
        for exact in (False, True):
            call, family = None, _NO_PROGRAM
            if obstacle is None and is_worthwhile:
                try:
                    call = site.steps.segment_call(self._request, run, exact)
                    family = call.identity(
                        site.steps.outside.marks(call, self._request.task, exact)
                    )
                except Exception as error:
                    obstacle = _as_obstacle(error)
            if site.check(None, {}, eager=True, family=family):
                break
        else:
            call, obstacle = None, "the ranks make different calls, or use different tensors"
            site.check(None, {}, eager=True)
        if call is None:
            site.set_back(self._next_level if is_worthwhile else Level.EAGER)
        if obstacle is not None and is_worthwhile:
            site.findings.warn_of_eager(obstacle)
        has_microbatches = self.state.plan.microbatches > 1  # eagerly, they might not fit
        if site.steps.misses_in_a_row >= _MISSES_TO_GIVE_UP and not has_microbatches:
            site.set_back(Level.EAGER, run)
        return call

    def _is_worthwhile(self, run: Run) -> bool:
        has_weights = any(map(is_parameter, run.inputs.values()))
        return has_weights and sum(entry.is_call for entry in run.entries) >= self._fewest_calls

    def _run_eagerly(
        self, run: Run, returned: Sequence[Ref], callbacks: Callbacks | None = None
    ) -> list[Tensor]:
        with torch.enable_grad():
            inputs = self.shard_batch(run, run.inputs)
        views, needed = views_of_batch(run)
        inputs |= {ref: run.inputs[ref] for ref in needed}
        with _torch.unprofiled():
            made = replay_forward(run, inputs, {*run.kept, *returned}, callbacks)
            tensors = fill_kept(run, made | as_views(run, views, run.inputs))
            copies = [
                (run.inputs[r], inputs[r]) for r in run.batch if inputs[r] is not run.inputs[r]
            ]
            repeat_writes_before_backward(copies, tensors.values())
        run.draws.finish()
        return [tensors[ref] for ref in returned]

    def finish_eagerly(self, run: Run, error: BaseException) -> None:
        if isinstance(error, InexactError) or not (
            stops_capture(error) and can_replay_forward(run)
        ):
            return
        cause = cause_and_line(error)
        while not self._meet(run, can_end=True):
            if not self.serve_reader(run):
                return
        self._site.findings.warn_of_eager(cause)
        self._site.set_back(Level.SEGMENT)
        with run.progress.ending():
            self._before_real_calls()
            self._site.check(None, {}, eager=True)
            tensors = self._run_eagerly(run, run.end.key[1])
        raise FinishedEagerly(run.returning(tensors)) from None

    def call_for(self, call: StepCall, differentiated: tuple[Ref, ...]) -> StepCall | None:
        site, run, plan = self._site, call.python, call.segment_plan
        order.require(self.state.grid, 0, "the backward of a program")
        numbers = str([ref.index for ref in differentiated])
        site.check_backward(None, {"the outputs that have a gradient": numbers})
        if differentiated == plan.differentiated:
            return call
        expectation = site.expectations.get(held := run.end.key[2], Expectation())
        expectation = site.expectations[held] = expectation._replace(differentiated=differentiated)
        other = run.expecting(expectation, site.steps.capturer.tracing.log)
        try:
            with random_mode(self.state.plan):
                return site.steps.segment_call(self._request, other, exact=True)
        except Exception as error:
            site.findings.warn_of_eager(_as_obstacle(error))
            return None

    def begin_salvage(self) -> Mapping[int, Tensor]:
        """After an error in a module's call, whose inputs are sharded already."""
        if not self._site.check(None, self._facts, eager=True, family=_NO_PROGRAM):
            raise CommunicationError("the call has failed only on some ranks")
        return {}

    def note_read_logits(self, held: tuple[Ref, ...]) -> None:
        expectations = self._site.expectations
        expectations[held] = expectations.get(held, Expectation())._replace(reads_logits=True)

    def note_eager_backward(self, run: Run) -> None:
        self._site.findings.warn_of_eager(
            "backward needs a gradient of a gradient, that of a tensor inside a module's call, or "
            "a tensor that has changed since"
        )
        self._site.set_back(Level.EAGER, run)


def _reaches_hooked_leaf(run: Run) -> bool:
    """A backward program gives all gradients at once, so hooks would run in another order."""
    leaves = (tensor for tensor in run.inputs.values() if tensor.requires_grad and tensor.is_leaf)
    hooks = (hook for leaf in leaves for kind in _torch.gradient_hooks(leaf) for hook in kind)
    homes = (getattr(hook, "__module__", None) or "" for hook in hooks)
    if all(home.startswith("meshwright.") for home in homes):
        return False
    return any(meta.requires_grad for entry in run.entries if entry.is_call for meta in entry.metas)


def _place_of(run: Run) -> int:
    """A digest of how far the Python has come. The order of its calls may differ between ranks."""
    last = run.entries[-1].line
    names = Counter(name_of_entry(entry) for entry in run.entries)
    return zlib.crc32(repr((sorted(names.items()), last and last.number)).encode())


@contextlib.contextmanager
def _for_real() -> Iterator[None]:
    """Inside, torch calls run as they are, whatever the user's code has turned on."""
    with (
        _torch.untraced(),
        _torch.outside_function_transforms(),
        _torch.without_saved_tensor_hooks(),
    ):
        yield


def _as_obstacle(error: Exception) -> str:
    """Why a segment has no program. If the error is real, running eagerly will raise it again."""
    if isinstance(error, CommunicationError) or is_our_fault(error):
        raise error
    _log.debug("a segment runs eagerly", exc_info=error)
    return cause_and_line(error)


def _require_all_stopped(meeting: Meeting, cause: str | None) -> None:
    if meeting.has_finished_rank:
        raise CommunicationError(
            f"the ranks disagree on whether this step can be static: on this one, {cause}\n"
            "Run that line on every rank, or use static=False"
        )
