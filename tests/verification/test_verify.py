"""`verify` passes what is right, and names the module behind a planted wrong rule."""

import random
import subprocess
import sys

import pytest
import torch
from torch import nn

import meshwright as mw
import zoo
from ranks import run_ranks

slow = pytest.mark.slow
ONE_LAYER = {"num_hidden_layers": 1}


def _verified(name, axes, plan, changes):
    model = zoo.build(name, **changes)
    before, seed = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    report = mw.verify(model, zoo.batch(name), mw.Mesh(**axes), plan)
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(seed, torch.get_rng_state())
    assert len(report.rows) == 1 + sum(p.requires_grad for p in model.parameters())
    assert report.ok and report.first_divergence is None, report
    return report.is_static, report.is_random, str(report)


@pytest.mark.parametrize(
    ("name", "axes", "plan", "changes", "kind"),
    [
        ("bert", {"tp": 2}, None, ONE_LAYER, (True, False)),
        ("gpt2", {"pp": 2}, mw.Plan(microbatches=2), {"attn_pdrop": 0.3}, (True, True)),
        pytest.param("resnet", {"dp": 2}, mw.Plan(zero=3), {}, (True, False), marks=slow),
        pytest.param(
            "whisper",
            {"tp": 2},
            None,
            {"encoder_layers": 1, "decoder_layers": 2},
            (True, True),
            marks=slow,
        ),
        ("llama", {"tp": 2}, mw.Plan(precision="fp16"), ONE_LAYER, (True, False)),
        pytest.param("gpt2", {"tp": 2}, mw.Plan(precision="bf16"), {}, (True, False), marks=slow),
    ],
)
def test_a_right_step_passes_and_leaves_the_model_alone(name, axes, plan, changes, kind):
    first, second = run_ranks(2, _verified, name, axes, plan, changes)
    assert first == second and first[:2] == kind and "OK: the loss and" in first[2]


@torch.library.custom_op("verify_test::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(0)


running_sum.register_fake(torch.empty_like)


class Summing(torch.autograd.Function):
    """Calls the op in forward or in backward."""

    @staticmethod
    def forward(ctx, x, when):
        ctx.when = when
        return running_sum(x) if when == "forward" else x.clone()

    @staticmethod
    def backward(ctx, grad):
        return running_sum(grad) if ctx.when == "backward" else grad, None


class RunningSum(nn.Module):
    def __init__(self, when):
        super().__init__()
        self.when = when

    def forward(self, x):
        return Summing.apply(x, self.when)


def _with_rule(rule, when):
    mw.register_rule(running_sum, rule)
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(4, 4), RunningSum(when), nn.Linear(4, 4))
    model = nn.Sequential(nn.Linear(3, 4), inner, nn.Linear(4, 2))
    loss_fn = lambda model, x: model(x).square().mean()
    report = mw.verify(model, torch.randn(5, 3), mw.Mesh(dp=2), loss_fn=loss_fn)
    wrong = [row.name for row in report.rows if not row.ok]
    return report.ok, report.first_divergence, report.symptom, wrong, str(report)


RIGHT, WRONG = "_ k -> _ k", "n k -> n k"


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_the_right_rule_passes(when):
    assert run_ranks(2, _with_rule, RIGHT, when)[1][:4] == (True, None, None, [])


def test_a_wrong_forward_rule_is_traced_to_its_module():
    for ok, module, symptom, wrong, text in run_ranks(2, _with_rule, WRONG, "forward"):
        assert (ok, module, symptom) == (False, "1.1", "output") and "loss" in wrong
        assert "The first module that diverges is 1.1" in text


def test_a_wrong_backward_rule_is_traced_to_its_module():
    for ok, module, symptom, wrong, _ in run_ranks(2, _with_rule, WRONG, "backward"):
        assert (ok, module, symptom) == (False, "1.1", "input's gradient")
        assert wrong == ["0.weight", "0.bias", "1.0.weight", "1.0.bias"]


def test_draws_from_pythons_generator_are_the_same_in_both_steps():
    loss_fn, state = lambda model, x: model(x).sum() * random.random(), random.getstate()
    report = mw.verify(nn.Linear(2, 1), torch.ones(3, 2), mw.Mesh(dp=1), loss_fn=loss_fn)
    assert report.ok and report.is_static and random.getstate() == state


def test_inexact_microbatches_are_reported():
    plan = mw.Plan(microbatches=2, exact=False)
    report = mw.verify(zoo.build("resnet"), zoo.batch("resnet"), mw.Mesh(dp=1), plan)
    assert not report.ok and report.first_divergence is not None


def test_a_model_that_cannot_be_compared_is_refused():
    model, _ = mw.parallelize(nn.Linear(2, 1), None, mw.Mesh(dp=1))
    with pytest.raises(mw.MeshwrightError, match="before parallelize"):
        mw.verify(model, torch.ones(1, 2), mw.Mesh(dp=1))
    with pytest.raises(mw.MeshwrightError, match="weight is on the meta device"):
        mw.verify(nn.Linear(2, 1, device="meta"), torch.ones(1, 2), mw.Mesh(dp=1))


@slow
def test_the_command_starts_its_ranks_and_prints_one_table(tmp_path):
    zoo.build("llama", attention_dropout=0.1).save_pretrained(tmp_path)
    command = [sys.executable, "-m", "meshwright", "verify", tmp_path, "--mesh", "tp=2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("model.layers.1.mlp.down_proj.weight") == 1
    assert "OK: the loss and 20 gradients agree" in done.stdout


def test_the_command_in_one_process(tmp_path, capsys):
    from meshwright.cli.main import main

    zoo.build("llama").save_pretrained(tmp_path)
    assert main(["verify", str(tmp_path), "--microbatches", "2"]) == 0
    assert "OK: the loss and 20 gradients agree" in capsys.readouterr().out
    assert main(["verify", str(tmp_path), "--seq-len", "99"]) == 1
    assert "more than the model's 32 positions" in capsys.readouterr().err
