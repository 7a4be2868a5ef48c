"""Random ops give the same values on every mesh, from sound distributions."""

import ctypes
import itertools
import math
import subprocess

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright import Mesh, Replicate, Shard
from meshwright.comm import world
from meshwright.layout.indices import IndexSet
from meshwright.rules.randomness import MASK_KERNEL, mask_block, mask_by_words
from ranks import run_ranks

DRAWS = [
    torch.rand_like, torch.randn_like, torch.bernoulli, torch.poisson, torch.Tensor.cauchy_,
    torch.Tensor.exponential_, torch.nn.init.trunc_normal_, torch.nn.init.kaiming_uniform_,
    lambda t: torch.randint_like(t, 3, 9), lambda t: F.dropout(t, 0.3), lambda t: t.T.normal_(2, 3),
    lambda t: torch.native_dropout(t, 0.3, True)[0], lambda t: t.multinomial(2),
    lambda t: F.dropout1d(t, 0.5), lambda t: torch.normal(t, 2.0), lambda t: t.bernoulli_(t * 1),
    lambda t: t.uniform_(generator=torch.Generator().manual_seed(5 + world.rank())),
    lambda t: t.geometric_(0.2, generator=torch.Generator().manual_seed(5 + world.rank())),
]  # fmt: skip


def draw_all(mesh, placements):
    torch.manual_seed(world.rank())  # the first rank's seed wins
    return [draw(mw.shard(torch.full((5, 7), 0.4), mesh, placements)).full() for draw in DRAWS]


@pytest.mark.filterwarnings("ignore:.*no sharding rule")
@pytest.mark.parametrize(
    ("mesh", "placements"),
    [
        (Mesh(tp=4), [Shard(1, [0, 4, 2, 1])]),
        (Mesh(dp=2, tp=2), [Shard(0), Shard(0)]),
        (Mesh(dp=2, tp=2), [Replicate(), Shard(1)]),
    ],
)
def test_every_mesh_draws_the_same_values(mesh, placements):
    alone = draw_all(Mesh(dp=1), [Replicate()])
    for drawn in run_ranks(4, draw_all, mesh, placements):
        torch.testing.assert_close(drawn, alone)


def blank(*shape, dtype=torch.float32):
    return mw.shard(torch.ones(shape, dtype=dtype), Mesh(dp=1), [Shard(0)])


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (lambda t: t.uniform_(-1, 3), lambda x: (x + 1) / 4),
        (lambda t: t.normal_(1, 2), lambda x: torch.special.ndtr((x - 1) / 2)),
        (lambda t: t.exponential_(3), lambda x: 1 - (-3 * x).exp()),
    ],
)
def test_distributions(draw, cdf):
    torch.manual_seed(0)
    first, second = (cdf(draw(blank(300, 300)).full().double()) for _ in range(2))
    count = first.numel()
    distance = (first.flatten().sort()[0] - torch.arange(count) / count).abs().max()
    assert distance < 1.95 / math.sqrt(count)  # Kolmogorov and Smirnov, at 0.1%
    for other in (second, first.roll(1, 0), first.roll(1, 1)):
        assert ((first - 0.5) * (other - 0.5)).mean().abs() * 12 < 4 / math.sqrt(count)


def test_bounds_and_rates():
    torch.manual_seed(0)
    assert torch.rand_like(blank(50_000, dtype=torch.bfloat16)).full().max() < 1
    counts = torch.randint_like(blank(50_000), 2, 7).full().long().bincount()
    assert counts.tolist() == pytest.approx([0, 0] + [10_000] * 5, rel=0.04)
    assert (F.dropout(blank(50_000), 0.2).full() == 0).sum().item() == pytest.approx(1e4, rel=0.04)


def test_recomputation_draws_the_same_mask():
    leaf = blank(100).requires_grad_()
    result = checkpoint(lambda t: F.dropout(t, 0.5).square(), leaf, use_reentrant=False)
    result.sum().backward()
    torch.testing.assert_close(leaf.grad.full(), 2 * result.full())


def test_the_cuda_kernel_for_masks_gives_the_cpus_masks(tmp_path):
    """Its source is plain C++, so the host's compiler can run it."""
    entry = (
        "long a, long b, long c, long d, long e, long f) { return meshwright_mask(a,b,c,d,e,f); }"
    )
    (tmp_path / "mask.cpp").write_text(f'{MASK_KERNEL} extern "C" long word({entry}')
    subprocess.run(
        ["g++", "-shared", "-fPIC", "mask.cpp", "-o", "mask.so"], cwd=tmp_path, check=True
    )
    word = ctypes.CDLL(str(tmp_path / "mask.so")).word
    word.argtypes, word.restype = [ctypes.c_long] * 6, ctypes.c_long

    def kernel(outer, inner, **scalars):
        outer, inner = torch.broadcast_tensors(outer, inner)
        return outer.clone().map_(inner, lambda a, b: word(a, b, *scalars.values()))

    shape, key, like = (4, 5, 43), 2**62 - 12345, torch.empty(0)
    for runs in ([(0, 43)], [(3, 19)], [(1, 4), (20, 31)]):
        region = IndexSet.of([(1, 3)]), IndexSet.of([(0, 1), (3, 5)]), IndexSet.of(runs)
        for dtype, chance in itertools.product([torch.float32, torch.float64], [0, 0.1, 0.9, 1]):
            found = mask_by_words(kernel, shape, region, like.device, key, dtype, chance)
            assert torch.equal(
                found, mask_block(shape, region, like, torch.tensor(key), dtype, chance)
            )
