"""`Plan(random="native")`: PyTorch's own kernels, on streams that follow the layout."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.comm import world
from oracle import sgd, short_id, world_of
from ranks import run_ranks

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "fused dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "normal": lambda x: x * (torch.randn_like(x) > 0) * 2,
}


class Noise(nn.Module):
    def __init__(self, draw, checkpoints):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(8, 400))
        self.draw, self.checkpoints = draw, checkpoints

    def forward(self, x):
        draw = lambda x: DRAWS[self.draw](x).square()
        x = x * self.scale
        return checkpoint(draw, x, use_reentrant=False) if self.checkpoints else draw(x)


def masks_of_steps(axes, settings, mode, draw, checkpoints=False, folder=None):
    """With ones for input, the loss counts forward's mask, and the gradient is backward's."""
    torch.manual_seed(world.rank())  # the first rank's seed wins
    model, batch = nn.Sequential(Noise(draw, checkpoints)), torch.ones(8, 400)
    loss_fn = lambda model, batch: model(batch).sum() / 8
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.0), []
    mw.parallelize(model, optimizer, mw.Mesh(**axes), mw.Plan(random="native", **settings))
    optimizer.register_step_pre_hook(lambda *_: found.append(model[0].scale.grad.full()))
    step = mw.TrainStep(model, optimizer, loss_fn, static=mode == "static")

    def train():
        if mode == "loop":
            optimizer.zero_grad()
            (loss := loss_fn(model, batch)).backward()
            optimizer.step()
        else:
            loss = step(batch)
        assert found[-1].unique().tolist() == [0, 1]
        assert loss.item() == found[-1].sum() / 2

    train()
    if folder:
        mw.save(folder, model, optimizer)
    train()
    if folder:
        mw.load(folder, model, optimizer)
        train()
    return found


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("mode", ["static", "eager", "loop"])
def test_ranks_draw_apart_and_repeat_under_recomputation_and_after_a_resume(mode, draw, tmp_path):
    run = partial(run_ranks, 2, masks_of_steps, {"dp": 2})
    (first, second, resumed), _ = run({}, mode, draw, folder=tmp_path / "saved")
    assert torch.equal(second, resumed)
    for one, other in itertools.combinations([*first.chunk(2), *second.chunk(2)], 2):
        assert (one == other).float().mean().item() == pytest.approx(0.5, abs=0.06)
    assert first.mean().item() == pytest.approx(0.5, abs=0.04)
    for settings, checkpoints in [({"recompute": ["0"]}, False), ({}, True)]:
        torch.testing.assert_close(run(settings, mode, draw, checkpoints)[0], [first, second])
    alone, _ = masks_of_steps({"dp": 1}, {}, mode, draw)
    assert not torch.equal(alone, first), "these are the masks of random='mesh'"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(9, 14), nn.Linear(14, 9), nn.LayerNorm(9)

    def forward(self, x):
        return self.norm(x + F.dropout(self.down(F.dropout(self.up(x).tanh(), 0.3)), 0.3))


def train_blocks(axes, settings, static):
    torch.manual_seed(0)
    model, batch = nn.Sequential(Block(), Block()), torch.randn(6, 9)
    loss_fn = lambda model, batch: model(batch).sin().mean()
    plan, optimizer = mw.Plan(random="native", **settings), sgd(model)
    mw.parallelize(model, optimizer, mw.Mesh(**axes), plan, example=batch, loss_fn=loss_fn)
    step = mw.TrainStep(model, optimizer, static=static)
    torch.manual_seed(world.rank())
    losses = [step(batch).item() for _ in range(3)]
    return losses, [block.norm.weight.local().detach() for block in model]


@pytest.mark.parametrize(
    ("axes", "settings", "static"),
    [
        ({"tp": 2}, {}, True),
        ({"tp": 2}, {}, False),
        ({"pp": 2, "tp": 2}, {"microbatches": 3}, True),
    ],
    ids=short_id,
)
def test_ranks_that_hold_the_same_elements_draw_alike(axes, settings, static):
    """Each computes the norms' gradients alone, from its own copy of the dropped values."""
    found = run_ranks(world_of(axes), train_blocks, axes, settings, static)
    for one, other in zip(found[::2], found[1::2], strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=0)
    again = run_ranks(world_of(axes), train_blocks, axes, {**settings, "recompute": ["*"]}, static)
    torch.testing.assert_close(again, found)


def test_microbatches_draw_apart():
    model, plan = Block(), mw.Plan(random="native", microbatches=2)
    step = mw.TrainStep(*mw.parallelize(model, None, mw.Mesh(dp=1), plan))
    assert not torch.equal(*step.predict(torch.ones(6, 9)).full().chunk(2))


def test_plans_keep_the_setting():
    assert mw.Plan.from_json(mw.Plan(random="native").to_json()).random == "native"
    assert mw.Plan.from_json('{"version": 1, "zero": 2}') == mw.Plan(zero=2, random="mesh")
    with pytest.raises(mw.MeshwrightError, match='"mesh" or "native"'):
        mw.Plan(random="cuda")
