"""Python that autograd runs: hooks, `autograd.Function`s, and activation checkpointing.

Autograd never sees a pending tensor. The log says which callback it would come to next, and with
what. So the callback is called here, and its torch calls are checked like those of forward.
"""

from __future__ import annotations

import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, FunctionCtx
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import RemovableHandle

from meshwright import _torch
from meshwright.errors import CaptureError, NoBreakError
from meshwright.tensor.nested import tensors_of
from meshwright.trace.ambient import Ambient, ambient
from meshwright.trace.cursor import Cursor
from meshwright.trace.encoding import Ref, UnloggableError
from meshwright.trace.inputs import Refuse
from meshwright.trace.log import NOTHING, Entry, Event, written_by
from meshwright.trace.patches import is_stock
from meshwright.trace.pending import Pending
from meshwright.trace.rehearsal import Rehearsal
from meshwright.trace.rollback import is_installed

Hook = Callable[..., Any]
HAS_HOOK = "it has a hook on a gradient"
HAS_FUNCTION = "it applies an autograd.Function of yours, or a reentrant checkpoint"
HAS_CHECKPOINT = "it has saved-tensor hooks, or a checkpoint around code of yours or around a write"
_SHARED_GRADIENT = "it returns a view of a tensor from outside the step as a gradient: clone it"
_is_installed = cache(is_installed)
_DONE, _RETURN = Event.DONE, Event.RETURN  # an enum's members are slow to look up


