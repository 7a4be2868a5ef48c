"""A large head's logits never exist whole, unless something else reads them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
import zoo
from compiling import compiled
from meshwright.layout.placement import Split
from oracle import assert_same, parallel_run, plain_run, sgd, short_id, simulated_run

CLASSES = 17000


def network(bias=False, frozen=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, CLASSES, bias=bias))
    model[2].requires_grad_(not frozen)
    return model


def batch(share_ignored, rows=600):
    draw = torch.Generator().manual_seed(0)
    target = torch.randint(CLASSES, (rows,), generator=draw)
    is_ignored = torch.rand(rows, generator=draw) < share_ignored
    return torch.randn(rows, 4, generator=draw), target.masked_fill(is_ignored, -100)


def mean(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def weighted_sum(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / (1 + batch[0].abs().sum())


def squared(model, batch):
    return mean(model, batch).square()


def with_z_loss(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits, batch[1]) + logits.logsumexp(1).square().mean()


def with_a_hook(model, batch):
    if (logits := model(batch[0])).requires_grad:
        logits.register_hook(lambda grad: grad * 2)
    return F.cross_entropy(logits, batch[1])


def with_a_rounded_gradient(model, batch):
    if (logits := model(batch[0])).requires_grad:
        logits.register_hook(lambda grad: grad.to(torch.float8_e5m2).float())
    return F.cross_entropy(logits, batch[1])


def smoothed(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1)


def is_chunked(step):
    return "head_loss" in str(step.program)


@pytest.mark.parametrize(
    ("build", "loss_fn", "ignored", "chunks"),
    [
        (network, mean, 0.01, True),
        (partial(network, bias=True), weighted_sum, 0.5, True),
        (partial(network, frozen=True), mean, 0.5, True),
        (network, weighted_sum, 1, True),
        (network, with_a_rounded_gradient, 0.1, False),
        *((network, each, 0.1, False) for each in (squared, with_z_loss, with_a_hook, smoothed)),
    ],
)
def test_one_devices_numbers(build, loss_fn, ignored, chunks):
    batches, model = [batch(ignored)] * 2, build()
    actual, step = parallel_run(model, batches, {"dp": 1}, loss_fn=loss_fn)
    assert_same(actual, plain_run(plain := build(), batches, loss_fn=loss_fn))
    assert is_chunked(step) == chunks
    torch.testing.assert_close(step.evaluate(batches[0]), loss_fn(plain, batches[0]))


def test_bf16_is_rounded_where_autocast_rounds():
    def autocast(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return mean(model, batch)

    plain, model, data = network(), network(), batch(0.01)
    mw.parallelize(model, optimizer := sgd(model), mw.Mesh(dp=1), mw.Plan(precision="bf16"))
    model[2].weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.full()))
    step, seen = mw.TrainStep(model, optimizer, mean), []
    (expected := autocast(plain, data)).backward()
    torch.testing.assert_close(step(data), expected)
    assert is_chunked(step)
    assert (seen[0] - plain[2].weight.grad).norm() < 2**-8 * seen[0].norm()


@pytest.mark.parametrize(
    ("axes", "plan"),
    [
        ({"dp": 2}, mw.Plan(zero=3, microbatches=2)),
        ({"cp": 2}, mw.Plan(recompute="lm_head")),
        ({"pp": 2}, mw.Plan(microbatches=2, schedule="zero-bubble")),
    ],
    ids=short_id,
)
def test_a_tied_head_on_a_mesh(axes, plan):
    model, data = zoo.build("llama", vocab_size=4096), zoo.batch("llama")
    actual, step = simulated_run(model, [data] * 2, axes, plan)
    assert_same(actual, plain_run(zoo.build("llama", vocab_size=4096), [data] * 2))
    made = [value for graph in step.graphs for node in graph.nodes for value in node.made]
    assert all(value.shape[-1:] != (4096,) or value.is_weight for value in made)


@pytest.mark.parametrize(
    ("axes", "plan"),
    [
        pytest.param({"tp": 2}, mw.Plan(), marks=pytest.mark.slow),
        pytest.param({"tp": 3}, mw.Plan(sequence=True), marks=pytest.mark.slow),
        ({"dp": 2, "tp": 2}, mw.Plan(zero=3)),
    ],
    ids=short_id,
)
def test_a_tensor_axis_deals_out_many_rows_and_cuts_the_vocabulary_for_few(axes, plan):
    sizes = {"vocab_size": CLASSES, "num_hidden_layers": 1}
    model, data = zoo.build("llama", **sizes), zoo.batch("llama", rows=41, length=61)
    actual, step = simulated_run(zoo.build("llama", **sizes), [data], axes, plan)
    (head,) = [node for node in step.graphs[0].nodes if node.name == "head_loss"]
    assert all(isinstance(head.operands[0].placed.on(axis), Split) for axis in axes)
    few = compiled(model, zoo.batch("llama"), axes, plan)
    assert "head_loss" not in {node.name for node in few.nodes}
    assert_same(actual, plain_run(model, [data]))
