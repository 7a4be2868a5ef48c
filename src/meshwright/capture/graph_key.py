"""A captured graph's text without its numbers. Steps with one key share a program."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from meshwright.capture.numbers import (
    Range,
    blanks_of,
    input_dtype,
    numbers_of,
    range_of,
    with_inputs,
)
from meshwright.ir.graph import Graph, Node, Source, Value
from meshwright.ir.text import graph_text, parse_graph
from meshwright.rules.call import overriding


class GraphKey(NamedTuple):
    text: str
    """A number that could become an input is blank in it: the input's dtype takes its place."""
    numbers: list[int | float]
    objects: list[object]
    """Arguments that have no text, such as generators."""
    ranges: Sequence[Range] = ()
    """For each of the numbers, those that could take its place."""


def key_of(graph: Graph) -> GraphKey:
    numbers: list[int | float] = []
    objects: list[object] = []
    nodes, ranges = [], []
    for node in graph.nodes:
        if found := numbers_of(node):
            numbers += found.values()
            ranges += [range_of(node, number) for number in found.values()]
            blanks = {name: input_dtype(node, number) for name, number in found.items()}
            node = copy.copy(node)
            _set_arguments(node, blanks)
        nodes.append(node)
    return GraphKey(graph_text(replace(graph, nodes=nodes), objects), numbers, objects, ranges)


def graph_of(key: GraphKey, device: torch.device, dynamic_scalars: Collection[int] = ()) -> Graph:
    """The numbers whose indices are in `dynamic_scalars` become inputs."""
    graph = parse_graph(key.text, key.objects, device)
    indices = iter(range(len(key.numbers)))
    nodes: list[Node] = []
    replaced: dict[Value, Value] = {}
    for node in graph.nodes:
        node.substitute(replaced)
        inputs = {}
        for name, dtype in blanks_of(node).items():
            index = next(indices)
            _set_arguments(node, {name: key.numbers[index]})
            if index in dynamic_scalars:
                inputs[name] = Value((), dtype, node.made[0].device)
                graph.inputs[Source.NUMBER, index] = inputs[name]
        new_nodes, replacements = with_inputs(node, inputs) if inputs else ([node], {})
        nodes += new_nodes
        replaced |= replacements
    graph.nodes = nodes
    graph.substitute_outputs(replaced)
    for node in nodes:
        for value in node.made:
            value.like = value.like and replaced.get(value.like, value.like)
    for call in graph.calls:
        call.outputs[:] = [replaced.get(value, value) for value in call.outputs]
    return graph


def _set_arguments(node: Node, changes: dict[str, torch.dtype] | dict[str, int | float]) -> None:
    args, kwargs = overriding(node.op, node.args, node.kwargs, changes)
    node.become(node.op, *args, **kwargs)
