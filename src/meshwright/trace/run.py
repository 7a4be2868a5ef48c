"""One run of a step's Python, forward and backward, on the user's own objects."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.capture.failures import Line
from meshwright.errors import CaptureError, MeshwrightError
from meshwright.ir.garbage import pausing_collection
from meshwright.ir.graph import Role
from meshwright.tensor.nested import map_nested, replacing_tensors, tensors_of
from meshwright.trace.ambient import kernel_settings
from meshwright.trace.cursor import Cursor, Outcomes
from meshwright.trace.draws import Draws
from meshwright.trace.encoding import Number, Ref
from meshwright.trace.inputs import Inputs, is_parameter
from meshwright.trace.log import Entry, Event, Expectation, Key, Log
from meshwright.trace.modes import running
from meshwright.trace.modules import ModuleCalls
from meshwright.trace.pending import OWN_ATTRIBUTES, Pending, users_attributes
from meshwright.trace.progress import Milestone, StepProgress
from meshwright.trace.salvage import Leftovers, Split
from meshwright.trace.tracer import BreakHandler, Tracer
from meshwright.trace.writes import Writes

Function = Callable[[nn.Module, Any], Any]
Part = Callable[[Any], tuple[Any, float]]
"""Takes one microbatch out of the batch, and gives its weight in the loss."""

_PENDINGS = attrgetter("pendings")
_SOME_TENSOR = torch.empty(0, device="cpu")


class FinishedEagerly(Exception):
    """The step's function has returned `result`, with a real autograd graph and no backward."""

    def __init__(self, result: Any) -> None:
        super().__init__("the step had a graph break")
        self.result = result


class RunHandler(BreakHandler, Protocol):
    def attach(self, opened: OpenRun) -> None:
        """Take note of the run whose breaks are to be handled."""


@dataclass(frozen=True)
class Step:
    """`function(model, batch)`. With `backward`, the first tensor that it returns is the loss."""

    model: nn.Module
    function: Function
    batch: Any
    device: torch.device
    backward: bool = False
    accumulates: bool = False
    parts: Sequence[Part] = ()
    """With any, the function runs on each, and the loss is their weighted sum."""
    scale: Tensor | None = None
    """What the loss is multiplied by for backward."""
    loss_scale: Tensor | None = None
    """The part of `scale` that fp16 needs, and by which all gradients are divided afterwards."""
    split: Split | None = None
    has_idle_hooks: Callable[[nn.Module], bool] | None = None
    is_tentative: bool = False
    """Whether the caller undoes or repeats a run that fails, which then must write to nothing."""
    breaks: RunHandler | None = None
    """Without one, a graph break is refused. With one, the run ends in `FinishedEagerly`."""


@dataclass
class Run:
    """Its entries are a path through the log, so equal runs end in the same one."""

    entries: list[Entry]
    scalars: list[Number]
    inputs: Inputs
    batch: list[Ref]
    """For each of the batch's tensors."""
    results: Any
    """What the function returned, with a blank for each tensor. That has its attributes."""
    kept: dict[Ref, Tensor]
    """The pending tensors that the Python still holds."""
    draws: Draws
    deferred_hooks: dict[Tensor, list[Callable[[Tensor], Any]]]
    """The post-accumulate hooks that are to run after the program, in this order."""
    departure: Line | None
    """The first call that no earlier run had made there."""
    is_tentative: bool
    split: Split | None
    progress: StepProgress
    default_dtypes: set[torch.dtype]

    @property
    def end(self) -> Entry:
        return self.entries[-1]

    def returning(self, tensors: Sequence[Tensor]) -> Any:
        """What the function returned, with these tensors in it."""
        for blank, tensor in zip(tensors_of(self.results), tensors, strict=True):
            vars(tensor).update(vars(blank))
        return replacing_tensors(self.results, tensors)

    def check_global_state(self) -> None:
        """Raise if the run needs more than a program has, though an eager replay would do."""
        # Kernels that turn integers into floats read the default dtype as they run.
        if self.default_dtypes - {torch.get_default_dtype()}:
            raise CaptureError("it changes the default dtype midway")
        if self.draws.ends_midway:
            raise CaptureError("it rewinds a generator to a state between two random ops")
        leaves = (t for t in self.inputs.values() if t.requires_grad and t.is_leaf)
        if any(leaf.grad_dtype is not leaf.dtype for leaf in leaves):
            raise CaptureError("it uses a weight whose grad_dtype is not its dtype")

    def expecting(self, expectation: Expectation, log: Log) -> Run:
        """The same segment, for other uses of its outputs."""
        last, key = self.entries[-2], (*self.end.key[:3], expectation)
        end = last.child(key) or last.adopt(Entry(key, last.count))
        log.keep(end, len(self.entries))
        return replace(self, entries=[*self.entries[:-1], end])

    def abandon(self, error: BaseException | None = None) -> None:
        """No program will run, because of `error`."""
        leftovers = Leftovers(self.kept, self.entries, self.inputs, self.scalars, self.draws)
        with self.progress.ending():
            if error is not None and hasattr(error, "model_line"):  # a replay has raised it
                leftovers.settle(error, self.split, self.is_tentative)
            else:
                leftovers.salvage(writes=not self.is_tentative, is_refused=True)
        self.is_tentative = True  # it has written once


