"""A run that is saved on one mesh and resumed on another goes on as if nothing had happened."""

import math

import pytest
import torch
from checkpoint_support import (
    assert_same,
    build,
    step_with_made_up_gradients,
    tensors_of,
    whole_values,
)
from torch import nn

import meshwright as mw
from meshwright.comm import world
from meshwright.plan.parallelized import parallel_state
from ranks import run_ranks

ONE = ({"dp": 1}, {})
PP_TP = ({"pp": 2, "tp": 2}, {"microbatches": 2})
ZERO_3 = ({"dp": 3}, {"zero": 3})


def text(step):
    tokens = torch.randint(4, 37, (5, 7), generator=torch.Generator().manual_seed(step))
    return {"input_ids": tokens, "labels": tokens}


def train_llama(setting, source, last, target=None, static=True):
    """From the seed or from a checkpoint, with dropout and a schedule."""
    torch.manual_seed(0 if source is None else 99)
    model = build("llama", "meta", attention_dropout=0.3).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    mw.parallelize(model, optimizer, mw.Mesh(**setting[0]), mw.Plan(**setting[1]), example=text(0))
    step = mw.TrainStep(model, optimizer, clip_norm=1.0, static=static)
    if extra := mw.load(source, model, optimizer):
        scheduler.load_state_dict(extra)
    losses = []
    while scheduler.last_epoch < last:
        losses.append(step(text(scheduler.last_epoch)).item())
        scheduler.step()
    if target:
        mw.save(target, model, optimizer, scheduler.state_dict())
    return losses


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (({"pp": 2}, {"microbatches": 2}), ({"dp": 2}, {"zero": 3})),
        pytest.param(PP_TP, ZERO_3, marks=pytest.mark.slow),
    ],
)
def test_from_a_pipeline_to_zero_3_and_to_one_process(before, after, tmp_path):
    def on_ranks(setting, *args):
        return run_ranks(math.prod(setting[0].values()), train_llama, setting, *args)

    unbroken = train_llama(ONE, None, 5)
    first = on_ranks(before, None, 2, tmp_path)[0]
    for rest in (*on_ranks(after, tmp_path, 5), train_llama(ONE, tmp_path, 5)):
        assert first + rest == pytest.approx(unbroken, abs=2e-5)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))
        self.late = nn.Linear(5, 5)

    def forward(self, x, use_late):
        for layer in self.layers:
            x = layer(x).tanh()
        return (self.late(x) if use_late else x).square().mean()


def numbers(step):
    x = torch.randn(7, 5, generator=torch.Generator().manual_seed(step))
    return {"x": x, "use_late": step >= 5}


def loss_fn(model, batch):
    return model(**batch)


def make_layers(setting, seed=0, kind="AdamW"):
    """The first group is empty on the last stage of a pipeline."""
    torch.manual_seed(seed)
    model = Layers()
    first, second, *rest = model.parameters()
    groups = [{"params": [first, second], "lr": 0.01}, {"params": rest}]
    optimizer = getattr(torch.optim, kind)(groups, lr=0.03)
    if setting:
        mesh, plan = mw.Mesh(**setting[0]), mw.Plan(**setting[1])
        mw.parallelize(model, optimizer, mesh, plan, example=numbers(5), loss_fn=loss_fn)
    return model, optimizer


def train_layers(setting, kind, steps, source=None, target=None):
    """A weight is frozen after step 2, another is first used at step 5, and gradients stay."""
    model, optimizer = make_layers(setting, int(source is not None), kind)
    if source:
        mw.load(source, model, optimizer)
    for step in steps:
        optimizer.zero_grad()
        loss_fn(model, numbers(step)).backward()
        optimizer.step()
        if step == 2:
            model.layers[1].weight.requires_grad_(False)
    if target:
        gradients = [parameter.grad for parameter in model.parameters()]
        mw.save(target, model, optimizer)
        assert all(p.grad is gradient for p, gradient in zip(model.parameters(), gradients))
    return tensors_of(model)


@pytest.mark.filterwarnings("ignore:.*no sharding rule")
@pytest.mark.parametrize("kind", ["AdamW", pytest.param("Adafactor", marks=pytest.mark.slow)])
def test_frozen_late_and_stageless_parameters(kind, tmp_path):
    pipeline = ({"pp": 2, "tp": 2}, {})
    run_ranks(4, train_layers, pipeline, kind, [], None, tmp_path)
    run_ranks(3, train_layers, ZERO_3, kind, [1, 2, 3], tmp_path, tmp_path)
    run_ranks(4, train_layers, pipeline, kind, [4, 5], tmp_path, tmp_path)
    resumed = train_layers(None, kind, [6, 7], tmp_path)
    torch.testing.assert_close(resumed, train_layers(None, kind, range(1, 8)), atol=2e-5, rtol=0)


