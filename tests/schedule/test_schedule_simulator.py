"""The simulator gives the textbook bubbles and memory."""

from itertools import pairwise

import pytest
from schedule_samples import bubble

from meshwright.schedule.actions import Action, Kind
from meshwright.schedule.builders import build_schedule
from meshwright.schedule.simulator import Costs, costs_for, peak_activations, simulate

COUNTS = [(2, 4), (3, 9), (4, 8), (4, 11), (5, 13), (8, 32)]


def peaks(schedule):
    return peak_activations(schedule, costs_for(schedule, None))


def idle_time(schedule):
    return bubble(schedule) * simulate(schedule).duration


@pytest.mark.parametrize(("p", "m"), [*COUNTS, (1, 3), (4, 1), (5, 3)])
def test_gpipe_and_1f1b(p, m):
    gpipe, alternating = build_schedule("gpipe", p, m), build_schedule("1f1b", p, m)
    assert bubble(gpipe) == pytest.approx((p - 1) / (m + p - 1))
    assert bubble(alternating) == pytest.approx((p - 1) / (m + p - 1))
    assert peaks(gpipe) == (m,) * p
    assert peaks(alternating) == tuple(min(m, p - rank) for rank in range(p))


@pytest.mark.parametrize(("p", "m"), COUNTS)
def test_interleaving_halves_the_idle_time(p, m):
    schedule = build_schedule("interleaved", p, m)
    assert idle_time(schedule) == pytest.approx(idle_time(build_schedule("1f1b", p, m)) / 2)
    if m % p == 0:
        assert max(peaks(schedule)) == p


@pytest.mark.parametrize(("p", "m"), COUNTS)
def test_zero_bubble_has_a_third_of_the_idle_time_at_the_same_memory(p, m):
    schedule = build_schedule("zero-bubble", p, m)
    assert idle_time(schedule) == pytest.approx(idle_time(build_schedule("1f1b", p, m)) / 3)
    assert max(peaks(schedule)) == p


@pytest.mark.parametrize(("p", "m"), COUNTS)
def test_v_schedule_never_idles_between_a_rank_s_first_and_last_action(p, m):
    schedule = build_schedule("zero-bubble-v", p, m)
    timeline = simulate(schedule)
    for actions in schedule.actions:
        assert all(timeline.end[a] == timeline.start[b] for a, b in pairwise(actions))
    # What is left is the first microbatch's way to the last rank.
    assert idle_time(schedule) == pytest.approx((p - 1) / 2)
    assert max(peaks(schedule)) == p


def test_uneven_costs_worked_by_hand():
    costs = Costs(forward=[1, 2], backward=[3, 4], weight=[5, 6], activation=[7, 8], transfer=0.5)
    schedule = build_schedule("1f1b", 2, 2)
    timeline = simulate(schedule, costs)
    assert timeline.start[Action(Kind.FORWARD, 1, 0)] == 1.5
    assert timeline.end[Action(Kind.BACKWARD, 1, 1)] == 1.5 + 2 * (2 + 4 + 6)
    assert timeline.duration == 25.5 + 0.5 + 3 + 5
    assert bubble(schedule, costs) == pytest.approx(1 - (18 + 24) / (2 * 34))
    assert peak_activations(schedule, costs) == (14, 8)


def test_stages_on_one_rank_pay_for_no_transfer():
    assert simulate(build_schedule("zero-bubble-v", 1, 1), Costs.equal(2, transfer=9)).duration == 6
