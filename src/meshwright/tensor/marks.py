"""`WriteMark`: tells later whether a tensor has been written to, without a look at its values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from meshwright import _torch
from meshwright.tensor.aliases import ReshardedView
from meshwright.tensor.memory import Memory
from meshwright.tensor.offload import stored_shard
from meshwright.tensor.sharded import ShardedTensor

Key = TypeVar("Key")
eager_casts = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]
"""The live casts that autocast may have cached, each with its weight and that one's mark then."""


class WriteMark(NamedTuple):
    """Only a sharded tensor's shows a write through `.data`."""

    version: int
    """The count by which autograd notices that a saved tensor has changed."""
    memory: Memory | None
    writes: int

    @staticmethod
    def of(tensor: Tensor) -> WriteMark:
        if isinstance(tensor, ShardedTensor):
            return WriteMark(_torch.write_count(tensor), tensor._memory, tensor._memory.writes)
        return WriteMark(_torch.write_count(tensor), None, 0)


def memory_identity(tensor: Tensor) -> int:
    """A number that a tensor shares with all whose writes reach it."""
    while isinstance(tensor, ShardedTensor) and isinstance(tensor._memory.watcher, ReshardedView):
        tensor = tensor._memory.watcher.base
    shard = stored_shard(tensor) if isinstance(tensor, ShardedTensor) else tensor
    return _torch.storage_identity(shard)


def aliased_among(tensors: Mapping[Key, Tensor]) -> set[Key]:
    """The keys of the tensors that share their memory with another of them."""
    memories = {key: memory_identity(tensor) for key, tensor in tensors.items()}
    sharers = Counter(memories.values())
    return {key for key, memory in memories.items() if sharers[memory] > 1}
