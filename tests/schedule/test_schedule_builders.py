"""Every named schedule is valid for any counts, and "auto" picks by time within 1F1B's memory."""

import random

import pytest
from schedule_samples import bubble, random_costs
from schedule_validator import validate

from meshwright.errors import MeshwrightError
from meshwright.schedule.actions import Kind
from meshwright.schedule.builders import NAMES, build_schedule, choose_schedule, stage_ranks
from meshwright.schedule.simulator import Costs, peak_activations, simulate


def spell(actions):
    return " ".join(f"{action.kind.value}{action.microbatch}" for action in actions)


def test_orders_are_the_textbook_ones():
    assert spell(build_schedule("gpipe", 2, 3).actions[1]) == "F0 F1 F2 B0 B1 B2"
    assert [spell(actions) for actions in build_schedule("1f1b", 3, 4).actions] == [
        "F0 F1 F2 B0 F3 B1 B2 B3",
        "F0 F1 B0 F2 B1 F3 B2 B3",
        "F0 B0 F1 B1 F2 B2 F3 B3",
    ]


def test_stage_ranks():
    assert stage_ranks("1f1b", 3) == (0, 1, 2)
    assert stage_ranks("interleaved", 3) == (0, 1, 2, 0, 1, 2)
    assert stage_ranks("zero-bubble-v", 3) == (0, 1, 2, 2, 1, 0)


@pytest.mark.parametrize("name", NAMES)
def test_any_counts_give_a_valid_schedule(name):
    for ranks in range(1, 8):
        for microbatches in range(1, 3 * ranks + 3):
            schedule = build_schedule(name, ranks, microbatches)
            validate(schedule)
            assert schedule.stage_ranks == stage_ranks(name, ranks)
            assert schedule.splits_backward == name.startswith("zero-bubble")


def test_zero_bubble_keeps_to_the_memory_of_1f1b_under_uneven_costs():
    rng = random.Random(0)
    for _ in range(60):
        ranks, microbatches = rng.randint(1, 6), rng.randint(1, 14)
        costs = random_costs(rng, ranks)
        schedule = build_schedule("zero-bubble", ranks, microbatches, costs)
        validate(schedule)
        plain = peak_activations(build_schedule("1f1b", ranks, microbatches), costs)
        assert max(peak_activations(schedule, costs)) <= max(plain) + 1e-9


def test_weight_gradients_follow_the_costs():
    costs = Costs(forward=[1, 1, 1], backward=[1, 1, 1], weight=[1, 1, 1], activation=[1, 1, 3])
    fitted = build_schedule("zero-bubble", 3, 6, costs)
    assert max(peak_activations(fitted, costs)) == 3
    assert max(peak_activations(build_schedule("zero-bubble", 3, 6), costs)) == 9


def test_choice_is_the_quicker_of_1f1b_and_zero_bubble():
    assert choose_schedule(4, 16, None).name == "zero-bubble"
    assert choose_schedule(1, 4, None).name == "1f1b"
    rng = random.Random(1)
    for _ in range(30):
        ranks, microbatches = rng.randint(1, 5), rng.randint(1, 10)
        costs = random_costs(rng, ranks)
        rivals = [build_schedule(n, ranks, microbatches, costs) for n in ("1f1b", "zero-bubble")]
        chosen = simulate(choose_schedule(ranks, microbatches, costs), costs)
        assert chosen.duration == pytest.approx(min(simulate(s, costs).duration for s in rivals))


def test_a_large_pipeline():
    schedule = build_schedule("zero-bubble-v", 16, 256)
    assert sum(action.kind is Kind.WEIGHT for action in schedule.actions[7]) == 512
    assert bubble(schedule) < 0.01


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: build_schedule("2f2b", 2, 2), "unknown schedule '2f2b'; choose from gpipe, 1f1b"),
        (lambda: build_schedule("1f1b", 0, 2), "at least 1 rank"),
        (lambda: build_schedule("1f1b", 2, 0), "at least 1 microbatch"),
        (lambda: build_schedule("interleaved", 2, 2, Costs.equal(2)), "4 stages.*costs are for 2"),
        (lambda: Costs([1], [1, 1], [1], [1]), "one entry a stage"),
        (lambda: Costs([1], [float("nan")], [1], [1]), "finite"),
    ],
)
def test_bad_requests_are_named(call, message):
    with pytest.raises(MeshwrightError, match=message):
        call()
