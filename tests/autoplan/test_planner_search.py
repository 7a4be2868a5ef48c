"""What the search returns: the best there is, inside the limit, and numerically right."""

import gc
import random
import re
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from planner_support import Block, Network, empty, measured_peak, predictor, tokens
from torch import nn

import meshwright as mw
import zoo
from covering import covering
from meshwright.autoplan.auto import space_of
from meshwright.autoplan.search.choices import Choice
from meshwright.autoplan.search.layers import layer_lists
from meshwright.autoplan.search.predictor import Predictor
from meshwright.autoplan.search.search import Search
from meshwright.errors import InexactError
from ranks import run_ranks


def every_choice(space, devices):
    found = list(space.quick(devices))
    known = set(found)
    for choice in found:
        found += (fresh := [lean for lean in space.leaner(choice) if lean not in known])
        known.update(fresh)
    return found


def small_space(model):
    """One device has few meshes, and so all ways of saving memory can be tried."""
    space = space_of(model)
    if model.cluster.devices == 1:
        return space
    return replace(space, recomputes=[(), space.recomputes[-1]], offloads=())


@pytest.fixture(scope="module", params=[2, pytest.param(1, marks=pytest.mark.slow)])
def searched_whole(request):
    arguments = empty(512, 2), tokens(4, 512), request.param, "a100"
    model = predictor(*arguments)
    choices = every_choice(small_space(model), request.param)
    return arguments, [model.predict(choice) for choice in choices]


