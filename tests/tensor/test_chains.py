"""Random chains of ops, views and writes on random shapes, meshes and layouts."""

import math
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from tensor_support import collectives, laid, same, values

from layout.layout_samples import grid_of, random_layout
from meshwright.tensor.sharded import ShardedTensor, relayout
from ranks import run_ranks

GRIDS = {
    3: [grid_of(tp=3), grid_of(dp=3), grid_of([2, 0], tp=2)],
    4: [grid_of(dp=2, tp=2), grid_of([3, 1, 0, 2], a=2, b=2), grid_of(tp=4), grid_of(pp=2, tp=2)],
}


def _reshaped(rng, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return [*shape, count]


class Chain:
    """Runs each step on plain tensors and on sharded ones. Earlier tensors stay in play."""

    def __init__(self, seed, grids, differentiate):
        self.rng, self.differentiate = random.Random(seed), differentiate
        self.grid = self.rng.choice(grids)
        self.is_everywhere = len(self.grid.stage(0).ranks) == torch.distributed.get_world_size()
        self.leaves, self.history = [], []
        shape = [self.rng.choice([1, 2, 3, 4, 6]) for _ in range(self.rng.randint(1, 3))]
        self.live = [self.fresh(shape, plain=0)]

    def layout(self, shape):
        """On any stage, if the grid is a pipeline."""
        return random_layout(self.rng, self.grid.stage(self.rng.randrange(2)), shape)

    def fresh(self, shape, plain=0.25):
        value = values(*shape, seed=self.rng.randrange(10**6))
        layout = self.layout(value.shape)
        twin = value.clone() if self.rng.random() < plain else laid(value, layout)
        if not self.is_everywhere:
            twin = laid(value, layout)  # a plain leaf's gradient would be missing off the mesh
        self.leaves.append((value, twin))
        self.history.append(f"new {twin!r}" if isinstance(twin, ShardedTensor) else "new plain")
        return tuple(t.requires_grad_(self.differentiate).clone() for t in (value, twin))

    def steps(self, shape):
        rng = self.rng
        dim, other = rng.randrange(len(shape)), rng.randrange(len(shape))
        size, keep = shape[dim], rng.random() < 0.5
        start = rng.randrange(size)
        length = rng.randint(1, size - start)
        index = torch.tensor([rng.randrange(size) for _ in range(3)])
        at = (slice(None),) * dim
        stretched = [n if rng.random() < 0.7 else 1 for n in shape[rng.randrange(2) :]]
        target = _reshaped(rng, math.prod(shape))
        layout = self.layout(shape)
        return {
            "reshape": (lambda t: t.reshape(target),),
            "view": (lambda t: t.view(target),),
            "transpose": (lambda t: t.transpose(dim, other),),
            "narrow": (lambda t: t.narrow(dim, start, length),),
            "step": (lambda t: t[(*at, slice(start, None, 2))],),
            "select": (lambda t: t.select(dim, start),),
            "unsqueeze": (lambda t: t.unsqueeze(dim),),
            "squeeze": (lambda t: t.squeeze(),),
            "chunk": (lambda t: t.chunk(2, dim)[-1],),
            "unbind": (lambda t: t.unbind(dim)[start],),
            "expand": (lambda t: t.unsqueeze(dim).expand(*shape[:dim], 2, *shape[dim:]),),
            "diagonal": (lambda t: t.diagonal(0, dim, other),),
            "contiguous": (lambda t: t.contiguous(),),
            "reshard": (lambda t: relayout(t.clone(), layout) if _is_sharded(t) else t.clone(),),
            "abs": (lambda t: (t + 0.123).abs(),),
            "scale": (lambda t: -t * 2,),
            "tanh": (torch.tanh,),
            "add": (torch.add, stretched),
            "mul": (torch.mul, stretched),
            "matmul": (torch.matmul, [shape[-1], 3]),
            "linear": (F.linear, [4, shape[-1]], [4]),
            "cat": (lambda t, u: torch.cat([t, u, t], dim), shape),
            "sum": (lambda t: t.sum(dim, keep),),
            "mean": (lambda t: t.mean(dim, keep),),
            "softmax": (lambda t: t.softmax(dim),),
            "logsumexp": (lambda t: t.logsumexp(dim, keep),),
            "cumsum": (lambda t: t.cumsum(dim),),
            "norm": (lambda t, w: F.layer_norm(t, shape[-1:], w, eps=0.1), shape[-1:]),
            "index": (lambda t: t[(*at, index)],),
            "add_": (lambda t, u: t.add_(u), stretched),
            "mul_": (lambda t: t.mul_(-0.5),),
            "clamp_": (lambda t: t.clamp_(-0.321),),
            "copy_": (lambda t, u: t.copy_(u), stretched),
            "setitem": (lambda t: _set(t, (*at, start), 0.7),),
            "index_add_": (lambda t, u: t.index_add_(dim, index, u), _with(shape, dim, 3)),
        }

    def advance(self):
        position = self.rng.choice([-1, -1, self.rng.randrange(len(self.live))])
        plain, twin = self.live[position]
        if not plain.ndim or plain.numel() > 300:
            return
        name, (step, *shapes) = self.rng.choice(list(self.steps(list(plain.shape)).items()))
        repeats = any(n > 1 and not stride for n, stride in zip(plain.shape, plain.stride()))
        if repeats and name.endswith(("_", "setitem")):
            return
        others = [self.fresh(shape) for shape in shapes]
        try:
            expected = step(plain, *[pair[0] for pair in others])
        except RuntimeError:  # not a view of these strides, or autograd forbids the write
            return
        self.history.append(f"{name} of {position % len(self.live)}: {twin!r} {plain.stride()}")
        self.live.append((expected, step(twin, *[pair[1] for pair in others])))

    def check(self):
        for plain, twin in self.live:
            same(twin.detach(), plain.detach())
        if not self.differentiate:
            return
        weights = [values(*plain.shape) for plain, _ in self.live]
        loss = lambda side: sum((p[side] * w).sum() for p, w in zip(self.live, weights))
        try:
            loss(0).backward()
        except RuntimeError:  # a write spoiled a saved tensor
            return
        loss(1).backward()
        for plain, twin in self.leaves:
            if plain.grad is not None:
                same(twin.grad, plain.grad)


def _is_sharded(tensor):
    return isinstance(tensor, ShardedTensor)


def _set(tensor, index, value):
    tensor[index] = value
    return tensor


def _with(shape, dim, size):
    return [*shape[:dim], size, *shape[dim + 1 :]]


def run_chains(seeds):
    warnings.simplefilter("ignore")
    called = {}
    for seed in seeds:
        chain = Chain(seed, GRIDS[torch.distributed.get_world_size()], differentiate=seed % 2 == 0)
        try:
            with collectives() as calls:
                for _ in range(10):
                    chain.advance()
                chain.check()
        except Exception as error:
            error.add_note("\n".join([f"seed {seed}", *chain.history]))
            raise
        if chain.is_everywhere:
            called[seed] = [name for name, _ in calls]
    return called


@pytest.mark.parametrize(
    ("world_size", "seeds"),
    [
        (3, range(12)),
        (4, range(12, 16)),
        pytest.param(4, range(16, 24), marks=pytest.mark.slow),
        pytest.param(3, range(24, 224), marks=pytest.mark.slow),
        pytest.param(4, range(224, 424), marks=pytest.mark.slow),
    ],
)
def test_random_chains_match_plain_torch(world_size, seeds):
    first, *others = run_ranks(world_size, run_chains, seeds, timeout=900)
    assert any(first.values())
    assert all(called == first for called in others)
