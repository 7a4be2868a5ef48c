"""Training on GPUs. Each test skips unless there is a device for each of its ranks."""

import pytest
import torch

import meshwright as mw
import zoo
from oracle import assert_same, parallel_run, plain_run, sgd, short_id, world_of
from ranks import run_ranks


def need_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} CUDA devices")


def train_on_gpus(batches, axes, plan, mode):
    (history, weights), _ = parallel_run(
        zoo.build("llama"), batches, {**axes, "device": "cuda"}, plan, mode
    )
    return history, {name: weight.cpu() for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("axes", "plan", "mode"),
    [
        ({"dp": 1}, mw.Plan(microbatches=2), "static"),
        ({"dp": 1}, mw.Plan(), "compile"),
        ({"dp": 1}, mw.Plan(), "eager"),
        ({"dp": 2}, mw.Plan(zero=3), "static"),
        ({"tp": 2}, mw.Plan(sequence=True), "static"),
        ({"pp": 2}, mw.Plan(microbatches=3), "static"),
    ],
    ids=short_id,
)
def test_gpus_give_the_numbers_of_one_cpu(axes, plan, mode):
    need_gpus(world_of(axes))
    batches = [zoo.batch("llama", seed) for seed in range(3)]
    expected = plain_run(zoo.build("llama"), batches)
    for actual in run_ranks(world_of(axes), train_on_gpus, batches, axes, plan, mode):
        assert_same(actual, expected)


def losses_on_gpus(name, axes, plan, mode="static", **changes):
    batches = [zoo.batch(name, seed) for seed in range(3)]
    axes = {**axes, "device": "cuda"}
    return parallel_run(zoo.build(name, **changes), batches, axes, plan, mode)[0][0]


@pytest.mark.parametrize("mode", ["static", "eager"])
@pytest.mark.parametrize(
    ("name", "axes", "zero"),
    [("mixtral", {"dp": 1}, 0), ("llama", {"tp": 2}, 0), ("llama", {"dp": 2}, 3)],
)
def test_gpus_in_bf16_stay_near_fp32(name, axes, zero, mode):
    need_gpus(world_of(axes))
    changes = {"intermediate_size": 48}
    expected, _ = plain_run(
        zoo.build(name, **changes), [zoo.batch(name, seed) for seed in range(3)]
    )
    plan = mw.Plan(precision="bf16", zero=zero)
    for found in run_ranks(world_of(axes), losses_on_gpus, name, axes, plan, mode, **changes):
        torch.testing.assert_close(found, expected, rtol=3e-2, atol=0)


@pytest.mark.parametrize("mode", ["static", "eager"])
def test_native_dropout_on_a_gpu_repeats_under_recomputation(mode):
    need_gpus(1)
    rates = {"attn_pdrop": 0.3, "resid_pdrop": 0.3}
    plans = [mw.Plan(random="native", recompute=again) for again in ([], ["transformer.h.*"])]
    found = [run_ranks(1, losses_on_gpus, "gpt2", {"dp": 1}, p, mode, **rates) for p in plans]
    torch.testing.assert_close(*found, rtol=1e-4, atol=0)


def dropped(device):
    torch.manual_seed(0)
    ones = mw.shard(torch.ones(3, 5, 43), mw.Mesh(dp=1, device=device), [mw.Replicate()])
    return torch.native_dropout(ones, 0.3, True)[0].full().cpu()


def test_a_gpu_draws_the_masks_of_a_cpu():
    need_gpus(1)
    torch.testing.assert_close(*(run_ranks(1, dropped, device) for device in ("cuda", "cpu")))


def warm_step_without_waiting():
    model = zoo.build("llama")
    batch = {name: tensor.cuda() for name, tensor in zoo.batch("llama", padded=False).items()}
    mw.parallelize(model, optimizer := sgd(model), mw.Mesh(dp=1, device="cuda"))
    step = mw.TrainStep(model, optimizer, clip_norm=1.0)
    first = step(batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return first.item(), second.item()


def test_a_warm_step_never_waits_for_the_gpu():
    need_gpus(1)
    ((first, second),) = run_ranks(1, warm_step_without_waiting)
    assert second < first
