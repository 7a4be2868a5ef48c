"""Which dim of each of the batch's tensors is its sequence: the one that most products keep."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable

from meshwright.capture.ir import Graph, Role, Source, Value
from meshwright.compiler.pipeline.costs import flops
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid
from meshwright.rules.call import OpCall, Operand, Result, map_leaves
from meshwright.rules.table import signature_of

_ONE_RANK = Grid((), (), (0,))
BatchDim = tuple[int, int]


def sequence_dims(graph: Graph) -> dict[int, int]:
    """By the tensor's index. One that reaches no product, such as the labels, is left out."""
    origins: dict[Value, dict[int, set[BatchDim]]] = {
        value: {dim: {(index, dim)} for dim, size in enumerate(value.shape) if dim and size > 1}
        for index, value in graph.sources(Source.BATCH).items()
    }
    work: Counter[BatchDim] = Counter()
    describe = lambda v: Operand(Layout.replicated(_ONE_RANK, v.shape), v.dtype)
    for node in graph.nodes:
        if node.role is not Role.FORWARD or not any(map(origins.get, node.operands)):
            continue
        results = [value and Result(value.shape, value.dtype) for value in node.results]
        args, kwargs = map_leaves(Value, describe, node.args, node.kwargs)
        if (signature := signature_of(OpCall(node.op, args, kwargs, results))) is None:  # type: ignore[arg-type]
            continue
        reached: dict[Hashable, set[BatchDim]] = defaultdict(set)
        for value, dims in zip(node.operands, signature.operands, strict=True):
            for dim, sources in origins.get(value, {}).items():
                for slot in dims[dim]:
                    reached[slot.factor] |= sources
        for made, dims in zip(node.results, signature.results, strict=True):
            found = [set().union(*(reached[slot.factor] for slot in slots)) for slots in dims]
            if made is not None:
                origins[made] = {dim: sources for dim, sources in enumerate(found) if sources}
        for sources in origins[node.made[0]].values() if node.made else ():
            work.update(dict.fromkeys(sources, flops(node)))
    return {index: dim for (index, dim), amount in work.most_common()[::-1] if amount}
