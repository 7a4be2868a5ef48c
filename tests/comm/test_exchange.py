"""Sends and receives: matched in order, and moving whatever else the two ranks are doing."""

import random
import time

import pytest
import torch

from meshwright.comm import world
from meshwright.errors import CommunicationError
from ranks import run_ranks

LARGE = 3_000_001  # Elements: several times what the buffers between two ranks hold.


def message(count, number, dtype=torch.float32):
    return ((torch.arange(count) + number) % 101).to(dtype)


def random_traffic():
    rng, me, size = random.Random(1), world.rank(), world.world_size()
    own_rng = random.Random(me)
    works, checks = [], []
    for number in range(120):
        source, target = rng.sample(range(size), 2)
        count = rng.choice([0, 1, 5, 1000, 65_536, 65_537, 900_000])
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.bool, torch.complex64])
        if me == source:
            works.append(world.exchange([(target, message(count, number, dtype))], []))
        if me == target:
            buffer = torch.empty(count, dtype=dtype)
            works.append(world.exchange([], [(source, buffer)]))
            checks.append((buffer, message(count, number, dtype)))
        if works and own_rng.random() < 0.3:
            works.pop(own_rng.randrange(len(works))).wait()
        if number % 25 == 0:
            world.group(tuple(range(size))).barrier()
    own_rng.shuffle(works)
    for work in works:
        work.wait()
    assert checks and all(torch.equal(*pair) for pair in checks)


@pytest.mark.parametrize("size", [2, 3, pytest.param(5, marks=pytest.mark.slow)])
def test_messages_match_in_posting_order(size, shared_memory):
    run_ranks(size, random_traffic, shared_memory=shared_memory)


def ring_shift():
    me, size = world.rank(), world.world_size()
    with torch.inference_mode():
        left, own = torch.empty(LARGE), torch.empty(())
        sends = [((me + 1) % size, message(LARGE, me)), (me, torch.tensor(7.0))]
        work = world.exchange(sends, [(me, own), ((me - 1) % size, left)])
    work.wait()
    assert torch.equal(left, message(LARGE, (me - 1) % size)) and own == 7


@pytest.mark.parametrize("size", [2, 3])
def test_all_ranks_send_at_once(size, shared_memory):
    run_ranks(size, ring_shift, shared_memory=shared_memory)


def one_side_waits_first(waiter):
    """The other side is blocked in a barrier until the waiter's message is through."""
    me, pair = world.rank(), world.group((0, 1))
    tensor = message(LARGE, 3) if me == 0 else torch.empty(LARGE)
    work = world.exchange([(1, tensor)], []) if me == 0 else world.exchange([], [(0, tensor)])
    if me == waiter:
        work.wait()
    pair.barrier()
    work.wait()
    assert torch.equal(tensor, message(LARGE, 3))


@pytest.mark.parametrize("waiter", [0, 1])
def test_a_message_moves_while_the_other_side_is_blocked(waiter, shared_memory):
    run_ranks(2, one_side_waits_first, waiter, shared_memory=shared_memory, timeout=30)


def receive_late(flag):
    pair, tensors = world.group((0, 1)), [message(n, n) for n in [LARGE, *range(1, 40)]]
    if world.rank() == 0:
        work = world.exchange([(1, tensor) for tensor in tensors], [])
        pair.barrier()
        while not flag.exists():  # Busy until the receiver has everything.
            sum(range(1000))
        work.wait()
        return
    pair.barrier()
    time.sleep(0.05)
    buffers = [torch.empty_like(tensor) for tensor in tensors]
    world.exchange([], [(0, buffer) for buffer in buffers]).wait()
    flag.touch()
    assert all(map(torch.equal, buffers, tensors))


def test_a_send_moves_while_its_sender_computes(shared_memory, tmp_path):
    run_ranks(2, receive_late, tmp_path / "received", shared_memory=shared_memory, timeout=30)


def mismatched_message(count):
    if world.rank() == 0:
        return world.exchange([(1, torch.ones(4))], []).wait()
    return world.exchange([], [(0, torch.ones(count))]).wait()


@pytest.mark.parametrize("count", [3, 5])
def test_a_message_of_the_wrong_size_is_refused(count, shared_memory):
    with pytest.raises(CommunicationError, match=f"has 16 bytes, but {4 * count} were expected"):
        run_ranks(2, mismatched_message, count, shared_memory=shared_memory)
