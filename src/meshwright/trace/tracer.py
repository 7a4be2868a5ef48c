"""The mode under which a step's Python runs. No kernel does: each call is looked up in the log."""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any, Protocol

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from meshwright import _torch
from meshwright._torch import dispatch_modes, function_modes, in_function_transform
from meshwright.capture.failures import blame, cause_and_line, stops_capture, users_line
from meshwright.capture.recorder import is_capturing
from meshwright.errors import CaptureError, NoBreakError
from meshwright.tensor.nested import tensors_of
from meshwright.trace.ambient import Ambient, ambient, kernel_settings
from meshwright.trace.arrays import has_arrays, with_tensors
from meshwright.trace.backward import (
    HAS_CHECKPOINT,
    HAS_HOOK,
    Callbacks,
    packs_exactly,
)
from meshwright.trace.calls import CallKind, as_on_real_tensors, kind_of
from meshwright.trace.casts import Casts
from meshwright.trace.cursor import Cursor
from meshwright.trace.draws import Draws
from meshwright.trace.encoding import Ref, UnloggableError, scalar_at, with_builtin_atoms
from meshwright.trace.inputs import is_parameter
from meshwright.trace.log import Entry, Event, Key, written_by
from meshwright.trace.modules import ModuleCalls
from meshwright.trace.patches import calls_a_patch
from meshwright.trace.pending import Pending
from meshwright.trace.special import SpecialCalls

# An enum's members are slow to look up.
_ORDINARY, _ARITHMETIC = CallKind.ORDINARY, CallKind.ARITHMETIC
_PLAIN, _FOREIGN = CallKind.PLAIN, CallKind.FOREIGN
_COMPUTING = (_ORDINARY, _ARITHMETIC, CallKind.CHOOSES_KERNEL)
_MAY_BREAK = (
    *_COMPUTING,
    CallKind.READ,
    CallKind.LITERAL,
    CallKind.IS_INFERENCE,
    CallKind.ADDRESS,
    CallKind.SETS_DATA,
    CallKind.SHARDING,
    CallKind.AUTOGRAD,
    CallKind.HOOK,
    CallKind.COPY,
    CallKind.DUAL,
    CallKind.UNDECLARED,
)
"""Calls of these kinds are refused before they have left anything in the log."""
_NUMBERS = {int, float, numpy.float64, numpy.float32, numpy.int64, numpy.int32}
HIDDEN_GRADIENT = "it calls an autograd function in C++, whose backward cannot be seen"
_WRITES_TO_LEAF = "leaf Variable that requires grad is being used in an in-place operation"
SCRIPT_WRITES = "it changes an activation in place from TorchScript or an extension"
_WRITES_CONJUGATE = "it writes to a conjugate view from outside the step: clone that first"
_CANNOT_END = "it checkpoints random ops, or differentiates inside an autograd.Function"
_running = threading.local()


class BreakHandler(Protocol):
    """Decides what happens where a run cannot go on without values."""

    is_segment: bool
    """Whether real autograd will run the backward, even if no break comes."""

    def handle(self, cause: str | None, wanted: Sequence[Ref] = ()) -> list[Tensor] | None:
        """Either end the run and give its pending tensors values, or return those of `wanted`.

        `cause` is None where a segment's Python has ended.
        """


def running_tracer() -> Tracer | None:
    return getattr(_running, "tracer", None)


def set_running_tracer(tracer: Tracer | None) -> None:
    _running.tracer = tracer


