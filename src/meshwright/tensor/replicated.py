"""Checks that plain tensors, which count as replicated, really are equal on all ranks.

Each plain tensor that enters a step is reduced to a *sketch*: two random projections of its
elements, and their norm. A `Ledger` collects the sketches, and sends them with the collectives that
compare the ranks anyway. The comparison has a tolerance, since unlike devices round differently.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_pre_hook

from meshwright import _torch
from meshwright.comm import world
from meshwright.errors import CommunicationError
from meshwright.layout.mesh import Grid
from meshwright.tensor.order import SAME_VALUE, tag_for

_CHUNK = 1 << 20
"""Elements that are sketched at a time."""
_PRIME = 2**31 - 1
_REPORT_LENGTH = 4


class _EntryKey(NamedTuple):
    """Tensors with the same key share an entry, so their order does not matter."""

    name: str
    advice: str
    tolerance: float
    part: str
    """For a shard, the indices that it holds. Only ranks with the same ones compare it."""


@dataclass
class _StepSketches:
    """The summed sketches of one step's tensors, on the CPU or on the GPU."""

    counts: dict[_EntryKey, int] = field(default_factory=dict)
    sums: dict[_EntryKey, Tensor] = field(default_factory=dict)
    copied: torch.cuda.Event | None = None
    seen: set[tuple[object, ...]] = field(default_factory=set)

    def has_seen(self, key: _EntryKey, tensor: Tensor) -> bool:
        """Every layer reads the same positions and mask, which need only one sketch."""
        if tensor.is_inference():  # its writes are not counted
            return False
        memory = StorageWeakRef(tensor.untyped_storage())
        view = key, memory, tensor.stride(), tensor.storage_offset(), _torch.write_count(tensor)
        is_known = view in self.seen
        self.seen.add(view)
        return is_known

    def start_copy(self) -> None:
        """Queue a copy from the GPU to pinned memory, behind the work that is queued there."""
        if self.sums:
            on_host = torch.stack(list(self.sums.values())).to("cpu", non_blocking=True)
            self.sums, self.copied = dict(zip(self.sums, on_host, strict=True)), torch.cuda.Event()
            self.copied.record()

    def is_ready(self) -> bool:
        return self.copied is None or self.copied.query()


class Ledger:
    """All ranks call `report`, gather the reports, and call `compare`.

    Sketches on the CPU are compared at once. Those on a GPU are compared as soon as every rank
    has them on the host, so that no host waits.
    """

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self.ranks = ranks
        self.restart(is_on=False)
        register_optimizer_step_pre_hook(self._before_update)

    def restart(self, is_on: bool) -> None:
        self.is_on = is_on and len(self.ranks) > 1
        self.discard()
        self._queued: deque[_StepSketches] = deque()
        self._ready_everywhere = 0
        self._due: list[tuple[_EntryKey, int, list[float]]] = []

    def discard(self) -> None:
        """Forget what was noted since the last report."""
        self._on_cpu, self._on_gpu = _StepSketches(), _StepSketches()
        self._affects_weights = False

    def _before_update(self, *_: object) -> None:
        """What was noted since backward, such as noise added to a gradient, enters the weights."""
        self._affects_weights |= bool(self._on_cpu.sums or self._on_gpu.sums)

    def note(self, name: str, tensor: Tensor, advice: str = SAME_VALUE, part: str = "") -> None:
        """Add a tensor's sketch. `name` must be the same on every rank."""
        if not self.is_on or tensor.is_meta or tensor.layout != torch.strided:
            return
        if _torch.is_batched(tensor):  # it has no memory of its own
            return
        is_rounded = tensor.is_floating_point() or tensor.is_complex()
        tolerance = max(4 * torch.finfo(tensor.dtype).eps, 1e-5) if is_rounded else 1e-12
        key = _EntryKey(f"{name} ({tensor.dtype} {list(tensor.shape)})", advice, tolerance, part)
        sketches = self._on_cpu if tensor.is_cpu else self._on_gpu
        if sketches.has_seen(key, tensor):
            return
        new = sketch(tensor)
        sketches.sums[key] = sketches.sums[key] + new if key in sketches.sums else new
        sketches.counts[key] = sketches.counts.get(key, 0) + 1

    def report(self, is_step: bool = True) -> list[int]:
        """Return the length of the queue that is ready here, and digests of what is due.

        What was noted since the last step counts only once another step may use it.
        """
        on_cpu, on_gpu = _StepSketches(), _StepSketches()
        if is_step:
            on_cpu, on_gpu = self._on_cpu, self._on_gpu
            self.discard()
        steps = [on_cpu, *(self._queued.popleft() for _ in range(self._ready_everywhere))]
        self._ready_everywhere = 0
        on_gpu.start_copy()
        self._queued.append(on_gpu)
        self._due = [
            (key, age, [sketches.counts[key], *sketches.sums[key].tolist()])
            for age, sketches in enumerate(steps)
            for key in sorted(sketches.sums)
        ]
        waiting = (at for at, sketches in enumerate(self._queued) if not sketches.is_ready())
        full_tensors = [values for key, _, values in self._due if not key.part]
        parts = [key.part for key, _, _ in self._due if key.part]
        shards = [values for key, _, values in self._due if key.part]
        return [
            next(waiting, len(self._queued)),
            tag_for(full_tensors),
            tag_for(parts),
            tag_for(shards),
        ]

    def compare(self, reports: list[list[int]]) -> None:
        ready, full_tensors, parts, shards = zip(*reports, strict=True)
        self._ready_everywhere = min(ready)
        replicas_differ = len(set(zip(parts, shards, strict=True))) > len(set(parts))
        if len(set(full_tensors)) > 1 or replicas_differ:
            self._compare_closely()

    def settle(self) -> None:
        """Wait for the GPU, and compare what is left of past steps. All ranks call it."""
        if not self.is_on:
            return
        group = world.group(self.ranks)
        self.compare(group.all_gather_ints(self.report(is_step=self._affects_weights)))
        for sketches in self._queued:
            if sketches.copied is not None:
                sketches.copied.synchronize()
        self._ready_everywhere = len(self._queued)
        self.compare(group.all_gather_ints(self.report(is_step=False)))

    def _compare_closely(self) -> None:
        """Compare with the tolerance. An entry that only one rank has, as for a log, passes."""
        first: dict[tuple[_EntryKey, int, int], tuple[int, list[float]]] = {}
        reports = world.group(self.ranks).all_gather_json(self._due)
        for rank, entries in zip(self.ranks, reports, strict=True):
            for fields, age, (count, *values) in entries:
                key = _EntryKey(*fields)
                other, expected = first.setdefault((key, age, count), (rank, values))
                gap = max(abs(a - b) for a, b in zip(values, expected, strict=True))
                if gap > key.tolerance * expected[-1]:
                    when = " in an earlier step" if age else ""
                    raise CommunicationError(
                        f"the ranks disagree on {key.name}: ranks {other} and {rank} had "
                        f"different values{when}. {key.advice}"
                    )


