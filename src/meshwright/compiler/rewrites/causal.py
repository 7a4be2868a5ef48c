"""Attention with a constant, triangular mask becomes causal attention, which skips half the work.

attention(q, k, v, attn_mask=<made of sizes alone>)  ->  attention(q, k, v, is_causal=True)

Libraries spell such masks out when they are traced. The mask is judged by its values, so the result
holds for the captured sizes only: a sliding window is causal until the sequence outgrows it.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from meshwright.capture.ir import Graph, Node, Sink, Value
from meshwright.compiler.rewrites.idioms import KEY_POSITION
from meshwright.compiler.setup import Setup
from meshwright.rules.call import hashable, map_leaves, overriding
from meshwright.rules.kernels import returns_one

aten = torch.ops.aten
_LARGEST_MASK = 1 << 25
"""Every rank makes the whole batch's mask once, to look at it."""


def find_causal_attention(graph: Graph, setup: Setup) -> None:
    if setup.is_resized:
        return
    constants = _constants(graph)
    is_causal = functools.cache(lambda mask: _is_causal(_evaluated(graph, mask)))
    for node in graph.nodes:
        if node.op in KEY_POSITION and (mask := constants.get(node.kwargs.get("attn_mask"))):
            at = KEY_POSITION[node.op]
            queries, keys = (value.shape[-2] for value in node.operands[at - 1 : at + 1])
            scale = node.kwargs.get("scale")  # the kernel scales its own -inf too
            is_square = mask.shape[-2:] == (queries, keys) == (keys, keys)
            if is_square and (scale is None or scale > 0) and is_causal(mask):
                changes = {"is_causal": True, "attn_mask": None}
                args, node.kwargs = overriding(node.op, node.args, node.kwargs, changes)
                node.args, node.operands = tuple(args), node.operands[:-1]


def _constants(graph: Graph) -> dict[Any, Value]:
    """The values that depend on no input, each with the first that is made in the same way."""
    constants: dict[Any, Value] = {}
    first: dict[Any, Node] = {}
    for node in graph.nodes:
        if (
            all(value in constants for value in node.operands)
            and all(value.numel <= _LARGEST_MASK for value in node.made)
            and node.op.namespace == "aten"
            and not node.draws
        ):
            key = node.op, hashable(*map_leaves(Value, constants.get, node.args, node.kwargs))
            constants.update(zip(node.made, first.setdefault(key, node).made, strict=True))
    return constants


def _evaluated(graph: Graph, wanted: Value) -> Tensor:
    recipe = Graph(nodes=graph.nodes, outputs={(Sink.RESULT, 0): wanted})
    recipe.prune(effects=False)
    tensors: dict[Any, Tensor] = {}
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for node in recipe.nodes:
            # The graph has dropped the model's `contiguous()` calls.
            args, kwargs = map_leaves(
                Value, lambda value: tensors[value].contiguous(), node.args, node.kwargs
            )
            made = node.op(*args, **kwargs)
            tensors.update(zip(node.results, [made] if returns_one(node.op) else made, strict=True))
    return tensors[wanted]


def _is_causal(mask: Tensor) -> bool:
    future = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).triu(1)
    return bool(torch.where(future, mask <= torch.finfo(mask.dtype).min, mask == 0).all())
