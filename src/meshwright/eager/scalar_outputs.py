"""A scalar leaves the model as a plain tensor. To autograd it stays the tensor that it was inside.

So a hook on a returned term of the loss, or `autograd.grad` for it, sees forward's uses of it too.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid
from meshwright.model.inputs import plain_scalar
from meshwright.tensor.gradient_watch import GradientWatch
from meshwright.tensor.outside import MADE_PLAIN
from meshwright.tensor.sharded import ShardedTensor, layout_of, relayout

_GIVEN = "_plain_gradient"


def as_output(tensor: Tensor, grid: Grid) -> Tensor:
    if tensor.ndim or not isinstance(tensor, ShardedTensor):
        return tensor
    node = tensor.grad_fn
    is_transformed = _torch.in_function_transform() or _torch.in_forward_mode()
    if node is None or is_transformed or not torch.is_grad_enabled():
        return plain_scalar(tensor, grid)
    _torch.node_metadata(node)[MADE_PLAIN] = True
    node.register_prehook(_torch.OwnHook(_sharded, tensor.output_nr, layout_of(tensor).reduced()))
    twin = _torch.with_history_of(tensor, plain_scalar(tensor.detach(), grid))
    GradientWatch.extend_to(twin)
    return twin


def _sharded(
    index: int, layout: Layout, grads: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """From a plain gradient, the backward of a mean would make all rows on every rank."""
    result = list(grads)
    if (grad := grads[index]) is not None and not isinstance(grad, ShardedTensor):
        result[index] = sharded = relayout(grad, layout)
        vars(sharded)[_GIVEN] = grad.detach()
    return tuple(result)


def given_gradient(grad: Tensor) -> Tensor:
    """An output's gradient, as the code outside the model has sent it."""
    return getattr(grad, _GIVEN, grad)
