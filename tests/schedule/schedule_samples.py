"""Random inputs and measures for the schedule tests."""

from meshwright.schedule.simulator import Costs, simulate


def random_costs(rng, stages):
    """Uneven costs with many zeros, as frozen stages have, and many ties."""

    def draw():
        return rng.choice([0, 1, 1, 2, rng.uniform(0.1, 3)])

    return Costs(*([draw() for _ in range(stages)] for _ in range(4)), transfer=draw() / 4)


def bubble(schedule, costs=None):
    """The share of the step that the average rank spends idle."""
    timeline = simulate(schedule, costs)
    busy = sum(timeline.end[action] - start for action, start in timeline.start.items())
    return 1 - busy / (timeline.duration * schedule.ranks)
