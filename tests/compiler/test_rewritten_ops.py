"""The result of an op that the rules rewrite can be written to, like that of the op itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from oracle import Setting, check_script, short_id

RANDOM = [
    torch.rand_like,
    torch.randn_like,
    lambda x: torch.rand_like(x, dtype=torch.float64),
    lambda x: torch.randint_like(x, 5),
    lambda x: torch.bernoulli(x.sigmoid()),
    lambda x: torch.bernoulli(x, 0.5),
    lambda x: torch.empty_like(x).uniform_(),
    lambda x: torch.empty_like(x).exponential_(),
    lambda x: torch.native_dropout(x, 0.5, True)[0],
    lambda x: torch.native_dropout(x, 0.5, False)[0],
    lambda x: torch.rand_like(x.T).T,
]
EXACT = [
    F.logsigmoid,
    lambda x: x.index_put((x > 0,), torch.tensor(2.0)),
    lambda x: x.index_put((x[:, 0] > 0,), torch.tensor(2.0)),
    lambda x: x.clone().as_strided((len(x), 1, 7), (7, 7, 1))[:, 0],
    lambda x: F.batch_norm(x, torch.ones(7), torch.ones(7)),
    lambda x: torch.rand_like(x).floor_(),
]


class Writes(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops, self.linear = ops, nn.Linear(3, 7)

    def forward(self, x):
        hidden, total = self.linear(x), 0
        for op in self.ops:
            result = op(hidden.detach())
            view = result[:, 1:4]
            result.mul_(0.5).add_(1)
            view.neg_()
            result[:, 0] = 3
            total = total + (hidden * result).mean() + (hidden[:, :3] * view).mean()
        return total


def _train(setting, is_random):
    torch.manual_seed(0)
    model, x = Writes(RANDOM if is_random else EXACT), torch.randn(5, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train = setting.prepare(model, optimizer, x, lambda model, x: model(x))
    return [train(x) for _ in range(2)], dict(model.state_dict())


@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize(
    ("plan", "mode"), [(mw.Plan(microbatches=2), "static"), (None, "eager")], ids=short_id
)
def test_writes_reach_the_result_and_its_views(plan, mode, is_random):
    reference = Setting({"dp": 1}, mode="eager") if is_random else None
    check_script(_train, {"dp": 2}, plan, mode, [is_random], reference)
