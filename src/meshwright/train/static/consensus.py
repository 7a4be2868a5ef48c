"""Ranks that did the same work in different orders all take the first rank's graph.

The order of a `set` of strings differs between processes. Any of the orders is one device's.
"""

from __future__ import annotations

import dataclasses
import zlib
from collections import Counter
from typing import Any, NoReturn

import torch

from meshwright.capture.ir import Graph, Role, Sink, Source, Value
from meshwright.capture.outline import Outline, fingerprints, graph_of, outline_of, spelled
from meshwright.comm import world
from meshwright.eager.agreement import checksum
from meshwright.errors import CommunicationError
from meshwright.layout.mesh import Grid
from meshwright.tensor.nested import leaves_of
from meshwright.tensor.sharded import ShardedTensor
from meshwright.train.static.recording import Recording


def first_ranks_graph(graph: Graph, grid: Grid, device: torch.device) -> Graph:
    """To plan from."""
    outline, group = outline_of(graph), world.group(grid.ranks)
    reports = group.all_gather_ints([zlib.crc32(outline.text.encode()), _work(graph)])
    if len({text for text, _ in reports}) == 1 or len({work for _, work in reports}) > 1:
        return graph
    text, numbers = group.all_gather_json(outline[:2] if group.index == 0 else None)[0]
    return graph_of(Outline(text, numbers, outline.objects), device)


def first_ranks_recording(
    own: Recording, grid: Grid, device: torch.device
) -> tuple[Recording, frozenset[int]]:
    """This rank's tensors on the first rank's graph, and the numbers that are inputs there."""
    group, graph = world.group(grid.ranks), graph_of(own.outline, device)
    labels = labels_of(own, graph)
    prints = fingerprints(graph, labels)
    kept = [(key, prints[graph.outputs[key]], graph.outputs[key].shape) for key in own.kept]
    paths = [repr(path) for path, leaf in leaves_of(own.results) if isinstance(leaf, torch.Tensor)]
    report = {
        "outline": own.outline[:2],
        "lifted": sorted(own.compiled.lifted),
        "labels": [[key[1], label] for key, label in labels.items()],
        "kept": [[sink.value, index, *facts] for (sink, index), *facts in kept],
        "returned": {path: key[1] for path, key in zip(paths, own.returned, strict=True)},
    }
    graph.outputs = {key: value for key, value in graph.outputs.items() if key not in own.kept}
    graph.prune()
    work = [_work(graph), own.microbatches, sorted(paths)]
    reports = group.all_gather_json([work, report if group.index == 0 else None])
    first, problem = reports[0][1], ""
    if work != reports[0][0]:
        problem = "runs other ops, or on other numbers"
    elif own.outline.objects:
        problem = "draws from a generator in another order"
    else:
        try:
            adopted = _adopted(own, first, labels, kept, paths) if group.index else own
        except LookupError as error:
            problem = error.args[0]
    for rank, found in zip(grid.ranks, group.all_gather_json(problem), strict=True):
        if found:
            raise CommunicationError(
                f"the ranks disagree on the model's graph: rank {rank} {found}. Every rank must "
                "run the same code on the same settings. Seed all generators alike, and "
                "iterate over sorted(names) in place of a set"
            )
    return adopted, frozenset(first["lifted"])


def labels_of(recording: Recording, graph: Graph) -> dict[tuple[Source, Any], str]:
    """For each external tensor that is used, what it is known by on every rank."""
    users, labels = graph.users(), {}
    for index, value in graph.sources(Source.EXTERNAL).items():
        tensor = recording.tensors[Source.EXTERNAL, index]
        values = (
            tensor._spec.layout if isinstance(tensor, ShardedTensor) else checksum(tensor, True)
        )
        modules = sorted({str(node.module) for node in users.get(value, [])})
        labels[Source.EXTERNAL, index] = f"{value.dtype} {value.shape} {values!r} {modules}"
    return labels


def _work(graph: Graph) -> int:
    """The same for graphs whose forward ops are the same, in any order."""
    shape = lambda value: value.shape if isinstance(value, Value) else None
    ops = [
        f"{node.module} {spelled(node, lambda _: None)} {list(map(shape, node.results))}"
        for node in graph.nodes
        if node.role is Role.FORWARD
    ]
    return zlib.crc32(repr(sorted(ops)).encode())


def _adopted(
    own: Recording, first: Any, labels: dict[Any, str], kept: list[Any], paths: list[str]
) -> Recording:
    """Raises LookupError if a tensor of this rank's has no one counterpart."""
    tensors = {key: tensor for key, tensor in own.tensors.items() if key[0] is not Source.EXTERNAL}
    keys, counts = {label: key for key, label in labels.items()}, Counter(labels.values())
    if any(counts[label] > 1 and key[1] not in own.constants for key, label in labels.items()):
        _fail("reads like tensors from outside the model in another order")
    constants = []
    for index, label in first["labels"]:
        key = keys.get(label) or _fail("reads tensors with other values from outside the model")
        tensors[Source.EXTERNAL, index] = own.tensors[key]
        constants += [index] * (key[1] in own.constants)
    return dataclasses.replace(
        own,
        outline=Outline(*first["outline"], []),  # type: ignore[call-arg]
        tensors=tensors,
        constants=constants,
        compared=[index for index, label in first["labels"] if keys[label][1] in own.compared],
        returned=[(Sink.RESULT, first["returned"][path]) for path in paths],
        kept=[_counterpart(each, kept, first["kept"]) for each in kept],
        own=own.own or own,
    )


def _counterpart(one: Any, mine: list[Any], theirs: list[Any]) -> Any:
    """Made in the same way; or else, like a sum in another order, the only one left over."""
    _, made, shape = one
    matches = [each for each in theirs if each[2] == made]
    if not matches:
        ours, others = {each[1] for each in mine}, {each[2] for each in theirs}
        matches = [each for each in theirs if each[2] not in ours and tuple(each[3]) == shape]
        rivals = {each[1] for each in mine if each[1] not in others and each[2] == shape}
        if len({each[2] for each in matches}) != 1 or len(rivals) != 1:
            _fail("keeps a tensor that the first rank does not keep")
    return Sink(matches[0][0]), matches[0][1]


def _fail(problem: str) -> NoReturn:
    raise LookupError(problem)
