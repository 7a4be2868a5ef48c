"""Unmodified models on dp x tp meshes, as static programs, against plain PyTorch."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn

import meshwright as mw
import zoo
from compiling import collectives
from covering import covering
from oracle import (
    CLIP,
    assert_same,
    check_script,
    check_zoo,
    loop_step,
    parallel_run,
    plain_run,
    short_id,
    simulated_run,
    world_of,
)
from ranks import run_ranks

MODELS = ["llama", "qwen2", "gemma2", "gpt2", "bert", "t5", "vit", "resnet", "lora"]
MESHES = [{"dp": 2, "tp": 2}, {"tp": 3}, {"dp": 3, "tp": 2}]


@pytest.mark.parametrize(
    ("name", "axes", "mode"),
    [
        *covering(MODELS, MESHES, ["simulated"], slow=2),
        ("llama", {"tp": 3}, "static"),
        *(pytest.param(name, {"tp": 2}, "static", marks=pytest.mark.slow) for name in MODELS),
    ],
    ids=short_id,
)
def test_matches_plain_pytorch_and_divides_the_weights(name, axes, mode):
    shares = check_zoo(name, axes, mode=mode)
    assert max(shares) <= 1 / axes["tp"] + 0.15


@pytest.mark.parametrize("name", ["phi3", "neox", "qwen3", "mixtral"])
def test_fused_weights_head_norms_and_experts(name):
    assert max(check_zoo(name, {"tp": 2}, mode="simulated", num_hidden_layers=1)) < 0.55


@pytest.mark.parametrize("name", ["llama", pytest.param("resnet", marks=pytest.mark.slow)])
def test_over_gloo(name):
    assert max(check_zoo(name, {"dp": 2, "tp": 2}, shared_memory=False)) < 0.6


HEADS = [(9, 3, 2, "sdpa"), (4, 1, 2, "sdpa"), (12, 2, 3, "sdpa"), (12, 2, 3, "eager")]
HEADS += [(2, 2, 3, "sdpa")]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "ranks", "attention", "padded"), covering(HEADS, [True, False], slow=1)
)
def test_heads_that_do_not_divide(heads, kv_heads, ranks, attention, padded):
    batches = [zoo.batch("llama", seed, padded=padded) for seed in range(2)]
    shares = check_zoo(
        "llama",
        {"tp": ranks},
        mode="simulated",
        batches=batches,
        num_hidden_layers=1,
        hidden_size=36,
        head_dim=4,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        attn_implementation=attention,
    )
    assert max(shares) < 1 / ranks + 0.1


@pytest.mark.parametrize(("name", "mode"), [("llama", "simulated"), ("resnet", "static")])
def test_fewer_rows_than_ranks(name, mode):
    batches = [zoo.batch(name, rows=rows) for rows in (2, 1)]
    assert check_zoo(name, {"dp": 3}, None, mode, batches) == [1, 1, 1]


def classifier():
    torch.manual_seed(0)
    return transformers.LlamaForSequenceClassification(zoo.build("llama").config)


def test_picking_each_rows_last_token_keeps_the_batch_divided():
    batches = [{**zoo.batch("llama"), "labels": torch.tensor([0, 1, 1, 0, 1])}] * 2
    actual, step = simulated_run(classifier(), batches, {"dp": 2}, mw.Plan(microbatches=2))
    assert_same(actual, plain_run(classifier(), batches))
    gathered = [node.made[0].dtype for node in collectives(step.graphs[0], "all_gather")]
    assert torch.float32 not in gathered


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(301, 603), nn.Tanh(), nn.Linear(603, 257), nn.Linear(257, 2))


def squared(model, batch):
    return model(batch).square().mean()


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3, **options)


def run_wide(batches, axes, options):
    model = wide()
    optimizer = adamw(model, **options)
    mw.parallelize(model, optimizer, mw.Mesh(**axes), example=batches[0])
    step = mw.TrainStep(model, optimizer, squared, clip_norm=CLIP)
    # The ordinary loop before and after: the optimizer's state must serve both.
    history = [loop_step(model, optimizer, batches[0], squared)]
    moment = optimizer.state[model[0].weight]["exp_avg"]
    history += [(step(batch).item(), step.grad_norm.item()) for batch in batches[1:-1]]
    assert moment is optimizer.state[model[0].weight]["exp_avg"]
    share = moment.local().numel() / moment.numel()
    history.append(loop_step(model, optimizer, batches[-1], squared))
    return (history, mw.full_state_dict(model)), share


@pytest.mark.parametrize(
    ("axes", "options"),
    covering(
        [{"dp": 2}, {"dp": 2, "tp": 2}, {"dp": 2, "pp": 2}],
        [{}, {"foreach": True}, {"fused": True}],
        slow=2,
    ),
    ids=short_id,
)
def test_data_parallel_ranks_share_the_update(axes, options):
    batches = list(torch.randn(4, 5, 301, generator=torch.Generator().manual_seed(0)))
    expected = plain_run(wide(), batches, adamw, squared)
    results = run_ranks(world_of(axes), run_wide, batches, axes, options)
    for actual, _ in results:
        assert_same(actual, expected)
    assert sum(share for _, share in results) == pytest.approx(1)


def hooks_into_the_update(setting):
    model = wide()
    optimizer, weight = adamw(model), model[0].weight
    train, seen = setting.prepare(model, optimizer, None, squared), []

    def decay(*_):
        weight.data = weight.data * 0.9
        seen.append(weight.detach())

    def clamp(*_):
        seen[-1] = seen[-1].clamp_(max=0.04).clone()
        weight.data = weight.data.clamp(min=-0.04)

    optimizer.register_step_pre_hook(decay)
    optimizer.register_step_post_hook(clamp)
    optimizer.step = partial(optimizer.step, closure=decay)
    batches = torch.randn(3, 5, 301, generator=torch.Generator().manual_seed(0))
    return [train(batch) for batch in batches], seen, weight


def test_hooks_around_a_shared_update_see_whole_weights():
    check_script(hooks_into_the_update, {"dp": 2}, mode="static")


def pooled():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), Transposed(), nn.AdaptiveAvgPool1d(1), nn.Tanh())


class Transposed(nn.Module):
    def forward(self, x):
        return x.transpose(1, 2)


def run_pooled(batches, mode):
    plan = mw.Plan(microbatches=2 if mode == "static" else 1)
    return parallel_run(pooled(), batches, {"dp": 2}, plan, mode, loss_fn=squared)[0]


@pytest.mark.parametrize("mode", ["static", "loop"])
def test_pooling_that_restrides_its_result(mode):
    batches = list(torch.randn(2, 5, 3, 4, generator=torch.Generator().manual_seed(0)))
    for actual in run_ranks(2, run_pooled, batches, mode):
        assert_same(actual, plain_run(pooled(), batches, loss_fn=squared))


def matrices():
    torch.manual_seed(0)
    first, second = nn.Linear(9, 14, bias=False), nn.Linear(14, 7, bias=False)
    return nn.Sequential(first, nn.Tanh(), second).double()


def muon(model):
    return torch.optim.Muon(model.parameters(), lr=0.02)


def run_muon(batches, plan):
    return parallel_run(matrices(), batches, {"dp": 2, "tp": 2}, plan, "static", muon, squared)[0]


@pytest.mark.parametrize("zero", [0, 3])
def test_muon_gets_whole_matrices(zero):
    batches = list(torch.randn(4, 5, 9, generator=torch.Generator().manual_seed(0)).double())
    for actual in run_ranks(4, run_muon, batches, mw.Plan(zero=zero)):
        assert_same(actual, plain_run(matrices(), batches, muon, squared))
