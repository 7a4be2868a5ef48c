"""The transport between hosts for CPU tensors.

Backends are built directly on a store prefix that names their ranks. `new_group` names groups by
a counter, which only works when all ranks create the same groups in the same order.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from meshwright.comm.buffers import SUMMABLE, as_bytes
from meshwright.comm.transport import SMALL_BYTES, Transport
from meshwright.comm.work import Work

# The monitor ends a stalled run and can say who stalled, so gloo must not give up first.
GLOO_TIMEOUT = timedelta(days=20)


def gloo_backend(store: dist.Store, index: int, size: int) -> Any:
    return dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), index, size, GLOO_TIMEOUT)


class Gloo(Transport):
    """CPU tensors over TCP. Uneven collectives are plain sends: nothing is padded or packed."""

    def __init__(self, store: dist.Store, index: int, size: int) -> None:
        super().__init__(index, size)
        self._backend = gloo_backend(store, index, size)
        # Dropping a request cancels it and hangs the peer, and an exception can drop a `Work`.
        self._unfinished: dict[int, list[Any]] = {}

    def swap(self, outputs: list[Tensor], inputs: list[Tensor]) -> Work:
        backend = self._backend
        requests = [
            post([as_bytes(tensors[peer])], peer, 0)
            for post, tensors in ((backend.recv, outputs), (backend.send, inputs))
            for peer in self.peers
            if tensors[peer].numel()
        ]
        self._unfinished[id(requests)] = requests

        def finish() -> None:
            for request in requests:
                request.wait()
            del self._unfinished[id(requests)]

        return Work(finish)

    def all_reduce(self, tensor: Tensor, op: str) -> Work:
        # gloo's own max and min lose NaNs, and it lacks some dtypes.
        if op == "sum" and tensor.dtype in SUMMABLE and tensor.nbytes > SMALL_BYTES:
            return Work(self._backend.allreduce([tensor]).wait)
        return super().all_reduce(tensor, op)
