"""Checks the tensors that each block of a folded replay hands to the next, and their gradients.

A block that only passes a value on, as by `clone` or `* 1`, has no node for it once the passes have
run. The graph then cannot show where the skipped blocks would move it, as when each swaps two
tensors. So whatever a block may only be passing on must keep its place.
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

_NEUTRAL = ("add", "sub", "mul", "div", "pow")
"""With the right number, these change nothing."""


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
        """After backward. `positions` are those of the last block's ops."""
        for at in range(max((len(each) for pair in self._pairs for each in pair), default=0)):
            pairs = [
                [each[at] if at < len(each) else None for each in pair] for pair in self._pairs
            ]
            # The last block takes the first one's values, and gives it their gradients.
            pairs = [pair[::-1] for pair in pairs] if at else pairs
            taken = {value for value, _ in pairs if value is not None}
            for own, given in pairs:
                if given is not None and _passed_on(given, positions) in taken - {own}:
                    raise UnlikeBlocksError("the blocks pass a value on to another place")


def _passed_on(value: Value, positions: range) -> Value | None:
    """The earlier value that it may equal, or None if an op at these positions computes it."""
    while (node := value.node) is not None and node.position in positions:
        operands = [operand for operand in node.operands if operand.numel]
        traits = node.traits
        may_keep = (
            traits.is_view or traits.is_window or traits.copies_elements or node.name in _NEUTRAL
        )
        if not (may_keep and len(operands) == 1):
            return None
        (value,) = operands
    return value


def _watched(tensor: Tensor, recorder: Recorder) -> list[Value]:
    """Its value. The list gains its gradients."""
    values = [recorder.value_of(tensor)]
    if tensor.requires_grad and not _torch.is_changed_view(tensor):  # a hook would crash autograd
        tensor.register_hook(partial(_note, weakref.proxy(recorder), values))
    return values


def _note(recorder: Recorder, values: list[Value], grad: Tensor | None) -> None:
    if grad is not None:
        values.append(recorder.value_of(grad))
