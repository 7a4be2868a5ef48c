"""Running a log on real tensors, with autograd, where no program can. No Python runs again.

The replays differ in what they do where autograd would call back into Python.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.capture.recorder import Recorder
from meshwright.errors import InexactError
from meshwright.trace.calls import CallKind, kind_of, set_grad
from meshwright.trace.draw_tree import drawing_from
from meshwright.trace.encoding import Ref, refs_in
from meshwright.trace.log import Entry, Event, Key, first_meta, memory_roots, written_by
from meshwright.trace.pending import fill
from meshwright.trace.replay import Replay
from meshwright.trace.run import Run

Callbacks = Mapping[int, Callable[..., Any]]
_END = Entry((Event.END,), 0)


def changed_inputs(run: Run) -> set[Ref]:
    """The real tensors whose values or flags the log changes. A replay must not get copies."""
    roots = memory_roots(run.entries)
    changed = {roots.get(ref, ref) for entry in run.entries for ref in written_by(entry)}
    changed |= {ref for entry in run.entries for ref, _ in entry.changed}
    return changed & run.inputs.keys()


def stand_ins(run: Run, inputs: Mapping[Ref, Tensor]) -> dict[Ref, Tensor]:
    """Tensors with the values of `inputs`, through which a replay changes nothing."""
    changed, made = changed_inputs(run), {}
    for ref, tensor in inputs.items():
        tensor = tensor.detach().clone() if ref in changed else tensor.detach()
        made[ref] = tensor.requires_grad_(first_meta(run.entries, ref).requires_grad)
    return made


def replay_forward(
    run: Run,
    inputs: Mapping[Ref, Tensor],
    wanted: Collection[Ref],
    callbacks: Callbacks | None = None,
) -> dict[Ref, Tensor]:
    """Run the log's forward. Backward calls `callbacks`, or else replays what they have logged."""
    replay = _ForwardReplay(run, inputs, wanted, callbacks)
    with _torch.without_saved_tensor_hooks():
        replay.run()
    tensors = {ref: replay.tensors[ref] for ref in wanted}
    replay.release()
    return tensors


def fill_kept(run: Run, tensors: Mapping[Ref, Tensor]) -> dict[Ref, Tensor]:
    """Make the pending tensors that the Python holds these real ones. Returns what they are now."""
    taken = set(map(id, run.inputs.values()))
    values = {}
    with torch.enable_grad():
        for ref in run.kept:  # on real tensors, a call may return its operand
            is_taken = id(tensors[ref]) in taken
            values[ref] = torch.ops.aten.alias(tensors[ref]) if is_taken else tensors[ref]
            taken.add(id(values[ref]))
    filled = {id(tensor): run.kept[ref] for ref, tensor in values.items()}
    for ref, tensor in values.items():
        fill(run.kept[ref], tensor)
    held = ChainMap(run.kept, run.inputs)
    for entry in run.entries:
        if entry.key[0] is Tensor.retain_grad and entry.operands[0] in held:
            held[entry.operands[0]].retain_grad()
    run.kept.clear()
    return {ref: filled.get(id(tensor), tensor) for ref, tensor in tensors.items()}


def can_replay_forward(run: Run) -> bool:
    """Whether real autograd can take the place of a whole step's backward, whose Python has run."""
    entries, end = run.entries, _forward_end(run.entries)
    has_backward = entries[end].key[0] is Event.PHASE
    if has_backward and entries[-2].key[0] is not Event.DONE:  # a final callback has made calls
        return False
    if any(
        r.index >= entries[end].count or isinstance(t, nn.Parameter) for r, t in run.kept.items()
    ):
        return False
    if any(ref in run.inputs for entry in entries[end:] for ref, _ in entry.changed):
        return False  # backward's calls get detached aliases, and would change their flags
    passes = 0
    for entry in entries:
        kind = entry.key[0]
        if kind is set_grad or (kind is Event.HOOK and entry.key[1] in run.inputs):
            return False
        if kind is Event.CALLBACK and entry.key[1] == "unpack":
            return False
        passes += entry.is_call and kind_of(kind) is CallKind.AUTOGRAD
    return passes == has_backward


