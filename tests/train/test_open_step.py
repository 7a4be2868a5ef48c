"""Metrics, the two halves of a step, and lists of optimizers."""

import math
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.comm import reshard
from oracle import CLIP, TOLERANCE, short_id, whole, world_of
from ranks import run_ranks

slow = pytest.mark.slow


def _model(width=7):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(11, width),
        nn.Linear(width, 9),
        nn.Tanh(),
        nn.Linear(9, width),
        nn.LayerNorm(width),
        nn.Linear(width, 11, bias=False),
    )
    model[5].weight = model[0].weight
    return model


def _batch(seed, rows=5):
    return torch.randint(11, (rows, 4), generator=torch.Generator().manual_seed(seed))


def _loss(model, tokens):
    logits = model(tokens).float()
    losses = nn.functional.cross_entropy(logits.mT, tokens.roll(1, 1), reduction="none")
    metrics = {"by row": losses.sum(1), "worst": losses.max(), "odd": (tokens % 2).sum()}
    return losses.mean(), metrics


def _optimizers(model):
    return [
        torch.optim.SGD([model[1].weight, model[3].weight], lr=0.1, momentum=0.5),
        torch.optim.RMSprop([model[0].weight, model[1].bias, model[3].bias], lr=0.01, eps=0.01),
        torch.optim.Adagrad(model[4].parameters(), initial_accumulator_value=0.3),
    ]


class PlainStep:
    def __init__(self, model, optimizers):
        self.model, self.optimizers = model, optimizers

    def evaluate(self, batch):
        loss, self.metrics = _loss(self.model, batch)
        return loss

    def backward(self, batch, weight=1.0):
        (weight * (loss := self.evaluate(batch))).backward()
        return loss

    def update(self):
        self.grad_norm = nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        for optimizer in self.optimizers:
            optimizer.step()
        self.model.zero_grad()

    def __call__(self, batch):
        loss = self.backward(batch)
        self.update()
        return loss


def _step(axes=None, plan=None, static=True, width=7, make=_optimizers):
    model = _model(width)
    optimizers = make(model)
    if axes is None:
        return model, optimizers, PlainStep(model, optimizers)
    returned = mw.parallelize(
        model, optimizers, mw.Mesh(**axes), plan, example=_batch(0), loss_fn=_loss
    )
    assert returned[1] is optimizers
    return model, optimizers, mw.TrainStep(model, optimizers, static=static, clip_norm=CLIP)


def _history(*setting):
    model, _, step = _step(*setting)
    seen = []

    def note(loss):
        if setting and setting[0]:
            assert all(
                type(t) is torch.Tensor and not t.requires_grad for t in step.metrics.values()
            )
        seen.append(whole([loss, step.metrics]))

    for seed, (rows, weight) in enumerate([(5, 0.25), (1, 2.0), (5, torch.tensor(0.5))]):
        note(step.backward(_batch(seed, rows), weight))
        note(step.evaluate(_batch(9)))
    seen.append(whole([p.grad for p in model.parameters()]))
    step.update()
    assert all(p.grad is None for p in model.parameters())
    seen.append(step.grad_norm)
    note(step(_batch(3)))
    note(step.backward(_batch(4), 3))
    note(step(_batch(5)))  # the last batch of two
    return whole([seen, step.grad_norm, dict(model.state_dict())])


@pytest.mark.parametrize(
    ("axes", "plan", "static"),
    [
        ({"dp": 2}, mw.Plan(microbatches=2), True),
        ({"dp": 2}, mw.Plan(zero=1), False),
        ({"dp": 2}, mw.Plan(zero=3), True),
        ({"pp": 2}, mw.Plan(microbatches=3, schedule="zero-bubble"), True),
        pytest.param({"tp": 2}, mw.Plan(sequence=True), True, marks=slow),
        pytest.param(
            {"dp": 2, "pp": 2},
            mw.Plan(zero=1, microbatches=2, schedule="interleaved"),
            True,
            marks=slow,
        ),
        pytest.param({"replica": 2, "dp": 2}, mw.Plan(zero=2), False, marks=slow),
        pytest.param({"replica": 2, "dp": 2}, mw.Plan(zero=2, microbatches=2), True, marks=slow),
        pytest.param({"dp": 2, "cp": 2}, mw.Plan(zero=1), True, marks=slow),
        pytest.param({"dp": 2, "pp": 2}, mw.Plan(), False, marks=slow),
        pytest.param({"dp": 2, "tp": 2}, mw.Plan(zero=1, sequence=True), False, marks=slow),
    ],
    ids=short_id,
)
def test_the_open_step_equals_plain_pytorch(axes, plan, static):
    expected = _history()
    for actual in run_ranks(world_of(axes), _history, axes, plan, static):
        torch.testing.assert_close(actual, expected, **TOLERANCE)


def _adam(model):
    return [torch.optim.AdamW(model.parameters(), eps=0.01)]


def test_ranks_that_share_adams_update_accumulate_too():
    expected = _history(None, None, True, 8000, _adam)[1:]
    for actual in run_ranks(2, _history, {"dp": 2}, None, True, 8000, _adam):
        torch.testing.assert_close(actual[1:], expected, **TOLERANCE)


