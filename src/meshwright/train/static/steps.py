"""Decides, for each call of a static step, whether the model's Python must run again.

It need not if a recording's guards hold. Otherwise the step is captured, and compiled only if its
outline is new.
"""

from __future__ import annotations

import enum
import linecache
import warnings
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import accumulate
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshwright import _torch
from meshwright.capture.batches import batch_size, row_tensors
from meshwright.capture.capture import Captured, Part, capture
from meshwright.capture.failures import RUN_EAGERLY
from meshwright.capture.garbage import collecting_once
from meshwright.capture.ir import Graph, Source
from meshwright.capture.outline import fingerprints, graph_of
from meshwright.capture.sizes import Domain, Pattern, Point, Shapes
from meshwright.capture.state.guards import Guards
from meshwright.capture.state.journal import Reason
from meshwright.capture.state.native import SCALARS
from meshwright.capture.state.places import Line
from meshwright.capture.state.stand_ins import Purpose
from meshwright.compiler.dynamic_shapes.interpolate import UnlikeError
from meshwright.compiler.spmd.partition import NeedsWholeBatch
from meshwright.eager.gradients import optimized_parameters
from meshwright.eager.hooks import check_buffers_filled
from meshwright.eager.parameters import outside_parameters
from meshwright.errors import CaptureError, InexactError, MeshwrightError
from meshwright.layout.cut import even_sizes
from meshwright.layout.mesh import DATA_AXIS, TENSOR_AXIS
from meshwright.plan.parallelized import Parallel
from meshwright.rules.constraint import constrain_rows
from meshwright.tensor.nested import leaves_of, replacing_tensors, tensors_of
from meshwright.tensor.sharded import ShardedTensor
from meshwright.train.static.consensus import first_ranks_recording
from meshwright.train.static.programs import Programs
from meshwright.train.static.recording import Call, Compiled, Recording
from meshwright.train.static.resizing import Builder, Resizing
from meshwright.train.update import Update

_RECORDINGS_A_SHAPE, _RESIZED_STATES = 4, 6
_CAPTURES_TO_WARN = 5
_FIRST_AUDIT, _AUDIT_GROWTH = 16, 4
"""A recording is checked against a new capture on its 16th use, its 64th, and so on."""
_MISSES_TO_ENTER = 8
"""Once the cache is full, a program that can be run eagerly must be wanted this often."""
_INDUCTOR_PROGRAMS, _USES_FOR_INDUCTOR, _COUNTED_SHAPES = 8, 32, 4096


class Task(Enum):
    TRAIN = "step"
    EVALUATE = "evaluate"
    PREDICT = "predict"


@dataclass
class Request:
    task: Task
    function: Any
    batch: Any
    kind: Any
    """All about the call but the sizes in the batch and the Python state."""
    shapes: Shapes

    @property
    def trains(self) -> bool:
        return self.task is Task.TRAIN

    @property
    def key(self) -> Any:
        return self.kind, self.shapes


