"""`WriteMark`: tells later whether a tensor has been written to, without a look at its values."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from meshwright import _torch
from meshwright.tensor.memory import Memory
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
