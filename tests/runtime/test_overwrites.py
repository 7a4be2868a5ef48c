"""Tensors that change between forward and backward give plain PyTorch's gradients, or an error."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.runtime import joined
from oracle import TOLERANCE, Setting, check_script, sgd, whole

BATCHES = list(torch.randn(4, 5, 4, generator=torch.Generator().manual_seed(0)))
STATIC = Setting({"dp": 1}, mode="static")
pytestmark = pytest.mark.filterwarnings(
    "ignore:graph break", "ignore:a part of the step runs eagerly", "ignore:.*sharding rule"
)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 6), nn.Linear(6, 4)
        self.norm = nn.BatchNorm1d(6, affine=False)
        self.register_buffer("gate", torch.ones(6))

    def forward(self, x, decay=None):
        hidden = self.norm(self.first(x)).tanh() * self.gate
        if decay:
            self.gate.data.mul_(decay)
        return self.last(hidden)


def history(setting, loss_fn):
    torch.manual_seed(0)
    model, state = Gated(), SimpleNamespace(array=numpy.ones(4, numpy.float32))
    loss = lambda model, x: loss_fn(state, model, x).square().mean()
    train = setting.prepare(model, sgd(model), None, loss)
    return [train(batch.clone()) for batch in BATCHES], whole(dict(model.state_dict()))


def scales(tensor):
    tensor.data.mul_(0.5)


def assigns(tensor):
    tensor.data = tensor.data * 0.5


def counts(tensor):
    with torch.no_grad():
        tensor.mul_(0.5)


def after_a_break(change, name, state, model, x):
    output = model(x)
    bounded, noise, total = output.tanh(), torch.linspace(1, 2, 4), output.square().sum()
    column, (largest, indices) = output[:, :1], output.max(1, keepdim=True)
    result = bounded * noise + column.sin() + output.cos() + total.log() + largest
    result.sum().item()
    change(model.gate if name == "gate" else locals()[name])
    return result


NAMES = ["x", "gate", "output", "bounded", "noise", "total", "column"]


@pytest.mark.parametrize("change", [scales, assigns])
@pytest.mark.parametrize("name", NAMES)
def test_backward_sees_a_write_through_data(name, change):
    loss_fn = partial(after_a_break, change, name)
    torch.testing.assert_close(history(STATIC, loss_fn), history(Setting(), loss_fn), **TOLERANCE)


@pytest.mark.parametrize("name", ["x", "bounded", "indices"])
def test_a_write_that_autograd_counts_is_an_error_as_in_pytorch(name):
    change = (lambda tensor: tensor.zero_()) if name == "indices" else counts
    for setting in (Setting(), STATIC):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            history(setting, partial(after_a_break, change, name))


def writes_in_a_later_program(state, model, x):
    first = model(x, 0.9)
    first.sum().item()
    return first + model(-x, 0.9)


def updates_statistics_that_were_read(state, model, x):
    first = model.eval()(x)
    first.sum().item()
    return first + model.train()(-x)


def writes_after_an_eager_segment(state, model, x):
    (output := model(x)).register_hook(lambda grad: grad * 2)
    output.sum().item()
    scales(x)
    return output


def writes_through_an_array(state, model, x):
    output = model(x) * torch.from_numpy(state.array)
    output.sum().item()
    state.array *= 0.5
    return output


def reuses_indices_after_a_break(state, model, x):
    indices = numpy.array([0, 0, 3, 1])
    output = model(x)[indices]
    output.sum().item()
    indices[:] = [4, 2, 1, 1]
    return output


def reuses_indices_that_are_not_saved(state, model, x):
    indices = numpy.array([0, 0, 3, 1])
    picked = x[indices]
    indices[:] = [4, 2, 1, 1]
    return model(picked + x[indices])


def changes_a_weight_that_it_has_used(change, state, model, x):
    first = model(x)
    change(model.last.weight)
    return first + model(-x)


def bounds_its_weights_for_each_call(state, model, x):
    outputs = []
    for batch in (x, -x):
        for weight in model.parameters():
            weight.data = weight.data.clamp(-0.3, 0.3)
        outputs.append(model(batch))
    return sum(outputs)


HABITS = [
    bounds_its_weights_for_each_call,
    writes_in_a_later_program,
    updates_statistics_that_were_read,
    writes_after_an_eager_segment,
    writes_through_an_array,
    reuses_indices_after_a_break,
    reuses_indices_that_are_not_saved,
    partial(changes_a_weight_that_it_has_used, scales),
    partial(changes_a_weight_that_it_has_used, assigns),
]


@pytest.mark.parametrize("loss_fn", HABITS)
def test_other_changes_between_forward_and_backward(loss_fn):
    torch.testing.assert_close(history(STATIC, loss_fn), history(Setting(), loss_fn), **TOLERANCE)


def several(setting):
    habits = [partial(after_a_break, scales, name) for name in ("x", "gate", "output")]
    habits += [
        partial(after_a_break, assigns, "output"),
        partial(changes_a_weight_that_it_has_used, scales),
    ]
    return [history(setting, each) for each in habits]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis", "plan"),
    [
        ("dp", mw.Plan(zero=3)),
        ("tp", mw.Plan(tensor={"first": mw.Colwise(), "last": mw.Rowwise()})),
    ],
)
def test_on_two_ranks(axis, plan):
    check_script(several, {axis: 2}, plan, "static")


def keeps_a_queue(state, model, x):
    """Backward reads a clone, and the second call only updates BatchNorm's statistics."""
    queue = torch.arange(4.0)
    output = model(x) * queue.clone()
    output.sum().item()
    queue.mul_(2)
    return output + model(-x)


