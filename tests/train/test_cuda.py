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


def warm_step_without_waiting():
    model = zoo.build("llama")
    batch = {name: tensor.cuda() for name, tensor in zoo.batch("llama").items()}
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
