"""The gradients that real tensors had before the step, where its Python has read them.

PyTorch's backward adds to those in place. A static step keeps its own sum until it ends, so Python
that holds an old gradient across a backward pass would miss what that has added.
"""

from __future__ import annotations

from torch import Tensor

from meshwright.errors import CaptureError
from meshwright.trace.cursor import Cursor
from meshwright.trace.encoding import refs_in
from meshwright.trace.log import memory_roots

_STALE = (
    "it holds a .grad from before the step, and uses it after a backward pass has added to it: "
    "read .grad again, or clone it"
)


class OldGradients:
    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._read: dict[Tensor, Tensor] = {}
        """By the tensor whose `.grad` each still is."""
        self._stale: dict[Tensor, int] = {}
        """For a gradient, the position in the log from which it lacks a backward pass."""
        self._own_sums: set[int] = set()

    def note_read(self, tensor: Tensor, grad: Tensor) -> None:
        """No backward pass of this step has reached `tensor`."""
        self._read[tensor] = grad
        self._stale.pop(grad, None)

    def note_replaced(self, tensor: Tensor) -> None:
        self._read.pop(tensor, None)

    def note_backward(self) -> None:
        for grad in self._read.values():
            self._stale.setdefault(grad, len(self._cursor.entries))

    def note_own_sum(self) -> None:
        """The log's last call has added this step's gradient to an old one."""
        self._own_sums.add(len(self._cursor.entries) - 1)

    def check(self) -> None:
        if not self._stale:
            return
        entries, roots = self._cursor.entries, memory_roots(self._cursor.entries)
        starts = {id(grad): start for grad, start in self._stale.items()}
        stale = {ref: starts[id(t)] for ref, t in self._cursor.inputs.items() if id(t) in starts}
        for position, entry in enumerate(entries):
            if not entry.is_call or position in self._own_sums:
                continue
            used = (roots.get(ref, ref) for ref in refs_in(entry.key[1]))
            if any(ref in stale and position >= stale[ref] for ref in used):
                raise CaptureError(_STALE)
