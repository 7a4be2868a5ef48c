"""Models that users write themselves, on tuple batches with a `loss_fn`."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import meshwright as mw
import oracle
from covering import covering
from meshwright.trace.planning import trace_forward
from oracle import check_model, check_script, short_id


class Model(nn.Module):
    """Maps [rows, 7, 6] to [rows, 3]."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(6, 8)
        self.add_layers()
        self.last = nn.Linear(8, 3)

    def add_layers(self):
        self.inner = nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.middle(self.first(x)).mean(1))


class Encoder(Model):
    def add_layers(self):
        layer = nn.TransformerEncoderLayer(8, 2, 13, dropout=0.0, batch_first=True)
        self.inner = nn.TransformerEncoder(layer, 2)

    def middle(self, x):
        padding = torch.arange(7) >= 3 + torch.arange(len(x))[:, None]
        return self.inner(x, src_key_padding_mask=padding)


class Recurrent(Model):
    def add_layers(self):
        self.lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 8, batch_first=True)

    def middle(self, x):
        return self.gru(self.lstm(x)[0])[0]


class Buffered(Model):
    def add_layers(self):
        super().add_layers()
        self.register_buffer("average", torch.zeros(8))
        self.register_buffer("replaced", torch.ones(8))
        self.register_buffer("calls", torch.tensor(0))

    def middle(self, x):
        self.calls += 1
        x = self.inner(x - self.average) * self.replaced.clone() / self.calls.clone()
        self.average.lerp_(x.detach().mean((0, 1)), 0.5)
        self.replaced = 1 + x.detach().abs().amax((0, 1))
        return x


class InPlace(Model):
    def middle(self, x):
        x = self.inner(x)
        x[:, 0] = 0
        x[..., 1::3] *= 2
        x.transpose(1, 2)[:, 2].add_(1)
        x.view(len(x), -1)[:, 5:20].mul_(0.5)
        result = torch.zeros(x.shape)
        result[:, 1:] += x[:, :-1]
        result[1] = x[0]
        return functional.relu(result, inplace=True)


class Convolutional(Model):
    def add_layers(self):
        self.inner = nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 12, 3, padding=1)),
            nn.GroupNorm(3, 12),
            nn.PReLU(12),
            nn.Conv1d(12, 12, 3, groups=4, padding=1, padding_mode="reflect"),
            nn.MaxPool1d(2),
            nn.ConvTranspose1d(12, 8, 2),
            nn.InstanceNorm1d(8, affine=True),
            nn.Softplus(),
        )

    def middle(self, x):
        return self.inner(x.transpose(1, 2)).transpose(1, 2)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


class Unusual(Model):
    def add_layers(self):
        self.inner = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        self.codes, self.unused = nn.Embedding(5, 8, padding_idx=0), nn.Linear(2, 2)

    def middle(self, x):
        x = self.inner(Reverse.apply(x))
        nearest = self.codes((x @ self.codes.weight.T).argmax(-1))
        x.register_hook(lambda grad: grad * 2) if x.requires_grad else None
        with torch.no_grad():
            scale = x.abs().amax(-1, keepdim=True)
        mixed = torch.einsum("bsf,btf->bst", x, nearest).softmax(-1).tril() @ x.cumsum(1)
        return mixed / scale + torch.rand(8) * x.sort(-1).values


def classified(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def batches(count=2):
    """The inputs are not contiguous."""
    draw = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, 7, 5, 6, generator=draw).transpose(1, 2)
    return list(zip(inputs, torch.randint(3, (count, 5), generator=draw)))


MODELS = [Encoder, Recurrent, Buffered, InPlace, Convolutional, Unusual]
NEED_RANKS = [Recurrent, Buffered, Unusual]
"""They use `parallelize`'s hooks, assign to a buffer, and draw: a simulation does none of it."""
EAGER = [({"dp": 2, "tp": 2}, mw.Plan(zero=3), "loop"), ({"pp": 2}, None, "eager")]
COMPILED = [({"dp": 2, "tp": 2}, mw.Plan(sequence=True)), ({"dp": 2, "pp": 2}, mw.Plan(zero=2))]


@pytest.mark.parametrize(
    ("build", "axes", "plan", "mode"),
    [
        *covering(MODELS, EAGER[::-1], slow=1),
        *covering([Encoder, InPlace, Convolutional], COMPILED, ["simulated"], slow=1),
        *covering(NEED_RANKS, COMPILED[::-1], ["static"], slow=1),
    ],
    ids=short_id,
)
def test_own_models_match_plain_pytorch(build, axes, plan, mode):
    check_model(build, batches(), axes, plan, mode, loss_fn=classified)


