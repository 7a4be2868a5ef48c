"""In an ordinary loop, each rank runs the experts on its share of the tokens."""

import random

import numpy
import pytest
import torch

import meshwright as mw
import zoo
from arithmetic import Arithmetic
from oracle import short_id, world_of
from ranks import run_ranks
from tensor.tensor_support import collectives

WIDTH = 200
"""So wide that the experts are nearly all of the arithmetic."""


def gradients(implementation, axes=None, plan=None):
    model, batch = zoo.build("mixtral", intermediate_size=WIDTH), zoo.batch("mixtral", rows=8)
    model.set_experts_implementation(implementation)
    if axes:
        random.seed(0), numpy.random.seed(0)  # or a new world's first pass would send their states
        mw.parallelize(model, None, mw.Mesh(**axes), plan, example=batch)
    with Arithmetic() as counted, collectives() as calls:
        model(**batch).loss.backward()
    full = lambda grad: grad.full() if axes else grad
    return {name: full(p.grad) for name, p in model.named_parameters()}, counted.flops, calls


@pytest.mark.parametrize(
    ("implementation", "axes", "zero"),
    [
        ("grouped_mm", {"dp": 2}, 0),
        pytest.param("grouped_mm", {"dp": 2, "ep": 2}, 3, marks=pytest.mark.slow),
        pytest.param("eager", {"dp": 2}, 0, marks=pytest.mark.slow),
        ("grouped_mm", {"ep": 3}, 0),
        pytest.param("grouped_mm", {"dp": 2, "tp": 2}, 2, marks=pytest.mark.slow),
        pytest.param("grouped_mm", {"dp": 2, "cp": 2}, 0, marks=pytest.mark.slow),
        pytest.param("grouped_mm", {"pp": 2, "ep": 2}, 0, marks=pytest.mark.slow),
        pytest.param("eager", {"dp": 2, "ep": 2}, 3, marks=pytest.mark.slow),
    ],
    ids=short_id,
)
def test_experts_run_on_a_share_of_the_tokens(implementation, axes, zero):
    expected, total, _ = gradients(implementation)
    ranks = run_ranks(world_of(axes), gradients, implementation, axes, mw.Plan(zero=zero))
    assert sum(flops for _, flops, _ in ranks) < 1.1 * total
    for grads, _, calls in ranks:
        torch.testing.assert_close(grads, expected, rtol=1e-4, atol=1e-5)
        if axes == {"dp": 2}:  # 56 tokens of 32 features stay where they are
            assert max(size for name, size in calls if name != "all_reduce") < 56 * 16
