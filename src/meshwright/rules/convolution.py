"""Convolution, pooling and resizing. Spatial dims stay whole."""

from __future__ import annotations

from typing import Any

import torch

from meshwright._torch import op_name
from meshwright.rules.call import OpCall
from meshwright.rules.signature import WHOLE, Dim, Kernel, Signature, Site, all_but, dims
from meshwright.rules.table import rule


def _convolution_dims(call: OpCall) -> dict[str, list[Dim]]:
    space = [WHOLE] * (call["input"].ndim - 2)
    # Groups tie input channels to output channels; only the batch is cut then.
    inward, outward = ("in", "out") if call["groups"] == 1 else (None, None)
    channels = [inward, outward] if call["transposed"] else [outward, inward]
    return {
        "input": dims(["batch", inward]) + space,
        "weight": dims(channels) + space,
        "bias": dims([outward]),
        "grad_output": dims(["batch", outward]) + space,
    }


@rule("convolution")
def convolution(call: OpCall) -> Signature:
    named = _convolution_dims(call)

    def bias_apart(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *rest: Any) -> Any:
        product = torch.ops.aten.convolution(x, weight, None, *rest)
        return product + bias.view(-1, *[1] * (x.ndim - 2))

    return Signature(
        call.given(**named),
        [named["grad_output"]],
        decomposed=["in"] if call["bias"] is not None else [],
        decomposition=bias_apart,
    )


@rule("convolution_backward")
def convolution_backward(call: OpCall) -> Signature:
    named = _convolution_dims(call)

    def bias_apart(grad: torch.Tensor, *args: Any) -> Any:
        *rest, mask = args
        grads = torch.ops.aten.convolution_backward(grad, *rest, [*mask[:2], False])
        return grads[0], grads[1], grad.sum([0, *range(2, grad.ndim)])

    return Signature(
        call.given(**named),
        [named["input"], named["weight"], named["bias"]],
        local=lambda site: Kernel(changes={"bias_sizes": [site.operands[0][1].size]}),
        decomposed=["in"] if call["output_mask"][2] else [],
        decomposition=bias_apart,
    )


_SPATIAL = """
    max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d
    _adaptive_avg_pool3d adaptive_max_pool2d upsample_nearest1d upsample_nearest2d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d
"""


@rule(" ".join(f"{name} {name}_backward" for name in _SPATIAL.split()))
def spatial(call: OpCall) -> Signature:
    ndim = len(call.shape)
    count = next(n for n in (1, 2, 3) if f"{n}d" in op_name(call.op))
    kept = all_but(ndim, range(ndim - count, ndim))

    def local(site: Site) -> Kernel:
        return Kernel(changes={"input_size": site.shape()} if call.get("input_size") else {})

    return Signature([kept] * len(call.operands), [kept] * len(call.results), local=local)
