"""Python before a segment sees backward as in PyTorch, though the segment is one autograd node."""

import pytest
import torch
from test_breaks import counting_replays
from torch import nn

import meshwright as mw
from oracle import TOLERANCE, Setting, check_script, whole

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


def history(setting, before, has_hooks=False):
    """The value head is used now and then. AdamW tells a gradient of None from one of zeros."""
    model, calls, losses = TwoHeads(), [], []

    def loss_fn(model, x):
        model.body.bias.sum().item()
        output, value = model(x, before(model.probe))
        return output.square().mean() + (0 if len(losses) % 3 else value.square().mean())

    def hook(number, grad):
        calls.append(number)
        return grad / len(calls)

    train = setting.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01), None, loss_fn)
    if has_hooks:
        for number, layer in enumerate([model.body, model.head, model.value]):
            layer.weight.register_hook(lambda grad, number=number: hook(number, grad))
    for batch in BATCHES:
        losses.append(train(batch))
    return losses, calls, whole(dict(model.state_dict()))


@pytest.mark.parametrize(("before", "has_hooks"), [(Reversed.apply, False), (torch.sin, True)])
def test_functions_and_hooks_run_only_where_a_gradient_comes_and_in_order(before, has_hooks):
    with pytest.warns(UserWarning, match="runs eagerly.*hook"):
        actual = history(ALONE, before, has_hooks)
    torch.testing.assert_close(actual, history(Setting(), before, has_hooks), **TOLERANCE)


def test_pytorchs_own_ops_before_an_unused_output_cost_no_eager_run():
    with counting_replays() as replays:
        actual = history(ALONE, torch.sin)
    torch.testing.assert_close(actual, history(Setting(), torch.sin), **TOLERANCE)
    assert replays.call_count == 0


def test_a_resharded_input_of_an_unused_output_gets_no_gradient():
    check_script(history, {"dp": 2}, mw.Plan(zero=3), "static", (torch.sin,))
