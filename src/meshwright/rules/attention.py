"""Fused attention, on the CPU and on CUDA. The batch and the heads may be cut."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from meshwright._torch import op_name, outside_tracing
from meshwright.layout.indices import IndexSet
from meshwright.rules.call import OpCall, Operand, bind
from meshwright.rules.signature import WHOLE, Digit, Dim, Kernel, Signature, Site, dim
from meshwright.rules.table import rule

KERNELS = [
    f"_scaled_dot_product_{name}"
    for name in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
]


@rule(" ".join(f"{name} {name}_backward" for name in KERNELS))
def attention(call: OpCall) -> Signature | None:
    """Query heads have two factors: "group", shared with K and V, and "head", which is not.

    Under "head", K and V are whole, each rank picks those of its own query heads, and their
    gradients are partial sums.
    """
    query, key = call["query"], call["key"]
    if (
        query.ndim != 4
        or key.shape[:2] != call["value"].shape[:2]
        or key.shape[0] != query.shape[0]
    ):
        return None
    (batch, heads), groups = query.shape[:2], key.shape[1]
    query_heads: Dim = (Digit("group", heads // groups, groups),)
    if groups < heads:
        query_heads += dim("head")

    def factors(name: str, shape: tuple[int, ...]) -> list[Dim]:
        tensor = [WHOLE] * len(shape)
        if "bias" in name or "mask" in name:  # broadcast against [batch, heads, query, key]
            if len(shape) == 4 and shape[0] == batch:
                tensor[0] = dim("batch")
            if len(shape) >= 3 and shape[-3] == heads:
                tensor[-3] = query_heads
        elif len(shape) >= 3:
            tensor[:2] = dim("batch"), dim("group") if name in ("key", "value") else query_heads
        return tensor

    is_backward = op_name(call.op).endswith("_backward")
    names = ["query", "key", "value", "bias"] if is_backward else ["output"] * len(call.results)
    arguments = bind(call.op, call.args, call.kwargs)
    operands = [factors(n, arg.shape) for n, arg in arguments.items() if isinstance(arg, Operand)]
    results = [
        factors(name, result.shape) if result else []
        for name, result in zip(names, call.results, strict=False)
    ]
    position = list(arguments).index("query")

    def local(site: Site) -> Kernel:
        own, held = site.operands[position][1], site.operands[position + 1][1]
        wanted = [head * groups // heads for head in own.tolist()]
        if wanted == [group for group in held.tolist() for _ in range(heads // groups)]:
            return Kernel(partial(_attend, call.op, position, None))
        picks = [IndexSet.of([(g, g + 1)]).positions_in(held).runs[0][0] for g in wanted]
        with outside_tracing(), torch.inference_mode(False):
            return Kernel(partial(_attend, call.op, position, torch.tensor(picks)))

    private = [
        index
        for index, (tensor, result) in enumerate(zip(results, call.results, strict=True))
        if result and not any(tensor) and not is_backward
    ]
    return Signature(operands, results, local=local, private=private, leader=dropout_leader(call))


def dropout_leader(call: OpCall) -> int | None:
    """Backward draws forward's masks again, by position in the shard: it must have that shard."""
    names = [
        name
        for name, arg in bind(call.op, call.args, call.kwargs).items()
        if isinstance(arg, Operand)
    ]
    return names.index("out") if call.get("dropout_p") and "out" in names else None


def _attend(op: Any, position: int, picks: torch.Tensor | None, *args: Any, **kwargs: Any) -> Any:
    arguments = [
        arg.contiguous()
        if isinstance(arg, torch.Tensor) and arg.ndim == 4 and arg.stride(-1) != 1
        else arg
        for arg in args
    ]
    if picks is None:
        return op(*arguments, **kwargs)
    shared = arguments[position + 1 : position + 3]
    picks = picks.to(shared[0].device, non_blocking=True)
    arguments[position + 1 : position + 3] = [tensor.index_select(1, picks) for tensor in shared]
    results = list(op(*arguments, **kwargs))
    if position:  # backward: query heads that picked the same KV head add up
        for index, tensor in enumerate(shared, start=1):
            results[index] = tensor.new_zeros(tensor.shape).index_add_(1, picks, results[index])
    return results