class Tracing:
    """The runs of one model."""

    def __init__(self, is_planning: bool = False) -> None:
        self.log, self.outcomes, self.is_planning = Log(), Outcomes(), is_planning
        self.stand_ins: set[bytes] = set()

    def run(self, step: Step, settings: Any = None, moved: Collection[Tensor] = ()) -> Run:
        """Runs with other `settings` share nothing. The step sees `moved` on its device."""
        opened = OpenRun(self, step, moved)
        with pausing_collection(), torch.set_grad_enabled(step.backward):
            with opened.settling(), opened.modes:
                opened.begin(settings)
                results, returned = _traced(step, opened.tracer)
            with opened.settling():
                opened.stop()
            kept = _release(opened.cursor)
        return opened.ended((Event.END, returned, tuple(kept)), results, kept)


class OpenRun:
    """A run whose Python is running. Its calls are logged from `begin` until `modes` is closed."""

    def __init__(self, tracing: Tracing, step: Step, moved: Collection[Tensor] = ()) -> None:
        self.step, self._batch = step, tensors_of(step.batch)
        inputs = Inputs(step.device, {*map(id, self._batch), *map(id, moved)})
        self.cursor = Cursor(tracing.log, tracing.outcomes, inputs, Writes(inputs, step.model))
        self.draws = Draws(step.device, tracing.stand_ins)
        modules = ModuleCalls(self.cursor, step.has_idle_hooks)
        self.tracer = Tracer(self.cursor, modules, self.draws, tracing.is_planning, step.breaks)
        self.modes = contextlib.ExitStack()
        self._first_settings = kernel_settings(step.device.type)
        self._is_tentative = step.is_tentative or tracing.is_planning
        self._progress = StepProgress()
        self._batch_refs: list[Ref] = []
        self._has_stopped = False

    def begin(self, settings: Any) -> None:
        cursor, step = self.cursor, self.step
        cursor.mark((Event.START, step.backward, len(step.parts), settings))
        self._batch_refs = [cursor.ref_of(tensor) for tensor in self._batch]
        cursor.mark((Event.START, *self._batch_refs))
        if step.breaks is not None:
            step.breaks.attach(self)
        self.modes.enter_context(running(self.tracer, step.model))

    @contextlib.contextmanager
    def settling(self) -> Iterator[None]:
        """If the code inside raises, make the writes and draws that the Python has come to."""
        try:
            yield
        except BaseException as error:
            if not self.tracer.has_ended:
                self._settle(error)
            raise

    def _settle(self, error: BaseException) -> None:
        cursor = self.cursor
        with contextlib.suppress(CaptureError):
            self._rewind()
        held = _release(cursor)
        cursor.log.prune(cursor.entry)
        with self._progress.ending():
            log = cursor.entries, cursor.inputs, cursor.scalars
            leftovers = Leftovers(held, *log, self.draws, self.step.accumulates)
            leftovers.settle(error, self.step.split, self._is_tentative)

    def _rewind(self) -> None:
        if not self._has_stopped:
            self._has_stopped = True
            self.cursor.writes.close()
            self._progress.stage = Milestone.PROGRAM
            self.draws.rewind()

    def stop(self) -> None:
        """Leave the tensors and generators as the program must find them, or refuse the run."""
        self._rewind()
        self.cursor.inputs.check_unchanged()
        if self.cursor.inputs.is_read:
            self.draws.check_not_read(self.cursor.inputs.values())
        self.tracer.special.check_arrays()
        self.tracer.special.old_gradients.check()
        last_settings = kernel_settings(self.step.device.type)
        if self.cursor.kernel_settings - {self._first_settings, last_settings}:
            raise CaptureError("it changes the precision or determinism of some ops only")

    def so_far(self) -> Run:
        cursor = self.cursor
        return Run(
            cursor.entries,
            cursor.scalars,
            cursor.inputs,
            self._batch_refs,
            None,
            {},
            self.draws,
            self.tracer.special.hooks.deferred,
            cursor.departure,
            self._is_tentative,
            self.step.split,
            self._progress,
            cursor.default_dtypes,
        )

    def ended(self, key: Key, results: Any, kept: dict[Ref, Tensor]) -> Run:
        self.cursor.log.keep(self.cursor.mark(key), len(self.cursor.entries))
        return replace(self.so_far(), results=results, kept=kept)

    def log_backward(self) -> None:
        """At a graph break: add a backward pass from all the tensors that the Python holds.

        If a function's backward cannot be logged, the log stays as it was.
        """
        cursor, tracer = self.cursor, self.tracer
        length, touched = len(cursor.entries), _touched(cursor)
        held = (touched | set(map(cursor.root, touched))) - cursor.inputs.keys()
        breaks, tracer.breaks = tracer.breaks, None
        try:
            cursor.mark((Event.CUT, tuple(sorted(held, key=attrgetter("index")))))
            tracer.callbacks.differentiate_segment()
        except Exception:
            cursor.log.prune(cursor.entry, spared=cursor.entries[length - 1])
            del cursor.entries[length:]
            cursor.entry, tracer.failure = cursor.entries[-1], None
            raise
        finally:
            tracer.breaks = breaks

    def cut(self, expectations: Mapping[tuple[Ref, ...], Expectation]) -> Run:
        """End the run at a graph break. From here on, the Python's calls run for real.

        `expectations` are by the refs of the tensors that the Python holds.
        """
        with _torch.untraced():
            self.stop()
            self.tracer.casts.hand_over()
        self.tracer.end()
        kept = _release(self.cursor)
        if any(isinstance(tensor, nn.Parameter) for tensor in kept.values()):
            raise CaptureError("it makes a parameter in forward: run the model once before")
        expectation = expectations.get((*kept,), Expectation())
        return self.ended((Event.END, (), (*kept,), expectation), None, kept)


