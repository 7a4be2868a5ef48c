"""Softmax and the normalization layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import OpOverload, op_name
from meshwright.rules.call import OpCall, on_contiguous
from meshwright.rules.reductions import mean_over, widened
from meshwright.rules.signature import UNSHARDED, Dim, Kernel, Signature, Site, all_but, dim, dims
from meshwright.rules.table import declare, rewrite, rule

aten = torch.ops.aten


declare("_log_softmax _log_softmax_backward_data _softmax_backward_data", allocates=True)
declare("native_layer_norm_backward", allocates=True, sums_missing_dims=True)


@rule("_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data")
def softmax(call: OpCall) -> Signature:
    along, name, dtype = call.dim(), op_name(call.op), call.dtype

    def forward(scores: Tensor, *args: Any) -> Tensor:
        shifted = widened(scores) - scores.amax(along, keepdim=True)
        weights = shifted.exp()
        total = weights.sum(along, keepdim=True)
        return (shifted - total.log() if "log" in name else weights / total).to(dtype)

    def backward(grad: Tensor, output: Tensor, *args: Any) -> Tensor:
        grad, output = widened(grad), widened(output)
        if "log" in name:
            return (grad - output.exp() * grad.sum(along, keepdim=True)).to(dtype)
        return ((grad - (grad * output).sum(along, keepdim=True)) * output).to(dtype)

    each = all_but(len(call.shape), [] if all(call.shape) else [along])
    return Signature(
        [each] * len(call.operands),
        [each],
        decomposed=[along],
        decomposition=backward if "backward" in name else forward,
    )


@rule("_safe_softmax")
def safe_softmax(call: OpCall) -> Signature:
    kept = all_but(len(call.shape), [call.dim()])
    return Signature([kept], [kept])


@rule("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def layer_norm(call: OpCall) -> Signature:
    ndim, count = call["input"].ndim, len(call["normalized_shape"])
    samples, affine = all_but(ndim, range(ndim - count, ndim)), [UNSHARDED] * count
    operands = call.given(
        grad_out=samples, input=samples, mean=samples, rstd=samples, weight=affine, bias=affine
    )
    others = affine if "backward" in op_name(call.op) else samples
    return Signature(
        operands,
        [samples] + [others] * (len(call.results) - 1),
        local=lambda site: Kernel(on_contiguous(call.op)),
    )


@rule("native_group_norm native_group_norm_backward")
def group_norm(call: OpCall) -> Signature:
    ndim = call["input"].ndim
    samples, stats = all_but(ndim, range(1, ndim)), dims([0, None])
    operands = call.given(
        grad_out=samples,
        input=samples,
        mean=stats,
        rstd=stats,
        weight=[UNSHARDED],
        bias=[UNSHARDED],
    )
    others = [UNSHARDED] if "backward" in op_name(call.op) else stats

    def local(site: Site) -> Kernel:
        return Kernel(on_contiguous(call.op), {"N": site.operands[0][0].size})

    return Signature(operands, [samples, others, others], local=local)


@rewrite("native_batch_norm _native_batch_norm_legit.default cudnn_batch_norm miopen_batch_norm")
def functional_batch_norm(op: OpOverload, arguments: dict[str, Any]) -> Any:
    """Spells out the update of the running statistics, which these ops' schemas do not show."""
    x, weight, bias, mean, var, training, momentum, eps = arguments.values()
    if mean is None:
        results = aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)
    else:
        *results, new_mean, new_var = aten._native_batch_norm_legit_functional(*arguments.values())
        if training:
            mean.copy_(new_mean)
            var.copy_(new_var)
    if op_name(op) == "cudnn_batch_norm":
        return (*results, torch.empty(0, dtype=torch.uint8, device=x.device))
    return tuple(results)


@rewrite("cudnn_batch_norm_backward miopen_batch_norm_backward")
def native_batch_norm_backward(op: OpOverload, arguments: dict[str, Any]) -> Any:
    x, grad, *statistics, eps = list(arguments.values())[:8]
    return aten.native_batch_norm_backward(grad, x, *statistics, True, eps, [True] * 3)


@rewrite("native_batch_norm_backward")
def batch_norm_backward_without_buffers(op: OpOverload, arguments: dict[str, Any]) -> Any:
    """In training it does not read them, so they may change before it runs."""
    if not arguments["train"] or arguments["running_mean"] is None:
        return NotImplemented
    return op(**{**arguments, "running_mean": None, "running_var": None})


def _batch_norm_signature(
    call: OpCall, training: bool, decomposition: Callable[..., Any]
) -> Signature:
    ndim = call["input"].ndim

    def factors(shape: tuple[int, ...]) -> list[Dim]:
        if len(shape) == ndim:
            return all_but(ndim)
        return [dim(1) if shape == (call["input"].shape[1],) else UNSHARDED]

    others = [index for index in range(ndim) if index != 1]
    return Signature(
        [factors(operand.shape) for operand in call.operands],
        [factors(result.shape) if result else [] for result in call.results],
        decomposed=others,
        decomposition=lambda *args: decomposition(others, training, *args),
    )


@rule("_native_batch_norm_legit_functional _native_batch_norm_legit.no_stats")
def batch_norm(call: OpCall) -> Signature:
    has_stats = call.get("running_mean") is not None

    def over_all_ranks(others: list[int], training: bool, x: Tensor, *args: Any) -> Any:
        weight, bias, *running, _, momentum, eps = args
        wide = widened(x)
        if training:
            mean = mean_over(wide, others)
            var = mean_over((wide - mean).square(), others)
        else:
            mean, var = (_by_channel(statistic, x) for statistic in running)
        scale = (var + eps).rsqrt()
        output = (wide - mean) * scale
        output = output if weight is None else output * _by_channel(weight, x)
        output = output if bias is None else output + _by_channel(bias, x)
        saved = [mean.view(-1), scale.view(-1)]
        if has_stats and training:
            count = x.numel() // x.shape[1]
            seen = (mean.view(-1), var.view(-1) * (count / (count - 1) if count > 1 else math.nan))
            running = [
                old * (1 - momentum) + new * momentum
                for old, new in zip(running, seen, strict=True)
            ]
        made = zip([output, *saved, *running], call.results, strict=True)
        return tuple(
            (tensor if tensor.shape == result.shape else tensor.new_zeros(result.shape)).to(
                result.dtype
            )
            for tensor, result in made
            if result
        )

    return _batch_norm_signature(call, call["training"], over_all_ranks)


@rule("native_batch_norm_backward")
def batch_norm_backward(call: OpCall) -> Signature:
    def over_all_ranks(
        others: list[int], training: bool, grad: Tensor, x: Tensor, *args: Any
    ) -> Any:
        weight, running_mean, running_var, saved_mean, saved_scale, _, eps, _ = args
        mean = _by_channel(saved_mean if training else running_mean, x)
        scale = _by_channel(saved_scale if training else (running_var + eps).rsqrt(), x)
        grad, normalized = widened(grad), (widened(x) - mean) * scale
        grad_bias, grad_weight = grad.sum(others), (grad * normalized).sum(others)
        if training:
            count = x.numel() // x.shape[1]
            grad = (
                grad
                - (_by_channel(grad_bias, x) + normalized * _by_channel(grad_weight, x)) / count
            )
        grad = grad * (scale if weight is None else scale * _by_channel(weight, x))
        made = zip((grad, grad_weight, grad_bias), call.results, strict=True)
        return tuple(result and tensor.to(result.dtype) for tensor, result in made)

    return _batch_norm_signature(call, call["train"], over_all_ranks)


def _by_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.view(1, -1, *[1] * (like.ndim - 2))
