"""Peaks of torch's CUDA allocator, for the shape of Llama 3.1 8B."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from gpu_jobs import Job, _measure, build_model, make_batch, most, run_logged

from meshwright.autoplan.cluster import local_cluster
from meshwright.autoplan.search.choices import Choice
from meshwright.autoplan.search.predictor import Predictor
from meshwright.compiler.codegen.lower import Lowering

CONFIG = json.loads(
    (Path(__file__).parents[2] / "benchmarks/configs/llama-3.1-8b.json").read_text()
)
CONFIG.pop("model_type")
LAYERS = pytest.mark.parametrize("layers", [2, pytest.param(32, marks=pytest.mark.slow)])
ZERO_3, PP_TP = Choice(dp=4, zero=3), Choice(pp=2, tp=2, microbatches=4, sequence=True)


def job_for(choice, layers):
    config = CONFIG | {"num_hidden_layers": layers}
    return Job(mesh=choice.mesh.axes, config=config, rows=4, length=2048, optimizer={"fused": True})


def predict(choice, job):
    model, cluster = build_model(replace(job, built_on="meta")), local_cluster(4)
    optimizer = torch.optim.AdamW([torch.zeros(1)], **job.optimizer)
    predictor = Predictor(model, make_batch(job), cluster, None, optimizer, "bf16")
    return predictor.predict(choice).peak, vars(predictor.plan(choice))


@LAYERS
@pytest.mark.parametrize("choice", [ZERO_3, pytest.param(PP_TP, marks=pytest.mark.slow)], ids=str)
def test_the_planner_predicts_the_peak(choice, layers):
    job = job_for(choice, layers)
    predicted, job.plan = run_logged(1, predict, choice, job)[0].result
    print(f"predicted {predicted / 2**30:.2f} GiB, took {most(job, 'peak') / 2**30:.2f}")
    assert predicted == pytest.approx(most(job, "peak"), rel=0.1)


@LAYERS
def test_zero_3_takes_no_more_than_fsdp2(layers):
    job = replace(job_for(ZERO_3, layers), plan=vars(ZERO_3.plan("bf16")))
    ours, theirs = most(job, "peak"), most(replace(job, mode="fsdp2"), "peak")
    print(f"took {ours / 2**30:.2f} GiB, and FSDP2 {theirs / 2**30:.2f}")
    assert ours <= theirs


def peak_without_persistent_buckets(job):
    with mock.patch.object(Lowering, "_persist_below_peak"):
        return _measure(job)


@pytest.mark.parametrize(
    ("length", "plan"), [(16, {}), (256, {"precision": None, "microbatches": 2})], ids=str
)
def test_persistent_buckets_do_not_raise_the_peak(length, plan):
    job = Job(mesh={"dp": 2}, plan=plan, length=length, optimizer={"fused": True})
    kept = most(job, "peak")
    freed = max(rank.result for rank in run_logged(2, peak_without_persistent_buckets, job))
    print(f"took {kept / 2**20:.0f} MiB, and {freed / 2**20:.0f} without")
    assert kept <= 1.01 * freed