def _reduced(axes, zero, static):
    """By axis, how many times the weights' gradients are summed for an update of three batches."""
    moved, original = Counter(), reshard.Mover.__init__

    def counting(mover, steps, *args, **options):
        original(mover, steps, *args, **options)
        start = mover.start

        def counted(shards):
            for step in steps:
                if step.move.name in ("ALL_REDUCE", "REDUCE_SCATTER") and step.source.shape:
                    moved[step.source.grid.names[step.axis]] += math.prod(step.source.shape)
            return start(shards)

        mover.start = counted

    reshard._movers.cache_clear()
    with mock.patch.object(reshard.Mover, "__init__", counting):
        model, _, step = _step(axes, mw.Plan(zero=zero), static)
        programs = set()
        for seed in range(3):
            step.backward(_batch(seed), 1 / (seed + 2))
            programs.add(step.program)
        step.update()
    reshard._movers.cache_clear()
    assert len(programs) == 1
    return {axis: n / sum(p.numel() for p in model.parameters()) for axis, n in moved.items()}


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize(
    ("axes", "zero", "expected"),
    [
        ({"dp": 2}, 0, {"dp": 1}),
        ({"dp": 2}, 1, {"dp": 1}),
        ({"replica": 2, "dp": 2}, 2, {"dp": 3, "replica": 1}),
    ],
    ids=short_id,
)
def test_gradients_are_reduced_as_rarely_as_the_level_allows(axes, zero, expected, static):
    assert run_ranks(world_of(axes), _reduced, axes, zero, static)[0] == expected


def _in_fp16(static):
    model, _, step = _step({"dp": 2}, mw.Plan(precision="fp16"), static)
    before = mw.full_state_dict(model)
    step.backward(_batch(0), 1e9)
    step.backward(_batch(1), 0.01)
    step.update()
    torch.testing.assert_close(mw.full_state_dict(model), before, rtol=0, atol=0)
    for seed in range(2):
        step.backward(_batch(seed), 0.01)
    gradients = whole([p.grad for p in model.parameters()])
    step.update()
    return gradients, step.grad_norm


@pytest.mark.parametrize("static", [True, False])
def test_fp16_keeps_true_gradients_and_skips_an_overflow(static):
    model, _, step = _step()
    for seed in range(2):
        step.backward(_batch(seed), 0.01)
    gradients = whole([p.grad for p in model.parameters()])
    step.update()
    for actual in run_ranks(2, _in_fp16, static):
        torch.testing.assert_close(actual, (gradients, step.grad_norm), rtol=1e-2, atol=1e-4)


def _muon_with_adam(model):
    matrices = [model[1].weight, model[3].weight]
    others = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    return [torch.optim.Muon(matrices), torch.optim.AdamW(others)]


def _resumed(folder):
    model, optimizers, step = _step({"dp": 2}, mw.Plan(zero=3), make=_muon_with_adam)
    step(_batch(0))
    mw.save(folder, model, optimizers)
    state = whole([optimizer.state_dict()["state"] for optimizer in optimizers])
    loss = step(_batch(1))
    model, optimizers, step = _step({"tp": 2}, make=_muon_with_adam)
    with pytest.raises(mw.MeshwrightError, match="of Muon and AdamW, not of AdamW"):
        mw.load(folder, model, optimizers[1])
    with pytest.raises(mw.MeshwrightError, match="of Muon, not of AdamW"):
        mw.load(folder, model, optimizers[::-1])
    mw.load(folder, model, optimizers)
    loaded = whole([optimizer.state_dict()["state"] for optimizer in optimizers])
    assert all(state)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    torch.testing.assert_close(step(_batch(1)), loss)


def test_a_list_of_optimizers_resumes_on_another_mesh(tmp_path):
    run_ranks(2, _resumed, tmp_path)


def _alone(loss_fn, plan=None):
    model = _model()
    return mw.TrainStep(*mw.parallelize(model, _optimizers(model), mw.Mesh(dp=1), plan), loss_fn)


def test_microbatches_that_stand_alone_average_their_metrics():
    def loss_fn(model, tokens):
        ranked = model(tokens).sort(0).values
        return ranked.mean(), {"top": ranked[-1].mean()}

    step, model, batch = _alone(loss_fn, mw.Plan(microbatches=2, exact=False)), _model(), _batch(0)
    step.backward(batch)
    tops = [loss_fn(model, part)[1]["top"] * len(part) / 5 for part in batch.split(3)]
    torch.testing.assert_close(step.metrics["top"], sum(tops).detach())


def test_bad_input_is_named():
    for returned, cause in [([1], "a dict of tensors"), ({"n": 3}, "'n' must be a tensor")]:
        with pytest.raises(mw.MeshwrightError, match=cause):
            _alone(lambda model, x, returned=returned: (model(x).sum(), returned))(_batch(0))
    with pytest.raises(mw.MeshwrightError, match="call step.backward first"):
        _alone(_loss).update()
    with pytest.raises(mw.MeshwrightError, match="weight must be a number"):
        _alone(_loss).backward(_batch(0), torch.ones(2))
    model = _model()
    for optimizers, cause in [([], "empty"), ([3], "item 0"), (_adam(model) * 2, "both hold")]:
        with pytest.raises(mw.MeshwrightError, match=cause):
            mw.parallelize(model, optimizers, mw.Mesh(dp=1))
