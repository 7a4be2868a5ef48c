"""`Cursor`: one run's place in the log. It follows the entries that match, and adds the rest."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.capture.conditions import Condition
from meshwright.capture.failures import Line, users_line
from meshwright.errors import CaptureError
from meshwright.tensor.sharded import ShardedTensor
from meshwright.trace.ambient import CleanThread
from meshwright.trace.encoding import (
    ATOMS,
    Encoded,
    Meta,
    Number,
    Ref,
    UnloggableError,
    decode,
    encode,
    ref_at,
    refs_in,
    renumbered,
)
from meshwright.trace.infer import infer
from meshwright.trace.inputs import Inputs, is_unchanged, may_have_hooks
from meshwright.trace.log import (
    NOTHING,
    Entry,
    Event,
    Key,
    Log,
    NewTensor,
    Outcome,
    first_meta,
    maker_of,
    memory_roots,
    written_by,
)
from meshwright.trace.pending import NO_VALUES, Pending
from meshwright.trace.values import compute
from meshwright.trace.writes import Writes

_MOST_OUTCOMES = 20_000


class Outcomes:
    """What each kind of call returns, kept from run to run."""

    def __init__(self) -> None:
        self.known: dict[Any, Outcome | Condition] = {}
        self.fake_mode = _torch.guarded_fake_mode(allow_non_fake_inputs=True)


class Cursor:
    def __init__(self, log: Log, outcomes: Outcomes, inputs: Inputs, writes: Writes) -> None:
        self.log, self.inputs, self.writes, self._outcomes = log, inputs, writes, outcomes
        self.entry = log.root
        self.entries: list[Entry] = []
        self.refs = log.refs
        self.scalars: list[Number] = []
        self.changed: dict[Ref, Meta] = {}
        """Tensors that this run, or autograd, has changed. The next run needs new pending ones."""
        self.unwatched: list[Ref] = []
        """Real tensors that may have hooks on their gradients, of which the log is to be told.
        Also those that C++ has detached, and may then have made require grad."""
        self.departure: Line | None = None
        self.kernel_settings: set[tuple[object, ...]] = set()
        self.default_dtypes: set[torch.dtype] = set()
        """These two are the settings under which this run's calls were made."""
        self._thread: CleanThread | None = None

    def tensor(self, ref: Ref) -> Tensor:
        """What the Python has been handed, or its own real tensor."""
        if ref in self.inputs:
            return self.inputs[ref]
        entry = self.entries[maker_of(self.entries, ref)]
        assert entry.pendings is not None
        return entry.pendings[ref.index - entry.count]

    def meta(self, ref: Ref) -> Meta:
        """As the logged calls have left it."""
        return self.changed.get(ref) or first_meta(self.entries, ref)

    def root(self, ref: Ref) -> Ref:
        """The tensor that first had this one's memory."""
        while ref not in self.inputs:
            entry = self.entries[maker_of(self.entries, ref)]
            if (base := entry.outcome.made[ref.index - entry.count].base) is None:
                break
            ref = entry.operands[base]
        return ref

    def close(self) -> None:
        for tensor in self.inputs.values():
            self.refs.pop(id(tensor), None)
        if self._thread is not None:
            self._thread.shutdown()

    def encode(self, values: Iterable[Any]) -> tuple[Encoded, ...]:
        encoded: list[Encoded] = []
        refs = self.refs
        for value in values:  # the commonest kinds are spelled out, for speed
            kind = type(value)
            if kind in ATOMS:
                encoded.append(value)
            elif ref := refs.get(id(value)):
                encoded.append(ref)
            elif kind is tuple:
                encoded.append((tuple, *self.encode(value)))
            elif kind is slice:
                start, stop, step = value.start, value.stop, value.step
                if step is None and type(start) in ATOMS and type(stop) in ATOMS:
                    encoded.append((slice, start, stop, None))
                else:
                    encoded.append((slice, *self.encode((start, stop, step))))
            elif kind is bool:
                encoded.append((bool, value))
            elif kind is ShardedTensor:
                encoded.append(self.add_input(value))
            else:
                encoded.append(encode(value, self._encode_object))
        return tuple(encoded)

    def _encode_object(self, value: Any) -> Encoded:
        if isinstance(value, Tensor):
            return self.ref_of(value)
        if self.log.owns(value):
            return object, value
        raise UnloggableError(value)

    def ref_of(self, tensor: Tensor) -> Ref:
        return self.refs.get(id(tensor)) or self.add_input(tensor)

    def add_input(self, tensor: Tensor, device: torch.device | None = None) -> Ref:
        """With `device`, the step sees it there."""
        with _torch.no_function_modes():
            entry = self.entry.next
            if (
                entry is None
                or entry.note is not tensor
                or not is_unchanged(tensor, *entry.key[1:])
            ):
                entry = self._find_input(tensor, device)
            self.entry = entry
            self.entries.append(entry)
            ref = self.refs[id(tensor)] = entry.refs[0]
            self.inputs[ref] = tensor
            if may_have_hooks(tensor):
                self.unwatched.append(ref)
        return ref

    def _find_input(self, tensor: Tensor, device: torch.device | None) -> Entry:
        if isinstance(tensor, _torch.FakeTensor):
            raise CaptureError(NO_VALUES)
        meta, traits = self.inputs.describe(tensor, device)
        key = Event.INPUT, meta, traits
        if (entry := self.entry.child(key)) is None:
            entry = self.add(key, Outcome(made=(NewTensor(meta),), is_computable=True))
            entry.note = tensor if traits.identity else None  # it keeps the id from being reused
        return entry

    def mark(self, key: Key) -> Entry:
        """An event that returns nothing."""
        entry = self.entry.next
        if entry is None or entry.key != key:
            entry = self.entry.child(key) or self.add(key)
        self.entry = entry
        self.entries.append(entry)
        return entry

    def find_call(self, key: Key) -> Entry:
        """The entry of a call that is not the one which the last run made here."""
        while (entry := self.entry.child(key)) is None:
            operands = tuple(dict.fromkeys(refs_in(key[1])))
            outcome = self._outcome(key, operands)
            if isinstance(outcome, Outcome):
                return self.add(key, outcome, operands)
            values = self.values([operands[at] for at in outcome.inputs.values()])
            with _torch.untraced():
                answer = outcome.answer(values)
            key = (*key, (repr(answer), answer))
        return entry

    def _outcome(self, key: Key, operands: Sequence[Ref]) -> Outcome | Condition:
        known, metas = self._outcomes.known, {ref: self.meta(ref) for ref in operands}
        numbers = {ref: ref_at(at) for at, ref in enumerate(operands)}
        kind = key[0], renumbered(key[1], numbers), *key[2:], *metas.values()
        if (outcome := known.get(kind)) is None:
            self._thread = self._thread or CleanThread(self.inputs.device)
            outcome = self._thread.run(infer, key, metas, self.scalars, self._outcomes.fake_mode)
            if len(known) >= _MOST_OUTCOMES:
                known.clear()
            known[kind] = outcome
        return outcome

    def add(self, key: Key, outcome: Outcome = NOTHING, operands: Sequence[Ref] = ()) -> Entry:
        entry = Entry(key, self.entry.count, outcome, operands)
        entry.line = users_line() if entry.is_call else None
        self.departure = self.departure or entry.line
        for ref, meta in zip(operands, outcome.after):
            if meta != self.meta(ref):
                entry.changed = [*entry.changed, *self._changes(ref, meta)]
        return self.entry.adopt(entry)

    def _changes(self, ref: Ref, meta: Meta) -> list[tuple[Ref, Meta]]:
        """A write that makes a view require grad does so for its base, and for all other views."""
        before = self.meta(ref)
        if ref in self.inputs and (meta.shape, meta.strides) != (before.shape, before.strides):
            raise CaptureError("it reshapes or transposes a tensor from outside the step in place")
        if before.requires_grad or not meta.requires_grad:
            return [(ref, meta)]
        roots = memory_roots(self.entries, views_only=True)
        root = roots.get(ref, ref)
        family = {root, *(view for view in roots if roots[view] is root)} - {ref}
        changes = [(each, self.meta(each)._replace(requires_grad=True)) for each in family]
        return [(ref, meta), *changes]

    def take(self, entry: Entry, is_fresh: bool = False) -> Any:
        """Move on to `entry`, and return its result. `is_fresh` is for autograd's own use."""
        self.entry = entry
        self.entries.append(entry)
        if entry.outcome is NOTHING:
            return None
        if is_fresh or (entry.refs and entry.pendings is None):
            self.log.make_pendings(entry, is_fresh)
        if is_fresh:
            self.changed.update(zip(entry.refs, entry.metas))
            if entry.key[0] is torch.ops.aten.detach.default:
                self.unwatched += entry.refs
        for ref, meta in entry.changed:
            self._change(ref, meta)
        writes_outside = entry.outcome.written and self._note_writes(entry)
        if entry.is_call and not is_fresh and not writes_outside:
            entry.shortcut = _shortcut(entry)
        return decode(entry.result, self.tensor)

    def _note_writes(self, entry: Entry) -> bool:
        """Whether the call writes to any real tensor."""
        real = [ref for ref in map(self.root, written_by(entry)) if ref in self.inputs]
        for ref in real:
            self.writes.note(ref, partial(self.values, [ref], may_gather=False))
        return bool(real)

    def requires_grad(self, tensor: Tensor) -> bool:
        """As the logged calls have left it."""
        if type(tensor) is Pending:
            return tensor.requires_grad
        if (ref := self.refs.get(id(tensor))) in self.changed:
            return self.changed[ref].requires_grad
        with _torch.no_function_modes():
            return tensor.requires_grad

    def _change(self, ref: Ref, meta: Meta) -> None:
        self.changed[ref] = meta
        if isinstance(tensor := self.tensor(ref), Pending):
            tensor.change(meta)
        else:
            self.unwatched.append(ref)  # it may have come to require grad

    def values(self, refs: Collection[Ref], may_gather: bool = True) -> list[Tensor]:
        """Computed now, as plain tensors."""
        self.inputs.is_read = True
        return compute(self.entries, refs, self.inputs, self.scalars, may_gather)


def _shortcut(entry: Entry) -> int | None:
    if entry.changed or entry.outcome.draws or type(entry.result) is not Ref:
        return None
    if entry.refs == (entry.result,):
        return -1
    is_argument = not entry.refs and entry.result in entry.key[1]
    return entry.key[1].index(entry.result) if is_argument else None
