"""A forward graph to plan from, even of a model that no static step could run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from meshwright.capture.batches import call_on_inputs
from meshwright.capture.capture import capture
from meshwright.capture.garbage import collecting_once
from meshwright.capture.ir import Graph
from meshwright.errors import CaptureError
from meshwright.rules.native_random import Native, drawing_natively
from meshwright.tensor.nested import map_tensors
from meshwright.tensor.sharded import full_of


@collecting_once()
def sketch(model: nn.Module, example: Any, loss_fn: Any, device: torch.device) -> Graph:
    """The forward graph of a plain model, to plan from. It is never run."""

    def forward(model: nn.Module, batch: Any) -> Any:
        if loss_fn is not None:
            return loss_fn(model, batch)
        return call_on_inputs(model, batch)

    def record(batch: Any, real: bool = False) -> Graph:
        try:
            return capture(model, forward, batch, device, roots=[loss_fn], real=real).graph
        except RuntimeError as error:
            if "require grad" not in str(error):
                raise
        # The model differentiates in its forward, as a gradient penalty does.
        forward_with_grad = torch.enable_grad()(forward)
        return capture(model, forward_with_grad, batch, device, roots=[loss_fn], real=real).graph

    example = map_tensors(example, full_of)
    with drawing_natively(Native.ATTENTION):
        with contextlib.suppress(CaptureError):
            return record(example)
        with evaluating(model):  # LayerDrop and its like branch only in training
            with contextlib.suppress(CaptureError):
                return record(example)
            weight = next(model.parameters())
            example = (
                example if weight.is_meta else map_tensors(example, lambda t: t.to(weight.device))
            )
            return record(example, real=not weight.is_meta)


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    flags = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train(flags[0][1])  # a module may do more in `train` than set its flag
        for module, flag in flags:
            module.training = flag
