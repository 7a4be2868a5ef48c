"""Every collective against plain PyTorch, on both transports, at sizes that do not divide."""

import functools
import itertools
import random
from unittest import mock

import pytest
import torch

from meshwright import _torch
from meshwright.comm import world
from meshwright.comm.gloo import gloo_backend
from meshwright.comm.nccl import Nccl
from meshwright.comm.work import DONE
from meshwright.errors import CommunicationError
from ranks import run_ranks

DTYPES = [
    *(torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64),
    *(torch.int64, torch.int16, torch.uint8, torch.bool),
]
OPS = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum, "prod": torch.mul}
SIZES = [0, 1, 2, 7, 1000, 40_001, 700_003]


def values(count, dtype, *seed):
    """Small whole numbers, so that every order of reduction gives the same result."""
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    numbers = torch.randint(-2, 3, (2, count), generator=generator).float()
    if dtype.is_complex:
        return torch.complex(*numbers)
    return (numbers[0] if dtype.is_signed else numbers[0].abs()).to(dtype)


def everyone():
    return world.group(tuple(range(world.world_size())))


def random_collectives(rounds, device="cpu"):
    rng = random.Random(0)
    for turn in range(rounds):
        size = world.world_size()
        ranks = tuple(rng.sample(range(size), rng.choice([size, rng.randint(1, size)])))
        dtype = DTYPES[turn % len(DTYPES)]
        op = rng.choice(["sum", "prod"] if dtype.is_complex else ["sum", *OPS])
        counts = [[rng.choice(SIZES) for _ in ranks] for _ in ranks]
        in_place, inference = rng.random() < 0.5, rng.random() < 0.5
        if world.rank() in ranks:
            with torch.inference_mode(inference):
                check_collectives(world.group(ranks), counts, dtype, op, in_place, device)


def check_collectives(group, counts, dtype, op, in_place, device):
    me, members = group.index, range(len(group.ranks))
    sizes = counts[0]

    def make(count, *seed):
        return values(count, dtype, *seed).to(device)

    def reduced(count, *seed):
        return functools.reduce(OPS[op], [make(count, member, *seed) for member in members])

    total = make(sizes[0], me)
    gathered = [make(size, 99) for size in sizes]
    own = gathered[me].copy_(make(sizes[me], me)) if in_place else make(sizes[me], me)
    parts = [make(sizes[to], me, to) for to in members]
    piece = parts[me] if in_place else make(sizes[me], 99)
    received = [make(counts[source][me], 99) for source in members]
    shared = make(sizes[-1], me)
    works = [
        group.all_reduce(total, op),
        group.all_gather(gathered, own),
        group.reduce_scatter(piece, parts, op),
        group.all_to_all(received, [make(counts[me][to], me, to) for to in members]),
        group.broadcast(shared, members[-1]),
    ]
    for work in works[::-1] if me % 2 else works:
        work.wait()
    assert torch.equal(total, reduced(sizes[0]))
    assert torch.equal(piece, reduced(sizes[me], me))
    assert torch.equal(shared, make(sizes[-1], members[-1]))
    for member in members:
        assert torch.equal(gathered[member], make(sizes[member], member))
        assert torch.equal(received[member], make(counts[member][me], member, me))
        if member != me or not in_place:
            assert torch.equal(parts[member], make(sizes[member], me, member))


@pytest.mark.parametrize(
    ("size", "rounds"),
    [
        (1, 9),
        (2, 27),
        (3, 9),
        pytest.param(3, 18, marks=pytest.mark.slow),
        pytest.param(5, 4, marks=pytest.mark.slow),
        pytest.param(8, 9, marks=pytest.mark.slow),
    ],
)
def test_collectives_match_plain_pytorch(size, rounds, shared_memory):
    run_ranks(size, random_collectives, rounds, shared_memory=shared_memory)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_collectives_on_gpus(shared_memory):
    run_ranks(3, random_collectives_on_gpus, shared_memory=shared_memory)


def random_collectives_on_gpus():
    random_collectives(18, world.local_device("cuda"))


class NcclCallsOnGloo:
    """The calls that the NCCL transport makes, on real values, which the null GPU lacks."""

    def __init__(self, store, index, size, timeout):
        self.gloo, self.posted = gloo_backend(store, index, size), []

    def __getattr__(self, name):
        if name in ("send", "recv"):
            return lambda *args: self.posted.append(getattr(self.gloo, name)(*args))
        if name in ("eager_connect_single_device", "_start_coalescing"):
            return lambda *args: None
        return lambda *args: getattr(self.gloo, name)(*args).wait() and DONE

    def _end_coalescing(self):
        while self.posted:
            self.posted.pop().wait()
        return DONE


