"""After uneven inputs, every rank's optimizer goes on as that of one process would."""

import pytest
import torch
from torch import nn

import meshwright as mw
from covering import all_slow
from meshwright.comm import world
from ranks import run_ranks

OPTIMIZERS = {"AdamW": {}, "SGD": {"momentum": 0.9}, "NAdam": {}}


def build(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 1))
    kind = getattr(torch.optim, name)
    return model, [kind(model[at].parameters(), lr=0.1, **OPTIMIZERS[name]) for at in (0, 2)]


def loss_of(model, *place):
    generator = torch.Generator().manual_seed(hash(place) % 2**31)
    return model(torch.randn(4, 5, generator=generator)).square().mean()


def update(optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def train(name, epochs):
    (module, optimizers), (oracle, plain_optimizers) = build(name), build(name)
    model, me = mw.DataParallel(module), world.rank()
    for epoch, counts in enumerate(epochs):
        with model.join():
            for turn in range(counts[me]):
                loss_of(model, epoch, turn, me).backward()
                update(optimizers)
        for turn in range(max(counts)):
            for rank in (rank for rank, count in enumerate(counts) if turn < count):
                (loss_of(oracle, epoch, turn, rank) / len(counts)).backward()
            update(plain_optimizers)
        torch.testing.assert_close(module.state_dict(), oracle.state_dict())


@pytest.mark.parametrize("name", ["AdamW", *all_slow(["SGD", "NAdam"])])
def test_epochs_in_which_other_ranks_run_out(name):
    run_ranks(2, train, name, [(0, 2), (3, 1), (2, 2)])


def join_with_a_second_optimizer():
    module, optimizers = build("AdamW")
    model, unused = mw.DataParallel(module), torch.optim.AdamW(module[0].parameters())
    with pytest.raises(mw.MeshwrightError, match="delete the unused one"), model.join():
        if world.rank():
            loss_of(model, 0).backward()
            update(optimizers)
    assert not unused.state


def test_optimizers_that_cannot_be_told_apart_are_refused():
    run_ranks(2, join_with_a_second_optimizer)
