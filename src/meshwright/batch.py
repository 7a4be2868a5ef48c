"""How a batch is passed to a model, and how its loss is found."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.errors import MeshwrightError
from meshwright.plan.parallelized import LossFn, autocast
from meshwright.plan.plan import Plan
from meshwright.tensor.marks import aliased_among
from meshwright.tensor.nested import tensors_of

Batch = object
"""Whatever the user's loader yields: a tensor, or containers that hold tensors and other values."""
Metrics = dict[str, Tensor]
StepFunction = Callable[[nn.Module, Batch], object]
"""What a step computes from the model and a batch: a loss, or the model's outputs."""


def batch_size(batch: Batch) -> int | None:
    """The number of samples: the commonest first dim, other than 1, among the batch's tensors.

    The earliest wins a tie.
    """
    counts = Counter(tensor.shape[0] for tensor in tensors_of(batch) if tensor.ndim)
    return max(counts, key=lambda size: (size != 1, counts[size])) if counts else None


def sample_tensors(batch: Batch) -> frozenset[int]:
    """The positions, in `tensors_of(batch)`, of the tensors whose first dim is the batch dim."""
    size, tensors = batch_size(batch), tensors_of(batch)
    return frozenset(i for i, tensor in enumerate(tensors) if size and tensor.shape[:1] == (size,))


def write_back(batch: Batch, index: int, values: Tensor) -> None:
    """Copy what a step has written to its copy of a tensor into the caller's batch."""
    tensors = tensors_of(batch)
    target, is_aliased = tensors[index], index in aliased_among(dict(enumerate(tensors)))
    if is_aliased and not torch.equal(target, values.to(target.device)):
        raise MeshwrightError(
            "the step writes to a tensor of the batch whose memory another one shares, as labels "
            "that are the inputs do: clone it first"
        )
    with torch.set_grad_enabled(values.requires_grad):
        target.copy_(values)


def call_model(model: nn.Module, batch: Batch) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, list | tuple) else model(batch)


def call_on_inputs(model: nn.Module, batch: Batch) -> Any:
    """Like `call_model`, but without the items that `forward` does not take, such as targets."""
    parameters = inspect.signature(model.forward).parameters
    kinds = [parameter.kind for parameter in parameters.values()]
    if isinstance(batch, Mapping) and inspect.Parameter.VAR_KEYWORD not in kinds:
        named = {key: value for key, value in batch.items() if key in parameters}
        batch = named or tuple(batch.values())
    if isinstance(batch, list | tuple) and inspect.Parameter.VAR_POSITIONAL not in kinds:
        batch = batch[: sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)]
    return call_model(model, batch)


def default_loss(model: nn.Module, batch: Batch) -> Tensor:
    output = call_model(model, batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, list | tuple) and loss:
        loss = loss[0]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise MeshwrightError(
            "the model's output has no scalar `loss`: put labels in the batch, or pass "
            "loss_fn(model, batch)"
        )
    return loss


def loss_function(loss_fn: LossFn | None, plan: Plan, device: torch.device) -> StepFunction:
    """Wrap `loss_fn`, or the default loss, in the plan's autocast and a check of its result."""

    def loss(model: nn.Module, batch: Batch) -> Tensor | tuple[Tensor, Metrics]:
        with autocast(plan, device):
            loss, metrics = loss_and_metrics((loss_fn or default_loss)(model, batch))
        return (loss, metrics) if metrics else loss

    return loss


def loss_and_metrics(result: object) -> tuple[Tensor, Metrics]:
    """Check what a `loss_fn` has returned, and split it into the loss and detached metrics."""
    if isinstance(result, tuple | list) and len(result) == 2:
        loss, metrics = result
    else:
        loss, metrics = result, {}
    if not isinstance(metrics, Mapping):
        raise MeshwrightError(
            f"beside the loss, loss_fn may return a dict of tensors, not a {type(metrics).__name__}"
        )
    for name, metric in metrics.items():
        if not isinstance(metric, Tensor):
            raise MeshwrightError(
                f"the metric {name!r} must be a tensor, not a {type(metric).__name__}"
            )
    return _checked_loss(loss), {name: metric.detach() for name, metric in metrics.items()}


def _checked_loss(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        found = (
            f"a {loss.dtype} tensor of shape {list(loss.shape)}"
            if isinstance(loss, Tensor)
            else repr(loss)
        )
        raise MeshwrightError(f"loss_fn must return a scalar float tensor, not {found}")
    return loss.reshape(()) if loss.ndim else loss