def nccl_transport_on_real_values():
    group = everyone().fork("NCCL")
    store, size = group._session.scope(group._name), len(group.ranks)
    with mock.patch.object(_torch, "nccl_backend", NcclCallsOnGloo):
        group._transports[False] = Nccl(store, group.index, size, None, 60)
    even, padded, lopsided, empty = [4, 4, 4], [5, 0, 4], [0, 9, 1], [0, 0, 0]
    cases = itertools.product([even, padded, lopsided, empty], [torch.float32, torch.int16], "01")
    for sizes, dtype, in_place in cases:
        for op in ("sum", "max"):
            check_collectives(group, [sizes, padded, even], dtype, op, in_place == "1", "cpu")
    rows = torch.arange(12.0).view(3, 4) * (group.index + 1)  # end to end, so not staged
    group.reduce_scatter(rows[group.index], list(rows)).wait()
    group.all_gather(list(rows), rows[group.index]).wait()
    assert torch.equal(rows, torch.arange(12.0).view(3, 4) * 6)


def test_the_nccl_transport_pads_and_joins_rightly():
    run_ranks(3, nccl_transport_on_real_values)


def noisy_sums():
    torch.manual_seed(world.rank())
    cases = itertools.product([torch.float32, torch.bfloat16], [5, 30_001, 1_000_003])
    inputs = [torch.randn(count).to(dtype) for dtype, count in cases]
    sums = [tensor.clone() for tensor in inputs]
    for tensor in sums:
        everyone().all_reduce(tensor).wait()
    return inputs, sums


@pytest.mark.parametrize("size", [2, 3])
def test_all_reduce_gives_every_rank_the_same_bits(size, shared_memory):
    inputs, sums = zip(*run_ranks(size, noisy_sums, shared_memory=shared_memory), strict=True)
    for case, first in enumerate(sums[0]):
        assert all(torch.equal(first, other[case]) for other in sums)
        exact = sum(own[case].double() for own in inputs)
        assert (first - exact).abs().max() < 8 * torch.finfo(first.dtype).eps


def odd_tensors():
    group, me = everyone(), world.rank()
    scalar = torch.tensor(me + 1.0, requires_grad=True)
    group.all_reduce(scalar).wait()
    assert scalar.item() == 6
    column = torch.full((1, 5), me + 1.0)[:, 2]
    group.all_reduce(column, "prod").wait()
    assert column.tolist() == [6]
    for count, op, owner in itertools.product([3, 100_000], ["max", "min"], range(3)):
        tensor = torch.full((count,), float("nan") if me == owner else 1.0)
        group.all_reduce(tensor, op).wait()
        assert tensor.isnan().all()
    outputs = [torch.zeros((), dtype=torch.complex64) for _ in range(3)]
    group.all_gather(outputs, torch.tensor(me * 1j).conj()).wait()
    assert [output.item() for output in outputs] == [0, -1j, -2j]
    with torch.inference_mode():
        late = torch.ones(3)
        work = group.all_reduce(late)
    work.wait()
    work.wait()
    assert late.tolist() == [3, 3, 3]


def test_scalars_views_nans_and_conjugates(shared_memory):
    run_ranks(3, odd_tensors, shared_memory=shared_memory)


def small_values():
    group, me = world.group((2, 0, 1)), world.rank()
    group.barrier()
    assert group.all_gather_ints([]) == [[], [], []]
    assert group.all_gather_ints([me] * 5000) == [[2] * 5000, [0] * 5000, [1] * 5000]
    return group.all_gather_ints([me, -(2**63)]), group.all_gather_json({"é": [None] * me})


def test_ints_and_json_follow_the_order_of_the_group(shared_memory):
    for ints, objects in run_ranks(3, small_values, shared_memory=shared_memory):
        assert ints == [[rank, -(2**63)] for rank in (2, 0, 1)]
        assert objects == [{"é": [None] * rank} for rank in (2, 0, 1)]


def abandoned_work():
    everyone().all_reduce(torch.ones(3))  # As when an exception unwinds before `wait`.
    return everyone().all_gather_ints([world.rank()])


def test_a_dropped_handle_does_not_block_later_collectives(shared_memory):
    results = run_ranks(2, abandoned_work, shared_memory=shared_memory, timeout=30)
    assert results == [[[0], [1]]] * 2


def test_plain_python_is_a_world_of_one():
    assert (world.rank(), world.world_size()) == (0, 1)
    assert world.group((0,)).all_gather_json("x") == ["x"]
    assert world.local_device("cpu") == torch.device("cpu")
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda group: group.all_reduce(torch.ones(2, 3).t()), "contiguous"),
        (lambda group: group.all_reduce(torch.ones(2, device="meta")), "without memory"),
        (lambda group: group.all_reduce(torch.ones(2), "mean"), "unknown reduction"),
        (lambda group: group.all_gather([], torch.ones(2)), "one tensor a member"),
        (lambda group: group.all_gather([torch.ones(3)], torch.ones(2)), "2 elements"),
        (lambda group: group.all_gather([torch.ones(2).int()], torch.ones(2)), "cannot mix"),
        (lambda group: group.broadcast(torch.ones(2), 1), "no member"),
        (lambda group: world.group((0, 1)), "no rank 1"),
        (lambda group: world.group((0, 0)), "twice"),
        (lambda group: world.exchange([(0, torch.ones(1))], []), "same exchange"),
        (lambda group: world.local_device("abacus"), "not a device"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(CommunicationError, match=message):
        call(world.group((0,)))
