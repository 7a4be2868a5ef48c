"""The autograd nodes of a segment: one for each output, and *gates* in front of what those link to.

A gate returns an empty token, which the linked outputs take. So autograd comes to a gate only if
one of them has a gradient, and after all of them. No gradient flows along a token's edge: the
outputs hand theirs to the call, and the gates ask the call for their own.

    hidden = Output(SourceGate(body's weights))
    logits = Output(InnerGate(hidden), SourceGate(head's weights))
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from meshwright._torch import AutogradNode
from meshwright.tensor.outside import MADE_PLAIN
from meshwright.trace.encoding import Ref


class GradientExchange(Protocol):
    def arrive(self, ref: Ref, grad: Tensor | None) -> None:
        """An output has got its gradient."""

    def source_gradients(self, refs: Sequence[Ref]) -> list[Tensor | None]: ...

    def inner_gradient(self, ref: Ref, node: AutogradNode) -> Tensor | None: ...

    def is_read_by_backward(self, ref: Ref) -> bool: ...


def _set_up(ctx: Any, call: GradientExchange) -> None:
    ctx.call, ctx.metadata[MADE_PLAIN] = call, True
    ctx.set_materialize_grads(False)


class Output(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: GradientExchange,
        ref: Ref,
        gates: list[Any],
        values: list[Tensor],
        *tokens: Tensor,
    ) -> Tensor:
        """`gates` are all source gates. `values` hides the one tensor from autograd."""
        _set_up(ctx, call)
        ctx.ref, ctx.runs_before = ref, gates
        return values[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, ...]:  # type: ignore[override]
        ctx.call.arrive(ctx.ref, grad)
        return (None,) * len(ctx.needs_input_grad)


class SourceGate(torch.autograd.Function):
    """For inputs that the same outputs link to. It is older than every output, so it runs later."""

    @staticmethod
    def forward(
        ctx: Any, call: GradientExchange, refs: list[Ref], device: torch.device, *sources: Tensor
    ) -> Tensor:
        _set_up(ctx, call)
        ctx.refs = refs
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, None, *ctx.call.source_gradients(ctx.refs)


class InnerGate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: GradientExchange, ref: Ref, device: torch.device, inner: Tensor
    ) -> Tensor:
        _set_up(ctx, call)
        ctx.ref = ref
        if call.is_read_by_backward(ref):
            ctx.save_for_backward(inner)  # as its users would: it holds what `.data` was set to
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, None, None, ctx.call.inner_gradient(ctx.ref, ctx.next_functions[0][0])


class Guard(torch.autograd.Function):
    """Returns its first `count` tensors. A backward pass towards any tensor calls `check`."""

    @staticmethod
    def forward(
        ctx: Any, check: Callable[[], None], count: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.check, ctx.others, ctx.metadata[MADE_PLAIN] = check, len(tensors) - count, True
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.check()
        return None, None, *grads, *(None,) * ctx.others
