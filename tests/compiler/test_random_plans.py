"""Random models, meshes and plans in every mode, against one device."""

import dataclasses
import random
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional

import meshwright as mw
from meshwright.plan.plan import SCHEDULES
from oracle import assert_same, parallel_run, plain_run, simulated_run, world_of
from ranks import run_ranks

WIDTH, CLASSES = 6, 11
PLAIN_SEEDS = [44, 91, 106, 107, 108, 109]
"""Chosen cases, which the draws of `extras` must leave as they are."""
MESHES = [
    {"dp": 4},
    {"tp": 4},
    {"pp": 4},
    {"dp": 2, "tp": 2},
    {"pp": 2, "dp": 2},
    {"tp": 2, "pp": 2},
]
MORE_MESHES = [{"tp": 2, "dp": 2}, {"replica": 2, "dp": 2}, {"dp": 2, "cp": 2}]
ODD_MESHES = [{"dp": 3}, {"tp": 3}, {"pp": 3}, {"dp": 2, "pp": 2, "tp": 2}, {"dp": 3, "tp": 2}]
"""Only simulated, since a world of another size is slow to start."""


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


class Transformer(nn.Module):
    """Half of a transformer's block, of a random kind and width."""

    def __init__(self, draw, dropout):
        super().__init__()
        self.kind = draw.choice(["mlp", "gated", "attention", "attention"])
        self.norm = draw.choice([nn.LayerNorm, nn.RMSNorm])(WIDTH)
        inner = 2 * draw.randint(1, 5)
        parts = {"mlp": 1, "gated": 2, "attention": 3}[self.kind]
        self.up = nn.Linear(WIDTH, parts * inner, bias=draw.random() < 0.5)
        self.down, self.dropout = nn.Linear(inner, WIDTH), nn.Dropout(dropout)

    def forward(self, x, skip):
        hidden = self.up(self.norm(x))
        if self.kind == "gated":
            gate, value = hidden.chunk(2, -1)
            hidden = gate.sigmoid() * value
        elif self.kind == "attention":
            heads = hidden.unflatten(-1, (3, -1, 2)).permute(2, 0, 3, 1, 4)
            hidden = functional.scaled_dot_product_attention(*heads, is_causal=True)
            hidden = hidden.transpose(1, 2).flatten(2)
        return x + self.dropout(self.down(hidden.tanh()))


def extras(name, seed):
    """A generator, and a coin that says whether a case gets some feature."""
    draw = random.Random(f"{name} {seed}")
    return draw, lambda: draw.random() < 0.5 and seed not in PLAIN_SEEDS


class Chain(nn.Module):
    def __init__(self, seed, mixes_rows, dropout):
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
        self.add_extras(*extras("model", seed), dropout)
        self.double()

    def add_extras(self, draw, coin, dropout):
        for index in (1, 2):
            if coin() or dropout:
                self.blocks[index] = Transformer(draw, dropout)
        if coin():
            self.blocks[-1].norm = self.blocks[0].norm
        self.embedding = self.head = None
        if coin():
            self.embedding, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
            self.reduction = draw.choice(["mean", "sum"])
            if coin():
                self.head.weight = self.embedding.weight
        if coin():
            for parameter in list(self.parameters())[1:]:
                parameter.requires_grad &= draw.random() < 0.8

    def forward(self, x, tokens, labels):
        states = [self.first(x) + self.embedding(tokens) if self.embedding else self.first(x)]
        for block, skip in zip(self.blocks, self.skips, strict=True):
            states.append(block(states[-1], states[skip]))
        if not self.head:
            return states[-1], 0
        logits = self.head(states[-1] + states[self.skips[-1]]).flatten(0, 1)
        entropy = functional.cross_entropy(logits, labels.flatten(), reduction=self.reduction)
        return states[-1], entropy + 0.1 * states[self.skips[-1]].square().mean()


def loss_fn(model, batch):
    y, more = model(**batch)
    loss = model.measure(y, batch) + more if model.head else model.measure(y, batch)
    return loss + model.decay * model.first.weight.square().sum() if model.decay else loss


class Case(NamedTuple):
    axes: dict
    plan: mw.Plan
    batches: list
    model: tuple
    """The arguments of `Chain`."""


def case(seed, mode):
    draw, (more, coin) = random.Random(-seed), extras("plan", seed)
    axes = draw.choice(MESHES)
    if coin() and coin():
        axes = more.choice(MORE_MESHES + ODD_MESHES * (mode == "simulated"))
    mixes_rows = draw.random() < 0.25
    plan = mw.Plan(
        zero=draw.randrange(4),
        sequence=draw.random() < 0.4,
        split="auto" if coin() else "blocks",
        microbatches=1 if mixes_rows else draw.randint(1, 4),
        schedule=draw.choice(SCHEDULES if axes.get("pp") == 2 else ["1f1b", "zero-bubble"]),
        recompute=draw.choice([(), ("blocks.*",), ("blocks.1",)]),
    )
    if coin() and coin():
        plan = dataclasses.replace(plan, recompute=more.choice([["blocks.1.norm", "first"], [""]]))
    if mode == "loop":
        plan = dataclasses.replace(plan, microbatches=1)
    shape = draw.randint(1, 7), draw.randint(2, 5)
    shape = (shape[0], 1) if coin() and coin() else shape
    generator = torch.Generator().manual_seed(seed)
    batches = [random_batch(shape, generator) for _ in range(2)]
    dropout = 0.25 * (mode != "simulated" and seed % 2)
    return Case(axes, plan, batches, (seed, mixes_rows, dropout))


def random_batch(shape, generator):
    labels = torch.randint(1, WIDTH, shape, generator=generator)
    labels[1:2] = -100
    x = torch.randn(*shape, WIDTH, generator=generator).double()
    return {"x": x, "tokens": torch.randint(CLASSES, shape, generator=generator), "labels": labels}


def on_a_rank(model, batches, axes, plan, mode):
    return parallel_run(Chain(*model), batches, axes, plan, mode, loss_fn=loss_fn)[0]


def seeds(mode, quick, more):
    return [
        *((seed, mode) for seed in quick),
        *(pytest.param(seed, mode, marks=pytest.mark.slow) for seed in more),
    ]


@pytest.mark.parametrize(
    ("seed", "mode"),
    [
        *seeds("simulated", [*range(6), *PLAIN_SEEDS], [*range(6, 20), *range(110, 210)]),
        *seeds("static", [20], [21, 22, 23, *range(30, 38)]),
        *seeds("loop", [24], [25, 26, 27, 28, 29, *range(45, 62)]),
    ],
)
def test_a_random_case_gives_one_devices_numbers(seed, mode):
    axes, plan, batches, model = case(seed, mode)
    print(axes, plan)
    if model[-1]:  # Dropout's masks are the same on every mesh, but not plain PyTorch's.
        expected = on_a_rank(model, batches, {"dp": 1}, None, "loop")
    else:
        expected = plain_run(Chain(*model), batches, loss_fn=loss_fn)
    if mode == "simulated":
        results = [simulated_run(Chain(*model), batches, axes, plan, loss_fn=loss_fn)[0]]
    else:
        results = run_ranks(world_of(axes), on_a_rank, model, batches, axes, plan, mode)
    for actual in results:
        assert_same(actual, expected, rtol=1e-7, atol=1e-9)
