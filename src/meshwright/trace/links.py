"""Which inputs and inner tensors each of a segment's outputs follows from.

Real autograd gets these edges, so that it visits what it would in PyTorch, and nothing else:

    hidden = body(x), logits = head(hidden), value = other(y)
    hidden -> body's weights, logits -> hidden and head's weights, value -> other's weights
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from torch import Tensor

from meshwright import _torch
from meshwright._torch import AutogradNode
from meshwright.trace.encoding import Ref


def find_links(
    tensors: Mapping[Ref, Tensor],
    order: Sequence[Ref],
    outputs: Collection[Ref],
    targets: Sequence[Ref],
) -> dict[Ref, list[Ref]]:
    """For each output, the targets that its gradient reaches, unless through another output.

    A target is a leaf or a tensor of `order`. A set of them is an integer, with a bit for each.
    """
    bits = {ref: 1 << index for index, ref in enumerate(targets)}
    below = _targets_below([tensors[ref] for ref in outputs], [tensors[ref] for ref in targets])
    unmade = sum(bits.get(ref, 0) for ref in order)
    links, reached = {}, dict[Ref, int]()
    for ref in order:
        if ref in outputs:
            direct = found = below.get(tensors[ref].grad_fn, 0) & ~unmade
            for earlier, through in reached.items():
                if found & bits.get(earlier, 0):
                    direct &= ~through
            links[ref], reached[ref] = [each for each in targets if direct & bits[each]], found
        unmade &= ~bits.get(ref, 0)
    return links


def _targets_below(
    outputs: Sequence[Tensor], targets: Sequence[Tensor]
) -> dict[AutogradNode | None, int]:
    leaves, edges = dict[int, int](), dict[tuple[AutogradNode | None, int], int]()
    for index, target in enumerate(targets):
        if target.grad_fn is None:
            leaves[id(target)] = 1 << index
        else:
            edge = target.grad_fn, target.output_nr
            edges[edge] = edges.get(edge, 0) | 1 << index
    nodes = autograd_nodes(outputs)
    below: dict[AutogradNode | None, int] = {
        node: leaves.get(id(node.variable), 0) for node in nodes if hasattr(node, "variable")
    }
    for node in sorted(nodes - below.keys(), key=_torch.autograd_number):
        below[node] = 0
        for child, number in node.next_functions:
            below[node] |= below.get(child, 0) | edges.get((child, number), 0)
    return below


def autograd_nodes(outputs: Iterable[Tensor]) -> set[AutogradNode]:
    found, waiting = set[AutogradNode](), [output.grad_fn for output in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [child for child, _ in node.next_functions]
    return found
