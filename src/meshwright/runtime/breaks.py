"""`Breaks`: runs the module calls of eager Python as segments.

A segment begins with the call of a module, and ends at the next graph break or with the outermost
call into the model. So after a break in a vision-language model, one segment has its language
model, its head and its loss.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NoReturn

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright._torch import Args, Kwargs
from meshwright.ir.garbage import pausing_collection
from meshwright.model.update import Update
from meshwright.plan.parallelized import Parallel, parallel_state
from meshwright.runtime.request import StepRequest, Task
from meshwright.runtime.segments import OpenSegment
from meshwright.runtime.sites import Level, RunSite, SiteFindings
from meshwright.runtime.steps import StaticSteps
from meshwright.tensor import replicated
from meshwright.tensor.nested import leaves_of, tensors_of
from meshwright.trace.tracer import running_tracer

active_breaks: ContextVar[Breaks | None] = ContextVar("active_breaks", default=None)
_FEWEST_INNER_CALLS = 24
"""Fewer torch calls run faster eagerly than a program is found and the ranks compare it."""


class Breaks:
    """The sites of all models that one `TrainStep` or `Accelerator` calls."""

    def __init__(self, inductor: bool = False) -> None:
        self.inductor, self.findings = inductor, SiteFindings()
        self.latest: OpenSegment | None = None
        """The segment whose modes are on. They stay on for a while after it has ended."""
        self._sites: dict[tuple[nn.Module, bool], RunSite] = {}

    @contextlib.contextmanager
    def running(self, of_step: OpenSegment | None = None) -> Iterator[None]:
        """Inside, calls of parallelized models begin segments, once that of the step has ended."""
        token, self.latest = active_breaks.set(self), of_step
        findings = self.findings
        findings.programs, findings.has_made_real_calls, findings.changes_weights = [], False, False
        try:
            yield
        except BaseException as error:
            if self.latest is not None and self.latest is not of_step:
                self.latest.close(error)  # a KeyboardInterrupt calls no module's hook
            raise
        finally:
            active_breaks.reset(token)
            self.latest = None

    def begin(
        self, root: nn.Module, module: nn.Module, inputs: tuple[Args, Kwargs], is_outermost: bool
    ) -> OpenSegment | None:
        """At the start of a module's call: log the calls from here on, if that is worth it."""
        if not (is_outermost or _torch.own_modules(module)) or not _is_ordinary_forward():
            return None
        if not is_outermost and torch.is_inference_mode_enabled():  # it might end first
            return None
        state, key = parallel_state(root), (module, torch.is_grad_enabled())
        if state is None or (key[1] and module in self.findings.eager_modules):
            return None
        if key not in self._sites:
            steps = StaticSteps(root, state, Update(root, None, state, None, False), self.inductor)
            self._sites[key] = RunSite(steps, self.findings, Level.SEGMENT)
        if (site := self._sites[key]).level is Level.EAGER or not self._make_room():
            return None
        return self._open(site, module, inputs, is_outermost or state.plan.microbatches > 1)

    def _make_room(self) -> bool:
        """Whether no mode is on, once those of a segment that has ended are left."""
        if self.latest and self.latest.opened and self.latest.opened.tracer.can_be_left():
            self.latest.close()
        return not (_torch.function_modes() or _torch.dispatch_modes())

    def _open(
        self, site: RunSite, module: nn.Module, inputs: tuple[Args, Kwargs], takes_any_size: bool
    ) -> OpenSegment:
        for tensor in tensors_of(inputs):
            if type(tensor) is Tensor:
                replicated.ledger(site.state.grid).note("a plain input of a module", tensor)
        request = StepRequest.of(Task.CALL, _is_running, inputs)
        request.contents = None  # the outermost call's hook has compared the batch
        fewest_calls = 0 if takes_any_size else _FEWEST_INNER_CALLS
        segment = OpenSegment(site, request, {"the call": "a module"}, fewest_calls=fewest_calls)
        request.breaks, request.split = segment, segment.begin_salvage
        site.steps.foresee(request)
        opened = site.steps.capturer.open_run(request)
        opened.modes.enter_context(pausing_collection())
        segment.enter_module(module)
        self.latest = segment
        return segment


def may_have_segments(inputs: object) -> bool:
    """False for a step of generation, as a call without gradients that is handed a cache is."""
    if torch.is_grad_enabled():
        return True
    leaves = (leaf for _, leaf in leaves_of(inputs) if not isinstance(leaf, Tensor))
    return not any(hasattr(leaf, "__dict__") for leaf in leaves)


def break_before_other_pipeline(state: Parallel) -> None:
    """A program has one model's stages. Inlined, another model would run in one of them."""
    tracer = running_tracer()
    if tracer is None or not isinstance(segment := tracer.breaks, OpenSegment):
        return
    if state.stages.points and segment.state.hooks is not state.hooks:
        tracer.break_here("it calls a second model, which has a pipeline of its own")


def _is_ordinary_forward() -> bool:
    """Whether autograd will differentiate the calls that follow, and do no more."""
    return not (
        _torch.in_backward()
        or _torch.in_function_transform()
        or _torch.in_custom_function()
        or _torch.in_forward_mode()
        or _torch.saved_tensor_hooks()
        or torch.is_anomaly_enabled()
    )


def _is_running(model: nn.Module, batch: object) -> NoReturn:
    raise AssertionError("a module's call is logged as it runs")
