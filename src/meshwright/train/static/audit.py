"""The net under the guards: whatever they have missed shows as another graph."""

from __future__ import annotations

import torch

from meshwright.capture.ir import Source
from meshwright.capture.outline import fingerprints, graph_of
from meshwright.capture.state.guards import Rebound
from meshwright.capture.state.places import Line
from meshwright.train.static.recording import Recording, StepCall

_FIRST, _GROWTH = 16, 4
"""A recording is checked against a new capture on its 16th use, its 64th, and so on."""


def is_due(uses: int) -> bool:
    while uses > _FIRST and uses % _GROWTH == 0:
        uses //= _GROWTH
    return uses == _FIRST


def last_passed(uses: int) -> int:
    return uses // _GROWTH if uses > _FIRST else 1


def first_difference(expected: StepCall, new: Recording, device: torch.device) -> Line | None:
    before = _fingerprints(expected.recording.own or expected.recording, expected.rebound, device)
    after = _fingerprints(new, {}, device)
    changed = (line for line, a, b in zip(new.lines, after, before) if a != b)
    return None if before == after else next(changed, new.lines[-1])


def _fingerprints(recording: Recording, rebound: Rebound, device: torch.device) -> list[int]:
    """Of each node. A tensor from outside is known by its identity, a constant by its values."""
    graph, labels = graph_of(recording.outline, device), {}
    for index in graph.sources(Source.EXTERNAL):
        tensor = recording.tensors[Source.EXTERNAL, index]
        known_by = (
            tensor.tolist() if index in recording.constants else id(rebound.get(id(tensor), tensor))
        )
        labels[Source.EXTERNAL, index] = repr(known_by)
    prints = fingerprints(graph, labels)
    return [prints[node.made[0]] if node.made else 0 for node in graph.nodes]
