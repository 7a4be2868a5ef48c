"""Seeded random models on random meshes, under random plans, in a random mode."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import meshwright as mw
import oracle
from meshwright.schedule.builders import NAMES

WIDTH, CLASSES = 6, 11
MESHES = [
    {"dp": 2, "tp": 2},
    {"tp": 2, "dp": 2},
    {"dp": 2, "pp": 2},
    {"pp": 2, "tp": 2},
    {"dp": 4},
    {"pp": 4},
    {"tp": 4},
]


class Block(nn.Module):
    def __init__(self, draw, dropout):
        super().__init__()
        self.kind = draw.choice(["mlp", "gated", "attention"])
        self.norm = draw.choice([nn.LayerNorm, nn.RMSNorm])(WIDTH)
        inner = 2 * draw.randint(1, 5)
        parts = {"mlp": 1, "gated": 2, "attention": 3}[self.kind]
        self.up = nn.Linear(WIDTH, parts * inner, bias=draw.random() < 0.5)
        self.down, self.dropout = nn.Linear(inner, WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        hidden = self.up(self.norm(x))
        if self.kind == "gated":
            gate, value = hidden.chunk(2, -1)
            hidden = gate.sigmoid() * value
        elif self.kind == "attention":
            heads = hidden.unflatten(-1, (3, -1, 2)).permute(2, 0, 3, 1, 4)
            hidden = functional.scaled_dot_product_attention(*heads, is_causal=True)
            hidden = hidden.transpose(1, 2).flatten(2)
        return x + self.dropout(self.down(hidden.tanh()))


class Network(nn.Module):
    def __init__(self, draw, dropout):
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        self.blocks = nn.ModuleList(Block(draw, dropout) for _ in range(4))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.skip, self.reduction = draw.randrange(4), draw.choice(["mean", "sum"])
        if draw.random() < 0.5:
            self.head.weight = self.embedding.weight
        if draw.random() < 0.5:
            self.blocks[3].norm = self.blocks[0].norm
        for parameter in list(self.parameters())[:-1]:
            parameter.requires_grad = draw.random() < 0.8

    def forward(self, tokens, labels):
        states = [self.embedding(tokens)]
        for block in self.blocks:
            states.append(block(states[-1]))
        logits = self.head(states[-1] + states[self.skip]).flatten(0, 1)
        loss = functional.cross_entropy(logits, labels.flatten(), reduction=self.reduction)
        return loss + 0.1 * states[self.skip].square().mean()


def _train(setting, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model, shape = Network(draw, 0.25 * (seed % 2)), (draw.randint(1, 7), draw.randint(1, 7))
    batches = [torch.randint(CLASSES, (2, *shape)).unbind() for _ in range(2)]
    for _, labels in batches:
        labels.view(-1)[1:].masked_fill_(torch.rand(labels.numel() - 1) < 0.3, -100)
    train = setting.prepare(model, oracle.sgd(model), batches[0], lambda m, batch: m(*batch))
    return [train(batch) for batch in batches], dict(model.state_dict())


@pytest.mark.parametrize(
    "seed", [*range(14), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(14, 49))]
)
def test_random_plans(seed):
    draw, axes = random.Random(-seed), MESHES[seed % len(MESHES)]
    plan = mw.Plan(
        zero=draw.randrange(4),
        sequence=draw.random() < 0.5,
        split=draw.choice(["auto", "blocks"]),
        microbatches=draw.randint(1, 4),
        schedule=draw.choice(NAMES if axes.get("pp") != 4 else ["gpipe", "1f1b", "zero-bubble"]),
        recompute=draw.choice([(), ["blocks"], ["blocks.1.up", "head"], [""]]),
    )
    mode = draw.choice(["static", "static", "loop"])
    print(axes, plan, mode)
    with_dropout = oracle.Setting({"dp": 1}) if seed % 2 else None
    oracle.check_script(_train, axes, plan, mode, [seed], reference=with_dropout)
