"""Predictions against real memory, against arithmetic done by hand, and against each other."""

import random

import pytest
import torch
import torch.utils.checkpoint
import transformers
from planner_support import FREE, VOCABULARY, Network, empty, measured_peak, predictor, tokens

import meshwright as mw
from meshwright.autoplan.auto import space_of
from meshwright.autoplan.cost.meter import Counting
from meshwright.autoplan.cost.update import UpdateCost
from meshwright.autoplan.search.choices import Choice
from meshwright.autoplan.search.predictor import Predictor
from ranks import run_ranks


@pytest.mark.parametrize(
    "choice",
    [
        Choice(dp=2),
        Choice(dp=2, zero=3, microbatches=2, recompute=("layers.*",)),
        Choice(tp=2, sequence=True),
        Choice(pp=2, microbatches=4, schedule="zero-bubble-v"),
    ],
    ids=str,
)
def test_predicted_memory_is_that_of_a_real_step(choice):
    size, batch = (160, 4, True), tokens(7, 65)
    model = predictor(empty(*size), batch)
    peaks = run_ranks(2, measured_peak, size, batch, choice.mesh, model.plan(choice))
    assert model.predict(choice).peak == pytest.approx(max(peaks), rel=0.05)


def test_the_rank_with_the_larger_piece_sets_the_time():
    model = predictor(empty(64, 5), tokens(7, 33), 3, **FREE)

    def seconds(rows, inner, vocabulary):
        return 6 * rows * 33 * 64 * (5 * 2 * inner + vocabulary) / 1e9

    assert model.predict(Choice()).seconds == pytest.approx(seconds(7, 193, VOCABULARY))
    assert model.predict(Choice(dp=3)).seconds == pytest.approx(seconds(3, 193, VOCABULARY))
    assert model.predict(Choice(tp=2)).seconds == pytest.approx(seconds(7, 97, 151))


def test_traffic_is_that_of_a_ring_and_overlap_hides_it():
    network, batch = empty(1024, 8), tokens(64, 512)
    hidden, exposed = (
        predictor(network, batch, 4, "a100", overlap=overlap).replayed(Choice(dp=4))
        for overlap in (True, False)
    )
    weights = sum(parameter.nbytes for parameter in network.parameters())
    assert hidden.traffic == pytest.approx(2 * weights * 3 / 4, rel=1e-3)
    sent = exposed.most_traffic.traffic["all_reduce[dp]"].seconds
    assert exposed.breakdown()["communicating"] == pytest.approx(sent)
    assert hidden.breakdown()["communicating"] < sent / 3


def test_the_bubble_of_even_stages_is_the_textbook_one():
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(64)))
    cluster = mw.Cluster.preset("cpu", 4, **FREE)
    model = Predictor(layers, torch.ones(6000, 8), cluster, lambda m, x: m(x).sum())
    choice = Choice(pp=4, microbatches=6)
    for prediction in (model.scaled(choice), model.replayed(choice)):
        assert prediction.breakdown()["idle"] / prediction.seconds == pytest.approx(3 / 9, abs=0.01)


@pytest.mark.slow
def test_a_few_layers_predict_what_all_of_them_do():
    model = predictor(empty(4096, 9, True), tokens(24, 4096), 12, "h100")
    assert len(model.short.graph.nodes) < len(model.full.graph.nodes) / 2
    space, draw = space_of(model, {"offload": ()}), random.Random(0)
    choices = [c for c in space.quick(12) if c.microbatches <= 6]
    sample = draw.sample(choices, 5)
    sample += draw.sample([lean for choice in choices for lean in space.leaner(choice)], 4)
    for choice in sample:
        scaled, replayed, bound = model.scaled(choice), model.replayed(choice), model.bound(choice)
        assert scaled.seconds == pytest.approx(replayed.seconds, rel=0.05), choice
        assert scaled.peak == pytest.approx(replayed.peak, rel=0.1), choice
        assert bound.seconds <= 1.02 * replayed.seconds and bound.memory <= replayed.peak, choice