_ledgers: dict[frozenset[int], Ledger] = {}


def ledger(grid: Grid) -> Ledger:
    """The ledger that all meshes on these ranks share. `parallelize` turns it on."""
    key = frozenset((grid.parent or grid).ranks)
    if key not in _ledgers:
        _ledgers[key] = Ledger(tuple(sorted(key)))
    return _ledgers[key]


def settle(ranks: tuple[int, ...]) -> None:
    """Finish all comparisons, so that weights trained on differing values are never saved."""
    if found := _ledgers.get(frozenset(ranks)):
        found.settle()


def gather_with_reports(
    grid: Grid, values: list[int], is_step: bool = True
) -> tuple[list[list[int]], list[list[int]]]:
    """Every rank's `values`, and its ledger's report, from one collective."""
    gathered = world.group(grid.ranks).all_gather_ints([*values, *ledger(grid).report(is_step)])
    return [each[:-_REPORT_LENGTH] for each in gathered], [
        each[-_REPORT_LENGTH:] for each in gathered
    ]


def sketch(tensor: Tensor) -> Tensor:
    """Three float64 numbers on the tensor's device, the last of which is a norm."""
    values = tensor.detach()
    for dim, stride in enumerate(values.stride()):
        if stride == 0 and values.shape[dim] > 1:
            values = values.narrow(dim, 0, 1)
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    total = None
    for number, chunk in enumerate(values.reshape(-1).split(_CHUNK)):
        if chunk.is_floating_point():
            # A logarithm, so that a mask's huge values hide no others.
            signed = chunk if chunk.dtype == torch.float64 else chunk.float()
            signed = signed.nan_to_num(0.577)
            wide = signed.abs().log1p_().copysign_(signed)
        else:
            wide = chunk.double()
        size = len(wide)
        weights = _projections(1 << max(size - 1, 0).bit_length(), wide.device)[:, :size]
        sums = [(weights * wide).sum(1), torch.linalg.vector_norm(wide)[None]]
        part = torch.cat(sums).double()
        total = part if total is None else total + part * (1 + number * 0.618034 % 1)
    assert total is not None
    return total


@cache
def _projections(size: int, device: torch.device) -> Tensor:
    """Two rows that look random, with sizes from 1 to 2. They draw from no generator."""
    with torch.inference_mode(False):
        bits = torch.arange(2 * size, device=device).view(size, 2).t() * 48271 + 12345
        for _ in range(3):
            bits = bits % _PRIME
            bits = bits * bits + 69621
        centred = (bits % _PRIME).double() * (2 / _PRIME) - 1
        return (centred + centred.sign()).float().contiguous()