def peek(
    run: Run, length: int, inputs: Mapping[Ref, Tensor], wanted: Sequence[Ref]
) -> list[Tensor]:
    """Some tensors' values after the first `length` entries, which may end inside backward."""
    replay = _PeekReplay(run, [*run.entries[:length], _END], inputs, wanted)
    with (
        drawing_from(run.draws.first_states),
        _torch.without_saved_tensor_hooks(),
        contextlib.suppress(_ReachedError),
    ):
        replay.run()
    values = [replay.tensors[ref].detach() for ref in wanted]
    replay.tensors.clear()
    return values


def _forward_end(entries: Sequence[Entry]) -> int:
    ends = (Event.PHASE, Event.CUT, Event.END)
    return next(at for at, entry in enumerate(entries) if entry.key[0] in ends)


class _EagerReplay(Replay):
    """Frees each tensor after the last call that reads it."""

    def __init__(
        self,
        run: Run,
        entries: Sequence[Entry],
        inputs: Mapping[Ref, Tensor],
        wanted: Collection[Ref],
    ) -> None:
        super().__init__(entries, run.scalars, Recorder(None), {})
        self._inputs, self._draws = inputs, run.draws.by_call(run.entries)
        self._freed: dict[Entry, list[Ref]] = {}
        later = set(wanted)
        for entry in reversed(entries):
            read = {*entry.operands, *entry.refs, *refs_in(entry.key)}
            self._freed[entry] = [*(read - later)]
            later |= read

    def _step(self, entry: Entry) -> None:
        super()._step(entry)
        for ref in self._freed[entry]:
            self.tensors.pop(ref, None)

    def add_input(self, entry: Entry) -> None:
        (ref,), (meta,) = entry.refs, entry.metas
        with torch.enable_grad():
            self.tensors[ref] = self._inputs[ref].to(meta.device)

    def _call(self, entry: Entry) -> None:
        if entry in self._draws:
            tree, number = self._draws[entry]
            with tree.drawing(number):
                super()._call(entry)
        else:
            super()._call(entry)

    def _check_offset(self, ref: Ref) -> None:
        """Real tensors have their offsets."""


class _ForwardReplay(_EagerReplay):
    def __init__(
        self,
        run: Run,
        inputs: Mapping[Ref, Tensor],
        wanted: Collection[Ref],
        callbacks: Callbacks | None,
    ) -> None:
        entries, self._end = list(run.entries), _forward_end(run.entries)
        entries[self._end] = _END
        backward = entries[self._end + 1 : -1]
        self._for_backward = {r for e in backward for r in (*e.operands, *refs_in(e.key))}
        super().__init__(run, entries, inputs, {*wanted, *self._for_backward})
        self.is_segment, self._callbacks = callbacks is None, callbacks
        self._logged = {
            entry.key[1:3]: at
            for at, entry in enumerate(backward, start=self._end + 1)
            if entry.key[0] is Event.CALLBACK
        }

    def release(self) -> None:
        """After forward. Autograd's nodes refer to this replay, so it must not refer to them."""
        kept = self._for_backward & self.tensors.keys()
        self.tensors = {ref: self.tensors[ref].detach() for ref in kept}
        self._inputs = {ref: t for ref, t in self._inputs.items() if ref in self._for_backward}

    def _call(self, entry: Entry) -> None:
        """A tensor that retains its gradient cannot be swapped, so `fill_kept` makes that call."""
        if entry.key[0] is not Tensor.retain_grad:
            super()._call(entry)

    def add_hook(self, ref: Ref, register: Callable[..., Any]) -> None:
        is_there = register in (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook)
        if not is_there:
            super().add_hook(ref, register)

    def callback(self, role: str, position: int, *args: Any) -> Any:
        if self.position <= self._end:
            return super().callback(role, position, *args)
        if self._callbacks is not None:
            return self._callbacks[position](*args)
        if torch.is_grad_enabled():
            raise InexactError(
                "after a graph break, the backward of an autograd.Function cannot be "
                "differentiated: use static=False"
            )
        self.position = self._logged[role, position]
        return super().callback(role, position, *args)


class _ReachedError(Exception):
    pass


class _PeekReplay(_EagerReplay):
    def run(self) -> Key:
        if (key := super().run())[0] is Event.END:
            raise _ReachedError
        return key

    def event(self, key: Key, value: Any) -> None:
        if self.entries[self.position] is _END:
            raise _ReachedError
        super().event(key, value)
