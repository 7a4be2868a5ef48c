"""What happens around a call into a parallelized model, at its root or at any module inside it."""

from __future__ import annotations

import contextlib
import copy
import sys
import warnings
import weakref
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import FrameType
from typing import NoReturn

import torch
from torch import nn

from meshwright import _torch
from meshwright._torch import Args, Kwargs
from meshwright.batch import Batch
from meshwright.capture.recorder import is_capturing
from meshwright.comm.buckets import release_buckets
from meshwright.eager.hooks import run_unfused
from meshwright.eager.lockstep import Lockstep
from meshwright.eager.loss_scaling import LoopScaling, ScaledCall, with_scaled_gradient
from meshwright.eager.offload import saving_on_host
from meshwright.eager.scalar_outputs import as_output
from meshwright.eager.zero import Gatherer, begin_forward
from meshwright.errors import MeshwrightError
from meshwright.model.adoption import KNOWN, adopt
from meshwright.model.agreement import StepCheck
from meshwright.model.buffers import check_buffers_filled
from meshwright.model.fast_path import pad_as_fast_path, without_fast_path
from meshwright.model.input_shards import writing_back
from meshwright.model.inputs import (
    in_train_step,
    split_batch,
    takes_local_inputs,
    warn_if_idle,
)
from meshwright.model.offload import offload_model
from meshwright.model.state import gather_when_saved
from meshwright.plan.parallelized import Parallel, autocast, parallel_state, random_mode
from meshwright.runtime.breaks import active_breaks, break_before_other_pipeline, may_have_segments
from meshwright.runtime.segments import OpenSegment
from meshwright.tensor.fallback import depth_of_user_code
from meshwright.tensor.nested import map_tensors
from meshwright.tensor.order import tag_for


@dataclass
class _ActiveCall:
    """The outermost call that is running."""

    module: nn.Module
    frame: FrameType
    error: BaseException | None
    """The exception that was being handled when it began. Any other at its end is its own."""
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    outputs: list[object] = field(default_factory=list)
    scaled: ScaledCall | None = None
    repeats: int = 0
    """How many calls of the same module are running inside it."""
    has_segments: bool = False
    segment: OpenSegment | None = None
    """The last that has begun inside it."""


