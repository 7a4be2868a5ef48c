"""Random models, meshes and plans through the whole compiler, against plain PyTorch."""

import dataclasses
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import meshwright as mw
from meshwright.plan.plan import SCHEDULES
from oracle import assert_same, parallel_run, plain_run
from ranks import run_ranks

WIDTH = 6


def written_through_views(block, x, skip):
    y = block.b(block.a(x).relu_())
    y[:, 0] = skip[:, -1]
    y[..., 1:3].mul_(2)
    y.transpose(1, 2)[:, 4].zero_()
    return y


def gated(block, x, skip):
    gate, value = block.a(x).chunk(2, -1)
    return x + block.b(torch.cat([functional.silu(gate) * value, value], -1))


def attended(block, x, skip):
    heads = block.a(x).unflatten(-1, (5, 2)).transpose(1, 2)
    mixed = (heads @ heads.transpose(2, 3)).softmax(-1) @ heads
    return x + block.b(mixed.transpose(1, 2).flatten(2))


def counted(block, x, skip):
    block.seen += x.detach().mean((0, 1))
    return x * block.scale.exp()


ROW_WISE = [
    written_through_views,
    gated,
    attended,
    counted,
    lambda block, x, skip: block.norm(x + block.b(functional.gelu(block.a(x)))),
    lambda block, x, skip: block.norm(x) * skip + block.scale,
    lambda block, x, skip: block.b(block.a(x).log_softmax(-1)).cumsum(1),
    lambda block, x, skip: block.b(functional.normalize(block.a(x), dim=-1)).flip(1),
    lambda block, x, skip: block.b(block.a(x).transpose(0, 1).tanh()).transpose(0, 1),
    lambda block, x, skip: (x @ block.a.weight.t()).sigmoid() @ block.a.weight + x.amax(1, True),
    lambda block, x, skip: torch.stack([x, block.norm(skip)]).mean(0) - block.b.weight.sum(1),
    lambda block, x, skip: block.b(block.a(torch.cat([x, skip], 1)))[:, 1 : 1 + x.shape[1]],
]
ROW_MIXING = [
    lambda block, x, skip: block.norm(x - x.mean(0)),
    lambda block, x, skip: block.norm(x) + skip.roll(1, 0),
    lambda block, x, skip: block.norm(x) / x.std(),
]
LOSSES = [
    lambda y, batch: functional.mse_loss(y, batch["x"]),
    lambda y, batch: y.tanh().sum() / 50,
    lambda y, batch: functional.cross_entropy(
        y.transpose(1, 2), batch["labels"], label_smoothing=0.1
    ),
    lambda y, batch: (
        (y.square().mean(-1) * (batch["labels"] > 0)).sum() / (batch["labels"] > 0).sum()
    ),
]


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.LayerNorm(WIDTH)
        self.a, self.b = nn.Linear(WIDTH, 10), nn.Linear(10, WIDTH)
        self.scale = nn.Parameter(torch.tensor(0.1))
        self.register_buffer("seen", torch.zeros(WIDTH))

    def forward(self, x, skip):
        return self.function(self, x, skip)


class Chain(nn.Module):
    def __init__(self, seed, mixes_rows):
        super().__init__()
        draw = random.Random(seed)
        torch.manual_seed(seed)
        functions = draw.choices(ROW_WISE, k=4) + ([draw.choice(ROW_MIXING)] if mixes_rows else [])
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(map(Block, draw.sample(functions, len(functions))))
        self.skips = [draw.randint(0, index) for index in range(len(functions))]
        self.measure, self.decay = draw.choice(LOSSES), draw.choice([0, 0.01])
        if draw.random() < 0.4:
            self.blocks[-1].a.weight = self.blocks[0].a.weight
        draw.choice(self.blocks).requires_grad_(draw.random() < 0.7)
        self.double()

    def forward(self, x):
        states = [self.first(x)]
        for block, skip in zip(self.blocks, self.skips, strict=True):
            states.append(block(states[-1], states[skip]))
        return states[-1]


def loss_fn(model, batch):
    loss = model.measure(model(batch["x"]), batch)
    return loss + model.decay * model.first.weight.square().sum() if model.decay else loss


def case(seed):
    draw, generator = random.Random(-seed), torch.Generator().manual_seed(seed)
    axes = draw.choice(
        [
            {"dp": 4},
            {"tp": 4},
            {"pp": 4},
            {"dp": 2, "tp": 2},
            {"pp": 2, "dp": 2},
            {"tp": 2, "pp": 2},
        ]
    )
    mixes_rows = draw.random() < 0.25
    plan = mw.Plan(
        zero=draw.randrange(4),
        sequence=draw.random() < 0.4,
        split="blocks",
        microbatches=1 if mixes_rows else draw.randint(1, 4),
        schedule=draw.choice(SCHEDULES)
        if axes.get("pp") == 2
        else draw.choice(["1f1b", "zero-bubble"]),
        recompute=draw.choice([(), ("blocks.*",), ("blocks.1",)]),
    )
    shape = draw.randint(1, 7), draw.randint(2, 5)
    labels = torch.randint(1, WIDTH, shape, generator=generator)
    labels[1:2] = -100
    batch = {"x": torch.randn(*shape, WIDTH, generator=generator).double(), "labels": labels}
    return axes, plan, mixes_rows, [batch, batch]


def run_case(seed, mode):
    axes, plan, mixes_rows, batches = case(seed)
    plan = plan if mode == "static" else dataclasses.replace(plan, microbatches=1)
    return parallel_run(Chain(seed, mixes_rows), batches, axes, plan, mode, loss_fn=loss_fn)[0]


def check(seed, mode):
    _, _, mixes_rows, batches = case(seed)
    expected = plain_run(Chain(seed, mixes_rows), batches, loss_fn=loss_fn)
    for actual in run_ranks(4, run_case, seed, mode):
        assert_same(actual, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("seed", [*range(15), 44, 91, 106, 107, 108, 109])
def test_static(seed):
    check(seed, "static")


@pytest.mark.parametrize("seed", range(4))
def test_eager(seed):
    check(seed, "loop")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["static", "loop"])
@pytest.mark.parametrize("seed", range(15, 100))
def test_many_more(seed, mode):
    check(seed, mode)
