"""Ways to move CPU tensors in one direction between two ranks, one blocking call a message."""

import contextlib
import struct
from abc import ABC, abstractmethod
from ctypes import memmove
from datetime import timedelta

import torch
from torch import Tensor

from meshwright.comm.buffers import as_bytes
from meshwright.comm.gloo import gloo_backend
from meshwright.comm.segment import Segment, share_memory
from meshwright.comm.session import Session
from meshwright.errors import CommunicationError

RING_SLOTS = 8
RING_SLOT_BYTES = 256 << 10

_LENGTH = struct.Struct("q")


class Carrier(ABC):
    """One end of a connection. Index 0 sends and index 1 receives."""

    @abstractmethod
    def carry(self, tensor: Tensor, urgent: bool) -> None:
        """Send or receive one message. `urgent` says that the rank has nothing else to do."""

    def is_ready(self, nbytes: int) -> bool:
        """Whether `carry` would return without waiting for the peer."""
        return False

    def interrupt(self) -> None:  # noqa: B027
        """Make another thread's `carry` fail, where it could upset the interpreter's exit."""


def connect(session: Session, name: str, pair: tuple[int, int]) -> Carrier:
    index = pair.index(session.rank)
    segment = share_memory(session, name, pair, RING_SLOTS * RING_SLOT_BYTES)
    if segment is None:
        return _GlooCarrier(session, name, index)
    return _RingReader(segment, name) if index else _RingWriter(segment)


class _RingWriter(Carrier):
    """Fills the slots of a ring in turn. The reader sends a byte back for each that it frees."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self._wire = segment, segment.wires[1]
        self._written = self._freed = 0

    def is_ready(self, nbytes: int) -> bool:
        while nbytes > (RING_SLOTS - self._written + self._freed) * RING_SLOT_BYTES:
            if not self._wire.has_signal():
                return False
            self._reclaim(urgent=False)
        return True

    def carry(self, tensor: Tensor, urgent: bool) -> None:
        address, nbytes = tensor.data_ptr(), tensor.nbytes
        for start in range(0, nbytes, RING_SLOT_BYTES):
            if self._written - self._freed == RING_SLOTS:
                self._reclaim(urgent)
            slot = self._segment.address + self._written % RING_SLOTS * RING_SLOT_BYTES
            memmove(slot, address + start, min(RING_SLOT_BYTES, nbytes - start))
            self._written += 1
            self._wire.send(_LENGTH.pack(nbytes))

    def _reclaim(self, urgent: bool) -> None:
        self._wire.receive(1, urgent)
        self._freed += 1


class _RingReader(Carrier):
    def __init__(self, segment: Segment, name: str) -> None:
        self._segment, self._wire, self._name = segment, segment.wires[0], name
        self._read = 0

    def is_ready(self, nbytes: int) -> bool:
        return nbytes <= RING_SLOT_BYTES and self._wire.has_signal()

    def carry(self, tensor: Tensor, urgent: bool) -> None:
        address, nbytes = tensor.data_ptr(), tensor.nbytes
        for start in range(0, nbytes, RING_SLOT_BYTES):
            (sent,) = _LENGTH.unpack(self._wire.receive(_LENGTH.size, urgent))
            _check_length(self._name, sent, nbytes)
            slot = self._segment.address + self._read % RING_SLOTS * RING_SLOT_BYTES
            memmove(address + start, slot, min(RING_SLOT_BYTES, nbytes - start))
            self._read += 1
            # The writer may have sent its last message and finished.
            with contextlib.suppress(ConnectionError):
                self._wire.send(b"\0")


class _GlooCarrier(Carrier):
    def __init__(self, session: Session, name: str, index: int) -> None:
        self._backend = gloo_backend(session.scope(name), index, 2)
        self._name, self._index = name, index

    def carry(self, tensor: Tensor, urgent: bool) -> None:
        # The length goes first: gloo aborts on a long message and accepts a short one in silence.
        length = torch.tensor([tensor.nbytes], device="cpu")
        if self._index:
            self._backend.recv([length], 0, 0).wait()
            _check_length(self._name, int(length), tensor.nbytes)
            self._backend.recv([as_bytes(tensor)], 0, 0).wait()
        else:
            for request in [self._backend.send([as_bytes(t)], 1, 0) for t in (length, tensor)]:
                request.wait()

    def interrupt(self) -> None:
        # A timeout closes the connection, and gloo has no other way to do so.
        with contextlib.suppress(RuntimeError):
            unsent = self._backend.recv([torch.empty(1, device="cpu")], 1 - self._index, 1)
            unsent.wait(timedelta(milliseconds=1))


def _check_length(name: str, sent: int, expected: int) -> None:
    if sent != expected:
        raise CommunicationError(
            f"ranks disagree: a message {name} has {sent} bytes, but {expected} were expected"
        )
