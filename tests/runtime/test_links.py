"""Backward visits a segment's outputs, and what lies before it, only where PyTorch would."""

import random
from functools import partial

import pytest
import torch
from test_breaks import counting_replays
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.trace.encoding import ref_at
from meshwright.trace.links import find_links
from oracle import TOLERANCE, Setting, check_script, sgd, whole

BATCHES = list(torch.randn(5, 5, 4, generator=torch.Generator().manual_seed(0)))
ALONE = Setting({"dp": 1}, mode="static")
pytestmark = pytest.mark.filterwarnings("ignore:graph break", "ignore:a part of the step runs")


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head, self.value = nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(4, 1)
        self.probe = nn.Parameter(torch.randn(5, 4))

    def forward(self, x, probe):
        return self.head(self.body(x).tanh()), self.value(probe)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def reversing(model, calls):
    return Reversed.apply(model.probe)


def hooking_the_input(model, calls):
    probe = model.probe.sin()
    probe.register_hook(lambda grad: calls.append(0) or grad.clamp(-0.01, 0.01))
    return probe


def checkpointing(model, calls):
    return checkpoint(lambda x: calls.append(0) or x.sin(), model.probe, use_reentrant=False)


def history(setting, before, hooks_weights=False):
    """The value head is used now and then. AdamW tells a gradient of None from one of zeros."""
    model, calls, losses = TwoHeads(), [], []

    def hook(number, grad):
        calls.append(number)
        return grad / len(calls)

    def loss_fn(model, x):
        model.body.bias.sum().item()
        output, value = model(x, before(model, calls))
        value.register_hook(partial(hook, -1))
        return output.square().mean() + (0 if len(losses) % 3 else value.square().mean())

    train = setting.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01), None, loss_fn)
    if hooks_weights:
        for number, layer in enumerate([model.body, model.head, model.value]):
            layer.weight.register_hook(partial(hook, number))
    for batch in BATCHES:
        losses.append(train(batch))
    return losses, calls, whole(dict(model.state_dict()))


@pytest.mark.parametrize("before", [reversing, hooking_the_input, checkpointing])
def test_what_leads_to_an_unused_output_is_left_alone_and_costs_no_eager_run(before):
    with counting_replays() as replays:
        actual = history(ALONE, before)
    torch.testing.assert_close(actual, history(Setting(), before), **TOLERANCE)
    assert replays.call_count == 0


def test_hooks_on_weights_run_in_pytorchs_order():
    with pytest.warns(UserWarning, match="runs eagerly.*hook"):
        actual = history(ALONE, reversing, hooks_weights=True)
    torch.testing.assert_close(actual, history(Setting(), reversing, True), **TOLERANCE)


def test_on_two_ranks():
    check_script(history, {"dp": 2}, mw.Plan(zero=3), "static", (reversing,))


class Chain(nn.Module):
    """Returns its output, the hidden state before it, and a result that depends on neither."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.aside = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        aside, hidden = self.aside(x).sin(), self.first(x).tanh()
        return self.second(hidden).tanh(), hidden, aside


def chain_history(setting, finish):
    model = Chain()

    def loss_fn(model, x):
        model.first.bias.sum().item()
        return finish(model, *model(x))

    train = setting.prepare(model, sgd(model), None, loss_fn)
    return [train(batch) for batch in BATCHES], whole(dict(model.state_dict()))


def nests_a_pass(model, output, hidden, aside):
    def hook(grad):
        handle.remove()
        return grad * torch.autograd.grad(aside, model.aside.bias, grad, retain_graph=True)[0]

    handle = aside.register_hook(hook)
    return aside.square().mean() + output.square().mean()


def hooks_a_node(model, output, hidden, aside):
    hidden.grad_fn.register_prehook(lambda grads: (grads[0] / 10,))
    return output.square().mean()


def penalizes_a_slope(model, output, hidden, aside):
    (slope,) = torch.autograd.grad(output.square().sum(), hidden, create_graph=True)
    return slope.square().mean()


def hooks_a_second_order(model, output, hidden, aside):
    hidden.register_hook(lambda grad: grad / 2)
    return penalizes_a_slope(model, output, hidden, aside)


def clamps_in_place(model, output, hidden, aside):
    aside.register_hook(lambda grad: grad.clamp_(-0.01, 0.01))
    return (aside + output).square().mean()


@pytest.mark.parametrize("finish", [nests_a_pass, hooks_a_node, penalizes_a_slope])
def test_backward_passes_and_hooks_between_the_outputs(finish):
    actual = chain_history(ALONE, finish)
    torch.testing.assert_close(actual, chain_history(Setting(), finish), **TOLERANCE)


@pytest.mark.parametrize("finish", [hooks_a_second_order, clamps_in_place])
def test_what_would_differ_is_refused_and_runs_eagerly(finish):
    with pytest.raises(mw.MeshwrightError, match="static=False"):
        chain_history(ALONE, finish)
    actual = chain_history(Setting({"dp": 1}, mode="eager"), finish)
    torch.testing.assert_close(actual, chain_history(Setting(), finish), **TOLERANCE)


@pytest.mark.parametrize("seed", range(20))
def test_links_lead_to_just_the_targets_that_autograd_reaches(seed):
    draw = random.Random(seed)
    tensors = {ref_at(at): torch.ones(2, requires_grad=True) for at in range(4)}
    leaves = list(tensors)
    for at in range(4, 14):
        tensors[ref_at(at)] = torch.add(*draw.choices(list(tensors.values()), k=2))
    outputs = [ref for ref in tensors if ref not in leaves and draw.random() < 0.6]
    targets = leaves + outputs
    links = find_links(tensors, outputs, outputs, targets)

    def reached(ref):
        return {last for link in links.get(ref, ()) for last in (link, *reached(link))}

    for ref in outputs:
        others = [each for each in targets if each is not ref]
        grads = torch.autograd.grad(
            tensors[ref].sum(), [tensors[r] for r in others], retain_graph=True, allow_unused=True
        )
        assert reached(ref) == {each for each, grad in zip(others, grads) if grad is not None}
        assert not any(reached(link).intersection(links[ref]) for link in links[ref])


class Signs(nn.Linear):
    def forward(self, x):
        return (x * self.weight[0]).sgn(), (2 * self.weight).sgn(), (x + self.bias).square()


def _zero_gradients(setting):
    def loss_fn(model, x):
        model.bias.sum().item()
        signs, _, squares = model(x)
        return signs.sum() + squares.mean()

    torch.manual_seed(0)
    model = Signs(4, 4)
    train = setting.prepare(model, torch.optim.AdamW(model.parameters(), 0.1), None, loss_fn)
    return [train(x) for x in BATCHES[:2]], model.weight


@pytest.mark.parametrize("mode", ["static", "eager"])
def test_a_weight_whose_gradient_is_pytorchs_zero_tensor_decays(mode):
    check_script(_zero_gradients, {"dp": 2}, mode=mode)
