"""Gradients: short floats are summed in fp32, and none is cleared unused without a word."""

import warnings

import pytest
import torch
from torch import nn

import meshwright as mw
from oracle import short_id, world_of
from ranks import run_ranks


class Scales(nn.Module):
    """Each weight's gradient is a multiple of the sum of the rows."""

    def __init__(self, dtype, mixes_rows):
        super().__init__()
        self.once, self.twice, self.negated = (
            nn.Linear(3, 1, bias=False, dtype=dtype) for _ in range(3)
        )
        self.mixes_rows = mixes_rows
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x):
        terms = self.once(x) + self.twice(x) + self.twice(x * 2) - self.twice(x * 2)
        terms = (terms - x @ (-self.negated.weight).T).float().exp()
        # A microbatch that stands alone is weighted by its share of the rows.
        return terms.sort(0).values.mean() * 32 if self.mixes_rows else terms.sum()


def _weights_after_a_step(dtype, x, axes=None, plan=None):
    model = Scales(dtype, mixes_rows=len(x) == 32)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    if axes is None:
        model(x).backward()
        optimizer.step()
        return model.state_dict()
    mw.parallelize(model, optimizer, mw.Mesh(**axes), plan, example=x)
    mw.TrainStep(model, optimizer)(x)
    return dict(mw.full_state_dict(model))


@pytest.mark.parametrize(
    ("dtype", "rows", "axes", "plan"),
    [
        (torch.bfloat16, 35, {"dp": 1}, mw.Plan(microbatches=35)),
        (torch.bfloat16, 35, {"dp": 2}, mw.Plan(microbatches=18)),
        (torch.float16, 35, {"dp": 3}, mw.Plan(microbatches=12, zero=2)),
        (torch.bfloat16, 35, {"dp": 2, "pp": 2}, mw.Plan(microbatches=18, zero=3)),
        (torch.bfloat16, 32, {"dp": 2}, mw.Plan(microbatches=32, exact=False)),
    ],
    ids=short_id,
)
def test_small_gradients_survive_beside_a_large_one(dtype, rows, axes, plan):
    x = torch.ones(rows, 3, dtype=dtype)
    x[0] = 2 / torch.finfo(dtype).eps  # adding 1 to it changes nothing
    x[-1] += rows % 2 == 0  # the sum is a number that the dtype has, but rank 0's part is not
    expected = _weights_after_a_step(torch.float64, x.double())
    for actual in run_ranks(world_of(axes), _weights_after_a_step, dtype, x, axes, plan):
        assert {tensor.dtype for tensor in actual.values()} == {dtype}
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


def _reports(static, habit):
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))
    optimizer = torch.optim.SGD((model[0] if "head" in habit else model).parameters(), lr=0.1)
    model[1].requires_grad_(habit != "frozen head")
    mw.parallelize(model, optimizer, mw.Mesh(dp=2))
    step, x = (
        mw.TrainStep(model, optimizer, lambda m, x: m(x).mean(), static=static),
        torch.ones(3, 3),
    )
    if habit == "second optimizer for the head":
        other = torch.optim.SGD(model[1].parameters(), lr=0.1)
        optimizer.register_step_post_hook(lambda *_: other.step())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            if "backward" in habit:
                model[1](torch.ones(5)).sum().backward()
            if habit == "backward and step":
                optimizer.step()
            step(x)
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize(
    ("habit", "is_lost"),
    [
        ("forgotten head", True),
        ("backward", True),
        ("frozen head", False),
        ("second optimizer for the head", False),
        ("backward and step", False),
    ],
)
def test_a_gradient_that_is_cleared_unused_is_reported_once(static, habit, is_lost):
    for reports in run_ranks(2, _reports, static, habit):
        assert len(reports) == is_lost
        assert all("had used: 1.weight, 1.bias." in report for report in reports)


def _holds_a_gradient():
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    mw.parallelize(model, optimizer, mw.Mesh(dp=2))
    step = mw.TrainStep(model, optimizer, lambda model, x: model(x).sum(), clip_norm=1.0)
    step.backward(torch.ones(3, 1))
    held, view = model.weight.grad, model.weight.grad.detach()
    step.update()
    return held.item(), view.item()


def test_a_gradient_that_is_held_across_the_update_is_summed_once():
    assert run_ranks(2, _holds_a_gradient) == [pytest.approx((1, 3))] * 2


def _sums_of_ones(static):
    twice = lambda model, x: model(x).sum() + model(x.sign()).sum()
    model = torch.nn.Linear(3, 2, bias=False).bfloat16()
    model.weight.grad_dtype = torch.float32
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    mw.parallelize(model, optimizer, mw.Mesh(dp=2))
    step = mw.TrainStep(model, optimizer, twice, static=static)
    for value in (512, 1, 1):  # bf16 has no 513
        step.backward(torch.tensor([[value] * 3, [0] * 3, [0] * 3]).bfloat16())
    held = model.weight.grad
    step.update()
    return held.full(), step.grad_norm


@pytest.mark.parametrize("static", [True, False])
def test_gradients_add_up_in_a_weights_grad_dtype(static):
    for total, norm in run_ranks(2, _sums_of_ones, static):
        torch.testing.assert_close(total, torch.full((2, 3), 517.0))
        torch.testing.assert_close(norm, total.norm())
