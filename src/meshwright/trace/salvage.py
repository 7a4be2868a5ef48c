"""Applies the side effects of a static step that failed before its compiled program could run.

A static step runs the user's Python on tensors without values and logs its torch calls. The program
computes the values afterwards. If the step raises, or is refused because it cannot be compiled, the
Python's own state has changed but no tensor has. So the logged calls that lead to in-place writes,
to random draws and to tensors that the Python has kept are run here, eagerly.

Otherwise a model that has filled a cache and set a flag would never fill it again, and a loop that
catches the exception to skip a bad batch would go on from another state than on one device.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor

from meshwright.capture.failures import stops_capture
from meshwright.errors import CaptureError, MeshwrightError
from meshwright.ir.graph import Role
from meshwright.tensor.sharded import ShardedTensor
from meshwright.trace.calls import ADDS_TO_GRADIENTS, set_grad
from meshwright.trace.draws import Draws
from meshwright.trace.encoding import Number, Ref
from meshwright.trace.infer import SETS_REQUIRES_GRAD
from meshwright.trace.inputs import Inputs, is_parameter
from meshwright.trace.log import Entry, Event, memory_roots, written_by
from meshwright.trace.pending import fill
from meshwright.trace.values import compute, leading_to, run_calls

Split = Callable[[], Mapping[int, Tensor]]
"""Begins an eager step. By the id of each of the batch's tensors, it gives the one to run on."""
_FORWARD = Event.PHASE, Role.FORWARD
_LOST = (
    "a static step has raised the error above after a backward pass, whose gradients or writes to "
    "buffers cannot be made. To catch that error, use TrainStep(static=False)"
)


@dataclass
class Leftovers:
    """A failed step's log. A `Ref` names a tensor in it, and `inputs` has the real ones."""

    kept: dict[Ref, Tensor]
    """The tensors without values that the Python still holds."""
    entries: Sequence[Entry]
    inputs: Inputs
    scalars: Sequence[Number]
    draws: Draws
    accumulates: bool = False
    """Whether a later step would go on from what the step's own backward has added so far."""

    def settle(self, error: BaseException, split: Split | None, is_tentative: bool) -> None:
        """If plain PyTorch would raise `error` too, make the writes and draws that precede it.

        `split` begins an eager step on all ranks, and shards the batch for it. `is_tentative` says
        that the caller undoes or repeats a refused step, which then must write nothing.
        """
        is_refused = isinstance(error, MeshwrightError) or stops_capture(error)
        if is_refused or split is None or not isinstance(error, Exception):
            self.salvage(not is_tentative, is_refused)
            return
        self._fill_kept()
        lasting = self._lasting_entries()
        if lasting is None or self._has_made_gradients():
            raise MeshwrightError(_LOST) from error
        self._set_flags()
        is_local = not any(entry.outcome.draws or self._needs_all_ranks(entry) for entry in lasting)
        if is_local:
            self._write(is_refused=False)
            return
        try:
            self._run_eagerly(lasting, split())
        except Exception as cause:  # as when only this rank has failed, which ends the run
            error.add_note(f"The step's writes to buffers and its random draws are lost: {cause}")
        else:
            self.draws.finish()

    def salvage(self, writes: bool, is_refused: bool) -> None:
        """Fill the kept tensors and, with `writes`, make the writes, where no weight is needed."""
        self._fill_kept()
        if writes:
            self._write(is_refused)

    def _values_of(self, ref: Ref) -> Tensor | None:
        try:
            (values,) = compute(self.entries, [ref], self.inputs, self.scalars, may_gather=False)
        except (CaptureError, RuntimeError, IndexError):
            return None
        return values.clone()

    def _fill_kept(self) -> None:
        watched = {ref: weakref.ref(tensor) for ref, tensor in self.kept.items()}
        self.kept.clear()
        for ref, watch in watched.items():
            if (tensor := watch()) is None or tensor.requires_grad:
                continue
            if (values := self._values_of(ref)) is not None:  # else any use says why it has none
                fill(tensor, values)

    def _set_flags(self) -> None:
        """Freeze and unfreeze the real tensors, except for the batch's, as the Python has."""
        for entry in self.entries:
            for ref, meta in entry.changed:
                is_flag = entry.key[0] in SETS_REQUIRES_GRAD or not meta.requires_grad
                tensor = self.inputs.get(ref) if is_flag else None
                if tensor is not None and tensor.is_leaf and id(tensor) not in self.inputs.moved:
                    tensor.requires_grad_(meta.requires_grad)

    def _written(self) -> set[Ref]:
        roots = memory_roots(self.entries)
        written = {roots.get(ref, ref) for entry in self.entries for ref in written_by(entry)}
        return written & self.inputs.keys()

    @torch.no_grad()
    def _write(self, is_refused: bool) -> None:
        """A refused step will run again, so its writes are kept only if they are idempotent."""
        inputs = self.inputs
        batch = inputs.moved if is_refused else ()
        outside = [ref for ref in self._written() if id(inputs[ref]) not in batch]
        for ref, values in [(ref, self._values_of(ref)) for ref in outside]:
            if values is None:
                continue
            before = inputs[ref].clone()
            inputs[ref].copy_(values)
            again = self._values_of(ref) if is_refused else None
            if again is not None and not again.equal(values):
                inputs[ref].copy_(before)

    def _lasting_entries(self) -> list[Entry] | None:
        """The entries that the writes and draws depend on, or None if they need a backward pass."""
        by_call = self.draws.by_call(self.entries).items()
        draws = [entry for entry, (tree, number) in by_call if number in tree.trunk]
        drawn = [ref for entry in draws for ref in (*entry.refs, *written_by(entry))]
        needed = leading_to(self.entries, [*self._written(), *drawn], memory_roots(self.entries))
        has_repeats = sum(entry.outcome.draws for entry in needed) > len(draws)
        is_forward = all(entry.is_call or entry.key[0] is Event.INPUT for entry in needed)
        return needed if is_forward and not has_repeats else None

    def _has_made_gradients(self) -> bool:
        """Whether the Python has added to a `.grad`, or assigned one."""
        kinds: Iterable[object] = (e.key[0] for e in self.entries if e.key[:2] != _FORWARD)
        if not self.accumulates:
            kinds = takewhile(lambda kind: kind is not Event.PHASE, kinds)
        return any(kind in (*ADDS_TO_GRADIENTS, set_grad) for kind in kinds)

    def _needs_all_ranks(self, entry: Entry) -> bool:
        if entry.key[0] is not Event.INPUT:
            return False
        tensor = self.inputs[entry.refs[0]]
        return is_parameter(tensor) or isinstance(tensor, ShardedTensor)

    def _run_eagerly(self, entries: list[Entry], shards: Mapping[int, Tensor]) -> None:
        """Run the entries' calls without autograd, and free each result after its last use."""
        written, calls = self._written(), [entry for entry in entries if entry.is_call]
        known = {r: t if r in written else shards.get(id(t), t) for r, t in self.inputs.items()}
        last_uses = {ref: entry for entry in calls for ref in (*entry.operands, *entry.refs)}
        for entry in calls:
            run_calls([entry], known, self.scalars)
            for ref in (*entry.operands, *entry.refs):
                if last_uses[ref] is entry:
                    del known[ref]
