"""Placed transfers never deadlock, and the validator catches planted faults."""

import random
from dataclasses import replace
from itertools import permutations

import pytest
from schedule_samples import random_costs
from schedule_validator import validate, validate_transfers

from meshwright.errors import MeshwrightError
from meshwright.schedule.actions import Action, Kind, Receive, Schedule, Send, Transfer
from meshwright.schedule.builders import NAMES, build_schedule, stage_ranks
from meshwright.schedule.transfers import place_transfers


def chain(stages):
    return {edge for s in range(stages - 1) for edge in ((s, s + 1), (s + 1, s))}


def parse(text, stage):
    return tuple(Action(Kind(word[0]), stage, int(word[1:])) for word in text.split())


@pytest.mark.parametrize("name", NAMES)
def test_random_pipelines_with_skips_get_every_transfer_and_no_deadlock(name):
    rng = random.Random(name)
    for _ in range(40):
        ranks, microbatches = rng.randint(1, 6), rng.randint(1, 10)
        rank_of = stage_ranks(name, ranks)
        costs = rng.choice([None, random_costs(rng, len(rank_of))])
        skips = {edge for edge in permutations(range(len(rank_of)), 2) if rng.random() < 0.15}
        edges = skips | (chain(len(rank_of)) if rng.random() < 0.8 else set())
        schedule = build_schedule(name, ranks, microbatches, costs)
        validate(schedule)
        lists = place_transfers(schedule, edges, costs)
        validate_transfers(lists)

        actions = tuple(tuple(each for each in own if isinstance(each, Action)) for own in lists)
        assert actions == schedule.actions
        assert {each.transfer for own in lists for each in own if isinstance(each, Send)} == {
            Transfer(Action(kind, source, i), Action(kind, target, i))
            for source, target in edges
            if rank_of[source] != rank_of[target]
            for kind in [Kind.FORWARD if source < target else Kind.BACKWARD]
            for i in range(microbatches)
        }
        for own in lists:
            latest = None
            for each in own:
                if isinstance(each, Action):
                    latest = each
                elif isinstance(each, Send):
                    assert each.transfer.source == latest


def test_a_skip_is_received_when_it_is_made_not_when_it_is_needed():
    lists = place_transfers(build_schedule("gpipe", 4, 3), chain(4) | {(0, 3)})
    before_first_action = lists[3][: lists[3].index(Action(Kind.FORWARD, 3, 0))]
    assert [each.transfer.source.stage for each in before_first_action] == [0, 0, 0, 2]


def test_an_edge_outside_the_pipeline_is_refused():
    with pytest.raises(MeshwrightError, match="0 -> 2 leaves the 2 stages"):
        place_transfers(build_schedule("1f1b", 2, 2), {(0, 2)})


def test_receiving_just_in_time_deadlocks_1f1b():
    # Both ranks send at once: rank 0 an activation, rank 1 a gradient.
    schedule = build_schedule("1f1b", 2, 3)
    lists = []
    for actions in schedule.actions:
        lists.append([])
        for action in actions:
            other = action._replace(stage=1 - action.stage)
            if (action.kind is Kind.FORWARD) == (action.stage == 0):
                lists[-1] += [action, Send(Transfer(action, other))]
            else:
                lists[-1] += [Receive(Transfer(other, action)), action]
    with pytest.raises(MeshwrightError, match="deadlock: rank 0 waits to Send.*1 waits to Send"):
        validate_transfers(lists)


def test_a_circle_of_three_ranks_is_caught():
    first = [Action(Kind.FORWARD, rank, 0) for rank in range(3)]
    second = [Action(Kind.FORWARD, rank + 3, 0) for rank in range(3)]
    ring = [Transfer(first[rank], second[(rank + 1) % 3]) for rank in range(3)]
    lists = [[first[r], Send(ring[r]), Receive(ring[r - 1]), second[r]] for r in range(3)]
    with pytest.raises(MeshwrightError, match="deadlock.*rank 2 waits"):
        validate_transfers(lists)
    lists[2][1:3] = lists[2][2:0:-1]
    validate_transfers(lists)


def test_every_lost_or_repeated_instruction_is_caught():
    lists = place_transfers(build_schedule("1f1b", 3, 3), chain(3))
    for rank, own in enumerate(lists):
        for index, each in enumerate(own):
            for copies, message in [(0, "lacks|no other rank"), (2, "appears twice")]:
                broken = own[:index] + (each,) * copies + own[index + 1 :]
                with pytest.raises(MeshwrightError, match=message):
                    validate_transfers([*lists[:rank], broken, *lists[rank + 1 :]])


@pytest.mark.parametrize("rank", [0, 1])
def test_a_transfer_on_the_wrong_side_of_its_action_is_caught(rank):
    lists = [list(own) for own in place_transfers(build_schedule("1f1b", 2, 1), chain(2))]
    lists[rank][:2] = lists[rank][1::-1]
    with pytest.raises(MeshwrightError, match="must come before"):
        validate_transfers(lists)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("F0 F1 B0", "F0 B0 F1 B1", r"lacks backward\(stage 0, microbatch 1\)"),
        ("F0 F1 B0 B1 W0 W1", "F0 B0 F1 B1", r"lacks weight\(stage 1, microbatch 0\)"),
        ("F0 F1 B0 B1 B1", "F0 B0 F1 B1", "appears twice"),
        ("F0 F1 F2 B0 B1", "F0 B0 F1 B1", "outside 2 stages and 2 microbatches"),
        ("F1 F0 B0 B1", "F0 B0 F1 B1", "must come before"),
        ("F0 F1 B0 B1", "B0 F0 F1 B1", "must come before"),
        ("F0 F1 W0 B0 B1 W1", "F0 B0 F1 B1 W0 W1", "must come before"),
        ("F0 B0 F1 B1", "F0 F1 B0 B1", "deadlocks: rank 0 cannot run backward.*rank 1 cannot"),
    ],
)
def test_planted_faults_in_a_schedule_are_named(first, second, message):
    with pytest.raises(MeshwrightError, match=message):
        validate(Schedule("planted", (0, 1), 2, (parse(first, 0), parse(second, 1))))


def test_an_action_on_the_wrong_rank_is_named():
    with pytest.raises(MeshwrightError, match="belongs on rank 1"):
        validate(replace(build_schedule("1f1b", 2, 2), stage_ranks=(1, 0)))
