"""`WriteMark`: tells later whether a tensor has been written to, without a look at its values."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from meshwright import _torch
from meshwright.tensor.aliases import ReshardedView
from meshwright.tensor.memory import Memory
from meshwright.tensor.offload import stored_shard
from meshwright.tensor.sharded import ShardedTensor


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
