"""A scalar that the model returns is plain, and to autograd the same tensor as inside."""

import pytest
import torch
from torch import nn

import meshwright as mw
from oracle import check_script, sgd, short_id
from ranks import run_ranks

X = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))


class TwoTerms(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3))

    def forward(self, x):
        self.output = self.layers(x)
        term = self.output.square().mean()
        return term * term + self.output.mean(), term


def watches_a_term(setting):
    model, seen = TwoTerms(), []
    setting.prepare(model, sgd(model), X, lambda model, x: model(x)[0])
    for weight in (0, 0.1):
        loss, term = model(X)
        assert type(term) is torch.Tensor
        total = loss + weight * term if weight else loss
        seen += torch.autograd.grad(total, term, retain_graph=True)
        term.register_hook(lambda grad: 3 * grad)
        term.retain_grad()
        total.backward()
        seen.append(term.grad)
    return seen, [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("axes", [{"dp": 2}, {"pp": 2}], ids=short_id)
def test_a_returned_term_gets_the_gradient_of_its_uses_inside(axes):
    check_script(watches_a_term, axes)


def _gradient_is_sharded():
    model, rows = TwoTerms(), []
    mw.parallelize(model, None, mw.Mesh(dp=2))
    _, term = model(X)
    model.output.register_hook(lambda grad: rows.append(len(grad.local())))
    (term / 4).backward()
    loss, term = model(X)
    term /= 4
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    return rows


def test_backward_stays_sharded_and_notices_a_write_to_a_saved_term():
    assert run_ranks(2, _gradient_is_sharded) == [[3], [2]]


class Unbinding(TwoTerms):
    def forward(self, x):
        first, second, third = self.layers(x).square().mean(0)
        return first * second + third, first, third


def hooks_a_view_of_a_segment(setting):
    def loss_fn(model, x):
        model.layers(x).sum().item()
        total, term, _ = model(x)
        term.register_hook(lambda grad: 3 * grad)
        return total + term

    model = Unbinding()
    train = setting.prepare(model, sgd(model), None, loss_fn)
    return [train(X) for _ in range(3)]


@pytest.mark.filterwarnings("ignore:graph break", "ignore:a part of the step runs")
def test_a_program_notices_a_hook_on_a_returned_view():
    check_script(hooks_a_view_of_a_segment, {"dp": 2}, mode="static")


@pytest.mark.parametrize(
    "want",
    [
        lambda total, term: (term.register_hook(lambda grad: grad), total.backward()),
        lambda total, term: (term.retain_grad(), total.backward()),
        lambda total, term: torch.autograd.grad(total, term),
    ],
)
def test_fp16_in_a_loop_refuses_to_show_a_part_of_a_gradient(want):
    model = TwoTerms()
    mw.parallelize(model, None, mw.Mesh(dp=1), mw.Plan(precision="fp16"))
    loss, term = model(X)
    with pytest.raises(mw.MeshwrightError, match="uses inside the model"):
        want(loss + term, term)
    _, term = model(X)
    term.retain_grad()
    (term / 8).backward()  # no other output takes part
    assert term.grad == 1 / 8
