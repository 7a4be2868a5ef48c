"""Turns a tracer on, and reports to it the calls that bypass torch functions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright._torch import in_function_transform
from meshwright.capture.recorder import CALLS_COLLECTIVE, capturing, is_capturing
from meshwright.errors import CaptureError
from meshwright.tensor.nested import tensors_of
from meshwright.trace.ambient import ambient
from meshwright.trace.backward import (
    HAS_FUNCTION,
    by_position,
    is_librarys,
    packs_exactly,
)
from meshwright.trace.calls import CallKind, kind_of
from meshwright.trace.expert_sums import unchunked_expert_sums
from meshwright.trace.mask_skipping import skipping_masks_as_usual
from meshwright.trace.tracer import (
    HIDDEN_GRADIENT,
    SCRIPT_WRITES,
    Tracer,
    running_tracer,
    set_running_tracer,
    takes_for_a_leaf,
)


@contextlib.contextmanager
def running(tracer: Tracer, model: nn.Module) -> Iterator[None]:
    _torch.intercept_functions(_apply)
    _torch.report_script_errors(_note_error)
    with contextlib.ExitStack() as stack:
        stack.callback(set_running_tracer, running_tracer())
        stack.callback(setattr, tracer, "breaks", None)  # it refers to this tracer
        if is_capturing.get():
            raise CaptureError("it runs a TrainStep or parallelize inside the step")
        set_running_tracer(tracer)
        stack.enter_context(capturing())
        stack.enter_context(_torch.routing_calls(model, tracer.modules.call))
        stack.enter_context(_torch.outside_tracing())
        # Optimized TorchScript computes its gradients where no mode sees how.
        stack.enter_context(torch.jit.optimized_execution(False))
        stack.enter_context(unchunked_expert_sums())
        if not tracer.is_planning:  # an example may have no values
            stack.enter_context(skipping_masks_as_usual(tracer.modules.running))
        stack.enter_context(tracer.unprofiled).enter_context(_torch.unprofiled())
        stack.enter_context(tracer.op_logger).enter_context(_OpLogger(tracer))
        stack.enter_context(_torch.LowestFunctionMode(tracer))
        stack.callback(tracer.callbacks.close)
        try:
            yield
        except Exception as error:
            if takes_for_a_leaf(error):
                raise CaptureError(SCRIPT_WRITES) from error
            if tracer.failure is None and not tracer.has_hidden_gradient():
                raise
        tracer.check()


class _OpLogger(_torch.DispatchMode):
    """Logs the ops of code that no torch function shows: TorchScript, `torch.func`, extensions."""

    supports_higher_order_operators = True

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tracer = tracer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        tracer = self._tracer
        if tracer.has_ended:
            return op(*args, **(kwargs or {}))
        try:
            with _torch.no_function_modes(), _torch.outside_function_transforms():
                return self._log(tracer, op, args, kwargs or {})
        except Exception as error:
            tracer.note(error)
            raise

    def _log(self, tracer: Tracer, op: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, _torch.OpOverload):
            raise CaptureError(f"it calls {op}, which holds a graph of its own")
        if op.namespace == "profiler" or op is torch.ops.aten.lift_fresh.default:
            return op(*args, **kwargs)
        if op.namespace in ("c10d", "_c10d_functional"):
            raise CaptureError(CALLS_COLLECTIVE)
        if op is _torch.READ_SCALAR:
            return tracer.special.read(op, args, kwargs)
        if _torch.in_custom_function() and any(t.requires_grad for t in tensors_of(args)):
            raise CaptureError(HIDDEN_GRADIENT)
        grad, _, dtype, packs = ambient()  # autocast and autograd's saving have been done
        may_save = packs and not op.is_view and any(t.requires_grad for t in tensors_of(args))
        if may_save and not packs_exactly():
            raise CaptureError(f"it has saved-tensor hooks around {op}, which Python did not call")
        has_scalars = kind_of(op) is CallKind.ARITHMETIC
        return tracer.call(op, args, kwargs, (grad, None, dtype, False), has_scalars, is_op=True)


def _apply(function: Any, args: Any, kwargs: Any) -> Any:
    """An `autograd.Function` is being applied. Outside a step it goes on as usual."""
    tracer = running_tracer()
    if tracer is None or _torch.is_untraced() or in_function_transform():
        return NotImplemented
    if saver := _torch.checkpoint_input_saver(function, args):
        return saver
    if tracer.is_segment and not is_librarys(function) and tracer.break_here(HAS_FUNCTION):
        return NotImplemented
    args = by_position(function, args, kwargs) if kwargs else args
    try:
        tracer.cursor.encode([arg for arg in args if isinstance(arg, Tensor)])
        tracer.special.hooks.watch()
        return tracer.callbacks.apply(function, args)
    except Exception as error:
        tracer.note(error)
        raise


def _note_error(error: Exception) -> None:
    if tracer := running_tracer():
        tracer.note(error)
