"""Follows a step's Python line by line, and tells the journal what each line is about to touch.

The tracer sees every frame: properties, decorators, hooks, `super()`, a custom backward.
"""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

from meshwright import _torch
from meshwright.capture.state import places
from meshwright.capture.state.attributes import everything, look_up
from meshwright.capture.state.bytecode import (
    ANY,
    REFLECTIVE,
    Accessor,
    Chain,
    Scope,
    chains_by_line,
)
from meshwright.capture.state.journal import Journal
from meshwright.capture.state.native import SCALAR_TYPES, ObjectKind, is_machinery, kind_of
from meshwright.capture.state.places import ABSENT, Line
from meshwright.errors import CaptureError


class Observer(Protocol):
    def module_entered(self, module: Any) -> None: ...
    def module_left(self, module: Any, output: Any) -> None: ...
    def raised(self, error: BaseException) -> None: ...


class _Reach(Enum):
    """How far a frame is followed."""

    NOTHING = 0
    ARGUMENTS = 1
    """PyTorch's globals are its caches and counters, which change no result."""
    EVERYTHING = 2


class Tracer:
    def __init__(self, journal: Journal, observer: Observer) -> None:
        self.journal, self.observer = journal, observer
        self.stack: list[_Frame] = []
        self.nested_code: set[CodeType] = set()
        """Of the functions that the step may itself have made."""
        self.is_paused = False
        self.stores = 0
        self.refusal: CaptureError | None = None
        """Raising it has ended the tracing, and the model's own `try` may have caught it."""

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        outer = sys.gettrace()
        sys.settrace(self)
        try:
            yield
            if sys.gettrace() is not self:
                raise self.refusal or CaptureError("a debugger has taken over Python's tracing")
        finally:
            sys.settrace(outer)

    def untraced(self, function: Callable[..., Any], *args: Any) -> Any:
        tracer: object = sys.gettrace()
        if self.is_paused or tracer is not self:
            return function(*args)
        self.is_paused = True
        # Python 3.11 runs all code slowly while tracing. Later ones are slow to switch it.
        sys.settrace(None) if sys.version_info < (3, 12) else None
        try:
            return function(*args)
        finally:
            self.is_paused = False
            sys.settrace(self) if sys.version_info < (3, 12) else None

    def __call__(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self.is_paused:
            return None
        module, caller = frame.f_globals.get("__name__") or "", self.stack and self.stack[-1]
        package = module.partition(".")[0]
        if module.endswith("importlib._bootstrap") or module == "_frozen_importlib":
            self.is_paused, frame.f_trace_lines = True, False
            return self._importing
        if package == "torch":
            reach = _Reach(_torch.python_reach(module, frame))
        elif (package, frame.f_code.co_name) == ("typing", "inner"):
            reach = _Reach.NOTHING  # its cache holds the annotations of all that was imported
        elif package in sys.stdlib_module_names:
            reach = caller.reach if caller and caller.frame is frame.f_back else _Reach.NOTHING
        else:
            reach = _Reach.NOTHING if is_machinery(module) else _Reach.EVERYTHING
        if reach is _Reach.NOTHING:
            return None
        is_shown = package != "torch" and package not in sys.stdlib_module_names
        self.stack.append(_Frame(self, frame, reach, None if is_shown else self.line))
        return self.stack[-1]

    @property
    def line(self) -> Line:
        """The innermost running line that is neither PyTorch's nor Python's own."""
        return self.stack[-1].line if self.stack else ("", 0)

    def _importing(self, frame: FrameType, event: str, arg: Any) -> Any:
        """What a module does when it is first imported belongs to no step."""
        if event == "return":
            self.is_paused = False
            if self.stack:
                self.stack[-1].hold([arg])
                self.stack[-1].follow_line()
        return self._importing


class _Frame:
    """Where a chain has no root, its names are tried on every old object that the frame has had."""

    def __init__(self, tracer: Tracer, frame: FrameType, reach: _Reach, line: Line | None) -> None:
        self.tracer, self.journal, self.frame, self.reach = tracer, tracer.journal, frame, reach
        self._callers_line, code = line, frame.f_code
        self._chains = chains_by_line(code, code.co_firstlineno)
        self._stores = tracer.stores
        self._waiting: list[Any] = []
        self._held: dict[int, Any] = {}
        self._names: set[tuple[Any, bool]] = set()
        self._receiver = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        tracer.nested_code.update(each for each in code.co_consts if type(each) is CodeType)
        if code is _torch.MODULE_CALL:
            tracer.observer.module_entered(self._receiver)

    @property
    def line(self) -> Line:
        return self._callers_line or (self.frame.f_code.co_filename, self.frame.f_lineno)

    def __call__(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "line":
            try:
                self.follow_line()
            except CaptureError as error:
                self.tracer.refusal = error
                raise
        elif event == "exception":
            self.tracer.observer.raised(arg[1])
        elif event == "return":
            frame.f_trace = None
            self.tracer.stack.pop()
            if frame.f_code is _torch.MODULE_CALL:
                self.tracer.observer.module_left(self._receiver, arg)
            if self.tracer.stack:
                self.journal.line = self.tracer.line
                self.tracer.stack[-1].hold([arg])
                if self.tracer.stores != self._stores:  # the rest of the line may lead elsewhere
                    self.tracer.stack[-1].follow_line()
            return None
        return self

    def follow_line(self) -> None:
        if chains := self._chains.get(self.frame.f_lineno):
            self.journal.line, variables = self.line, self.frame.f_locals
            for chain in chains:
                self._follow(chain, variables)
                self.tracer.stores += chain.stores and self._callers_line is None
            self.frame.f_locals  # noqa: B018  (or Python would put a cell's old value back)

    def _follow(self, chain: Chain, variables: dict[str, Any]) -> None:
        journal, steps = self.journal, [_resolved(step, variables) for step in chain.steps]
        if chain.root in REFLECTIVE or any(step.key in REFLECTIVE for step in steps):
            self._try_name(ANY.key, True)
        if chain.root == "super":
            self.hold([self._receiver])
        if chain.scope is not None:
            value = self._root(chain, variables)
            while steps and value is not ABSENT:
                step, reads = steps[0], not (chain.stores and len(steps) == 1)
                if step.is_item and (step.key == ANY.key or type(value) not in _DICTS):
                    break
                steps.pop(0)
                if step.is_item:
                    is_old = journal.is_old(value)
                    value = journal.item(value, step.key, reads) if is_old else value.get(step.key)
                    continue
                if step == ANY:
                    values, is_exact = everything(journal, value), False
                else:
                    values, is_exact = look_up(journal, value, step.key, reads)
                if not is_exact:
                    self._use(values)
                    value = ABSENT
                    break
                value = values[0]
            else:
                if chain.stores and not steps:
                    return
            self._use([value])
        for step in steps:
            if not step.is_item:
                self._try_name(step.key, not (chain.stores and step is steps[-1]))

    def _root(self, chain: Chain, variables: dict[str, Any]) -> Any:
        journal, frame, name = self.journal, self.frame, chain.root
        reads = not chain.stores or bool(chain.steps)
        if chain.scope is Scope.CELL and name != "__class__":
            self._note_cells(name, reads)
            return frame.f_locals.get(name, ABSENT)
        if chain.scope is Scope.IMPORT:
            package = frame.f_globals.get("__package__")
            is_followed = self.reach is _Reach.EVERYTHING and (package or name[0] != ".")
            return is_followed and journal.item(
                sys.modules, importlib.util.resolve_name(name, package)
            )
        is_optimized = frame.f_code.co_flags & 1
        if chain.scope is not Scope.GLOBAL or (
            not is_optimized and variables is not frame.f_globals and name in variables
        ):
            return variables.get(name, ABSENT)
        if self.reach is _Reach.ARGUMENTS:
            return ABSENT if name != "open" else open
        value = journal.item(frame.f_globals, name, reads)
        if value is not ABSENT or not reads:
            return value
        if self._callers_line is None and (muted := journal.stand_ins.builtin(name)):
            frame.f_globals[name] = muted
        if name == "globals":
            journal.add_old([frame.f_globals])
            return frame.f_globals
        return journal.item(frame.f_builtins, name)

    def _note_cells(self, name: str, reads: bool) -> None:
        """A frame does not show its function, so all known functions with its code count."""
        journal, code = self.journal, self.frame.f_code
        if code not in journal.functions and code not in self.tracer.nested_code:
            if self.reach is _Reach.ARGUMENTS:
                return
            found = [each for each in gc.get_referrers(code) if type(each) is FunctionType]
            journal.functions[code] = found
        for function in journal.functions.get(code, ()):
            if function.__code__ is code:
                cell = function.__closure__[code.co_freevars.index(name)]
                journal.place(id(cell), places.cell, cell, reads=reads)

    def _use(self, values: list[Any]) -> None:
        for value in values:
            self.journal.use(value)
        self.hold(values)

    def hold(self, values: list[Any]) -> None:
        self._waiting += [value for value in values if type(value) not in _LEAVES]
        self._settle()

    def _try_name(self, name: Any, reads: bool) -> None:
        if (name, reads) not in self._names:
            self._settle()
            self._names.add((name, reads))
            for holder in list(self._held.values()):
                self._try(holder, name, reads)
        self._settle()

    def _settle(self) -> None:
        seen: dict[int, Any] = {}
        while self._names and self._waiting:
            value = self._waiting.pop()
            if id(value) in seen or type(value) in SCALAR_TYPES:
                continue
            seen[id(value)] = value
            if not self.journal.is_old(self.journal.stand_ins.original(value)):
                self._waiting += _inside_new(self.journal, value)
                continue
            for holder in self.journal.use(value):
                if id(holder) not in self._held:
                    self._held[id(holder)] = holder
                    for name, reads in list(self._names):
                        self._try(holder, name, reads)

    def _try(self, holder: Any, name: Any, reads: bool) -> None:
        journal = self.journal
        if name != ANY.key:
            found = look_up(journal, holder, name, reads).values
            self._waiting += found if reads else ()
            for value in found if reads else ():
                journal.use(value)
        elif kind_of(holder) is ObjectKind.INSTANCE and not _is_library(holder):
            # What this finds is not searched in the same way, or the search would never end.
            for value in everything(journal, holder):
                for inner in journal.use(value):
                    for other, other_reads in list(self._names):
                        if other != ANY.key and other not in REFLECTIVE:
                            self._try(inner, other, other_reads)


_DICTS = (dict, OrderedDict, defaultdict)
_LEAVES = SCALAR_TYPES | {_torch.FakeTensor, object}


def _is_library(holder: Any) -> bool:
    name = vars(holder).get("__name__", "") if type(holder) is type(sys) else ""
    return name.partition(".")[0] in (*sys.stdlib_module_names, "torch", "numpy")


def _resolved(step: Accessor, variables: dict[str, Any]) -> Accessor:
    key = variables.get(step.key, ABSENT) if step.is_variable else step.key
    is_plain = type(key) in (str, int) if step.is_item else type(key) is str
    return Accessor(key if is_plain else ANY.key, step.is_item)


def _inside_new(journal: Journal, value: Any) -> Iterable[Any]:
    """The objects in one that the step has made. Some may be old."""
    kind = kind_of(value)
    if kind is ObjectKind.TENSOR:  # `detach` of a tensor from outside is real too
        journal.add_old([] if isinstance(value, _torch.FakeTensor) else [value])
        return [value] if journal.is_old(value) else ()
    is_open = kind in (ObjectKind.CONTAINER, ObjectKind.WRAPPER, ObjectKind.INSTANCE)
    return gc.get_referents(value) if is_open else ()