@pytest.mark.slow
def test_pruning_keeps_the_best_plan_under_any_limit(searched_whole):
    arguments, everything = searched_whole
    peaks = sorted(prediction.peak for prediction in everything)
    for limit in (peaks[0], peaks[len(peaks) // 4], peaks[-1]):
        model = predictor(*arguments, memory=limit)
        findings = Search(model, small_space(model)).run()
        found = findings.predictions[findings.ranking()[0]]
        assert found.peak <= limit
        best = min(p.seconds for p in everything if p.peak <= limit)
        assert found.seconds <= 1.02 * best and findings.gap <= 0.02
    assert len(findings.predictions) < len(everything) / 2


def test_a_search_that_is_cut_short_states_a_gap_that_holds(searched_whole, monkeypatch):
    arguments, everything = searched_whole
    limit = sorted(prediction.peak for prediction in everything)[len(everything) // 2]
    monkeypatch.setattr("meshwright.autoplan.search.search._EFFORT", 1)
    model = predictor(*arguments, memory=limit)
    findings = Search(model, small_space(model)).run()
    best = min(p.seconds for p in everything if p.peak <= limit)
    found = findings.predictions[findings.ranking()[0]].seconds
    assert findings.gap > 0 and found <= 1.001 * (1 + findings.gap) * best


def test_a_choice_that_cannot_fit_is_not_put_off_since_its_leaner_ones_may_win():
    model, choice = predictor(empty(512, 2), tokens(4, 512), memory=1 << 20), Choice(dp=2, zero=1)
    search = Search(model, space_of(model))
    search._offer(choice)
    bound = search.findings.bounds[choice]
    assert bound.memory > 1 << 20 and search._likely_seconds(choice) == bound.seconds
    assert gc.isenabled()


def test_the_chosen_plan_stays_inside_a_limit_that_plain_dp_exceeds():
    size, batch = (96, 3), tokens(7, 65)
    plain = max(run_ranks(2, measured_peak, size, batch, mw.Mesh(dp=2), mw.Plan()))
    mesh, plan = mw.auto_plan(empty(*size), batch, 2, memory=int(0.55 * plain))
    assert max(run_ranks(2, measured_peak, size, batch, mesh, plan)) <= 0.55 * plain


@pytest.mark.slow
def test_if_nothing_fits_it_says_by_how_much_and_what_would():
    model, batch, limit = empty(512, 2), tokens(2, 8), 20 << 20
    with pytest.raises(mw.MeshwrightError, match=r"1 device of 20 MiB.* MiB too much") as caught:
        mw.auto_plan(model, batch, 1, memory=limit)
    fewest = int(re.search(r"fit are (\d+)", str(caught.value))[1])
    mesh, _ = mw.auto_plan(model, batch, fewest, memory=limit)
    assert torch.Size(mesh.axes.values()).numel() == fewest
    with pytest.raises(mw.MeshwrightError, match="too much"):
        mw.auto_plan(model, batch, fewest - 1, memory=limit)


@pytest.mark.slow
def test_the_shape_of_the_work_decides_the_axis():
    def axes(width, rows, length, devices, **changes):
        cluster = mw.Cluster.preset("h100", devices, **changes)
        return mw.auto_plan(empty(width, 4), tokens(rows, length), cluster)[0].axes

    assert axes(256, 61, 2048, 61) == {"dp": 61}
    assert axes(8192, 1, 2048, 3) == {"tp": 3}
    assert axes(8192, 16, 64, 2, per_host=1, network_bandwidth=1e9) == {"pp": 2}


def test_planning_leaves_the_model_and_the_random_state_alone():
    model = Network(16, 6)
    names, state = list(model.state_dict()), torch.get_rng_state()
    assert mw.auto_plan(model, tokens(1), 1) == (mw.Mesh(dp=1), mw.Plan())
    assert list(model.state_dict()) == names and torch.equal(state, torch.get_rng_state())
    assert type(model.layers[5].up.weight) is nn.Parameter


class Indexing(Network):
    def features(self, x):
        return self.layers[5](super().features(x))


def test_a_model_that_needs_all_its_layers_is_planned_whole():
    model = predictor(empty(16, 6, kind=Indexing), tokens())
    assert model.short is model.full and len(model.full.model.layers) == 6


@pytest.mark.parametrize(
    ("kinds", "representatives"),
    [("aa", "01"), ("aaaaaa", "011112"), ("aabbbbb", "0122223"), ("abababab", "01212123")],
)
def test_each_kind_of_layer_stands_for_its_like(kinds, representatives):
    (layers,) = layer_lists(nn.ModuleList(Block(4 if kind == "a" else 5) for kind in kinds))
    assert "".join(map(str, layers.representatives)) == representatives
    assert layers.kept == int(representatives[-1]) + 1


def test_a_model_that_mixes_rows_gets_no_microbatches():
    layers = (nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Tanh()) for _ in range(4))
    model, batch, loss = nn.Sequential(*layers), torch.ones(4096, 64), lambda m, x: m(x).sum()
    _, plan = mw.auto_plan(model, batch, 1, memory=8 << 20, loss_fn=loss)
    assert plan == mw.Plan(recompute=["*"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"devices": 0}, "devices must be"),
        ({"devices": "h100"}, "devices must be"),
        ({"memory": "80GB"}, "memory must be"),
        ({"example": {}}, "no tensor"),
        ({"optimizer": "adam"}, "torch optimizer"),
        ({"precision": "int8"}, "precision must be"),
        ({"loss_fn": lambda model, batch: model.embed(batch)}, "scalar"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(mw.MeshwrightError, match=message):
        mw.auto_plan(**{"model": empty(8, 1), "example": tokens(), "devices": 2, **changes})


def _verified(name, changes, mesh, plan):
    report = mw.verify(zoo.build(name, **changes), zoo.batch(name), mesh, plan)
    return report.ok, str(report)


def is_refused(model, choice):
    """The search drops microbatches for a model that mixes rows."""
    try:
        model.predict(choice)
    except InexactError:
        return True
    return False


def check_sample(name, devices, count, **changes):
    """One choice for each of `count` meshes, among all that the search could return."""
    model = predictor(zoo.build(name, **changes), zoo.batch(name), devices)
    draw, space = random.Random(f"{name}{devices}"), space_of(model)
    choices = [*every_choice(space, devices), *space.leanest(devices)]
    for mesh in draw.sample(list(space.meshes(devices)), count):
        on_mesh = [c for c in choices if Choice(c.dp, c.pp, c.tp) == mesh]
        while is_refused(model, choice := draw.choice(on_mesh)):
            on_mesh.remove(choice)
        for ok, report in run_ranks(
            devices, _verified, name, changes, choice.mesh, model.plan(choice)
        ):
            assert ok, f"{choice}\n{report}"


@pytest.mark.slow
def test_a_sample_of_the_plans_passes_verify():
    check_sample("llama", 2, 2, num_hidden_layers=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices", "count"),
    covering(["llama", "gpt2", "gemma2", "mixtral", "bert", "t5", "vit", "lora"], [(4, 3), (3, 2)]),
)
def test_a_wider_sample_of_the_plans_passes_verify(name, devices, count):
    check_sample(name, devices, count, num_hidden_layers=4)


@pytest.mark.slow
def test_a_mixtures_experts_are_dealt_out_and_their_tokens_are_counted():
    with torch.device("meta"):
        model = zoo.build("mixtral", num_hidden_layers=1, intermediate_size=8192)
    planner = predictor(model, zoo.batch("mixtral", rows=4, padded=False), 2, "a100")
    findings = Search(planner, space_of(planner)).run(meshes=4)
    best = {choice.describe()[0]: findings.predictions[choice] for choice in findings.ranking()}
    assert best["ep=2"].seconds < best["dp=2"].seconds
    # 14 tokens of 32 floats go to 2 experts each. Half leave the rank, in each of 4 journeys.
    assert best["ep=2"].ranks[0].traffic["all_to_all[ep]"][:2] == (4, 4 * 14 * 32 * 4)
    assert all(findings.bounds[c].seconds <= p.seconds for c, p in findings.predictions.items())


def test_a_mixtures_graph_does_not_grow_with_the_global_batch():
    with torch.device("meta"):
        model = zoo.build("mixtral", num_hidden_layers=1)
        batches = [torch.empty(samples, 32, dtype=torch.long) for samples in (4, 1 << 17)]
    small, large = (predictor(model, {"input_ids": ids, "labels": ids}) for ids in batches)
    assert len(large.full.graph.nodes) == len(small.full.graph.nodes)


def test_each_step_of_recomputation_adds_ops_and_saves_memory():
    # So large that arithmetic sets the time, and not the count of kernels, which merging lowers.
    with torch.device("meta"):
        model = zoo.build("llama", num_hidden_layers=12, hidden_size=1536, intermediate_size=5376)
    ids = tokens(4, 4096) % 50
    planner = Predictor(model, {"input_ids": ids, "labels": ids}, mw.Cluster.preset("h100", 1))
    steps = space_of(planner).recomputes
    assert steps[2] == ("model.layers.*:cheap", "model.layers.*.mlp.gate_proj:matmul")
    predictions = [planner.scaled(Choice(recompute=patterns)) for patterns in steps]
    for less, more in pairwise(predictions):
        assert less.peak > more.peak and less.seconds < more.seconds


def test_offload_is_chosen_only_where_it_is_needed_and_the_host_has_room():
    model, batch = empty(2048, 4), tokens(1, 64)
    weights = sum(parameter.nbytes for parameter in model.parameters())

    def chosen(share, **changes):
        cluster = mw.Cluster.preset("rtx4090", 1, memory=int(share * weights), **changes)
        return mw.auto_plan(model, batch, cluster)[1]

    assert chosen(6) == mw.Plan()
    assert chosen(3.5) == mw.Plan(offload="optimizer")
    assert chosen(2.3).offload == ("optimizer", "weights")
    with pytest.raises(mw.MeshwrightError, match="no plan fits"):
        chosen(3.5, host_memory=weights)


@pytest.mark.slow
def test_it_says_when_4_bits_would_fit_and_does_not_choose_them():
    model, batch = empty(512, 4), tokens(1, 8)
    weights = sum(parameter.nbytes for parameter in model.layers.parameters())
    model.requires_grad_(False).layers[0].norm.requires_grad_()
    for share, would_fit in ((0.9, True), (0.05, False)):
        with pytest.raises(mw.MeshwrightError, match="no plan fits") as caught:
            mw.auto_plan(model, batch, 1, memory=int(share * weights))
        assert ('would fit with quantize="nf4"' in str(caught.value)) == would_fit
    _, plan = mw.auto_plan(model, batch, 1, memory=int(0.9 * weights), quantize="nf4")
    assert plan.quantize == "nf4"