class CallHooks:
    """Hooks on every module that has parameters, since a user may call any of them.

    Only the outermost call does anything: it compares the ranks' inputs, shards them, and turns on
    autocast. After a graph break, any call may begin a segment.
    """

    def __init__(self, model: nn.Module, state: Parallel, gatherers: list[Gatherer]) -> None:
        self.root, self.state, self.gatherers = weakref.ref(model), state, gatherers
        self.check, self.scaling = StepCheck(state.grid, state.device), LoopScaling(state)
        self.call: _ActiveCall | None = None
        self.checked_for_meta: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.entered: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        """The modules that have been the outermost call."""
        self.has_warned = self.was_inference = False
        self.lockstep = Lockstep(model, state, takes_local_inputs(state.plan))

    def __deepcopy__(self, memo: dict[int, object]) -> CallHooks:
        """A copy of one part of the model does not bring the rest along."""
        if id(root := self.root()) not in memo:
            return self
        copied = memo[id(self)] = object.__new__(CallHooks)
        parts = copy.deepcopy((root, self.state, self.gatherers), memo)
        CallHooks.__init__(copied, *parts)  # type: ignore[arg-type]
        return copied

    def __reduce__(self) -> NoReturn:
        raise MeshwrightError(
            "a parallelized model cannot be pickled, since this rank holds only a part of it: use "
            "mw.save, or call mw.full_state_dict(model) on every rank first"
        )

    def install(self, name: str, module: nn.Module) -> None:
        vars(module)[KNOWN] = tag_for(name)
        for key, buffer in module.named_buffers(name, recurse=False):
            buffer._tag = tag_for(key)  # type: ignore[attr-defined]
        if parallel_state(module) is None and next(module.parameters(), None) is None:
            return
        if isinstance(module, torch.jit.ScriptModule):
            return
        module.register_forward_pre_hook(self.before, with_kwargs=True, prepend=True)
        module.register_forward_hook(self.after, always_call=True)
        if isinstance(module, nn.TransformerEncoder):
            pad_as_fast_path(module)
        if isinstance(module, nn.RNNBase):
            run_unfused(module)
        gather_when_saved(module)

    @property
    def is_in_call(self) -> bool:
        return self.call is not None

    def is_idle(self, module: nn.Module) -> bool:
        """Whether capture may skip a module's hooks: it has only ours, and is not outermost."""
        return self.call is not None and _torch.has_only_hooks(module, self.before, self.after)

    def forward_pass(self, kind: Hashable, inputs: Batch) -> AbstractContextManager[list[object]]:
        """`Lockstep.forward`, for a step whose loss may call the model several times."""
        for gatherer in self.gatherers:  # the call that is running may have begun as a static one
            if self.call is not None:
                gatherer.release()
        return self.lockstep.forward(kind, inputs)

    @contextlib.contextmanager
    def holding_weights(self) -> Iterator[None]:
        """Inside, forward passes without gradients gather each weight only once between them."""
        kept = [gatherer.keeps_all for gatherer in self.gatherers]
        for gatherer in self.gatherers:
            gatherer.release()
            gatherer.keeps_all = True
        self.was_inference = True
        try:
            yield
        finally:
            for gatherer, keeps_all in zip(self.gatherers, kept, strict=True):
                gatherer.keeps_all = keeps_all
                gatherer.release()

    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        frame = sys._getframe(1)
        if (call := self.call) is not None:
            if _is_called_from(frame, call.frame) or _torch.in_backward():
                if module is call.module:
                    call.repeats += 1
                if not is_capturing.get():
                    self.lockstep.trail = hash((self.lockstep.trail, module.__dict__[KNOWN]))
                    self._begin_segment(call, module, (args, kwargs))
                return None
            self.call = None  # a KeyboardInterrupt ended it, and calls no hook
            call.stack.close()
        if _torch.in_backward() and module not in self.entered:
            return None  # activation checkpointing reruns a layer from inside another module
        break_before_other_pipeline(self.state)
        call = self.call = _ActiveCall(module, frame, sys.exc_info()[1])
        call.has_segments = active_breaks.get() is not None and may_have_segments((args, kwargs))
        if (inputs := self._enter(call, args, kwargs)) is not None:
            self._begin_segment(call, module, inputs)
            if self.state.plan.offload and call.segment is None:  # a program offloads by itself
                call.stack.enter_context(saving_on_host(self.state.plan.offload))
        return inputs

    def _begin_segment(
        self, call: _ActiveCall, module: nn.Module, inputs: tuple[Args, Kwargs]
    ) -> None:
        if (
            call.has_segments
            and (breaks := active_breaks.get())
            and (root := self.root()) is not None
        ):
            is_outermost = module is call.module and not call.repeats
            call.segment = breaks.begin(root, module, inputs, is_outermost) or call.segment

    def _enter(self, call: _ActiveCall, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        module, stack, state = call.module, call.stack, self.state
        stack.enter_context(random_mode(state.plan))
        stack.enter_context(without_fast_path())
        if state.autocasts_parts or module is self.root():
            stack.enter_context(autocast(state.plan, state.device))
        if is_capturing.get():
            return None
        release_buckets()
        stack.enter_context(self.scaling.inside())
        if module not in self.checked_for_meta:
            check_buffers_filled(module)
            self.checked_for_meta.add(module)
        self.entered.add(module)
        is_first_run, in_loop = not _torch.in_backward(), not in_train_step.get()
        if is_first_run:
            if in_loop:
                self._check_call(module, dict([*enumerate(args), *kwargs.items()]))
                offload_model(module, state.plan)
            begin_forward(self.gatherers, state.grid, self.was_inference)
            self.was_inference = not torch.is_grad_enabled()
        if _torch.in_function_transform():  # the tensors of torch.func cannot be sharded
            return None
        inputs = split_batch((args, kwargs), state)
        stack.enter_context(writing_back((args, kwargs), inputs, with_scaled_gradient))
        if in_loop and state.loss_scale and torch.is_grad_enabled():
            call.scaled = self.scaling.begin(module)
        if is_first_run:
            kind = vars(module)[KNOWN], module.training
            forward = self.lockstep.forward(kind, inputs, may_align=call.scaled is None)
            call.outputs = stack.enter_context(forward)
        return inputs

    def _check_call(self, module: nn.Module, inputs: Batch) -> None:
        """In an ordinary loop, make the checks that a `TrainStep` makes before forward."""
        state = self.state
        if torch.is_grad_enabled():
            warn_if_idle(inputs, state)
        is_eager = active_breaks.get() is None and torch.is_grad_enabled()
        if state.plan.microbatches > 1 and is_eager and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                f"Plan(microbatches={state.plan.microbatches}) does nothing in an ordinary loop, "
                "which runs the whole batch at once: use mw.TrainStep",
                stacklevel=depth_of_user_code(),
            )
        if not _torch.in_function_transform():
            root = self.root()
            adopt(module if root is None or parallel_state(module) else root, None, state)
        with _torch.outside_function_transforms():
            inputs = map_tensors(inputs, _torch.without_function_transforms)
            compared = None if takes_local_inputs(state.plan) else inputs
            modes = {"training mode": module.training, "grad mode": torch.is_grad_enabled()}
            self.check(compared, {name: str(mode) for name, mode in modes.items()}, eager=True)

    def after(self, module: nn.Module, args: Args, output: object) -> object:
        if (call := self.call) is None:
            return None
        if call.segment is not None:
            call.segment.leave_module(output)
        if call.module is not module:
            return None
        if call.repeats:
            call.repeats -= 1
            return None
        self.call = None
        with call.stack:
            error = sys.exc_info()[1] if sys.exc_info()[1] is not call.error else None
            if call.segment is not None:
                call.segment.close(error)
            if is_capturing.get() or error is not None:
                return None
            output = map_tensors(output, lambda tensor: as_output(tensor, self.state.grid))
            if call.scaled is not None:
                output = call.scaled.end(output)
            call.outputs.append(output)
        return output


def _is_called_from(frame: FrameType | None, outer: FrameType) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is not None
