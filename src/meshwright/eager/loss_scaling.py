"""Loss scaling for fp16 in an ordinary loop, where the user calls `backward` on an unscaled loss.

Gradients are scaled where they enter the autograd nodes that a call of the model made, and unscaled
where they leave them. Everywhere else, `.grad` included, they have their true values.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from meshwright import _torch
from meshwright._torch import Args, AutogradNode, Kwargs
from meshwright.errors import InexactError
from meshwright.model.gradients import gradient_norm, optimized_parameters
from meshwright.model.inputs import in_train_step
from meshwright.model.precision import check_overflow
from meshwright.plan.parallelized import Parallel
from meshwright.tensor.gradient_watch import GradientWatch
from meshwright.tensor.nested import Nested, map_tensors, tensors_of
from meshwright.tensor.sharded import ShardedTensor

Edge = tuple[AutogradNode | None, int]
"""A result of an autograd node."""
_awaiting_backward: weakref.WeakSet[ScaledCall] = weakref.WeakSet()
"""The calls whose backward may still come. Their autograd graphs keep them alive."""
_METADATA_FUNCTIONS = [
    "__get__",
    "__set__",
    "__len__",
    "size",
    "dim",
    "numel",
    "detach",
    "item",
    "register_hook",
    "retain_grad",
]
"""Using a tensor with one of these adds nothing to the autograd graph."""
_VIEW_PROPERTIES = ["T", "mT", "H", "mH", "real", "imag"]
_ADVICE = "return that tensor from the module that you call, or use mw.TrainStep"
_LACKS_INNER_USES = (
    'with precision="fp16" in an ordinary loop, the gradient of a model\'s output lacks what comes '
    "from its uses inside the model, so it cannot be hooked, retained or asked for: use "
    'mw.TrainStep, or precision="bf16"'
)


class LoopScaling:
    """The loss scaling of one model."""

    def __init__(self, state: Parallel) -> None:
        self.state = state
        self.scaled_pass: tuple[int, Tensor] | None = None
        """The backward pass that has entered the model, and its scale."""
        if state.loss_scale is not None:  # for all optimizers, since some are made later
            handle = register_optimizer_step_pre_hook(partial(_skip_overflow, weakref.ref(self)))
            weakref.finalize(self, handle.remove)

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """Wrap a call of the model. Inside it, tensors from earlier calls need no interception."""
        if self.state.loss_scale is None:
            yield
            return
        _intercept(False)
        try:
            yield
        finally:
            _intercept(not _torch.in_backward())

    def begin(self, module: nn.Module) -> ScaledCall:
        assert self.state.loss_scale is not None
        self.scaled_pass = None
        for parameter in module.parameters():
            if parameter.requires_grad and not self.is_hooked(parameter):
                parameter.register_hook(self.unscale_nested)
        return ScaledCall(self, self.state.loss_scale.scale.clone())

    def is_hooked(self, parameter: Tensor) -> bool:
        return self.unscale_nested in _torch.gradient_hooks(parameter)[0]

    def unscale_nested(self, grad: Tensor) -> Tensor | None:
        """Unscale a gradient from the inner backward pass of reentrant activation checkpointing."""
        if self.scaled_pass is None or _torch.running_backward_id() <= self.scaled_pass[0]:
            return None
        return grad / self.scaled_pass[1]


def _skip_overflow(
    owner: weakref.ref[LoopScaling], optimizer: torch.optim.Optimizer, *_: object
) -> None:
    """Before an optimizer's step, adjust the scale, and drop the gradients if any overflowed."""
    scaling, parameters = owner(), optimized_parameters(optimizer)
    if in_train_step.get() or scaling is None or not any(map(scaling.is_hooked, parameters)):
        return
    assert scaling.state.loss_scale is not None
    norm = gradient_norm(parameters, scaling.state)
    if not check_overflow(scaling.state.loss_scale, norm, optimizer):
        for parameter in parameters:
            parameter.grad = None


