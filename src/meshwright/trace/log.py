"""The logs of a step's runs, as a tree: runs that began alike share their first entries.

An entry's key says what the Python did, and its outcome what the Python got back.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from enum import Enum
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from meshwright.capture.failures import Line
from meshwright.trace.encoding import Encoded, Meta, Number, Ref, decode, ref_at, renumbered
from meshwright.trace.pending import Pending

_MOST_ENTRIES, _MOST_LOGS, _FEWEST_LOGS = 150_000, 128, 4
"""An entry takes about 1 KB."""


class Event(Enum):
    """How a key starts if it is not a call, whose key is `(function, values, names, ambient)`.

    A call that reads values inside PyTorch has what it read at the end of its key.
    """

    START = "(START, whatever decides how calls run)"
    INPUT = "(INPUT, meta, traits): the first use of a real tensor"
    PHASE = "(PHASE, role, microbatch)"
    ENTER = "(ENTER, the name of the module's class)"
    LEAVE = "(LEAVE,)"
    DRAW = "(DRAW, generator, number): which random numbers the call before it takes"
    HOOK = "(HOOK, ref, the method that registers it)"
    APPLY = "(APPLY, name, refs, ambient): the forward of an autograd.Function follows"
    CALLBACK = "(CALLBACK, role, the position of what made it, grad mode): its Python follows"
    RETURN = "(RETURN, value): the end of a forward or a callback"
    RAISE = "(RAISE,): the same by an exception, which also ends the call that it ran in"
    DONE = "(DONE,): autograd has no more callbacks for the open call"
    CUT = "(CUT, held refs): a segment's forward ends, and backward starts from these tensors"
    END = "(END, returned refs, kept refs), and for a segment its `Expectation`"

    __hash__ = object.__hash__  # Enum's own is written in Python


Key = tuple[Any, ...]


class Expectation(NamedTuple):
    """What the Python is expected to do with a segment's outputs."""

    differentiated: tuple[Ref, ...] | None = None
    """Those that get a gradient, if that is known."""
    reads_logits: bool = False


class NewTensor(NamedTuple):
    """A new tensor."""

    meta: Meta
    base: int | None = None
    """The operand whose memory it shares."""
    is_view: bool = False
    """For autograd, unlike a detached tensor."""


class Outcome(NamedTuple):
    """Refs in it count the operands and then the new tensors, so like calls share one."""

    result: Encoded = None
    made: tuple[NewTensor, ...] = ()
    after: tuple[Meta, ...] = ()
    """The operands, as the call leaves them."""
    written: tuple[int, ...] = ()
    draws: bool = False
    is_unfused: bool = False
    """Whether it is attention that must not take a fused kernel."""
    is_computable: bool = False
    """Whether running the call again on its operands' values gives the same, and does no more."""


NOTHING = Outcome()


class Entry:
    __slots__ = (
        *("key", "outcome", "operands", "refs", "count", "metas", "result", "changed", "shortcut"),
        *("line", "note", "parent", "next", "others", "pendings", "__weakref__"),
    )

    def __init__(
        self, key: Key, first: int, outcome: Outcome = NOTHING, operands: Sequence[Ref] = ()
    ) -> None:
        """`first` is the number of tensors before it."""
        self.key, self.outcome, self.operands = key, outcome, operands
        self.refs = tuple(map(ref_at, range(first, first + len(outcome.made))))
        self.count = first + len(self.refs)
        self.metas = tuple([made.meta for made in outcome.made])
        own = {ref_at(index): ref for index, ref in enumerate((*operands, *self.refs))}
        self.result = renumbered(outcome.result, own)
        self.changed: Sequence[tuple[Ref, Meta]] = ()
        """Earlier tensors that now have another shape or `requires_grad`."""
        self.shortcut: int | None = None
        """For a call that does nothing but return a tensor: which argument, or -1 for a new one."""
        self.line: Line | None = None
        self.note: Any = None
        """What is known of it beside its key: a module, its outputs, a parameter, or programs."""
        self.parent: Entry | None = None
        self.next: Entry | None = None
        """The child that was last taken."""
        self.others: dict[Key, Entry] | None = None
        self.pendings: list[Pending] | None = None
        """The results that each run is handed, until one of them keeps one."""

    @property
    def is_call(self) -> bool:
        return type(self.key[0]) is not Event

    def arguments(
        self, tensors: Mapping[Ref, Any], scalars: Sequence[Number]
    ) -> tuple[list[Any], dict[str, Any]]:
        return arguments_of(self.key, tensors, scalars)

    def child(self, key: Key) -> Entry | None:
        if self.next is not None and self.next.key == key:
            return self.next
        found = self.others.pop(key, None) if self.others else None
        return found and self.adopt(found)

    def adopt(self, child: Entry) -> Entry:
        if self.next is not None:
            self.others = self.others or {}
            self.others[self.next.key] = self.next
        self.next, child.parent = child, self
        return child


