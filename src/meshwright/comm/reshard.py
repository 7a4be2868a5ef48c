"""Carrying out the reshard planner's steps on this rank's shards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import foreach_copy
from meshwright.comm import world
from meshwright.comm.blocks import Block
from meshwright.comm.buckets import BucketMemory, fill_slots
from meshwright.comm.work import Work
from meshwright.layout.indices import overlap
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid
from meshwright.layout.placement import SUM, Partial, Split
from meshwright.layout.reshard import Move, ReshardStep, arrivals, departures, plan_reshard
from meshwright.layout.roles import AxisRole
from meshwright.rules.kernels import HALF_DTYPES
from meshwright.target import Target, target_of

Finish = Callable[[], list[Tensor]]
"""Waits for a move, and returns its results."""
Receive = tuple[Tensor, list[Block]]
"""A buffer to receive into, and the blocks that must then be copied out of it."""


def reshard_local(
    local: Tensor, source: Layout, target: Layout, terms: torch.dtype | None = None
) -> Tensor:
    """This rank's shard under `target`. It may share memory with `local`. `terms` is `Mover`'s."""
    if source is target:
        return local
    if local.is_meta:  # PyTorch asks for a result's shape so, as in the backward of `sgn`
        return local.new_empty(target.local_shape(world.rank()))
    for mover in _movers(source, target, local.dtype, local.device, world.rank(), terms):
        (local,) = mover.start([local])()
    return local


def resharder(
    source: Layout,
    target: Layout,
    dtype: torch.dtype,
    device: torch.device,
    terms: torch.dtype | None,
) -> Callable[[Tensor], Tensor]:
    """`reshard_local`, planned ahead."""
    starts = [mover.start for mover in _movers(source, target, dtype, device, world.rank(), terms)]

    def reshard(local: Tensor) -> Tensor:
        for start in starts:
            (local,) = start([local])()
        return local

    return reshard


@lru_cache(maxsize=4096)
def _movers(
    source: Layout,
    target: Layout,
    dtype: torch.dtype,
    device: torch.device,
    rank: int,
    terms: torch.dtype | None,
) -> list[Mover]:
    steps = plan_reshard(source, target)
    return [Mover([step], rank, dtype, device, terms=terms) for step in steps]


def local_move(step: ReshardStep, coordinate: Sequence[int]) -> Callable[[Tensor], Tensor]:
    """A step that needs no communication, at a coordinate of its grid."""
    held, wanted = step.source.region_at(coordinate), step.target.region_at(coordinate)
    if step.move is Move.SLICE:
        return Block(wanted, held).take
    assert step.axis is not None
    if isinstance(step.source.placements[step.axis], Split):
        block, shape = Block(held, wanted), [indices.size for indices in wanted]

        def pad(shard: Tensor) -> Tensor:
            padded = shard.new_zeros(shape)
            block.put(padded, shard)
            return padded

        return pad
    if step.target.placements[step.axis] == SUM and coordinate[step.axis]:
        return torch.zeros_like
    return keep


def keep(shard: Tensor) -> Tensor:
    return shard


class Mover:
    """One reshard step, planned ahead, for one tensor or for a bucket of them.

    `start(shards)` launches its collective, and returns a function that waits for the results.

    With `in_place`, an all-reduce may overwrite its input. With `bucket`, it runs in that memory.
    A gather or a sum converts to `dtype`.
    Half precision is summed in fp32. But an activation may name the dtype in which its `terms` were
    computed, and where `sums_narrowly`, it is sent in that one.
    """

    def __init__(
        self,
        steps: Sequence[ReshardStep],
        rank: int,
        dtype: torch.dtype,
        device: torch.device,
        *,
        in_place: bool = False,
        terms: torch.dtype | None = None,
        bucket: BucketMemory | None = None,
    ) -> None:
        self._summed_in = torch.float32 if dtype in HALF_DTYPES else dtype
        if terms and sums_narrowly(steps[0], target_of(device)):
            self._summed_in = terms
        self._steps, self._rank, self._in_place = steps, rank, in_place
        self._dtype, self._device, self._bucket = dtype, device, bucket
        self._shapes = [step.target.local_shape(rank) for step in steps]
        first = steps[0]
        self.start: Callable[[Sequence[Tensor]], Finish]
        if first.axis is None:
            self._plan_exchange()
            self.start = self._exchange
        elif rank not in first.source.grid:
            self.start = lambda shards: lambda: list(shards)
        elif not first.move.communicates:
            moves = [local_move(step, step.source.grid.coordinate(rank)) for step in steps]
            self.start = lambda shards: lambda: [f(t) for f, t in zip(moves, shards, strict=True)]
        else:
            self._plan_collective(first.axis)

    def _empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self._dtype, device=self._device)

    def _plan_collective(self, axis: int) -> None:
        first, rank = self._steps[0], self._rank
        line = first.source.grid.line(rank, axis)
        self._group = world.group(line)
        placement = first.source.placements[axis]
        self._op = placement.op if isinstance(placement, Partial) else "sum"
        # By peer, then by tensor: what goes out of my shard, and what comes into my new one.
        self._outgoing, self._incoming = [], []
        if first.move is Move.ALL_REDUCE:
            self.start = self._all_reduce
            return
        for peer in line:
            held = [(s.source.region(rank), s.target.region(peer)) for s in self._steps]
            wanted = [(s.target.region(rank), s.source.region(peer)) for s in self._steps]
            self._outgoing.append([Block(overlap(mine, other), mine) for mine, other in held])
            self._incoming.append([Block(overlap(mine, other), mine) for mine, other in wanted])
        self._arriving = [[block.numel for block in blocks] for blocks in self._incoming]
        # If even, a tensor is a matrix with a row for each peer, and one kernel moves all blocks.
        blocks_by_peer = self._incoming if first.move is Move.ALL_GATHER else self._outgoing
        sizes = {tuple(block.numel for block in blocks) for blocks in blocks_by_peer}
        self._is_even = (
            first.move is not Move.ALL_TO_ALL
            and all(map(_has_ordered_rows, self._steps))
            and len(sizes) == 1
            and all(sizes.pop())
        )
        if first.move is Move.REDUCE_SCATTER:
            self.start = self._reduce_scatter
        elif first.move is Move.ALL_GATHER and len(self._steps) > 1:
            self.start = self._gather_bucket
        else:
            self.start = self._collect

    def _gather_bucket(self, shards: Sequence[Tensor]) -> Finish:
        sizes, me = self._arriving, self._group.index
        gathered = self._empty(sum(map(sum, sizes)))
        buffers = list(gathered.split(list(map(sum, sizes))))
        flats = [shard.reshape(-1) for shard in shards]
        if all(flat.dtype == self._dtype for flat in flats):
            torch.cat(flats, out=buffers[me])
        else:
            foreach_copy(list(buffers[me].split(sizes[me])), flats)
        work = self._group.all_gather(buffers, buffers[me])

        def finish() -> list[Tensor]:
            work.wait()
            results = [self._empty(shape) for shape in self._shapes]
            if self._is_even:
                rows = [result.view(len(sizes), -1) for result in results]
                torch.split_with_sizes_copy(gathered.view(len(sizes), -1), sizes[0], 1, out=rows)
                return results
            pieces = zip(*map(Tensor.split_with_sizes, buffers, sizes), strict=True)
            for index, (result, own) in enumerate(zip(results, pieces, strict=True)):
                if _has_ordered_rows(self._steps[index]):
                    torch.cat(own, out=result.view(-1))
                else:
                    for blocks, piece in zip(self._incoming, own, strict=True):
                        blocks[index].put(result, piece)
            return results

        return finish

    def _reduction(self) -> str:
        if self._op in ("sum", "avg"):
            return "max" if self._dtype == torch.bool else "sum"
        return self._op

    def _reduced(self, work: Work, buffer: Tensor) -> Finish:
        def finish() -> list[Tensor]:
            work.wait()
            done = buffer / len(self._group.ranks) if self._op == "avg" else buffer
            if done.dtype != self._dtype:
                done = done.to(self._dtype)
            if len(self._shapes) == 1:
                return [done if done.shape == self._shapes[0] else done.view(self._shapes[0])]
            pieces = done.split([torch.Size(shape).numel() for shape in self._shapes])
            return [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

        return finish

    def _all_reduce(self, shards: Sequence[Tensor]) -> Finish:
        bucket = self._bucket
        buffer = bucket.close(shards) if bucket else _packed_as(shards, self._summed_in)
        if buffer is shards[0] and not self._in_place:
            buffer = buffer.clone()
        return self._reduced(self._group.all_reduce(buffer, self._reduction()), buffer)

    def _packed_by_peer(self, shards: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """What goes to each peer, end to end in one buffer that a transport can pass on."""
        if self._is_even:
            rows = [shard.reshape(len(self._outgoing), -1) for shard in shards]
            if len(rows) == 1:
                return list(_packed_as(rows, dtype))
            if all(row.dtype == dtype for row in rows):
                return list(torch.cat(rows, 1))
            widths = [row.shape[1] for row in rows]
            bucket = self._empty((len(self._outgoing), sum(widths)), dtype)
            fill_slots(bucket.split(widths, 1), rows)
            return list(bucket)
        pieces = [b.take(shard) for blocks in self._outgoing for b, shard in zip(blocks, shards)]
        sizes = [sum(block.numel for block in blocks) for blocks in self._outgoing]
        if len(shards) > 1:
            return list(_packed_as(pieces, dtype).split(sizes))
        if dtype == shards[0].dtype and all(piece.is_contiguous() for piece in pieces):
            return pieces
        parts = list(self._empty(sum(sizes), dtype).split(sizes))
        for part, piece in zip(parts, pieces, strict=True):
            part.view(piece.shape).copy_(piece.resolve_conj().resolve_neg())
        return parts

    def _reduce_scatter(self, shards: Sequence[Tensor]) -> Finish:
        terms = self._packed_by_peer(shards, self._summed_in)
        buffer = torch.empty_like(terms[self._group.index])
        return self._reduced(self._group.reduce_scatter(buffer, terms, self._reduction()), buffer)

    def _collect(self, shards: Sequence[Tensor]) -> Finish:
        """An all-gather or an all-to-all."""
        results = [self._empty(shape) for shape in self._shapes]
        receives = self._receive_buffers(self._incoming, results)
        buffers = [buffer for buffer, _ in receives]
        if self._steps[0].move is Move.ALL_GATHER:
            work = self._group.all_gather(buffers, _packed(shards).to(self._dtype))
        else:
            work = self._group.all_to_all(buffers, self._packed_by_peer(shards, self._dtype))
        return _finish_receiving(work, receives, results)

    def _receive_buffers(self, incoming: list[list[Block]], results: list[Tensor]) -> list[Receive]:
        direct = [blocks[0].memory(results[0]) if len(blocks) == 1 else None for blocks in incoming]
        sizes = [
            sum(block.numel for block in blocks) if view is None else 0
            for blocks, view in zip(incoming, direct, strict=True)
        ]
        is_direct = all(view is not None for view in direct)
        staged: Any = direct if is_direct else self._empty(sum(sizes)).split(sizes)
        return [
            (buffer, blocks) if view is None else (view, [])
            for buffer, blocks, view in zip(staged, incoming, direct, strict=True)
        ]

    def _plan_exchange(self) -> None:
        (step,), rank = self._steps, self._rank
        source, target = step.source, step.target
        coming = arrivals(source, target, rank)
        self._among = _spanning(source.grid, target.grid)
        self._sends = [
            (peer, Block(region, source.region(rank)))
            for peer, region in departures(source, target, rank)
        ]
        self._receives = [
            (peer, Block(region, target.region(rank))) for peer, region in coming if peer != rank
        ]
        self._kept = [
            (Block(region, source.region(rank)), Block(region, target.region(rank)))
            for peer, region in coming
            if peer == rank
        ]

    def _exchange(self, shards: Sequence[Tensor]) -> Finish:
        (shard,) = shards
        if self._device.type == "cuda" and self._rank in self._among:
            world.group(self._among).connect(self._device)  # even if this rank has no message
        if self._kept and not self._receives:
            results = [self._kept[0][0].take(shard)]
        else:
            results = [self._empty(self._shapes[0])]
            for inside_source, inside_target in self._kept:
                inside_target.put(results[0], inside_source.take(shard))
        receives = self._receive_buffers([[block] for _, block in self._receives], results)
        work = world.exchange(
            [(peer, block.take(shard).contiguous()) for peer, block in self._sends],
            [
                (peer, buffer)
                for (peer, _), (buffer, _) in zip(self._receives, receives, strict=True)
            ],
            self._among,
        )
        return _finish_receiving(work, receives, results)


def sums_narrowly(step: ReshardStep, target: Target) -> bool:
    """Whether to sum in half precision. On GPUs, a tp layer's sums are most of its time."""
    if not target.sums_in_half_precision or step.axis is None or not step.source.shape:
        return False
    is_sum = step.source.placements[step.axis] == SUM
    return is_sum and step.source.grid.names[step.axis] in step.source.grid.axes(AxisRole.TENSOR)


