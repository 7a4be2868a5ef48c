"""Gradients that are there before a step's own backward: from its forward, or an earlier call."""

import pytest
import torch
from torch import nn

import meshwright as mw
from oracle import TOLERANCE, whole

BATCHES = list(torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(0)))
pytestmark = pytest.mark.filterwarnings("ignore:graph break", "ignore:a part of the step runs")


def squared(model, x):
    return model(x).float().square().mean() / 16


def cubed(model, x):
    return model(-x).float().pow(3).mean() / 16


def built():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    return model, torch.optim.SGD(model.parameters(), lr=1)


def plain_weights(first, second):
    """Each update has the gradients of two batches."""
    model, optimizer = built()
    for one, other in zip(BATCHES[::2], BATCHES[1::2]):
        first(model, one).backward()
        second(model, other).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def weights(first, second, plan=None, **options):
    model, optimizer = mw.parallelize(*built(), mw.Mesh(dp=1, device="cpu"), plan)
    steps = [mw.TrainStep(model, optimizer, loss_fn, **options) for loss_fn in (first, second)]
    for one, other in zip(BATCHES[::2], BATCHES[1::2]):
        steps[0].backward(one)
        steps[1](other)
    return whole(dict(model.state_dict()))


@pytest.mark.parametrize("static", [True, False])
def test_a_step_goes_on_from_the_gradients_of_another(static):
    actual = weights(squared, cubed, static=static)
    torch.testing.assert_close(actual, plain_weights(squared, cubed), **TOLERANCE)


def with_inner_backward(model, x):
    squared(model, x).backward()
    return cubed(model, x)


def with_inner_backward_after_a_break(model, x):
    assert squared(model, x).item() > 0
    return with_inner_backward(model, x)


@pytest.mark.parametrize(
    ("loss_fn", "static"),
    [
        (with_inner_backward, True),
        (with_inner_backward, False),
        (with_inner_backward_after_a_break, True),
    ],
)
def test_fp16_keeps_the_gradients_of_an_inner_backward(loss_fn, static):
    plan, tolerance = mw.Plan(precision="fp16"), {"rtol": 0, "atol": 2e-4}
    actual = weights(loss_fn, loss_fn, plan, static=static)
    torch.testing.assert_close(actual, plain_weights(loss_fn, loss_fn), **tolerance)

    model, optimizer = mw.parallelize(*built(), mw.Mesh(dp=1, device="cpu"), plan)
    mw.TrainStep(model, optimizer, loss_fn, static=static)(BATCHES[0])
    expected, optimizer = built()
    loss_fn(expected, BATCHES[0]).backward()
    optimizer.step()
    torch.testing.assert_close(whole(dict(model.state_dict())), expected.state_dict(), **tolerance)


def holds_a_gradient(model, x):
    old = model[2].bias.grad.detach()
    return with_inner_backward(model, x) * (1 + old.norm())


def clones_a_gradient(model, x):
    old = model[2].bias.grad.clone()
    return with_inner_backward(model, x) * (1 + old.norm() + model[2].bias.grad.norm())


def sets_a_gradient_aside(model, x):
    old, model[2].bias.grad = model[2].bias.grad, None
    return with_inner_backward(model, x) * (1 + old.norm())


def reads_a_held_gradient(model, x):
    old = model[2].bias.grad
    return with_inner_backward(model, x) * (1 + old.tolist()[0])


@pytest.mark.parametrize("loss_fn", [holds_a_gradient, reads_a_held_gradient])
def test_a_gradient_that_is_held_across_a_backward_pass_is_refused(loss_fn):
    with pytest.raises(mw.MeshwrightError, match=r"(?s)read \.grad again.*static=False"):
        weights(squared, loss_fn)


def test_so_is_an_alias_that_the_loop_has_taken():
    model, optimizer = mw.parallelize(*built(), mw.Mesh(dp=1, device="cpu"))
    mw.TrainStep(model, optimizer, squared).backward(BATCHES[0])
    old = model[2].bias.grad.detach()
    step = mw.TrainStep(model, optimizer, lambda *args: with_inner_backward(*args) * old.norm())
    with pytest.raises(mw.MeshwrightError, match=r"read \.grad again"):
        step(BATCHES[1])


@pytest.mark.parametrize(
    ("loss_fn", "static"),
    [(holds_a_gradient, False), (clones_a_gradient, True), (sets_a_gradient_aside, True)],
)
def test_the_ways_around_that_refusal_work(loss_fn, static):
    actual = weights(squared, loss_fn, static=static)
    torch.testing.assert_close(actual, plain_weights(squared, loss_fn), **TOLERANCE)


def test_an_exception_does_not_hide_that_gradients_are_lost():
    def fails(model, x):
        squared(model, x).backward()
        raise KeyError("labels")

    with pytest.raises(mw.MeshwrightError, match=r"gradients or writes.*static=False"):
        weights(fails, cubed)
    with pytest.raises(KeyError):
        weights(fails, cubed, static=False)


def test_nor_does_one_from_a_hook_while_gradients_accumulate():
    def fails_in_backward(model, x):
        hidden = model[:2](x)
        hidden.register_hook(lambda _: {}["labels"])
        return model[2](hidden).mean()

    with pytest.raises(mw.MeshwrightError, match="gradients or writes"):
        weights(fails_in_backward, cubed)


def test_a_write_to_a_gradient_outlasts_an_exception():
    def halves_and_fails(model, x):
        model[2].bias.grad.mul_(0.5)
        raise KeyError("labels")

    model, optimizer = mw.parallelize(*built(), mw.Mesh(dp=1, device="cpu"))
    mw.TrainStep(model, optimizer, squared).backward(BATCHES[0])
    before = whole(model[2].bias.grad)
    with pytest.raises(KeyError):
        mw.TrainStep(model, optimizer, halves_and_fails).backward(BATCHES[1])
    torch.testing.assert_close(whole(model[2].bias.grad), before / 2)


def test_an_exception_keeps_its_type_and_what_was_frozen_before_it():
    def freezes_and_fails(model, x):
        model[2].bias.requires_grad_(False)
        model[0].weight.detach_()
        return next(iter([]))

    model, optimizer = mw.parallelize(*built(), mw.Mesh(dp=1, device="cpu"))
    with pytest.raises(StopIteration):
        mw.TrainStep(model, optimizer, freezes_and_fails)(BATCHES[0])
    assert [weight.requires_grad for weight in model.parameters()] == [False, True, True, False]