class Quantized(torch.optim.Optimizer):
    """Momentum in 8 bits with a plain scale, an average in fp64, and one count for all."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        count = self.state["count"] = self.state.get("count", 0) + 1
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            if not state:
                state["codes"] = torch.zeros_like(p, dtype=torch.int8)
                state["scale"] = torch.ones(1, dtype=torch.float64)
                state["wide"] = [torch.zeros_like(p, dtype=torch.float64)]
            state["codes"].add_(p.grad.sign().to(torch.int8) * 100)  # wraps around
            state["scale"].div_(3)
            state["wide"][0].add_(p.grad.double() / 3)
            p.sub_((state["codes"] * state["scale"] / 999 + state["wide"][0] / 9 / count).float())


def train_quantized(setting, steps, source=None, target=None):
    torch.manual_seed(0)
    model = Layers()
    optimizer = Quantized(model.parameters())
    if setting:
        mesh, plan = mw.Mesh(**setting[0]), mw.Plan(**setting[1])
        mw.parallelize(model, optimizer, mesh, plan, example=numbers(5), loss_fn=loss_fn)
    if source:
        mw.load(source, model, optimizer)
    for step in steps:
        step_with_made_up_gradients(model, optimizer, step)
    if target:
        mw.save(target, model, optimizer)
    return tensors_of(model), whole_values(optimizer.state_dict()["state"])


def test_state_that_is_not_laid_out_like_its_parameter(tmp_path):
    run_ranks(3, train_quantized, ZERO_3, [1, 2], None, tmp_path)
    run_ranks(3, train_quantized, ({"tp": 3}, {}), [3], tmp_path, tmp_path)
    assert_same(train_quantized(None, [4], tmp_path), train_quantized(None, [1, 2, 3, 4]))


def save_state_of_ones_own(folder):
    model, optimizer = make_layers(ZERO_3)
    optimizer.state[model.late.weight]["own"] = torch.full((2,), world.rank())
    with pytest.raises(mw.MeshwrightError, match="late.weight that differ between the ranks"):
        mw.save(folder, model, optimizer)
    mw.save(folder, model, None)


def test_plain_state_that_differs_between_ranks_is_refused(tmp_path):
    run_ranks(3, save_state_of_ones_own, tmp_path)


def roll_back(folder, setting):
    model, optimizer = make_layers(setting)
    step = mw.TrainStep(model, optimizer, loss_fn)
    step(numbers(5))
    mw.save(folder, model, optimizer, background=True)
    runs = []
    for _ in range(2):
        losses = [step(numbers(index)) for index in (6, 7, 8)]
        runs.append((losses, tensors_of(model)))
        mw.load(folder, model, optimizer)
    assert_same(*runs)


@pytest.mark.parametrize("zero", [0, pytest.param(1, marks=pytest.mark.slow), 3])
def test_a_step_that_has_run_follows_a_load(zero, tmp_path):
    run_ranks(2, roll_back, tmp_path, ({"dp": 2}, {"zero": zero}))


def on_a_part_of_the_world(folder):
    ranks = [0, 2] if world.rank() % 2 == 0 else [3, 1]
    folder /= str(ranks[0])
    torch.manual_seed(ranks[0])
    models = [build("llama", "meta", pad_token_id=None) for _ in range(3)]
    for model, axis in zip(models, ("tp", "pp", "dp")):
        mesh = mw.Mesh(**{axis: 2}, ranks=ranks)
        mw.parallelize(model, None, mesh, mw.Plan(zero=3), example=text(0))
    mw.load(None, models[0])
    mw.save(folder / "saved", models[0], None, background=True)
    mw.load(folder / "saved", models[1])
    mw.export(folder / "exported", models[1])
    mw.load(folder / "exported", models[2])
    return mw.full_state_dict(models[2])


@pytest.mark.slow
def test_two_meshes_in_one_world_keep_to_themselves(tmp_path):
    for seed, state in zip([0, 3, 0, 3], run_ranks(4, on_a_part_of_the_world, tmp_path)):
        torch.manual_seed(seed)
        mw.load(None, model := build("llama", "meta", pad_token_id=None))
        assert_same(state, model.state_dict())


def test_the_loss_scale_comes_back(tmp_path):
    model, optimizer = make_layers(({"dp": 1}, {"precision": "fp16"}))
    parallel_state(model).loss_scale.scale.fill_(32)
    step = mw.TrainStep(model, optimizer, loss_fn)
    step(numbers(0))
    mw.save(tmp_path, model, optimizer)
    other, fresh = make_layers(({"dp": 1}, {"precision": "fp16"}), seed=1)
    mw.load(tmp_path, other, fresh)
    restored = parallel_state(other).loss_scale
    assert (restored.scale, restored.good_steps) == (32, 1)
    assert_same(tensors_of(other), tensors_of(model))
    assert all(parameter.dtype == torch.float32 for parameter in other.parameters())