class StaticSteps:
    def __init__(
        self, model: nn.Module, state: Parallel, update: Update | None, loss_fn: Any, inductor: bool
    ) -> None:
        self.model, self.state, self.loss_fn = model, state, loss_fn
        self.optimizer = update and update.optimizer
        self.programs = Programs(model, state, update, inductor)
        self.recordings: dict[Any, list[Recording]] = {}
        self.resizings: deque[tuple[Any, Resizing]] = deque(maxlen=_RESIZED_STATES)
        self.uses: Counter[int] = Counter()
        self.misses: deque[int] = deque(maxlen=2 * _MISSES_TO_ENTER)
        self.captures_in_a_row: Counter[Task] = Counter()
        self.has_warned = False
        self.untrusted: Reason | None = None
        """An audit has failed, so guards are not enough for this model."""
        self.unfused: set[Task] = set()
        self.in_parts: OrderedDict[Any, None] = OrderedDict()

    def request(self, task: Task, function: Any, batch: Any) -> Request:
        if task is Task.TRAIN and any(tensor.requires_grad for tensor in tensors_of(batch)):
            raise CaptureError(
                "the batch holds a tensor that requires grad, and a static step would give it no "
                "gradient: detach it, or use TrainStep(static=False)"
            )
        kind: list[Any] = [task, type(batch), _torch.ambient_settings(self.state.device.type)]
        kind += map(id, optimized_parameters(self.optimizer)) if self.optimizer else ()
        shapes = []
        for path, leaf in leaves_of(batch):
            if isinstance(leaf, Tensor):
                kind += path, leaf.ndim, leaf.dtype, getattr(leaf, "_spec", None)
                shapes.append(tuple(leaf.shape))
            elif isinstance(leaf, (*SCALARS, enum.Enum, numpy.generic)):
                kind += path, repr(leaf)
            else:
                raise CaptureError(
                    f"the batch holds a {type(leaf).__name__} at {list(path)}; a static step takes "
                    "tensors and scalars in tuples, lists, mappings and dataclasses. Convert it, "
                    "or use TrainStep(static=False)"
                )
        return Request(task, function, batch, tuple(kind), tuple(shapes))

    def prepare(self, request: Request, exact: bool = False) -> Call | None:
        """None if running eagerly is wiser than compiling yet again.

        With `exact`, the program is one that was compiled for these very shapes.
        """
        known, reason = self.recordings.get(request.key, []), self.untrusted
        for recording in () if reason else known:
            if isinstance(checked := recording.effects.guards.check(), Reason):
                reason = reason or checked
                continue
            known.insert(0, known.pop(known.index(recording)))
            self.captures_in_a_row[request.task] = 0
            self.programs.touch(recording.compiled)
            replay = Call(recording, request.batch, checked)
            recording.uses += 1
            return self._audited(request, replay) if _is_due(recording.uses) else replay
        may_resize = not (exact or self.untrusted or self._deserves_inductor(request.key))
        resizing = self._resizing(request) if may_resize else None
        if resizing and (resized := resizing.get(request.shapes, self._builder(request))):
            checked = resized.effects.guards.check()
            if not isinstance(checked, Reason):
                self.captures_in_a_row[request.task] = 0
                return Call(resized, request.batch, checked)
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

    def reconcile(self, request: Request, call: Call) -> None:
        """Every rank calls this when their exact programs differ."""
        own, grid = call.recording, self.state.grid
        call.recording, lifted = first_ranks_recording(own, grid, self.state.device)
        self._compile(request, call.recording, lifted)
        self._remember(request, call.recording, replaces=own)

    def _record(self, request: Request, may_wait: bool = False) -> Call | None:
        """Run the step's Python, for good."""
        in_parts = request.key in self.in_parts
        captured, recording = self._capture(request, request.batch, Purpose.STEP, in_parts)
        call = Call(recording, request.batch, unfilled=[tensor for _, tensor in captured.kept])
        try:
            effects, key = (
                recording.effects,
                self.programs.key(recording, call.batch, request.trains),
            )
            is_new = key not in self.programs.cache
            if may_wait and is_new and not effects.volatile and self._should_wait(key):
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

    def _compile(self, request: Request, recording: Recording, *lifted: frozenset[int]) -> None:
        evicted = self.programs.compile(recording, request.batch, request.trains, *lifted)
        self.programs.touch(recording.compiled)
        for key, known in list(self.recordings.items()) if evicted else ():
            known[:] = [each for each in known if each.compiled is not evicted]
            if not known:
                del self.recordings[key]

    def _remember(self, request: Request, new: Recording, replaces: Any = None) -> None:
        known = self.recordings.pop(request.key, [])
        others = [each for each in known if each is not replaces and each is not new]
        self.recordings[request.key] = [new] * (not new.effects.volatile) + others
        del self.recordings[request.key][_RECORDINGS_A_SHAPE:]
        if len(self.recordings) > 2 * len(self.programs.cache) + _RECORDINGS_A_SHAPE:
            del self.recordings[next(iter(self.recordings))]  # a number in the batch is changing

    def _audited(self, request: Request, expected: Call) -> Call:
        """The net under the guards: whatever they have missed shows as another graph."""
        call = self._record(request)
        assert call is not None
        old, new = expected.recording.own or expected.recording, call.recording
        self._remember(request, new, replaces=expected.recording)
        new.uses = expected.recording.uses
        before = _fingerprints(old, expected.rebound, self.state.device)
        after = _fingerprints(new, {}, self.state.device)
        if before == after:
            return call
        changed = [line for line, a, b in zip(new.lines, after, before) if a != b]
        call.cancel()
        self.untrusted = Reason("its changes cannot be seen", (changed or new.lines[-1:])[0])
        raise CaptureError(
            "the step computes something else than when it was captured, though nothing that it "
            f"was seen to read has changed{_shown(self.untrusted.line)}\nSteps since its use "
            f"{new.uses // _AUDIT_GROWTH if new.uses > _FIRST_AUDIT else 1} may have used an old "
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

    def _resizing(self, request: Request) -> Resizing | None:
        found = (
            r for kind, r in self.resizings if kind == request.kind and r.suits(request.shapes)
        )
        return next(found, None)

    def _builder(self, request: Request) -> Builder:
        grid, plan, batch = self.state.grid, self.state.plan, request.batch

        def trace(domain: Domain) -> tuple[Graph, Guards]:
            with _torch.symbolic_kernels():
                captured = self._run_python(request, batch, Purpose.SAMPLE, domain=domain)
            return captured.graph, captured.effects.guards

        def sample(shapes: Shapes) -> Recording:
            blanks = [
                tensor
                if tensor.shape == shape
                else torch.empty(shape, dtype=tensor.dtype, device="meta")
                for tensor, shape in zip(tensors_of(batch), shapes, strict=True)
            ]
            blank = replacing_tensors(batch, blanks)
            _, recording = self._capture(request, blank, Purpose.SAMPLE, in_parts=False)
            recording.effects.forget_run()
            if recording.effects.volatile:
                raise UnlikeError
            program = self.programs.build(recording, blank, request.trains, is_sample=True)
            recording.compiled = Compiled(program)
            return recording

        def periods(pattern: Pattern) -> list[Point]:
            rows = {pattern.dims[index][0][0] for index in row_tensors(batch)}
            parts, tp = grid.size(DATA_AXIS) * plan.microbatches, grid.size(TENSOR_AXIS)
            return [
                tuple(parts if symbol in rows else other for symbol in range(pattern.symbols))
                for other in dict.fromkeys([tp] if plan.sequence else [1, tp])
            ]

        return Builder(trace, sample, periods)

    @collecting_once()
    def _capture(
        self, request: Request, batch: Any, purpose: Purpose, in_parts: bool
    ) -> tuple[Captured, Recording]:
        """With `in_parts`, each microbatch is a batch of its own; a prediction has only one."""
        rows, most = batch_size(batch) or 1, self.state.plan.microbatches
        microbatches, parts = min(most, -(-rows // self.state.grid.size(DATA_AXIS))), list[Part]()
        if in_parts and request.task is Task.PREDICT:
            microbatches = 1
        elif in_parts:
            sizes = even_sizes(rows, microbatches := min(most, rows))
            starts = accumulate(sizes, initial=0)
            parts = [partial(_rows, at, size, rows) for at, size in zip(starts, sizes)]
        captured = self._run_python(request, batch, purpose, parts=parts)
        return captured, Recording.of(captured, microbatches, bool(parts))

    def _run_python(self, request: Request, batch: Any, purpose: Purpose, **more: Any) -> Captured:
        model, state = self.model, self.state
        check_buffers_filled(model)
        parameters = dict(model.named_parameters()) | outside_parameters(model, self.optimizer)
        for name, parameter in parameters.items():
            if not isinstance(parameter, ShardedTensor):
                raise MeshwrightError(f"{name} is computed from other tensors: {RUN_EAGERLY}")
        record = partial(
            capture,
            model,
            request.function,
            batch,
            state.device,
            purpose=purpose,
            roots=[self.loss_fn],
            parameters=parameters,
            backward=request.trains,
            scale=state.loss_scale.scale if state.loss_scale else None,
            **more,
        )
        if request.task not in self.unfused:
            try:
                return record()
            except InexactError:
                self.unfused.add(request.task)
        with sdpa_kernel(SDPBackend.MATH):  # fused attention cannot draw our dropout masks
            return record()


def _is_due(uses: int) -> bool:
    while uses > _FIRST_AUDIT and uses % _AUDIT_GROWTH == 0:
        uses //= _AUDIT_GROWTH
    return uses == _FIRST_AUDIT


def _fingerprints(recording: Recording, rebound: Any, device: torch.device) -> list[int]:
    """Of each node. A tensor from outside is known by its identity, a constant by its values."""
    graph, labels = graph_of(recording.outline, device), {}
    for index in graph.sources(Source.EXTERNAL):
        tensor = recording.tensors[Source.EXTERNAL, index]
        known_by = (
            tensor.tolist() if index in recording.constants else id(rebound.get(id(tensor), tensor))
        )
        labels[Source.EXTERNAL, index] = repr(known_by)
    prints = fingerprints(graph, labels)
    return [prints[node.made[0]] if node.made else 0 for node in graph.nodes]


def _shown(line: Line) -> str:
    path, number = line
    text = linecache.getline(path, number).strip()
    return f'\n  File "{path}", line {number}\n    {text}' if path else "."


def _rows(start: int, size: int, total: int, batch: Any) -> tuple[Any, float]:
    rows = row_tensors(batch)
    tensors = [
        constrain_rows(tensor[start : start + size]) if index in rows else tensor
        for index, tensor in enumerate(tensors_of(batch))
    ]
    return replacing_tensors(batch, tensors), size / total
