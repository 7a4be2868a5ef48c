"""Notices what the Python does, after a graph break, to a tensor that backward reads.

Autograd saves tensors, not their values. So its backward uses what was written through `.data` or
NumPy, and raises an error after any other write. A backward program has values of its own. After
such a write, an eager replay takes its place, and the write is repeated on the replay's tensor.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.tensor.marks import WriteMark
from meshwright.tensor.sharded import ShardedTensor


class Overwrite(NamedTuple):
    values: Tensor
    """What the tensor's memory holds now."""
    is_counted: bool
    assigned: Tensor | None
    """What `tensor.data = ...` has put in the place of that memory."""

    def repeat_on(self, replayed: Tensor) -> None:
        if self.is_counted:
            torch.autograd.graph.increment_version(replayed)
        if 0 not in replayed.stride():  # else it is expanded, and its base takes the values
            replayed.data.copy_(self.values)
        if self.assigned is not None:
            replayed.data = self.assigned


class SavedTensor:
    """An input or an output of a segment, as forward has left it."""

    def __init__(self, tensor: Tensor, values: Tensor | None = None) -> None:
        """`values` is a copy of it, if the caller has one."""
        self._alias, self._tensor = tensor.detach(), weakref.ref(tensor)
        self._held = tensor if tensor.grad_fn is None else None  # any other would make a cycle
        self._mark = WriteMark.of(self._alias)
        if not isinstance(tensor, ShardedTensor):
            self._values = self._alias.clone() if values is None else values
            self._stamp = self._write_stamp()

    def _write_stamp(self) -> object:
        """On a GPU it spares the host a wait. On the CPU it would miss an array's writes."""
        return object() if self._alias.is_cpu else _torch.write_stamp(self._alias)

    def change(self) -> Overwrite | None:
        mark, tensor = WriteMark.of(self._alias), self._tensor()
        is_written = mark != self._mark or self._has_other_values()
        is_assigned = tensor is not None and _place(tensor) != _place(self._alias)
        if not (is_written or is_assigned):
            return None
        assigned = tensor.detach() if tensor is not None and is_assigned else None
        return Overwrite(self._alias, mark.version != self._mark.version, assigned)

    def _has_other_values(self) -> bool:
        if isinstance(self._alias, ShardedTensor) or self._write_stamp() is self._stamp:
            return False
        now, before = self._alias, self._values
        return not (now.equal(before) or now.isclose(before, 0, 0, equal_nan=True).all())


def repeat_writes_before_backward(
    copies: Iterable[tuple[Tensor, Tensor]], outputs: Iterable[Tensor]
) -> None:
    """For `outputs` that were computed eagerly, from the copy in each pair of original and copy."""
    nodes = [output.grad_fn for output in outputs if output.grad_fn is not None]
    waiting = [(SavedTensor(original), copy) for original, copy in copies] if nodes else []

    def repeat(_: object) -> None:
        while waiting:
            saved, copy = waiting.pop()
            if change := saved.change():
                change.repeat_on(copy)

    for node in nodes if waiting else ():
        node.register_prehook(repeat)


def _place(tensor: Tensor) -> tuple[object, ...]:
    is_sharded = isinstance(tensor, ShardedTensor)
    memory = WriteMark.of(tensor).memory if is_sharded else _torch.storage_identity(tensor)
    return memory, tensor.storage_offset(), tensor.stride(), tensor.shape
