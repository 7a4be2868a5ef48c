"""What must hold of a graph after every pass."""

from __future__ import annotations

from collections.abc import Iterable

from meshwright.capture.ir import Graph, Node, Role, Value
from meshwright.errors import MeshwrightError


def verify_graph(graph: Graph, after: str) -> None:
    """Every node, in nested graphs too, has a role, a module, a stage and defined operands."""
    defined = _verify_nodes(graph.nodes, graph.inputs.values(), after)
    for key, value in graph.outputs.items():
        if value not in defined:
            raise MeshwrightError(f"after {after}, nothing computes the output {key}")


def _verify_nodes(nodes: list[Node], given: Iterable[Value], after: str) -> set[Value]:
    defined = set(given)
    for node in nodes:
        if not isinstance(node.role, Role) or node.module is None or node.stage is None:
            missing = [name for name in ("role", "module", "stage") if getattr(node, name) is None]
            raise MeshwrightError(
                f"after {after}, the node {node.name} has no {' or '.join(missing)}"
            )
        if not defined.issuperset(node.operands):
            raise MeshwrightError(
                f"after {after}, {node.name} in {node.module!r} uses a value before it exists"
            )
        if node.body:
            _verify_nodes(node.body, node.operands, after)
        defined.update(node.made)
    return defined
