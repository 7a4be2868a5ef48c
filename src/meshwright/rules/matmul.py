"""Matrix products."""

from __future__ import annotations

from typing import Any

import torch

from meshwright._torch import op_name
from meshwright.rules.call import OpCall
from meshwright.rules.signature import WHOLE, Kernel, Signature, all_but, broadcast, dims, parse
from meshwright.rules.table import rule

_PRODUCTS = {
    "mm": "m k, k n -> m n",
    "bmm": "b m k, b k n -> b m n",
    "mv": "m k, k -> m",
    "dot": "k, k -> ",
}


def _whole_for_optimizers(call: OpCall) -> Signature | None:
    """Muon iterates on weights in bf16, where the rounding of a split sum grows with each pass."""
    if not all(operand.is_weight and operand.dtype.itemsize == 2 for operand in call.operands):
        return None
    tensors = [[WHOLE] * operand.ndim for operand in call.operands]
    return Signature(tensors, [[WHOLE] * len(call.shape)])


@rule(" ".join(_PRODUCTS))
def product(call: OpCall) -> Signature:
    notation = _PRODUCTS[op_name(call.op)]
    return _whole_for_optimizers(call) or parse(notation, call, linear=[[0], [1]])


@rule("addmm baddbmm")
def product_with_bias(call: OpCall) -> Signature:
    *batch, row, column = range(len(call.shape))
    return _whole_for_optimizers(call) or Signature(
        [
            broadcast(call.operands[0].shape, call.shape),
            dims([*batch, row, "k"]),
            dims([*batch, "k", column]),
        ],
        [all_but(len(call.shape))],
        added_once=[0],
        handles_empty=True,
    )


@rule("_grouped_mm")
def grouped_product(call: OpCall) -> Signature | None:
    """The dim that `offs` divides into groups stays whole."""
    left, right = call.operands[0].ndim, call.operands[1].ndim
    notation = {
        (2, 3): "_ k, _ k n, _ -> _ n",
        (2, 2): "m _, _ n, _ -> _ m n",
        (3, 2): "_ m k, k _, _ -> m _",
        (3, 3): "g m k, g k n -> g m n",
    }[left, right]
    if call["bias"] is not None or (call["offs"] is None) != (left == right == 3):
        return None
    return parse(notation, call, local=lambda site: Kernel(_grouped_product))


def _grouped_product(left: torch.Tensor, right: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    product = torch.ops.aten._grouped_mm(_aligned(left), _aligned(right), *args, **kwargs)
    return product.contiguous()


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The kernel wants rows or columns at multiples of 16 bytes, which an uneven cut breaks."""
    step = 16 // tensor.element_size()
    *outer, rows, columns = tensor.stride()
    by_row = columns == 1 and rows >= tensor.shape[-1] and rows % step == 0
    by_column = rows == 1 and columns >= tensor.shape[-2] and columns % step == 0
    is_ambiguous = 1 in tensor.shape[-2:]
    starts = (tensor.storage_offset(), *outer)
    if (by_row or by_column) and not is_ambiguous and not any(n % step for n in starts):
        return tensor
    width = tensor.shape[-1]
    padded = tensor.new_empty(*tensor.shape[:-1], width + -width % step)
    return padded[..., :width].copy_(tensor)


@rule("transformers::grouped_mm_fallback")
def looped_grouped_product(call: OpCall) -> Signature:
    """What transformers traces in place of `_grouped_mm` for dtypes other than bf16."""
    return parse("_ k, _ k n, _ -> _ n", call)


@rule("transformers::grouped_mm_fallback_backward")
def looped_grouped_product_backward(call: OpCall) -> Signature:
    return parse("_ k, _ k n, _, _ n -> _ k, _ k n", call)