@pytest.mark.slow
@pytest.mark.parametrize("offload", ["optimizer", "weights", "activations"])
def test_a_few_layers_predict_offload(offload):
    model = predictor(empty(4096, 12), tokens(8, 4096), 2, "h100")
    choice = Choice(dp=2, zero=3, microbatches=2, offload=(offload,))
    scaled, replayed, bound = model.scaled(choice), model.replayed(choice), model.bound(choice)
    assert scaled.seconds == pytest.approx(replayed.seconds, rel=0.15)
    assert scaled.peak == pytest.approx(replayed.peak, rel=0.15)
    assert bound.seconds <= replayed.seconds and bound.memory <= replayed.peak
    assert replayed.peak < model.replayed(Choice(dp=2, zero=3, microbatches=2)).peak


@pytest.mark.slow
def test_a_few_layers_predict_the_peak_where_offloaded_activations_set_it():
    sizes = {"hidden_size": 2048, "intermediate_size": 7168, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(num_hidden_layers=6, **sizes)
    batch = dict.fromkeys(["input_ids", "labels"], tokens(4, 16384)) | {"use_cache": False}
    cluster = mw.Cluster.preset("h100", 2)
    model = Predictor(
        empty(config, kind=transformers.LlamaForCausalLM), batch, cluster, precision="bf16"
    )
    for choice in (
        Choice(dp=2, zero=3, offload=("optimizer", "weights", "activations")),
        Choice(pp=2, microbatches=4, schedule="zero-bubble", offload=("activations",)),
    ):
        assert model.scaled(choice).peak == pytest.approx(model.replayed(choice).peak, rel=0.1)


def test_a_few_chunks_of_the_head_cost_what_all_of_them_do(monkeypatch):
    def predicted():
        model = empty(kind=lambda: torch.nn.Linear(8, 16384))
        cluster = mw.Cluster.preset("cpu", 1)
        return Predictor(model, torch.empty(7 * 256 + 5, 8), cluster, loss).predict(Choice())

    def loss(model, x):
        return torch.nn.functional.cross_entropy(model(x), x[:, 0].long())

    def all_passes(counting, loop):
        lengths.append(len(loop))
        return loop

    few, lengths = predicted(), []
    monkeypatch.setattr(Counting, "few_passes", all_passes)
    every = predicted()
    assert lengths == [8] and (few.seconds, few.peak) == (every.seconds, every.peak)


@pytest.mark.slow
def test_buckets_that_span_many_small_layers_are_counted():
    model = predictor(empty(128, 24), tokens(16, 9))
    choice = Choice(dp=2, zero=3, microbatches=8, recompute=("layers.*",))
    replayed = model.replayed(choice).peak
    assert model.scaled(choice).peak < 0.9 * replayed
    assert model.predict(choice).peak == replayed


@pytest.mark.parametrize(
    ("kind", "options", "state"),
    [
        (torch.optim.SGD, {}, 0),
        (torch.optim.SGD, {"momentum": 0.9}, 1),
        (torch.optim.AdamW, {"fused": True}, 2),
        (torch.optim.Adam, {"amsgrad": True}, 3),
    ],
)
def test_the_optimizer_is_asked_for_its_state_and_left_alone(kind, options, state):
    optimizer = kind(Network(8, 1).parameters(), lr=0.1, **options)
    assert UpdateCost.of(optimizer, mw.Cluster.preset("cpu", 1)).state == state
    assert not optimizer.state


@pytest.mark.slow
def test_all_ranks_calibrate_to_the_same_cluster():
    first, second = run_ranks(2, mw.Cluster.calibrate, 6)
    assert first == second and first.devices == 6
    assert first.flops != mw.Cluster.preset("cpu", 6).flops and 1e8 < first.flops < 1e13
    assert 1e7 < first.host_bandwidth["all_gather"] < 1e12


def test_attention_with_narrow_values_is_planned_fused_for_gpus_even_when_recomputed():
    def attend(heads):
        return torch.nn.functional.scaled_dot_product_attention(heads, heads, heads[..., :8])

    def loss(model, x):
        return torch.utils.checkpoint.checkpoint(attend, model(x), use_reentrant=False).sum()

    length, cluster = 4096, mw.Cluster.preset("h100", 1)
    planner = Predictor(torch.nn.Linear(16, 16), torch.empty(1, 1, length, 16), cluster, loss)
    assert planner.predict(Choice()).peak < length**2
