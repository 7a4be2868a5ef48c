"""What the same-host path promises beyond right numbers."""

import os
import re
import resource
import time
from pathlib import Path

import pytest
import torch

from meshwright.comm import segment, world
from meshwright.comm.buckets import fill_buckets
from meshwright.errors import CommunicationError
from ranks import run_ranks


def mapped_bytes():
    spans = re.findall(r"(\w+)-(\w+) .*memfd:meshwright", Path("/proc/self/maps").read_text())
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def growth_from_a_large_sum(ranks):
    """`ranks` must be in an order that no other test uses in a world of this size."""
    if world.rank() not in ranks:
        return None
    before, tensor = mapped_bytes(), torch.ones(5_000_000)
    world.group(ranks).all_reduce(tensor).wait()
    assert (tensor == len(ranks)).all()
    return mapped_bytes() - before


def test_buffers_are_bounded_nameless_and_can_be_switched_off(shared_memory):
    files = set(os.listdir("/dev/shm"))
    growth = run_ranks(5, growth_from_a_large_sum, (4, 1, 3), shared_memory=shared_memory)
    size = 12 << 20 if shared_memory else 0
    assert growth == [None, size, None, size, size]
    assert not [name for name in set(os.listdir("/dev/shm")) - files if "meshwright" in name]


def short_of_memory(ranks):
    """The last member owns the memory, and the file size limit applies to it."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if world.rank() == ranks[-1]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        return growth_from_a_large_sum(ranks)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def failing_late(ranks, step):
    def refuse(*args):
        raise OSError("too many open files")

    refuse.__name__ = step
    with pytest.MonkeyPatch.context() as patch:
        if world.rank() == ranks[1]:
            patch.setattr(segment._Handshake, step, refuse)
        return growth_from_a_large_sum(ranks)


@pytest.mark.parametrize(
    "call",
    [
        (short_of_memory, (4, 3, 1)),
        (failing_late, (3, 4, 1), "call"),
        (failing_late, (3, 1, 4), "answer"),
    ],
)
def test_all_fall_back_when_one_cannot_share_memory(call):
    assert run_ranks(5, *call) == [None, 0, None, 0, 0]


def run_ahead(folder):
    """Rank 1 starts only once rank 0 has started both sums."""
    group, sums = world.group((0, 1)), [torch.full((9,), n + world.rank()) for n in range(2)]
    group.barrier()
    while world.rank() == 1 and not (folder / "started").exists():
        time.sleep(0.01)
    works = [group.all_reduce(tensor) for tensor in sums]
    (folder / "started").touch()
    for work in works:
        work.wait()
    return [tensor.unique().item() for tensor in sums]


def test_starting_a_collective_does_not_wait_for_the_peers(tmp_path):
    assert run_ranks(2, run_ahead, tmp_path, timeout=30) == [[1, 3]] * 2


def cpu_share_while_waiting():
    group = world.group((0, 1, 2))
    group.barrier()
    cpu, wall = time.process_time(), time.monotonic()
    for _ in range(5):
        if world.rank() == 0:
            time.sleep(0.06)
        group.barrier()
    return (time.process_time() - cpu) / (time.monotonic() - wall)


def test_waiting_ranks_sleep():
    assert max(run_ranks(3, cpu_share_while_waiting)) < 0.2


def disagree(case):
    group, odd = world.group((0, 1)), world.rank() == 1
    tensor = torch.ones(4 + (odd and case == "size"))
    if odd and case == "dtype":
        tensor = tensor.int()
    with pytest.raises(CommunicationError) as caught:
        group.all_reduce(tensor, "max" if odd and case == "op" else "sum").wait()
    assert group.all_gather_ints([world.rank()]) == [[0], [1]]
    return str(caught.value)


@pytest.mark.parametrize(
    ("case", "theirs"),
    [("size", "(sum) of 5 x"), ("dtype", "(sum) of 4 x torch.int32"), ("op", "(max) of 4 x")],
)
def test_mismatched_collectives_are_refused_on_both_ranks(case, theirs):
    first, second = run_ranks(2, disagree, case)
    assert f"rank 1 is in all_reduce {theirs}" in first
    assert "rank 0 is in all_reduce (sum) of 4 x torch.float32" in second


def test_buckets_keep_order_and_respect_key_and_limit():
    items = ["a3", "b1", "a4", "a1", "b9", "a2", "b1"]
    buckets = fill_buckets(items, size=lambda item: int(item[1]), key=lambda item: item[0], limit=7)
    assert buckets == [["a3", "a4"], ["b1"], ["a1", "a2"], ["b9"], ["b1"]]