class Tracer(TorchFunctionMode):
    """For one run."""

    def __init__(
        self,
        cursor: Cursor,
        modules: ModuleCalls,
        draws: Draws,
        is_planning: bool,
        breaks: BreakHandler | None,
    ) -> None:
        self.modules, self._device_type = modules, cursor.inputs.device.type
        self.cursor, self.draws, self.casts = cursor, draws, Casts(cursor)
        resumed = partial(_resumed, weakref.ref(self))  # a cycle would keep the batch alive
        self.callbacks = Callbacks(cursor, resumed)
        self.special = SpecialCalls(cursor, self.callbacks, resumed, is_planning)
        self.failure: Exception | None = None
        """The first that real tensors would not have raised, even if the Python catches it."""
        self.breaks, self.is_segment = breaks, breaks is not None and breaks.is_segment
        self.special.hooks.are_logged = not self.is_segment
        self.is_planning = is_planning
        self.has_ended = False
        """After a graph break, calls run for real."""
        self.changes_weights = False
        self.op_logger, self.unprofiled = contextlib.ExitStack(), contextlib.ExitStack()
        """The parts of `modes.running` that a graph break leaves early."""
        self._began_in_inference = torch.is_inference_mode_enabled()

    def check(self) -> None:
        """Raise if the log is not all that the Python has done."""
        if self.failure is not None:
            raise self.failure
        if self.has_hidden_gradient():
            raise CaptureError(HIDDEN_GRADIENT)

    def has_hidden_gradient(self) -> bool:
        """Whether real autograd has tied the result of an op to more than the log knows."""
        cursor = self.cursor
        if self.has_ended:
            return False
        with _torch.no_function_modes():
            # A list, since asking a stale view for its node logs an op.
            made = [ref for ref in cursor.changed if ref not in cursor.inputs]
            tied = (ref for ref in made if cursor.tensor(ref).grad_fn is not None)
            return any(not cursor.changed[ref].requires_grad for ref in tied)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kind = kind_of(function)
        if kind is _PLAIN or self.has_ended:
            return function(*args, **kwargs) if kwargs else function(*args)
        try:
            if types and _torch.has_overriding_subclass(types):
                return NotImplemented  # it goes first, and its own calls come here
            if function_modes():
                with _torch.LowestFunctionMode(self):
                    return function(*args, **(kwargs or {}))
            if type(function) is FunctionType and _runs_users_code(function, kind):
                return _torch.call_inside(self, function, types, args, kwargs or {})
            if has_other_mode := dispatch_modes() != 1:
                self._check_other_modes(kind, (args, kwargs))
                has_other_mode = kind in _COMPUTING
            if kind is _FOREIGN or has_other_mode or in_function_transform():
                if kind is CallKind.READ and not _is_transformed(args):
                    with _torch.outside_function_transforms():
                        return self.special.read(function, args, kwargs or {})
                return function(*args, **(kwargs or {}))  # the ops that it comes to are logged
            if kind is _ORDINARY or kind is _ARITHMETIC:
                return self.call(function, args, kwargs, ambient(), kind is _ARITHMETIC)
            if kind is CallKind.CHOOSES_KERNEL:
                return self.call(function, args, kwargs, (*ambient(), _torch.allowed_kernels()))
            if kind is CallKind.SETS_DATA:
                self._before_change([self.cursor.ref_of(args[0])])
            if self.is_segment and kind is CallKind.AUTOGRAD:
                raise CaptureError("it runs a backward pass")
            if self.is_segment and kind is CallKind.HOOK and type(args[0]) is Pending:
                raise CaptureError(HAS_HOOK)
            return self.special.run(kind, function, args, kwargs or {}, self.call)
        except Exception as error:
            if self.has_ended:  # at a break inside this call
                raise
            is_read = kind is CallKind.READ and not _is_transformed(args)
            may_break = kind in _MAY_BREAK and stops_capture(error) and self.failure is None
            may_break = may_break and not isinstance(error, NoBreakError)
            if self.breaks is None or not (may_break and (is_read or self.can_end())):
                self.note(error)
                raise
            wanted = self.cursor.encode(tensors_of((args, kwargs))) if is_read else ()
            blame(error, users_line())
            if (values := self.breaks.handle(cause_and_line(error), wanted)) is not None:
                with _torch.outside_function_transforms():
                    return self.special.read(function, args, kwargs or {}, values)
        return as_on_real_tensors(function, args)(*args, **(kwargs or {}))

    def _check_other_modes(self, kind: CallKind, arguments: Any) -> None:
        """Such a mode acts below autograd, but a replay would differentiate its ops."""
        if _torch.dispatch_mode_packages() <= {"torch", "meshwright"}:
            return
        is_recorded = kind in _COMPUTING and torch.is_grad_enabled()
        needs_grad = is_recorded and any(map(self.cursor.requires_grad, tensors_of(arguments)))
        if needs_grad or kind is CallKind.AUTOGRAD:
            raise CaptureError("it differentiates ops under a TorchDispatchMode of yours")

    def break_here(self, cause: str) -> bool:
        """Between two calls. Returns whether the run has ended."""
        if self.breaks is not None and self.failure is None and self.can_end():
            self.breaks.handle(f"{cause}{users_line() or '.'}")
        return self.has_ended

    def end_segment(self) -> None:
        """Where the Python of a segment has ended without a break."""
        self.check()
        if self.breaks is None or not self.can_end():
            raise CaptureError(_CANNOT_END)
        self.breaks.handle(None)

    def can_end(self) -> bool:
        """Whether the Python could go on eagerly from here: only between two calls of forward."""
        callbacks = self.callbacks
        if callbacks.depth or callbacks.has_differentiated or in_function_transform():
            return False
        is_in_checkpoint = _torch.saved_tensor_hooks() is not None
        if not (self.draws.has_begun and (is_in_checkpoint or callbacks.users_code())):
            return True
        # A checkpoint's real second run needs the generators' states. Only the CPU's last is known.
        first = callbacks.first_checkpoint()
        later = [] if first is None else self.cursor.entries[first:]
        if self._device_type != "cpu" and (later or is_in_checkpoint):
            return False
        return not any(entry.key[0] is Event.DRAW for entry in later)

    def end(self) -> None:
        """Let all later calls through. The function mode cannot be left from inside a call."""
        self.has_ended, _running.tracer = True, None
        is_capturing.set(False)
        self.callbacks.close()
        self.unprofiled.close()
        if dispatch_modes() == 1 and self._is_outside_inference():
            self.op_logger.close()

    def can_be_left(self) -> bool:
        """Whether it has ended, and no mode or context is in the way of leaving the run's."""
        is_alone = function_modes() == 1 and not dispatch_modes()
        return self.has_ended and is_alone and self._is_outside_inference()

    def _is_outside_inference(self) -> bool:
        """When `inference_mode` ends, it puts back whether dispatch modes were on."""
        return not (self._began_in_inference or torch.is_inference_mode_enabled())

    def note(self, error: Exception) -> None:
        if self.failure is None and takes_for_a_leaf(error):
            self.failure = CaptureError(SCRIPT_WRITES)
        elif self.failure is None and stops_capture(error):
            self.failure = error

    def call(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        settings: tuple[Any, ...],
        has_scalars: bool = False,
        is_op: bool = False,
    ) -> Any:
        cursor = self.cursor
        values, names = ((*args, *kwargs.values()), (*kwargs,)) if kwargs else (args, ())
        if has_scalars and not _NUMBERS.isdisjoint(map(type, values)):
            values = self._with_scalars(function, values)
        try:
            key: Key = function, cursor.encode(values), names, settings
        except UnloggableError as error:
            if kwargs and isinstance(kwargs.get("generator"), torch.Generator):
                return self._draw(function, args, dict(kwargs), settings, is_op)
            if has_arrays((args, kwargs)):
                args, kwargs = with_tensors(function, args, kwargs, cursor.requires_grad)
                return self.call(function, args, kwargs, settings, has_scalars, is_op)
            if is_op:
                raise CaptureError(f"it hands a {error} to {function}") from None
            if type(function) is FunctionType:  # the argument may be a function of the user's
                return _torch.call_inside(self, function, (), args, kwargs or {})
            if error.is_derived_atom:
                kwargs = {name: with_builtin_atoms(each) for name, each in (kwargs or {}).items()}
                return self.call(function, with_builtin_atoms(args), kwargs, settings, has_scalars)
            return function(*args, **(kwargs or {}))
        if cursor.unwatched:
            self.special.hooks.watch()
        cursor.kernel_settings.add(kernel_settings(self._device_type))
        cursor.default_dtypes.add(settings[2])
        entry = cursor.entry.next
        if entry is None or entry.key != key:
            entry = cursor.find_call(key)
        if entry.outcome.written:
            self._before_change(written_by(entry))
        if settings[1] and torch.is_autocast_cache_enabled():
            self.casts.note(entry)
        if self.is_segment and (settings[3] or entry.outcome.written) and not is_op:
            self._check_segment_call(entry, Ambient(*settings))
        if (shortcut := entry.shortcut) is None or is_op:
            draw = entry.outcome.draws and self.draws.take(kwargs and kwargs.get("generator"))  # type: ignore[arg-type]
            result = cursor.take(entry, is_op)
            if draw:
                cursor.mark((Event.DRAW, *draw))
        else:
            cursor.entry = entry
            cursor.entries.append(entry)
            result = entry.pendings[0] if shortcut < 0 else values[shortcut]  # type: ignore[index]
        if settings[3]:
            self.callbacks.finish_call()
        return result

    def _before_change(self, refs: Sequence[Ref]) -> None:
        self.casts.check_change(refs)
        inputs, roots = self.cursor.inputs, map(self.cursor.root, refs)
        for tensor in [inputs[ref] for ref in roots if ref in inputs]:
            self.changes_weights |= is_parameter(tensor)
            with _torch.no_function_modes():
                if tensor.is_conj() or tensor.is_neg():  # the log takes its copies for itself
                    raise NoBreakError(_WRITES_CONJUGATE)

    def _check_segment_call(self, entry: Entry, settings: Ambient) -> None:
        """Break before a call that would make all of the segment run eagerly."""
        cursor, cause = self.cursor, None
        roots = [cursor.root(ref) for ref in written_by(entry)]
        if real := [cursor.inputs[root] for root in roots if root in cursor.inputs]:
            needs_grad = entry.changed or any(
                cursor.meta(r).requires_grad for r in written_by(entry)
            )
            if any(map(is_parameter, real)):
                cause = "it changes a parameter"
            elif settings.grad and needs_grad:
                cause = "it changes an earlier activation in place"
        if settings.packs and not (packs_exactly() and self.callbacks.needs_no_second_run(entry)):
            cause = HAS_CHECKPOINT
        if cause is not None and self.can_end():
            raise CaptureError(cause)

    def _with_scalars(self, function: Any, values: Sequence[Any]) -> Sequence[Any]:
        if type(values[0]) in _NUMBERS and function.__name__.startswith("pow"):
            return values  # the gradient has the base's logarithm, which no formula finds again
        return [self._scalar(value) if type(value) in _NUMBERS else value for value in values]

    def _scalar(self, number: Any) -> Any:
        if number == 0 and math.copysign(1, number) < 0:
            return number  # it would be taken for the 0.0 of an earlier step
        scalars = self.cursor.scalars
        scalars.append(number.item() if isinstance(number, numpy.number) else number)
        return scalar_at(len(scalars) - 1, type(scalars[-1]))

    def _draw(
        self, function: Any, args: Any, kwargs: dict[str, Any], settings: Any, is_op: bool
    ) -> Any:
        """A random call with a generator of the user's."""
        generator = kwargs.pop("generator")
        if self.cursor.log.owns(generator):
            raise CaptureError(f"it hands {function.__name__} an object that cannot be logged")
        if not _torch.is_default_generator(generator):
            if (twin := self.draws.twin_of(generator)) is None:
                if not tensors_of((args, kwargs)):  # it needs no values, so it can run now
                    self.draws.check_state(generator)
                    with _torch.untraced():
                        return function(*args, **kwargs, generator=generator)
                twin = self.cursor.log.generator(len(self.draws.explicit_states), generator.device)
                self.draws.add(generator, twin)
            kwargs["generator"] = twin
        return self.call(function, args, kwargs, settings, is_op=is_op)


def _runs_users_code(function: FunctionType, kind: CallKind) -> bool:
    return kind is _FOREIGN or (kind in _COMPUTING and calls_a_patch(function))


def takes_for_a_leaf(error: Exception) -> bool:
    """Code that bypasses torch functions meets real autograd, to which a pending tensor is one."""
    return _WRITES_TO_LEAF in str(error) and not hasattr(error, "model_line")


def _is_transformed(args: Any) -> bool:
    return any(_torch.without_function_transforms(each) is not each for each in tensors_of(args))


def _resumed(tracer: weakref.ref[Tracer]) -> Any:
    return _torch.LowestFunctionMode(tracer())