def arguments_of(
    key: Key, tensors: Mapping[Ref, Any], scalars: Sequence[Number]
) -> tuple[list[Any], dict[str, Any]]:
    values, names = [decode(value, tensors.__getitem__, scalars) for value in key[1]], key[2]
    count = len(values) - len(names)
    return values[:count], dict(zip(names, values[count:]))


class Log:
    """It forgets the runs that were least recently repeated."""

    def __init__(self) -> None:
        self.root = Entry((), 0)
        self._lengths: OrderedDict[Entry, int] = OrderedDict()
        self._total = 0
        self.refs: dict[int, Ref] = {}
        """By id: of its entries' pending tensors, and of the current run's inputs."""
        self._generators: dict[tuple[int, torch.device], torch.Generator] = {}

    def __contains__(self, end: Entry) -> bool:
        return end in self._lengths

    def keep(self, end: Entry, length: int) -> None:
        self._total += length - self._lengths.pop(end, 0)
        self._lengths[end] = length
        while len(self._lengths) > (_FEWEST_LOGS if self._total > _MOST_ENTRIES else _MOST_LOGS):
            self.forget(next(iter(self._lengths)))

    def forget(self, end: Entry) -> None:
        if end in self._lengths:
            self._total -= self._lengths.pop(end)
            self.prune(end)

    def prune(self, entry: Entry, spared: Entry | None = None) -> None:
        """Remove an entry without children, and those that led only to it, back to `spared`."""
        while entry.next is None and entry not in self._lengths and (parent := entry.parent):
            if entry is spared:
                break
            self.drop_pendings(entry)
            if parent.next is entry:
                parent.next = parent.others.popitem()[1] if parent.others else None
            elif parent.others:
                del parent.others[entry.key]
            entry = parent

    def make_pendings(self, entry: Entry, is_for_autograd: bool) -> None:
        self.drop_pendings(entry)
        with torch.inference_mode(False):  # they may be used outside it
            entry.pendings = [Pending(meta, is_for_autograd) for meta in entry.metas]
        self.refs.update(zip(map(id, entry.pendings), entry.refs))

    def drop_pendings(self, entry: Entry) -> None:
        for pending in entry.pendings or ():
            del self.refs[id(pending)]
        entry.pendings = entry.shortcut = None

    def generator(self, number: int, device: torch.device) -> torch.Generator:
        """Programs draw from this one in place of a step's nth generator, which may be new."""
        if (number, device) not in self._generators:
            self._generators[number, device] = torch.Generator(device)
        return self._generators[number, device]

    def owns(self, generator: Any) -> bool:
        return any(generator is own for own in self._generators.values())


def memory_roots(entries: Sequence[Entry], views_only: bool = False) -> dict[Ref, Ref]:
    """For each tensor that shares an earlier one's memory, the one that first had it."""
    roots: dict[Ref, Ref] = {}
    for entry in entries:
        for ref, made in zip(entry.refs, entry.outcome.made):
            if made.base is not None and (made.is_view or not views_only):
                base = entry.operands[made.base]
                roots[ref] = roots.get(base, base)
    return roots


def maker_of(entries: Sequence[Entry], ref: Ref) -> int:
    """The position of the entry that makes a tensor."""
    return bisect_right(entries, ref.index, key=attrgetter("count"))


def first_meta(entries: Sequence[Entry], ref: Ref) -> Meta:
    """A tensor's as it was made, or first read."""
    entry = entries[maker_of(entries, ref)]
    return entry.metas[ref.index - entry.count]


def written_by(entry: Entry) -> list[Ref]:
    return [entry.operands[index] for index in entry.outcome.written]
