"""The gradients that real tensors had before the step, where its Python uses them.

PyTorch's backward adds to those in place. A static step keeps its own sum until it ends, so Python
that holds an old gradient across a backward pass would miss what that has added.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from torch import Tensor

from meshwright import _torch
from meshwright.errors import CaptureError
from meshwright.tensor.sharded import ShardedTensor
from meshwright.trace.cursor import Cursor
from meshwright.trace.encoding import Ref, refs_in
from meshwright.trace.log import memory_roots

_STALE = (
    "it holds a .grad from before the step, and uses it after a backward pass has added to it: "
    "read .grad again, or clone it"
)


class OldGradients:
    """A *position* is the length that the log had when something happened."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._passes: list[int] = []
        self._last_fresh: dict[Tensor, int] = {}
        self._replaced: dict[Tensor, int] = {}
        self._reads: list[tuple[int, Sequence[Ref]]] = []
        self._own_sums: set[int] = set()

    @property
    def _position(self) -> int:
        return len(self._cursor.entries)

    def note_backward(self) -> None:
        self._passes.append(self._position)

    def note_fresh(self, grad: Tensor) -> None:
        """No backward pass so far has reached its tensor."""
        self._last_fresh[grad] = self._position

    def note_replaced(self, grad: Tensor) -> None:
        """It is no longer its tensor's `.grad`, so later passes leave it alone."""
        self._replaced[grad] = self._position

    def note_read(self, refs: Sequence[Ref]) -> None:
        """The Python reads these tensors' values, which leaves no entry."""
        self._reads.append((self._position, refs))

    def note_own_sum(self) -> None:
        """The log's last call has added this step's gradient to an old one."""
        self._own_sums.add(self._position - 1)

    def check(self) -> None:
        if not self._passes:
            return
        entries, first = self._cursor.entries, self._passes[0]
        uses = [(at, refs) for at, refs in self._reads if at >= first]
        for at, entry in enumerate(entries[first:], start=first):
            if entry.is_call and at not in self._own_sums:
                uses.append((at, [*refs_in(entry.key[1])]))
        if not (uses and (stale := self._stale_inputs())):
            return
        roots = memory_roots(entries)
        for at, refs in uses:
            if any(at >= stale.get(roots.get(ref, ref), len(entries) + 1) for ref in refs):
                raise CaptureError(_STALE)

    def _stale_inputs(self) -> dict[Ref, int]:
        """The real tensors on an old gradient's memory, and from which position each is stale."""
        inputs, starts = self._cursor.inputs, {}
        with _torch.untraced():
            current = [t.grad for t in inputs.values() if t.is_leaf and t.grad is not None]
            for grad, end in (dict.fromkeys(current, self._position) | self._replaced).items():
                missed = [at for at in self._passes if self._last_fresh.get(grad, 0) < at <= end]
                if missed:
                    starts[_memory(grad)] = missed[0]
            memories = {ref: _memory(tensor) for ref, tensor in inputs.items()} if starts else {}
        return {ref: starts[memory] for ref, memory in memories.items() if memory in starts}


def _memory(tensor: Tensor) -> Hashable:
    return tensor._memory if isinstance(tensor, ShardedTensor) else _torch.storage_identity(tensor)
