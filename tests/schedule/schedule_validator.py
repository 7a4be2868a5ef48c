"""Proves that a schedule does all its work, once and in order, and cannot deadlock.

A rank's list is fixed and nothing that one rank does can disable another's next step. So if
one way of running the lists finishes, every way does, and playing them once is a proof.
"""

from collections import deque
from collections.abc import Sequence
from itertools import product

from meshwright.errors import PlanError
from meshwright.schedule.actions import Action, Kind, Receive, Schedule, ScheduleItem, Send


def validate(schedule: Schedule) -> None:
    """Refuse missing, repeated, misplaced or misordered actions, and waits in a circle."""
    where = _locate(schedule.actions)
    kinds = [kind for kind in Kind if schedule.splits_backward or kind is not Kind.WEIGHT]
    for work in product(kinds, range(schedule.stages), range(schedule.microbatches)):
        action = Action(*work)
        if action not in where:
            raise PlanError(f"schedule {schedule.name!r} lacks {action}")
    for rank, actions in enumerate(schedule.actions):
        for action in actions:
            _, stage, microbatch = action
            if not (0 <= stage < schedule.stages and 0 <= microbatch < schedule.microbatches):
                raise PlanError(
                    f"{action} is outside {schedule.stages} stages "
                    f"and {schedule.microbatches} microbatches"
                )
            if (owner := schedule.stage_ranks[stage]) != rank:
                raise PlanError(f"{action} belongs on rank {owner}, not {rank}")
            _check_order(action, where)
    deque(schedule.walk(), maxlen=0)


def validate_transfers(lists: Sequence[Sequence[ScheduleItem]]) -> None:
    """Refuse unmatched or misplaced transfers, and deadlock under ordered, unbuffered sends."""
    where = _locate(lists)
    for rank, instructions in enumerate(lists):
        for instruction in instructions:
            if isinstance(instruction, Action):
                _check_order(instruction, where)
                continue
            partner = _partner(instruction)
            if partner not in where or where[partner][0] == rank:
                raise PlanError(f"rank {rank} has {instruction}, which no other rank matches")
            if isinstance(instruction, Send):
                _require_before(instruction.transfer.source, instruction, where)
            else:
                _require_before(instruction, instruction.transfer.target, where)
    _play_blocking(lists, where)


# The rank of each instruction, and its position in that rank's list.
_Places = dict[ScheduleItem, tuple[int, int]]


def _locate(lists: Sequence[Sequence[ScheduleItem]]) -> _Places:
    where: _Places = {}
    for rank, instructions in enumerate(lists):
        for position, instruction in enumerate(instructions):
            if instruction in where:
                raise PlanError(f"{instruction} appears twice")
            where[instruction] = rank, position
    return where


def _check_order(action: Action, where: _Places) -> None:
    # Gradients must add up in one order, whatever the schedule.
    if action.microbatch:
        _require_before(action._replace(microbatch=action.microbatch - 1), action, where)
    if action.kind is not Kind.FORWARD:
        earlier = Kind.FORWARD if action.kind is Kind.BACKWARD else Kind.BACKWARD
        _require_before(action._replace(kind=earlier), action, where)


def _require_before(first: ScheduleItem, second: ScheduleItem, where: _Places) -> None:
    for needed, other in ((first, second), (second, first)):
        if needed not in where:
            raise PlanError(f"rank {where[other][0]} has {other} but lacks {needed}")
    if where[first][0] != where[second][0] or where[first] > where[second]:
        raise PlanError(f"{first} must come before {second}, on the same rank")


def _partner(instruction: Send | Receive) -> Send | Receive:
    return (Receive if isinstance(instruction, Send) else Send)(instruction.transfer)


def _play_blocking(lists: Sequence[Sequence[ScheduleItem]], where: _Places) -> None:
    """A transfer completes only when it is next on both of its ranks."""
    queues = [deque(each for each in own if not isinstance(each, Action)) for own in lists]
    runnable = list(range(len(queues)))
    while runnable:
        rank = runnable.pop()
        if not queues[rank]:
            continue
        partner = _partner(queues[rank][0])
        peer = where[partner][0]
        if queues[peer][0] == partner:
            queues[rank].popleft()
            queues[peer].popleft()
            runnable += (rank, peer)
    if any(queues):
        stuck = "; ".join(
            f"rank {rank} waits to {queue[0]}" for rank, queue in enumerate(queues) if queue
        )
        raise PlanError(f"the transfers deadlock: {stuck}")