def _has_ordered_rows(step: ReshardStep) -> bool:
    """Whether the tensor that is gathered or scattered is the peers' shards, end to end."""
    sharded_side = step.source if step.move is Move.ALL_GATHER else step.target
    split = sharded_side.placements[step.axis or 0]
    return isinstance(split, Split) and split.dim == 0 and split.sharding.is_contiguous


def _spanning(source: Grid, target: Grid) -> tuple[int, ...]:
    """The ranks of an exchange's communicator. Pipeline stages all share their mesh's."""
    meshes = sorted(((grid.parent or grid).ranks for grid in (source, target)), key=len)
    both = {*meshes[0], *meshes[1]}
    return meshes[1] if len(both) == len(meshes[1]) else tuple(sorted(both))


def _packed(shards: Sequence[Tensor]) -> Tensor:
    if len(shards) == 1:
        return shards[0].resolve_conj().resolve_neg().contiguous()
    return torch.cat([shard.reshape(-1) for shard in shards])


def _packed_as(shards: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """`_packed(shards).to(dtype)`, in one pass."""
    if all(shard.dtype == dtype for shard in shards):
        return _packed(shards)
    if len(shards) == 1:
        return shards[0].to(dtype, memory_format=torch.contiguous_format)
    sizes = [shard.numel() for shard in shards]
    bucket = shards[0].new_empty(sum(sizes), dtype=dtype)
    slots = [slot.view(shard.shape) for slot, shard in zip(bucket.split(sizes), shards)]
    fill_slots(slots, shards)
    return bucket


def _finish_receiving(work: Work, receives: list[Receive], results: list[Tensor]) -> Finish:
    def finish() -> list[Tensor]:
        work.wait()
        for buffer, blocks in receives:
            if blocks:
                pieces = buffer.split([block.numel for block in blocks])
                for block, result, piece in zip(blocks, results, pieces, strict=True):
                    block.put(result, piece)
        return results

    return finish
