"""Changes of layout that autograd can follow.

A gradient is a global value like any other, so it is right in any layout. These functions hand
it back in the layout of the forward value, where the ops before them will want it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from meshwright._torch import gradient_hooks
from meshwright.comm import world
from meshwright.errors import LayoutError
from meshwright.layout.layout import Layout
from meshwright.layout.placement import Partial
from meshwright.rules.call import Operand
from meshwright.tensor import order, sharded
from meshwright.tensor.spec import Spec

if TYPE_CHECKING:
    from meshwright.tensor.sharded import ShardedTensor


def relayout(tensor: Tensor, target: Layout) -> ShardedTensor:
    """Any tensor, plain or sharded, under `target`."""
    if isinstance(tensor, sharded.ShardedTensor) and sharded.layout_of(tensor) is target:
        return tensor
    return _Relayout.apply(tensor, target)


class _Relayout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, target: Layout) -> Tensor:
        is_sharded = isinstance(tensor, sharded.ShardedTensor)
        ctx.source = sharded.layout_of(tensor).reduced() if is_sharded else None
        ctx.target = target
        return sharded.copy_of(tensor, target)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:  # type: ignore[override]
        return sharded.copy_of(tangent, ctx.target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if ctx.source is not None:
            return relayout(grad, ctx.source), None
        return (grad.full() if isinstance(grad, sharded.ShardedTensor) else grad), None


class Full(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        ctx.source, ctx.made_plain = sharded.layout_of(tensor).reduced(), True
        return sharded.full_of(tensor)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:  # type: ignore[override]
        return sharded.full_of(tangent)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return relayout(grad, ctx.source)


class Local(torch.autograd.Function):
    """Ranks that hold the same shard are taken to do the same with it."""

    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        if tensor._memory.watcher is not None:
            tensor._memory.watcher.peek(tensor)
        ctx.held, ctx.made_plain = tensor._spec.layout, True
        if tensor._spec.layout.is_partial and tensor._memory.partial_shard is not None:
            return tensor._local.clone()  # a later op may reduce this memory where it lies
        return tensor._local.detach()

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:  # type: ignore[override]
        return sharded.copy_of(tangent, ctx.held)._local

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Autograd cannot see that two results share a gradient's memory, and would keep both.
        return FromLocal.apply(sharded.full_of(grad).clone(), ctx.held.reduced())


class FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: Layout) -> Tensor:
        ctx.layout, ctx.shape = layout, local.shape
        spec = Spec(Operand(layout, local.dtype), local.device)
        if world.rank() not in layout.grid:
            return sharded.ShardedTensor(spec.empty_local(), spec)
        return sharded.ShardedTensor(spec.conforming(local.detach()), spec)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        layout = ctx.layout
        local = relayout(grad, layout.reduced()).local().clone()
        for placement, size in zip(layout.placements, layout.grid.sizes, strict=True):
            if isinstance(placement, Partial) and placement.op in ("max", "min"):
                raise LayoutError(f"the terms of {placement} have no gradient: detach them")
            if placement == Partial("avg"):
                local = local / size
        return (local if world.rank() in layout.grid else local.new_zeros(ctx.shape)), None


class GradientLayout:
    """The hook that gives a leaf's gradient the leaf's own layout."""

    def __init__(self, leaf: ShardedTensor) -> None:
        self._layout, self._is_weight = leaf._spec.layout.reduced(), leaf._spec.operand.is_weight
        grid, self._tag = self._layout.grid, order.tag_of(leaf)
        self._ranks, self._spec = (grid.parent or grid).ranks, leaf._spec
        self._kind: Any = None

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        if self._is_weight:
            order.arrivals[self._ranks] = hash((order.arrivals[self._ranks], self._tag))
            if order.watch:
                grad._tag = self._tag  # type: ignore[attr-defined]
        if torch.is_grad_enabled():  # a gradient of a gradient is being prepared
            return relayout(grad, self._layout)
        if (kind := (grad.dtype, grad.device)) != self._kind:
            self._kind = kind
            self._spec = Spec(Operand(self._layout, grad.dtype, self._is_weight), grad.device)
        spec = self._spec
        if _is_ready(grad, spec):
            grad._spec = spec  # type: ignore[attr-defined]
            return None
        # Autograd may keep this tensor and add to it, so it needs memory of its own.
        return sharded.ShardedTensor(
            spec.conforming(sharded.copy_of(grad, self._layout)._local), spec
        )


def _is_ready(grad: Tensor, spec: Spec) -> bool:
    """Whether a gradient needs no copy: autograd then makes one only if others hold it too."""
    if not isinstance(grad, sharded.ShardedTensor) or grad._memory.watcher is not None:
        return False
    held = grad._spec
    return held.layout is spec.layout and held.strides == spec.strides and not held.offset


def lay_out_gradient(leaf: ShardedTensor) -> None:
    if not any(isinstance(hook, GradientLayout) for hook in gradient_hooks(leaf)[0]):
        leaf.register_hook(GradientLayout(leaf))


def lay_out_like(leaf: Tensor) -> None:
    """Give a gradient that was assigned, and so passed no hook, its leaf's layout."""
    if not isinstance(leaf, sharded.ShardedTensor) or (grad := leaf.grad) is None:
        return
    if not isinstance(grad, sharded.ShardedTensor) or grad._spec.layout is not leaf._spec.layout:
        leaf.grad = sharded.copy_of(grad, leaf._spec.layout)
