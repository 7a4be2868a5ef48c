"""A small plain network whose graph is quick to plan, and the memory that a step really takes."""

from itertools import accumulate

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import meshwright as mw
from meshwright.autoplan.search.predictor import Predictor

VOCABULARY = 301
FREE = {"op_latency": 1e-15, "memory_bandwidth": 1e30, "op_bandwidth": {}, "paging_bandwidth": None}
FREE |= {"host_latency": 1e-15, "host_bandwidth": 1e30, "flops": 1e9}
"""Hardware on which only matrix products take time."""


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 3 * width + 1), nn.Linear(3 * width + 1, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Network(nn.Module):
    def __init__(self, width=64, depth=5, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def features(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def forward(self, tokens):
        logits = self.head(self.features(self.embed(tokens)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def empty(*args, kind=Network, **kwargs):
    with torch.device("meta"):
        return kind(*args, **kwargs)


def tokens(rows=7, length=33):
    return torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(0))


def predictor(model, batch, devices=2, hardware="cpu", **changes):
    return Predictor(model, batch, mw.Cluster.preset(hardware, devices, **changes))


def measured_peak(size, batch, mesh, plan):
    """On a rank: the most bytes of live tensors in a warm step with AdamW."""
    model = Network(*size)
    optimizer = torch.optim.AdamW(model.parameters())
    mw.parallelize(model, optimizer, mesh, plan, example=batch)
    step = mw.TrainStep(model, optimizer, clip_norm=1.0)
    step(batch)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step(batch)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    states = [value for state in optimizer.state.values() for value in state.values() if value.ndim]
    with torch.no_grad():
        held = sum(t.local().untyped_storage().nbytes() for t in (*model.parameters(), *states))
    return held + max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
