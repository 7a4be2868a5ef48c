"""`Plan(offload=...)` in eager mode: what autograd saves for backward waits in host memory.

With "activations" those are the saved activations, and with "weights" the saved views and casts
of weights, which would keep them on the device. Backward asks for them in about the reverse
order, so each one's predecessors are copied back ahead of it. A static step has a pass.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Collection, Hashable, Iterator

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.comm.host_memory import AsyncCopy, copy_to_device, copy_to_host
from meshwright.errors import MeshwrightError
from meshwright.tensor.offload import finish_offloading
from meshwright.tensor.sharded import ShardedTensor, wrap
from meshwright.tensor.strides import is_dense

_IN_FLIGHT = 2
"""How many copies may be under way in each direction."""


@contextlib.contextmanager
def saving_on_host(kinds: Collection[str]) -> Iterator[None]:
    """Wrap a forward pass. Hooks that are there already, as checkpointing's, keep deciding."""
    can_hook = torch.is_grad_enabled() and _torch.saved_tensor_hooks() is None
    if not (can_hook and {"activations", "weights"} & set(kinds)):
        yield
        return
    saver = _Saver(kinds)
    try:
        with torch.autograd.graph.saved_tensors_hooks(saver.pack, _unpack):
            yield
    finally:
        saver.free(0)
        finish_offloading()


class _OnDevice:
    """A saved tensor that stays. Autograd leaves the check of its version to the hooks."""

    def __init__(self, tensor: Tensor) -> None:
        # An output would refer to itself through its `grad_fn`.
        self.tensor = tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
        self.version = _torch.write_count(tensor)

    def unpack(self) -> Tensor:
        _check_unchanged(self.tensor.shape, self.version, _torch.write_count(self.tensor))
        return self.tensor


class _OnHost:
    def __init__(self, tensor: ShardedTensor, earlier: list[weakref.ref[_OnHost]]) -> None:
        self.spec, self.memory, self.writes = tensor._spec, tensor._memory, tensor._memory.writes
        self.notes = {name: vars(tensor)[name] for name in {"_tag", "_view_ops"} & {*vars(tensor)}}
        self.earlier = earlier
        self.saved = copy_to_host(tensor._local)
        self.arriving: AsyncCopy | None = None

    def prefetch(self) -> AsyncCopy:
        if self.arriving is None:
            self.arriving = copy_to_device(self.saved.wait(), self.spec.device)
        return self.arriving

    def unpack(self) -> Tensor:
        _check_unchanged(self.spec.layout.shape, self.writes, self.memory.writes)
        arriving = self.prefetch()
        for reference in self.earlier:
            if (saved := reference()) is not None:
                saved.prefetch()
        tensor = wrap(arriving.wait(), self.spec, self.memory)
        vars(tensor).update(self.notes)
        return tensor


def _unpack(saved: _OnDevice | _OnHost) -> Tensor:
    return saved.unpack()


def _check_unchanged(shape: tuple[int, ...], then: int, now: int) -> None:
    if then != now:
        raise MeshwrightError(
            f"a tensor of shape {list(shape)} that is needed for gradient computation has been "
            "modified by an inplace operation: change a clone of it"
        )


class _Saver:
    """Packs the tensors of one forward pass."""

    def __init__(self, kinds: Collection[str]) -> None:
        self.kinds = kinds
        self.known: weakref.WeakValueDictionary[Hashable, _OnHost] = weakref.WeakValueDictionary()
        self.latest: deque[weakref.ref[_OnHost]] = deque(maxlen=_IN_FLIGHT)
        self.leaving: deque[AsyncCopy] = deque()

    def pack(self, tensor: Tensor) -> _OnDevice | _OnHost:
        if not isinstance(tensor, ShardedTensor) or not self._moves(tensor):
            return _OnDevice(tensor)
        memory = tensor._memory
        key = memory, memory.writes, tensor._spec  # several ops may save one tensor
        if (saved := self.known.get(key)) is None:
            saved = self.known[key] = _OnHost(tensor, list(reversed(self.latest)))
            self.latest.append(weakref.ref(saved))
            self.leaving.append(saved.saved)
            self.free(_IN_FLIGHT)
        return saved

    def _moves(self, tensor: ShardedTensor) -> bool:
        is_weight, memory = tensor._spec.operand.is_weight, tensor._memory
        if ("weights" if is_weight else "activations") not in self.kinds:
            return False
        # Such memory may yet change without a write: it is reduced, or follows another tensor.
        is_pending = memory.partial_shard is not None or (memory.watcher and not is_weight)
        is_large = tensor.ndim > 1 and tensor.shape[-1] > 1 and is_dense(tensor)
        return is_large and not is_pending and not isinstance(tensor, nn.Parameter)

    def free(self, in_flight: int) -> None:
        while len(self.leaving) > in_flight:
            self.leaving.popleft().wait()
