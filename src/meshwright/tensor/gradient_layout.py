"""Gives the gradient of a sharded leaf the leaf's layout, whichever it arrives in."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from meshwright import _torch
from meshwright.layout.layout import Layout
from meshwright.layout.storage import accumulation_layout, compute_layout, one_owner_layout
from meshwright.rules.call import Operand
from meshwright.target import target_of
from meshwright.tensor import order, replicated
from meshwright.tensor.sharded import ShardedTensor, copy_of, layout_of, relayout
from meshwright.tensor.spec import Spec
from meshwright.tensor.strides import is_dense


class GradientLayout:
    """The hook that reshards a leaf's gradient to the leaf's own layout."""

    accumulates_at: int | None = None
    """The ZeRO level during gradient accumulation, when gradients may stay partial sums."""
    postponed: ClassVar[dict[int, dict[Tensor, bool]]] = {}
    """By backward pass, the weights whose sums may wait until it ends, and whether each does."""

    def __init__(self, leaf: ShardedTensor) -> None:
        self._layout, self._is_weight = leaf._spec.layout.reduced(), leaf._spec.operand.is_weight
        grid, self._tag = self._layout.grid, order.tag_of(leaf)
        self._ranks, self._spec = (grid.parent or grid).ranks, leaf._spec
        self._strides = leaf.stride() if is_dense(leaf) else None
        """Autograd would copy a gradient with any others."""
        self._dtype_and_device: tuple[torch.dtype, torch.device] | None = None

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or _torch.is_batched(grad):  # vmap's are returned, not stored
            return None
        if type(grad) is Tensor:
            replicated.ledger(self._layout.grid).note("a plain gradient", grad)
        if self._is_weight:
            order.arrivals[self._ranks] = hash((order.arrivals[self._ranks], self._tag))
            if order.active:
                grad._tag = self._tag  # type: ignore[attr-defined]
        arrived = grad
        if self._is_weight and not target_of(grad.device).sums_in_fixed_order:
            grad = _from_one_owner(grad, self._layout)
        if torch.is_grad_enabled():  # a gradient of a gradient is being prepared
            return relayout(grad, self._layout)
        if (dtype_and_device := (grad.dtype, grad.device)) != self._dtype_and_device:
            self._dtype_and_device = dtype_and_device
            operand = Operand(self._layout, grad.dtype, self._is_weight)
            self._spec = Spec(operand, grad.device, self._strides)
        spec, zero = self._spec, GradientLayout.accumulates_at
        if zero is None and self._is_weight and self._postpone():
            zero = 0
        if zero is not None and self._is_weight and isinstance(grad, ShardedTensor):
            spec = spec.relaid(accumulation_layout(layout_of(grad), self._layout, zero))
        if _is_ready(grad, spec):
            grad._spec = spec  # type: ignore[attr-defined]
            return None if grad is arrived else grad
        # Autograd may keep this tensor and add to it, so it needs memory of its own.
        return ShardedTensor(spec.conforming(copy_of(grad, spec.layout)._local), spec)

    def _postpone(self) -> bool:
        """Leave the sum to the end of backward, unless something needs the gradient before."""
        waiting = self.postponed.get(_torch.running_backward_id())
        leaf = None if waiting is None or order.active else _torch.accumulating_leaf()
        if waiting is None or leaf is None or leaf not in waiting or leaf.grad is not None:
            return False
        waiting[leaf] = self._layout is compute_layout(self._layout)
        return waiting[leaf]


def is_hooked(leaf: Tensor) -> bool:
    """Whether a hook other than `GradientLayout` will see the leaf's gradient."""
    before, after = _torch.gradient_hooks(leaf)
    return bool(after) or not all(isinstance(hook, GradientLayout) for hook in before)


def _from_one_owner(grad: Tensor, final: Layout) -> Tensor:
    is_sharded = isinstance(grad, ShardedTensor)
    made = layout_of(grad) if is_sharded else Layout.replicated(final.grid, grad.shape)
    owned = one_owner_layout(made, final, final.grid.names)
    return grad if owned is made else relayout(grad, owned)


def _is_ready(grad: Tensor, spec: Spec) -> bool:
    """Whether a gradient fits `spec` as it is. Autograd then copies it only if it is shared."""
    if not isinstance(grad, ShardedTensor) or grad._memory.watcher is not None:
        return False
    held = grad._spec
    return held.layout is spec.layout and held.strides == spec.strides and not held.offset


def requires_grad_(tensor: ShardedTensor, mode: bool = True) -> ShardedTensor:
    """`ShardedTensor.requires_grad_`, which gives a leaf its `GradientLayout`."""
    Tensor.requires_grad_(tensor, mode)
    if mode and tensor.is_leaf:
        with _torch.no_function_modes():  # a trace would hide the real tensor's hooks
            hooks = _torch.gradient_hooks(tensor)[0]
        if not any(isinstance(hook, GradientLayout) for hook in hooks):
            tensor.register_hook(GradientLayout(tensor))
    return tensor


def register_hook(
    tensor: ShardedTensor, hook: Callable[[Tensor], Tensor | None]
) -> RemovableHandle:
    """`ShardedTensor.register_hook`. `GradientLayout` stays last, to reshard what hooks return."""
    handle = Tensor.register_hook(tensor, hook)
    if tensor.is_leaf and not isinstance(hook, GradientLayout):
        if last := vars(tensor).get("_last_hook"):
            last.remove()
        vars(tensor)["_last_hook"] = Tensor.register_hook(tensor, GradientLayout(tensor))
    return handle


def lay_out_assigned_gradient(leaf: Tensor) -> None:
    """Reshard a gradient that was assigned to `.grad`, and so passed no hook."""
    if not isinstance(leaf, ShardedTensor) or (grad := leaf.grad) is None:
        return
    if type(grad) is Tensor:
        replicated.ledger(leaf._spec.layout.grid).note("a gradient that was assigned", grad)
    if not isinstance(grad, ShardedTensor) or grad._spec.layout is not leaf._spec.layout:
        leaf.grad = copy_of(grad, leaf._spec.layout)
