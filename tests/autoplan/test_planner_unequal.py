"""Devices of different speed and memory: the shares that the planner sets, and what they cost."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from planner_support import FREE, VOCABULARY, empty, measured_peak, predictor, tokens

import meshwright as mw
from meshwright.autoplan.auto import find_plan
from meshwright.autoplan.report.explain import explanation
from meshwright.autoplan.report.page import html_report
from meshwright.autoplan.search.choices import Choice
from meshwright.autoplan.search.unequal import shares_of
from meshwright.autoplan.speeds import steady_speeds
from meshwright.cli.stragglers import StragglerWatch
from meshwright.comm import world
from ranks import run_ranks

STORED = Path(__file__).with_name("cluster-2.json")


@pytest.mark.parametrize(
    ("speeds", "shares"),
    [
        ([], {}),
        ([2, 2, 1, 1], {"dp": (1, 0.5)}),
        ([2, 1, 2, 1], {"tp": (1, 0.5)}),
        ([6, 3, 2, 1], {"dp": (1, 0.33), "tp": (1, 0.5)}),
        ([1, 1, 1, 0.5], {"dp": (1, 0.5)}),
    ],
)
def test_shares_follow_the_weakest_rank_of_each_part(speeds, shares):
    assert shares_of(Choice(dp=2, tp=2).grid, speeds) == shares


@pytest.mark.parametrize("speeds", [[1, 0.5], pytest.param([0.5, 1], marks=pytest.mark.slow)])
def test_the_rank_that_finishes_last_sets_the_time(speeds):
    row = 6 * 33 * 64 * (5 * 2 * 193 + VOCABULARY) / 1e9
    for rows, seconds in ((6, 4 * row), (4, 3 * row), (5, 4 * row)):
        model = predictor(empty(64, 5), tokens(rows, 33), speeds=speeds, **FREE)
        for prediction in (model.scaled(Choice(dp=2)), model.replayed(Choice(dp=2))):
            assert prediction.seconds == pytest.approx(seconds)
        assert model.bound(Choice(dp=2)).seconds <= 1.001 * seconds
    assert model.predict(Choice(tp=2)).seconds == pytest.approx(5 * row / 1.5, rel=0.02)


def test_a_faster_stage_gets_more_layers():
    even, unequal = (predictor(empty(64, 12), tokens(), speeds=s) for s in ([], [3, 1]))
    assert list(even.plan(Choice(pp=2)).split) == ["layers.6"]
    assert list(unequal.plan(Choice(pp=2)).split) in (["layers.9"], ["layers.10"])


@pytest.mark.slow
def test_a_plan_stays_inside_each_devices_own_memory():
    size, batch = (192, 3), tokens(4, 9)
    even = predictor(empty(*size), batch).predict(Choice(tp=2)).peak
    memories = [int(0.7 * even), int(2 * even)]
    planned = find_plan(empty(*size), batch, mw.Cluster.preset("cpu", 2, memories=memories))
    peaks = run_ranks(2, measured_peak, size, batch, planned.choice.mesh, planned.plan)
    assert peaks[0] <= memories[0] < peaks[1] <= memories[1]
    assert "Its shares: " in explanation(planned, 2) and html_report(planned, "", "", 2)


@pytest.mark.slow
def test_equal_memories_that_only_even_shares_fit_get_even_shares():
    model, batch = empty(192, 1), tokens(2, 9)
    memory = int(1.02 * predictor(model, batch).predict(Choice(tp=2)).peak)
    cluster = mw.Cluster.preset("cpu", 2, memory=memory, speeds=[4, 1])
    planned = find_plan(model, batch, cluster)
    assert planned.choice.balances_memory and not planned.plan.shares


def test_a_cluster_of_version_2_is_read_and_written(tmp_path):
    cluster = mw.Cluster.load(STORED, 4)
    assert (cluster.speed_of(2), cluster.memory_of(1)) == (0.4, 72 * 10**9)
    (tmp_path / "again").write_text(cluster.to_json())
    assert mw.Cluster.load(tmp_path / "again", 4) == cluster
    assert json.loads(cluster.to_json())["version"] == 3
    mesh, plan = mw.auto_plan(empty(256, 1), tokens(28, 2048), cluster)
    assert (mesh.axes, plan.shares) == ({"dp": 4}, {"dp": (1, 1, 0.4, 0.4)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"speeds": [1, 2]}, "2 speeds for 3 devices"),
        ({"speeds": [1, 0, 1]}, "speeds must be a list of numbers above 0"),
        ({"memories": "80GB"}, "memories must be a list"),
    ],
)
def test_bad_lists_are_named(changes, message):
    with pytest.raises(mw.MeshwrightError, match=message):
        mw.Cluster.preset("h100", 3, **changes)


def test_noise_is_no_difference_in_speed():
    assert steady_speeds([[1.05, 0.95], [1.4, 0.6], [0.98, 1.02]]) == ()
    assert steady_speeds([[1.02, 1, 0.5], [1, 1.1, 0.52], [1, 0.97, 0.9]]) == (1, 1, 0.52)


def _probes(slow_rounds):
    """Rank 1 does each product twenty times in the first rounds."""
    watch, product, said = StragglerWatch(world.group((0, 1)), torch.device("cpu")), torch.mm, []
    for number in range(6):
        times = range(20 if world.rank() and number < slow_rounds else 1)
        with mock.patch("torch.mm", lambda *a, times=times, **k: [product(*a, **k) for _ in times]):
            said.append([line for line in watch.probe() if line.startswith("rank 1,")])
    return said


def test_a_rank_is_named_once_it_has_been_slow_for_a_while():
    first, second = run_ranks(2, _probes, 6)
    assert first == second and list(map(len, first)) == [0, 0, 0, 1, 0, 0]
    assert "steadily slow" in first[3][0]
