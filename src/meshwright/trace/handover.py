"""Checks the tensors that each block of a folded replay hands to the next, and their gradients.

A block that only passes a value on, as by `clone`, leaves no node for it. So the graph cannot show
whether the skipped blocks would have moved it elsewhere, as when each swaps two tensors.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from meshwright import _torch
from meshwright.capture.recorder import Recorder
from meshwright.ir.blocks import UnlikeBlocksError
from meshwright.ir.graph import Value
from meshwright.trace.encoding import Ref, ref_at
from meshwright.trace.log import Entry
from meshwright.trace.repeats import LogRepeat


class Handover:
    """For one repeat. Make it when the replay has run the last block."""

    def __init__(
        self,
        repeat: LogRepeat,
        entries: Sequence[Entry],
        tensors: Mapping[Ref, Tensor],
        recorder: Recorder,
    ) -> None:
        last = repeat.block(-1)
        first_own, end = entries[last.start - 1].count, entries[last.stop - 1].count
        previous = range(2 * first_own - end, first_own)
        handed = {r.index for at in last for r in entries[at].operands if r.index in previous}
        self._pairs: list[list[list[Value]]] = []
        """What the first and the last block hand on in one place: a value, and then gradients."""
        for index in sorted(handed):
            twins = [tensors[ref_at(index)], tensors[ref_at(index + len(previous))]]
            self._pairs.append([_watched(tensor, recorder) for tensor in twins])

    def check(self, positions: range) -> None:
        """After backward. A value that no op at these positions has made must keep its place."""
        for from_first, from_last in self._pairs:
            for at, value in enumerate(from_first):
                is_made = value.node is not None and value.node.position in positions
                if not is_made and from_last[at : at + 1] != [value]:
                    raise UnlikeBlocksError("the blocks pass a value on to another place")


def _watched(tensor: Tensor, recorder: Recorder) -> list[Value]:
    """Its value. The list gains its gradients."""
    values = [recorder.value_of(tensor)]
    if tensor.requires_grad and not _torch.is_changed_view(tensor):  # a hook would crash autograd
        tensor.register_hook(partial(_note, weakref.proxy(recorder), values))
    return values


def _note(recorder: Recorder, values: list[Value], grad: Tensor | None) -> None:
    if grad is not None:
        values.append(recorder.value_of(grad))