class Callbacks:
    def __init__(self, cursor: Cursor, resumed: Callable[[], Any]) -> None:
        """Inside `resumed()`, torch calls are logged again."""
        self._cursor, self._resumed = cursor, resumed
        self.by_position: dict[int, Hook] = {}
        """Of the entry that made each."""
        self._rehearsal: Rehearsal | None = None
        self._functions: dict[type, int] = {}
        """Each `autograd.Function`, with the position of its first use."""
        self._first_pack: int | None = None
        self._packs_exactly = True
        self.has_differentiated = False
        self.depth = 0
        """How many forwards of functions and callbacks are running."""

    def close(self) -> None:
        self.by_position.clear()
        self._stop_rehearsal()

    def _stop_rehearsal(self) -> None:
        if self._rehearsal is not None:
            self._rehearsal.stop()
            self._rehearsal = None

    def users_code(self) -> str | None:
        """What in backward is the user's Python, which may run neither early nor not at all."""
        entries = self._cursor.entries
        if any(entries[at].key[0] is Event.HOOK for at in self.by_position):
            return HAS_HOOK
        if not all(map(is_librarys, self._functions)):
            return HAS_FUNCTION
        if self._first_pack is None:
            return None
        packed = (entry for entry in entries if entry.is_call and Ambient(*entry.key[3]).packs)
        is_plain = self._packs_exactly and all(map(self.needs_no_second_run, packed))
        return None if is_plain else HAS_CHECKPOINT

    def needs_no_second_run(self, entry: Entry) -> bool:
        """For a call under a checkpoint: whether the compiler may recompute it instead."""
        cursor = self._cursor
        if any(cursor.root(ref) in cursor.inputs for ref in written_by(entry)):
            return False
        return entry.line is None or _is_installed(entry.line.path)

    def first_checkpoint(self) -> int | None:
        """The position of the first callback that may have saved the state of a generator."""
        starts = [at for function, at in self._functions.items() if not is_librarys(function)]
        if self._first_pack is not None:
            starts.append(self._first_pack)
        return min(starts, default=None)

    def differentiate_segment(self) -> None:
        """Finish the log's last entry, a cut. Only libraries' functions have callbacks there."""
        self._stop_rehearsal()  # it has taken the log for a whole step's
        if self._functions:
            self.differentiate(has_result=False)
        else:
            self._cursor.mark((Event.DONE,))

    def watch(self, ref: Ref, register: Hook, hook: Hook) -> None:
        """`register(tensor, hook)` is what a replay calls."""
        self.by_position[len(self._cursor.entries)] = hook
        self._cursor.mark((Event.HOOK, ref, register))

    def add_hook(self, ref: Ref, register: Hook, hook: Hook) -> RemovableHandle:
        hooks: OrderedDict[int, Hook] = OrderedDict()
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        self.watch(ref, register, partial(run_hooks, hooks))
        return handle

    def differentiate(self, has_result: bool) -> Any:
        """Finish a call of `backward` or `grad`, the log's last entry."""
        if torch.is_anomaly_enabled():
            raise CaptureError("it turns on anomaly detection, which looks at each gradient")
        self.has_differentiated = True
        if self.by_position:
            return _torch.inside_backward(self.finish_call, self._resumed)
        if has_result:
            return self.finish_call()
        self._cursor.mark((Event.DONE,))
        return None

    def finish_call(self) -> Any:
        """Run the callbacks of the call that is open, and return its result."""
        cursor = self._cursor
        while True:
            entry = cursor.entry.next or self._rehearse()  # autograd always does the same next
            value = cursor.take(entry)
            if entry.key[0] is _DONE:
                return value
            _, role, position, grad = entry.key
            callback = self._pack if role == "pack" else self.by_position[position]
            returned = self._call_back(grad, callback, *value)
            if role == "backward" or role == "hook":
                self._check_gradients(returned)
            self._return(returned)

    def _check_gradients(self, returned: Any) -> None:
        """Autograd may keep one as `.grad` without a copy, and clipping then writes to it."""
        cursor = self._cursor
        for grad in tensors_of(returned):
            if type(grad) is Pending and cursor.root(cursor.ref_of(grad)) in cursor.inputs:
                raise NoBreakError(_SHARED_GRADIENT)

    def _rehearse(self) -> Entry:
        cursor = self._cursor
        if self._rehearsal is None:
            self._rehearsal = Rehearsal(cursor.entries, cursor.scalars, cursor.inputs.device)
        key, outcome, operands = self._rehearsal.next_event()
        return cursor.add(key, outcome if outcome.result is not None else NOTHING, operands)

    def _pack(self, tensor: Tensor) -> None:
        position = len(self._cursor.entries) - 1
        self._first_pack = self._first_pack or position
        self._packs_exactly = self._packs_exactly and packs_exactly()
        pack, unpack = _torch.saved_tensor_hooks()
        self.by_position[position] = partial(unpack, pack(tensor))

    def _call_back(self, grad: bool, callback: Hook, *args: Any) -> Any:
        was_enabled = torch.is_grad_enabled()
        _torch.set_grad_enabled(grad)
        self.depth += 1
        try:
            with self._resumed():
                return callback(*args)
        except Exception:
            self._cursor.mark((Event.RAISE,))
            raise
        finally:
            self.depth -= 1
            _torch.set_grad_enabled(was_enabled)

    def _return(self, value: Any) -> None:
        try:
            (encoded,) = self._cursor.encode([value])
        except UnloggableError as error:
            raise TypeError(f"autograd expects tensors from Python, not a {error}") from None
        self._cursor.mark((_RETURN, encoded))

    def apply(self, function: Any, args: Sequence[Any]) -> Any:
        """`function.apply`."""
        cursor = self._cursor
        refs = [cursor.ref_of(arg) if isinstance(arg, Tensor) else None for arg in args]
        needs = tuple(isinstance(arg, Tensor) and cursor.requires_grad(arg) for arg in args)
        context, position = _Context(needs, cursor.inputs.refuse), len(cursor.entries)
        self._functions.setdefault(function, position)
        cursor.mark((Event.APPLY, function.__name__, tuple(filter(None, refs)), ambient()))
        result = self._call_back(False, _forward, function, context, args)
        outputs = result if isinstance(result, tuple) else (result,)
        is_tensor = [isinstance(output, Tensor) for output in outputs]
        self.by_position[position] = partial(_backward, function, context, refs, is_tensor)
        self._return(([each for each in outputs if isinstance(each, Tensor)], *context.marks()))
        made = iter(self.finish_call())
        outputs = tuple(next(made) if isinstance(each, Tensor) else each for each in outputs)
        return outputs if isinstance(result, tuple) else outputs[0]