def _traced(step: Step, tracer: Tracer) -> tuple[Any, tuple[Ref, ...]]:
    """Pending tensors inside returned objects that are no containers count as kept."""
    result = _weighted_sum(step, tracer)
    return map_nested(result, _without_tensor), tracer.cursor.encode(tensors_of(result))


def _without_tensor(path: Any, leaf: Any) -> Any:
    if not isinstance(leaf, Pending) or not (attributes := users_attributes(leaf)):
        return _SOME_TENSOR if isinstance(leaf, Tensor) else leaf
    with _torch.untraced():
        blank = _SOME_TENSOR.detach()
    vars(blank).update(attributes)
    return blank


def _weighted_sum(step: Step, tracer: Tracer) -> Any:
    if not step.parts:
        return _forward_and_backward(step, step.batch, 1.0, None, tracer)
    total = None
    for number, part in enumerate(step.parts):
        tracer.cursor.mark((Event.PHASE, Role.FORWARD, number))
        tracer.special.hooks.begin_microbatch()
        result = _forward_and_backward(step, *part(step.batch), number, tracer)
        if total is not None:
            pairs = zip(tensors_of(total), tensors_of(result))
            result = replacing_tensors(total, [a.detach() + b.detach() for a, b in pairs])
        total = result
    return total