class ScaledCall:
    """The autograd nodes of one call: those that got their sequence numbers while it ran."""

    def __init__(self, scaling: LoopScaling, scale: Tensor) -> None:
        self.scaling, self.scale = scaling, scale
        self.numbers = range(_torch.next_autograd_number(), 0)

    def end(self, output: Nested) -> Nested:
        for tensor in tensors_of(output):
            tensor.grad_fn  # noqa: B018  (a changed view gets its node when asked for it)
        self.numbers = range(self.numbers.start, _torch.next_autograd_number())
        _awaiting_backward.add(self)
        own = [tensor for tensor in tensors_of(output) if _call_of_node(tensor.grad_fn) is self]
        users: dict[Edge, list[AutogradNode]] = {(t.grad_fn, t.output_nr): [] for t in own}
        for tensor in own:
            self.unscale_at_exits(tensor.grad_fn, users)

        def returned(tensor: Tensor) -> Tensor:
            copy = with_scaled_gradient(tensor)
            if inner_users := users.get((tensor.grad_fn, tensor.output_nr)):
                _refuse_partial_gradient(copy, inner_users)
            return copy

        return map_tensors(output, returned)

    def scale_gradient_of(self, tensor: Tensor) -> Tensor:
        """Return a copy of `tensor` for use outside the call. Its gradient is scaled on entry."""
        self.unscale_at_exits(tensor.grad_fn)
        wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        result = _ScaleGradient.apply(wide, self.scale)
        result.register_hook(self._on_gradient)
        return result.clone()

    def unscale_at_exits(
        self, root: Any, users: Mapping[Edge, list[AutogradNode]] | None = None
    ) -> None:
        """Unscale along every edge that leaves the call's nodes, from `root` down.

        The nodes on the way that use one of the results in `users` are added there.
        """
        waiting = [root]
        while waiting:
            node = waiting.pop()
            if ScaledCall in node.metadata:
                continue
            node.metadata[ScaledCall], factors = self, {}
            for index, (child, place) in enumerate(node.next_functions):
                if users and (child, place) in users:
                    users[child, place].append(node)
                if (owner := _call_of_node(child)) is self:
                    waiting.append(child)
                elif owner is not None:
                    owner.unscale_at_exits(child)
                    factors[index] = owner.scale / self.scale
                elif child is not None:
                    factors[index] = 1 / self.scale
            if factors:
                node.register_hook(partial(_rescaled, factors))

    def _on_gradient(self, grad: Tensor) -> None:
        if torch.is_grad_enabled():
            raise InexactError(
                'with precision="fp16" an ordinary loop cannot differentiate a gradient: use '
                'mw.TrainStep, or precision="bf16"'
            )
        _intercept(False)
        self.scaling.scaled_pass = _torch.running_backward_id(), self.scale
        _torch.after_backward(partial(self._after_backward, _torch.backward_keeps_graph()))

    def _after_backward(self, keeps_graph: bool) -> None:
        self.scaling.scaled_pass = None
        if not keeps_graph:
            _awaiting_backward.discard(self)
        _intercept(True)


def _refuse_partial_gradient(copy: Tensor, inner_users: Sequence[AutogradNode]) -> None:
    """`copy` has left the model in place of a tensor that these nodes use."""
    watch = GradientWatch(copy)

    def refuse_if(is_wanted: Callable[[], bool], _: object) -> None:
        if is_wanted():
            raise InexactError(_LACKS_INNER_USES)

    for node in inner_users:
        node.register_prehook(_torch.OwnHook(refuse_if, watch.is_wanted))
    copy.register_hook(_torch.OwnHook(refuse_if, watch.is_backward_input))  # no user runs then


def _rescaled(
    factors: dict[int, Tensor], grads: Sequence[Tensor | None], _: object
) -> tuple[Tensor | None, ...]:
    return tuple(
        grad * factors[index] if index in factors and grad is not None else grad
        for index, grad in enumerate(grads)
    )


def _call_of_node(node: AutogradNode | None) -> ScaledCall | None:
    number = -1 if node is None else _torch.autograd_number(node)
    return next((call for call in _awaiting_backward if number in call.numbers), None)


def _call_that_made(tensor: Tensor) -> ScaledCall | None:
    if not tensor.requires_grad:
        return None
    return _call_of_node(tensor.grad_fn) or _call_of_node(_torch.base_of(tensor).grad_fn)


def with_scaled_gradient(tensor: Tensor) -> Tensor:
    call = _call_that_made(tensor)
    return tensor if call is None else call.scale_gradient_of(tensor)


def _intercept(wanted: bool) -> None:
    """Turn `_on_use` on or off.

    A hook or an attribute may carry a tensor out of the model, and only its use shows that.
    """
    is_on = wanted and len(_awaiting_backward) > 0
    handler: Any = classmethod(_on_use) if is_on else _torch.no_torch_function
    if is_on or vars(ShardedTensor)["__torch_function__"] is not handler:
        ShardedTensor.__torch_function__ = handler  # type: ignore[method-assign]


def _on_use(
    kind: type, function: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
) -> object:
    """`ShardedTensor.__torch_function__` between forward and backward."""
    if not _awaiting_backward:
        _intercept(False)
    name, kwargs = getattr(function, "__name__", ""), kwargs or {}
    is_view = name == "__get__" and getattr(function.__self__, "__name__", "") in _VIEW_PROPERTIES
    with _torch.without_torch_function():
        if (name in _METADATA_FUNCTIONS and not is_view) or _torch.in_backward():
            return function(*args, **kwargs)
        if _torch.in_custom_function() and any(map(_call_that_made, tensors_of((args, kwargs)))):
            raise InexactError(
                'with precision="fp16", a torch.autograd.Function cannot take a tensor from '
                f"inside the model: {_ADVICE}"
            )
        if torch.is_grad_enabled():
            writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            if writes and any(map(_call_that_made, tensors_of(args[:1]))):
                raise InexactError(
                    f'with precision="fp16", {name} cannot change a tensor from inside the '
                    f"model: {_ADVICE}"
                )
            args, kwargs = map_tensors((args, kwargs), with_scaled_gradient)
        return function(*args, **kwargs)


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None