def by_position(function: Any, args: Any, kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """The arguments of `function.apply`, in the order in which its backward returns gradients."""
    takes_context = function.setup_context is Function.setup_context
    bound = inspect.signature(function.forward).bind(*[None] * takes_context, *args, **kwargs)
    if bound.kwargs:
        raise TypeError(f"{function.__name__}.apply cannot pass {[*bound.kwargs]} by position")
    return bound.args[takes_context:]


def is_librarys(function: type) -> bool:
    """Whether an `autograd.Function` runs none of the user's code."""
    file = getattr(sys.modules.get(function.__module__), "__file__", None)
    return function is not CheckpointFunction and file is not None and _is_installed(file)


def packs_exactly() -> bool:
    """PyTorch's own saved-tensor hooks give back the values that they were given."""
    hooks = _torch.saved_tensor_hooks()
    return all(type(hook) is FunctionType and is_stock(hook) for hook in hooks)


class _Context(FunctionCtx):
    """The `ctx` of a user's `autograd.Function`."""

    def __init__(self, needs_input_grad: tuple[bool, ...], refuse: Refuse) -> None:
        self._refuse = refuse
        self.needs_input_grad, self.materialize_grads = needs_input_grad, True
        self.to_save = self.dirty_tensors = self.non_differentiable = ()  # type: ignore[assignment]
        self._unpacked: tuple[Tensor, ...] | None = ()

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        if self._unpacked is None:
            self._refuse("it reads an autograd.Function's saved_tensors outside its backward")
        return self._unpacked

    saved_variables = saved_tensors

    def marks(self) -> tuple[Any, ...]:
        """What forward has told autograd."""
        marks = self.to_save, self.dirty_tensors, self.non_differentiable, self.materialize_grads
        self.to_save = self.dirty_tensors = self.non_differentiable = ()  # type: ignore[assignment]
        self._unpacked = None
        return marks


def _forward(function: Any, context: _Context, args: Sequence[Any]) -> Any:
    if function.setup_context is Function.setup_context:
        result = function.forward(context, *args)
    else:
        result = function.forward(*args)
        function.setup_context(context, tuple(args), result)
    marked = {*map(id, context.dirty_tensors), *map(id, context.non_differentiable)}
    inputs = {id(arg) for arg in args if isinstance(arg, Tensor)} - marked

    def as_output(output: Any) -> Any:
        """Autograd returns a view in the place of an input, and the log must know of it."""
        return output.view_as(output) if id(output) in inputs else output

    return tuple(map(as_output, result)) if isinstance(result, tuple) else as_output(result)


def _backward(
    function: Any,
    context: _Context,
    inputs: list[Ref | None],
    is_tensor: list[bool],
    grads: Sequence[Tensor | None],
    saved: tuple[Tensor, ...],
) -> list[Tensor | None]:
    """A replay's function takes and returns only the tensors."""
    context._unpacked, remaining = saved, iter(grads)
    backward = function.backward if function.vjp is Function.vjp else function.vjp
    given = [next(remaining) if flag else None for flag in is_tensor]
    is_boxed = getattr(function, "boxed_grads_call", False)
    result = backward(context, given) if is_boxed else backward(context, *given)
    context._unpacked = None
    results = result if isinstance(result, tuple) else (result,)
    if len(results) < len(inputs) or any(each is not None for each in results[len(inputs) :]):
        counts = f"{len(results)} gradients for {len(inputs)} inputs"
        raise RuntimeError(f"{function.__name__}.backward returns {counts}")
    return [grad for grad, ref in zip(results, inputs) if ref is not None]


def run_hooks(hooks: Mapping[int, Hook], first: Any, *others: Any) -> Any:
    """Each gets what the one before it returned."""
    result = None
    for hook in list(hooks.values()):
        if (returned := hook(first, *others)) is not None:
            first = result = returned
    return result