def _forward_and_backward(
    step: Step, batch: Any, weight: float, microbatch: int | None, tracer: Tracer
) -> Any:
    result = step.function(step.model, batch)
    if tracer.is_segment and not tracer.has_ended:
        tracer.end_segment()
    if tracer.has_ended:
        raise FinishedEagerly(result)
    if weight != 1.0:
        result = map_nested(result, partial(_share, weight))
    if step.backward:
        loss = tensors_of(result)[0]
        if not loss.requires_grad:
            raise MeshwrightError("the loss depends on no parameter that requires grad")
        if step.loss_scale is not None and tracer.callbacks.has_differentiated and not microbatch:
            _scale_gradients(tracer.cursor, step.loss_scale, is_in_parts=bool(step.parts))
        loss = loss if step.scale is None else loss * step.scale
        tracer.cursor.mark((Event.PHASE, Role.BACKWARD, microbatch))
        # Not ones_like: the seed must not wait for the loss of all microbatches.
        seed = torch.ones(loss.shape, dtype=loss.dtype, device=loss.device)
        with torch.autocast(loss.device.type, enabled=False):
            loss.backward(seed)
    return result


@torch.no_grad()
def _scale_gradients(cursor: Cursor, loss_scale: Tensor, is_in_parts: bool) -> None:
    """Those that a backward pass of the user's has left."""
    with _torch.no_function_modes():
        weights = [t for t in cursor.inputs.values() if is_parameter(t) and t.requires_grad]
    for weight in weights:
        if (grad := weight.grad) is None:
            continue
        if is_in_parts:
            raise CaptureError("it runs a backward pass in each inexact microbatch, in fp16")
        weight.grad = grad * loss_scale


def _share(weight: float, path: Any, value: Tensor) -> Tensor:
    """Of the loss or a metric, in the mean over microbatches."""
    if value.ndim or not value.is_floating_point():
        raise MeshwrightError(
            f"the metric {path[-1]!r} is no float scalar, and with exact=False the microbatches' "
            "metrics are averaged like their losses: return a mean, or use microbatches=1"
        )
    return value * weight


def _release(cursor: Cursor) -> dict[Ref, Tensor]:
    """The pending tensors that the Python has kept. The log hands out only untouched ones again."""
    cursor.close()
    suspects = cursor.changed.keys() | _touched(cursor)
    if not suspects:
        return {}
    watched: dict[Ref, weakref.ref[Any]] = {}
    for entry in cursor.entries:
        if not suspects.isdisjoint(entry.refs):
            watched.update(zip(entry.refs, map(weakref.ref, entry.pendings or ())))
            cursor.log.drop_pendings(entry)
    gc.collect(0)  # the run's own garbage, such as a closure that refers to itself
    return {ref: held for ref, watch in watched.items() if (held := watch()) is not None}


def _touched(cursor: Cursor) -> set[Ref]:
    """The pending tensors that are referred to outside their entries, or have attributes."""
    holder = [object()]  # Pythons differ in what they count, so this one is counted alike
    pendings = [*chain.from_iterable(filter(None, map(_PENDINGS, cursor.entries))), *holder]
    *counts, usual = map(sys.getrefcount, pendings)
    pendings.pop()
    attributes = sum(map(len, map(vars, pendings))) - OWN_ATTRIBUTES * len(pendings)
    if not attributes and not any(map(weakref.getweakrefcount, pendings)):  # as is usual
        return {cursor.refs[id(each)] for each, count in zip(pendings, counts) if count > usual}
    has_attributes = map(OWN_ATTRIBUTES.__lt__, map(len, map(vars, pendings)))
    marks = has_attributes, map(weakref.getweakrefcount, pendings), map(usual.__lt__, counts)
    return {cursor.refs[id(each)] for flags in marks for each in compress(pendings, flags)}