@pytest.mark.parametrize(
    "build", [Encoder, pytest.param(Recurrent, marks=pytest.mark.slow), Convolutional, Unusual]
)
def test_own_models_in_microbatches(build):
    plan = mw.Plan(microbatches=2, schedule="zero-bubble")
    mode = "static" if build in NEED_RANKS else "simulated"
    check_model(build, batches(), {"pp": 2}, plan, mode, loss_fn=classified)


def _evaluated(setting, build):
    model, (batch,) = build(), batches(1)
    setting.prepare(model, None, batch, classified)
    if setting.axes:
        return setting.step.evaluate(batch), setting.step.predict(batch)
    with torch.no_grad():
        return classified(model.eval(), batch), model(batch[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "mode"), covering([Encoder, Recurrent], ["static", "eager"], slow=1)
)
def test_own_models_forward_only(build, mode):
    check_script(_evaluated, {"dp": 2, "tp": 2}, None, mode, [build])


def _taking_turns(setting):
    model = Buffered()
    optimizer = oracle.sgd(model)
    train, history = setting.prepare(model, optimizer, batches()[0], classified), []
    for batch in batches():
        history += [train(batch), oracle.loop_step(model, optimizer, batch, classified)]
    return history, dict(model.state_dict())


def test_static_and_eager_steps_may_take_turns():
    check_script(_taking_turns, {"dp": 2, "tp": 2}, mw.Plan(zero=2), "static")


class Heads(Model):
    def forward(self, x, head):
        hidden = self.first(x).mean(1)
        return self.last(self.inner(hidden) if head else hidden)


def by_head(model, batch):
    return functional.cross_entropy(model(batch[0], batch[2]), batch[1])


def decaying(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5)


@pytest.mark.parametrize(
    ("mode", "split"), covering(["static", "eager"], ["first", "inner"], slow=1)
)
def test_a_layer_that_some_steps_do_not_use_is_not_updated_on_them(mode, split):
    steps = [(*batch, head) for batch, head in zip(batches(4), (True, False, False, True))]
    plan = mw.Plan(zero=3, split={split: mw.SplitPoint.END})
    options = {"loss_fn": by_head, "make_optimizer": decaying}
    check_model(Heads, steps, {"dp": 2, "pp": 2}, plan, mode, **options)


def penalized(model, batch):
    x = batch[0].detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
    return classified(model, batch) + slope.square().sum()


class Plain(Model):
    def middle(self, x):
        return self.inner(x).tanh()


@pytest.mark.parametrize("mode", ["static", "loop"])
def test_a_gradient_penalty(mode):
    check_model(Plain, batches(), {"dp": 2}, mw.Plan(zero=3), mode, loss_fn=penalized)


class Pruned(Plain):
    def add_layers(self):
        self.inner = nn.Sequential(nn.Linear(8, 8), nn.utils.weight_norm(nn.Linear(8, 8)))
        prune.l1_unstructured(self.inner[0], "weight", 0.5)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("mode", ["static", "loop"])
def test_weights_that_hooks_compute(mode):
    check_model(Pruned, batches(), {"dp": 2}, mw.Plan(zero=3), mode, loss_fn=classified)


class Annealed(Plain):
    calls = 0

    def middle(self, x):
        self.calls += 1
        return (self.inner(x) * (self.calls + random.random())).tanh()


def _annealed(setting):
    model = Annealed()
    train = setting.prepare(model, oracle.sgd(model), None, classified)
    random.seed(0)
    return [train(batch) for batch in batches()], dict(model.state_dict())


def test_eager_recomputation_sees_the_counters_and_draws_of_the_first_run():
    check_script(_annealed, {"dp": 2}, mw.Plan(recompute=[""]))


class Restless(Model):
    """What no static program can do."""

    def add_layers(self):
        self.codes, self.experts = nn.Embedding(5, 8, max_norm=0.5), nn.ModuleList()
        self.experts.extend(nn.Linear(8, 8) for _ in range(3))

    def middle(self, x):
        choice = x[..., :2].argmax(-1)
        x = x + self.codes(choice)
        result = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if (chosen := choice == index).any():
                result[chosen] = expert(x[chosen])
        return result


@pytest.mark.parametrize("axes", [{"dp": 2, "tp": 2}, {"dp": 2, "pp": 2}], ids=short_id)
def test_routing_by_values_runs_eagerly(axes):
    options = {"loss_fn": classified, "make_optimizer": decaying}
    check_model(Restless, batches(), axes, mw.Plan(zero=3), "eager", **options)


def test_planning_from_real_values_changes_no_weight():
    model = Restless()
    trace_forward(model, batches()[0], classified, torch.device("cpu"))
    torch.testing.assert_close(model.state_dict(), Restless().state_dict(), rtol=0, atol=0)
