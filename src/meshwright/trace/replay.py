"""Running a log on fake tensors, with autograd, under the recorder. None of the user's code runs.

Where autograd calls back into Python, the entries that the Python logged there run in its place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from meshwright.capture.autocast import as_planned
from meshwright.capture.failures import blame
from meshwright.capture.recorder import Recorder
from meshwright.errors import CaptureError
from meshwright.ir.graph import InputKey, Role, Source
from meshwright.tensor.nested import tensors_of
from meshwright.trace.ambient import Ambient, applied
from meshwright.trace.calls import CallKind, kind_of
from meshwright.trace.encoding import Number, Ref, decode, ref_at, refs_in
from meshwright.trace.handover import Handover
from meshwright.trace.infer import as_logged, fake_of, inner_fake
from meshwright.trace.log import Entry, Event, Key, memory_roots
from meshwright.trace.repeats import LogRepeat

_STRIDING = (Tensor.as_strided, Tensor.as_strided_, torch.as_strided, torch.as_strided_)


class _Unwinding(Exception):
    """The Python raised an exception here, and caught it further out."""


class Replay:
    def __init__(
        self,
        entries: Sequence[Entry],
        scalars: Sequence[Number],
        recorder: Recorder,
        input_keys: Mapping[Ref, InputKey],
        repeats: Sequence[LogRepeat] = (),
    ) -> None:
        """Of each repeat, it runs only the first and the last block."""
        self.entries, self.scalars, self.recorder = entries, scalars, recorder
        self._input_keys = input_keys
        self.position = 0
        self.tensors: dict[Ref, Tensor] = {}
        self.repeats = repeats
        self._skips = {repeat.skipped.start: repeat for repeat in repeats}
        self._ends = {repeat.block(-1).stop: repeat for repeat in repeats}
        self.handovers: dict[LogRepeat, Handover] = {}
        self.progress: dict[int, tuple[int, int]] = {}
        """Before each entry, how many forward ops and module calls had been recorded."""
        self.is_segment = any(entry.key[0] is Event.CUT for entry in entries)
        """A segment's inputs are leaves, and its checkpoints have no second run in the log."""

    def run(self) -> Key:
        """Up to the end of the log, or of the forward or callback that is running."""
        while True:
            if self.position in self._skips:
                self._skip(self._skips[self.position])
            if repeat := self._ends.get(self.position):
                self.handovers[repeat] = Handover(repeat, self.entries, self.tensors, self.recorder)
            self.progress[self.position] = self.recorder.position, len(self.recorder.graph.calls)
            entry = self.entries[self.position]
            self.position += 1
            kind = entry.key[0]
            if kind is Event.RAISE:
                raise _Unwinding
            if kind is Event.RETURN or kind is Event.END:
                return entry.key
            try:
                with contextlib.suppress(_Unwinding):
                    self._step(entry)
            except Exception as error:
                blame(error, entry.line)
                raise

    def _skip(self, repeat: LogRepeat) -> None:
        """The last block gets the first one's tensors, in place of those of the block before it."""
        begin, end = (self.entries[at - 1].count for at in (repeat.start, self.position))
        shift = (repeat.count - 2) * (end - begin)
        for index in range(begin, end):
            self.tensors[ref_at(index + shift)] = self.tensors[ref_at(index)]
        self.position = repeat.skipped.stop

    def prune(self) -> None:
        self.recorder.graph.prune()

    def _step(self, entry: Entry) -> None:
        recorder = self.recorder
        match entry.key:
            case Event.INPUT, *_:
                self.add_input(entry)
            case Event.PHASE, role, microbatch:
                recorder.begin(role, microbatch)
            case Event.CUT, refs:
                self._differentiate(refs)
            case Event.ENTER, _:
                recorder.enter(entry.note())
            case (Event.LEAVE,):
                recorder.leave([self.tensors[ref] for ref in entry.note if ref in self.tensors])
            case Event.HOOK, ref, register:
                self.add_hook(ref, register)
            case Event.APPLY, name, refs, ambient:
                settings, position = Ambient(*ambient), self.position - 1
                with applied(settings), self._packing(settings):
                    outputs = _function(name).apply(self, position, *map(self.tensors.get, refs))
                self.event((Event.DONE,), outputs)
            case Event.START | Event.DRAW, *_:
                pass
            case _:
                self._call(entry)

    def _differentiate(self, refs: Sequence[Ref]) -> None:
        """Run backward from each of the tensors, whose gradients are inputs of the graph."""
        recorder, tangents = self.recorder, {}
        for ref in refs:
            recorder.value_of(self.tensors[ref])  # a stale view is made again, as part of forward
        recorder.begin(Role.BACKWARD, None)
        recorder.memories_in_backward = set()
        for ref in refs:
            if (output := self.tensors[ref]).grad_fn is None:
                continue
            with recorder.paused():
                tangents[ref] = torch.empty(output.shape, dtype=output.dtype, device=output.device)
            recorder.add_input(Source.TANGENT, ref.index, tangents[ref], derived=True)
        if tangents:
            torch.autograd.backward([self.tensors[ref] for ref in tangents], [*tangents.values()])
        self.event((Event.DONE,), None)

    def add_input(self, entry: Entry) -> None:
        (ref,), (_, meta, traits) = entry.refs, entry.key
        source, name = self._input_keys.get(ref, (Source.EXTERNAL, ref.index))
        with self.recorder.paused():
            is_leaf = traits.is_leaf or self.is_segment
            self.tensors[ref] = fake_of(meta) if is_leaf else inner_fake(meta)
        is_sharded = traits.spec is not None or source in (Source.PARAMETER, Source.BATCH)
        self.recorder.add_input(source, name, self.tensors[ref], is_sharded)

    def add_hook(self, ref: Ref, register: Callable[..., Any]) -> None:
        register(self.tensors[ref], partial(self.callback, "hook", self.position - 1))

    def _call(self, entry: Entry) -> None:
        function, settings = entry.key[0], Ambient(*entry.key[3])
        if entry.outcome.draws:
            self.recorder.begin_draw(self.entries[self.position].key)
            self.position += 1
        args, kwargs = entry.arguments(self.tensors, self.scalars)
        if function in _STRIDING and (len(args) > 3 or "storage_offset" in kwargs):
            self._check_offset(entry.operands[0])
        is_query = kind_of(function) in (CallKind.QUERY, CallKind.AUTOGRAD)
        with as_logged(entry.key, self.recorder, entry.outcome.is_unfused), self._packing(settings):
            result = self.invoke(function, args, kwargs)
        if not is_query:
            self.bind(entry, result)
        if is_query or settings.packs:
            self.event((Event.DONE,), result if is_query else None)

    def _check_offset(self, ref: Ref) -> None:
        root = memory_roots(self.entries).get(ref, ref)
        if any(entry.key[0] is Event.INPUT and root in entry.refs for entry in self.entries):
            raise CaptureError("it gives as_strided an offset into a tensor from outside the step")

    def invoke(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return as_planned(function)(*args, **kwargs)

    def bind(self, entry: Entry, result: Any) -> None:
        refs, tensors = list(refs_in(entry.result)), tensors_of(result)
        self.tensors.update(zip(refs, tensors, strict=True))
        self.check(entry)

    def check(self, entry: Entry) -> None:
        """That the Python was handed what a run on tensors gives."""
        for ref, meta in zip(entry.refs, entry.metas):
            if (self.tensors[ref].shape, self.tensors[ref].dtype) != (meta.shape, meta.dtype):
                raise CaptureError("a call's result depends on more than its arguments")

    def event(self, key: Key, value: Any) -> None:
        """Autograd has come to a callback or to the end of a call, and hands over `value`."""
        entry = self.entries[self.position]
        self.position += 1
        if entry.key != key:
            raise CaptureError("autograd runs its hooks in another order each time")
        self.bind(entry, value)

    def callback(self, role: str, position: int, *args: Any) -> Any:
        key = Event.CALLBACK, role, position, torch.is_grad_enabled()
        self.event(key, args)
        return self.returned()

    def returned(self) -> Any:
        """Run a forward or a callback, and give what its Python returned."""
        return decode(self.run()[1], self.tensors.__getitem__)

    @contextlib.contextmanager
    def _packing(self, settings: Ambient) -> Iterator[None]:
        def pack(tensor: Tensor) -> int | Tensor:
            position = self.position
            self.callback("pack", 0, tensor)
            return tensor.detach() if self.is_segment else position

        def unpack(packed: int | Tensor) -> Any:
            return packed if isinstance(packed, Tensor) else self.callback("unpack", packed)

        if settings.packs:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                yield
        else:
            yield


@cache
def _function(name: str) -> Any:
    """Stands for the user's autograd.Function of this name, which modules' hooks look at."""

    def forward(ctx: Any, replay: Replay, position: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, saved, dirty, constant, materializes = replay.returned()
        ctx.save_for_backward(*saved)
        ctx.mark_dirty(*dirty)
        ctx.mark_non_differentiable(*constant)
        ctx.set_materialize_grads(materializes)
        ctx.callback = partial(replay.callback, "backward", position)
        return tuple(outputs)

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.callback(grads, ctx.saved_tensors)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)
