"""Checks that buffers and other unsharded inputs beside the batch are equal on all ranks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from meshwright import _torch
from meshwright.ir.graph import InputKey, Source
from meshwright.layout.mesh import Grid
from meshwright.model.buffers import is_as_shared
from meshwright.runtime.call import StepCall
from meshwright.runtime.recording import Recording
from meshwright.runtime.request import Task
from meshwright.tensor import replicated
from meshwright.tensor.checksum import checksum
from meshwright.tensor.sharded import ShardedTensor
from meshwright.trace.inputs import is_parameter


class _Seen(NamedTuple):
    tensor: Tensor
    writes: int
    mark: int


class OutsideTensors:
    def __init__(self, grid: Grid, own: list[Tensor]) -> None:
        """`own` are the tensors that the step itself keeps equal, such as the loss scale."""
        self._grid, self._own = grid, {id(tensor) for tensor in own}
        self._seen: dict[Task, dict[int, _Seen]] = {}
        self._changes = 0

    def marks(self, call: StepCall, task: Task, may_wait: bool) -> list[int]:
        """Returns a checksum of each tensor, for the ranks to compare.

        That of a GPU tensor or a frozen weight is reused until it changes. Without `may_wait`, a
        GPU tensor gets a counter instead, and `replicated.ledger` compares it later with no sync.
        """
        if len(self._grid.ranks) == 1:
            return []
        before, now, marks = self._seen.get(task, {}), {}, []
        for key, tensor in self._plain(call):
            known, writes = before.get(id(tensor)), _torch.write_count(tensor)
            if tensor.is_cpu and not is_parameter(tensor):
                mark = checksum(tensor, True)
            elif known and known.writes == writes:
                mark = known.mark
            elif is_as_shared(tensor):
                mark = 0
            elif tensor.is_cpu or may_wait:
                mark = checksum(tensor, True)
            else:
                self._note(key, tensor)
                mark = self._changes = self._changes + 1
            # The program's own write is the same everywhere.
            now[id(tensor)] = _Seen(tensor, writes + _counts_a_write(call.recording, key), mark)
            marks.append(mark)
        self._seen[task] = now
        return marks

    def compare_closely(self, call: StepCall) -> None:
        """Have the ranks' next check name any tensor that differs by more than rounding."""
        self._seen.clear()
        self._changes = 0
        for key, tensor in self._plain(call):
            if key[0] is Source.BUFFER:
                self._note(key, tensor)

    def _plain(self, call: StepCall) -> Iterator[tuple[InputKey, Tensor]]:
        for key in call.recording.compared:
            tensor = call.tensors[key]
            if not isinstance(tensor, ShardedTensor) and id(tensor) not in self._own:
                yield key, tensor

    def _note(self, key: InputKey, tensor: Tensor) -> None:
        is_buffer = key[0] is Source.BUFFER
        name = f"the buffer {key[1]}" if is_buffer else "a tensor from outside the model"
        replicated.ledger(self._grid).note(name, tensor)


def _counts_a_write(recording: Recording, key: InputKey) -> bool:
    return key in recording.written and not (
        recording.segment and key in recording.segment.uncounted
    )