def test_a_write_that_backward_does_not_see_costs_no_replay():
    with mock.patch.object(joined, "replay_forward", side_effect=AssertionError):
        actual = history(STATIC, keeps_a_queue)
    torch.testing.assert_close(actual, history(Setting(), keeps_a_queue), **TOLERANCE)


@pytest.mark.parametrize("change", [scales, assigns])
def test_a_weight_that_changes_after_a_break_is_refused(change):
    def loss_fn(state, model, x):
        (output := model(x)).sum().item()
        change(model.last.weight)
        return output

    with pytest.raises(mw.MeshwrightError, match=r"through \.data.*static=False"):
        history(STATIC, loss_fn)


def test_saved_indices_that_change_are_refused():
    def loss_fn(state, model, x):
        output = model(x)[indices := numpy.array([0, 0, 3, 1])]
        indices[:] = [4, 2, 1, 1]
        return output

    with pytest.raises(mw.MeshwrightError, match="copy the array"):
        history(STATIC, loss_fn)


def changes_a_cast_weight(change, has_break, cache_enabled, state, model, x):
    with torch.autocast("cpu", cache_enabled=cache_enabled):
        with torch.no_grad():
            target = model(x)
        if has_break:
            target.sum().item()
        change(model.last.weight)
        return (model(x) - target).float()


def uses_a_changed_weight_eagerly(cache_enabled, state, model, x):
    with torch.autocast("cpu", cache_enabled=cache_enabled):
        with torch.no_grad():
            (target := model(x)).sum().item()
        scales(model.first.weight)
        return (model.first(x)[:, :4] - target).float()


def changes_a_cast_input(cache_enabled, state, model, x):
    with torch.autocast("cpu", cache_enabled=cache_enabled):
        moved = x.clone().requires_grad_()
        moved.data.add_(torch.autograd.grad(model(moved).float().square().sum(), moved)[0].sign())
        return model(moved).float()


@pytest.mark.parametrize(
    "loss_fn",
    [
        partial(changes_a_cast_weight, scales, False),
        partial(changes_a_cast_weight, assigns, False),
        partial(changes_a_cast_weight, counts, True),
        uses_a_changed_weight_eagerly,
        changes_a_cast_input,
    ],
)
def test_a_change_that_autocasts_cache_would_hide_is_refused(loss_fn):
    with pytest.raises(mw.MeshwrightError, match="cache_enabled=False"):
        history(STATIC, partial(loss_fn, True))
    advised = partial(loss_fn, False)
    torch.testing.assert_close(history(STATIC, advised), history(Setting(), advised), **TOLERANCE)


def test_a_weight_that_changes_after_an_eager_cast_is_taken_from_the_cache():
    def loss_fn(state, model, x):
        model(x).sum().item()
        with torch.autocast("cpu"):
            early = nn.functional.linear(x, model.first.weight)[:, :4].detach()
            scales(model.first.weight)
            return (model(x) - early).float()

    torch.testing.assert_close(history(STATIC, loss_fn), history(Setting(), loss_fn), **TOLERANCE)


def test_a_weight_may_change_before_its_first_cast_in_each_autocast():
    def loss_fn(state, model, x):
        outputs = []
        for _ in range(2):
            with torch.autocast("cpu"):
                scales(model.last.weight)
                outputs.append(model(x).float())
        return sum(outputs)

    torch.testing.assert_close(history(STATIC, loss_fn), history(Setting(), loss_fn), **TOLERANCE)


@pytest.mark.parametrize("mode", ["static", "eager"])
def test_an_autocast_around_the_loop_does_not_freeze_the_weights(mode):
    def loss_fn(state, model, x):
        with torch.autocast("cpu"):
            (output := model(x).float()).sum().item()
        return output

    with torch.autocast("cpu", enabled=False):  # only the outermost one clears the cache
        actual = history(Setting({"dp": 1}, mode=mode), loss_fn)
    torch.testing.assert_close(actual, history(Setting(), loss_fn), **TOLERANCE)
