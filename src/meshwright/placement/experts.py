"""Which parameters stack the matrices of a mixture's experts."""

from __future__ import annotations

from meshwright.capture.ir import Graph, Node, Source, Value


def expert_stacks(graph: Graph) -> set[str]:
    """Those of three dims that feed, as they are or adapted, an op that picks among matrices."""
    parameters = graph.sources(Source.PARAMETER)
    activations = graph.dependents(graph.sources(Source.BATCH).values())
    stacks = {stack for node in graph.nodes if (stack := _picked_from(node))} - activations
    for node in reversed(graph.nodes):
        for made in filter(stacks.__contains__, node.made):
            stacks.update(value for value in node.operands if value.shape[:1] == made.shape[:1])
    return {name for name, value in parameters.items() if value in stacks and len(value.shape) == 3}


def _picked_from(node: Node) -> Value | None:
    if node.name in ("_grouped_mm", "grouped_mm_fallback"):
        stack = node.operands[1]
    elif node.name == "index":
        stack = node.operands[0]
        if len(node.args[1]) > 1:
            return None
    elif node.name in ("select", "index_select") and node.args[1] == 0:
        stack = node.operands[0]
    else:
        return None
    return stack if len(stack.shape) == 3 and stack.shape[0] > 1 else None
