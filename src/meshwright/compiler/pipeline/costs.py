"""Rough, machine-free costs of nodes: enough to balance stages and to order a schedule."""

from __future__ import annotations

import math

from meshwright.capture.ir import Builtin, Graph, Node, Role
from meshwright.schedule.simulator import Costs

_FLOPS_PER_ELEMENT = 40
"""Arithmetic that a processor does in about the time it takes to read or write one element."""


def flops(node: Node) -> int:
    """Of the products in a node, on the global shapes."""
    name, shapes = node.name, [operand.shape for operand in node.operands]
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return 2 * node.made[0].numel * shapes[-1][-2]
    if name == "head_loss":
        return 2 * node.operands[0].numel * shapes[1][0] * (1 + sum(node.args[-1][:2]))
    if name in ("_grouped_mm", "grouped_mm_fallback", "routed_mm", "routed_outer"):
        return 2 * node.operands[0].numel * shapes[1][-1]
    if name == "convolution":
        return 2 * node.made[0].numel * math.prod(shapes[1][1:])
    if name == "convolution_backward":
        return 2 * node.operands[0].numel * math.prod(shapes[2][1:]) * sum(node.args[-1][:2])
    if name.startswith(("_scaled_dot_product", "tiled_attention")):
        first, share = int(name.endswith("backward")), 2 if name.startswith("tiled") else 1
        return (10 if first else 4) // share * math.prod(shapes[first]) * shapes[first + 1][-2]
    return 0


def work(node: Node) -> float:
    if node.is_view or isinstance(node.op, Builtin):
        return 0.0
    touched = sum(value.numel for value in node.made)
    return flops(node) + _FLOPS_PER_ELEMENT * touched


def stage_costs(graph: Graph, stages: int, copies: int) -> Costs:
    """`copies` is how many microbatches the graph spells out."""
    forward, backward, weight = ([1.0] * stages for _ in range(3))
    for node in graph.nodes:
        is_for_weight = flops(node) and not any(value.is_weight for value in node.operands)
        column = forward if node.role is Role.FORWARD else weight if is_for_weight else backward
        column[node.stage or 0] += work(node) / copies
    return Costs(forward, backward, weight, [1.0] * stages)
