"""Sites: the places at which a run begins. One is a step's function, and the others are modules.

A site learns from its runs. After two setbacks in a row, such as a log that had to run eagerly, it
falls to a lower level, at which that work is not wasted.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

from torch import Tensor, nn

from meshwright._torch import shares_memory
from meshwright.model.agreement import StepCheck
from meshwright.model.inputs import split_batch
from meshwright.plan.parallelized import Parallel
from meshwright.runtime.program import Program
from meshwright.runtime.steps import StaticSteps
from meshwright.tensor.fallback import depth_of_user_code
from meshwright.trace.eager import changed_inputs
from meshwright.trace.encoding import Ref
from meshwright.trace.log import Event, Expectation
from meshwright.trace.run import Run

_SETBACKS_TO_FALL = 2
_BREAK = (
    "graph break: {}\nThe modules around this line run as separate forward and backward programs, "
    "and the rest eagerly. The numbers are the same, but the step is slower, and holds the "
    "activations of all microbatches at once."
)
_EAGER = (
    "a part of the step runs eagerly: as exact, but slower, and with no microbatches or pipeline "
    "schedule, because {}"
)


class Level(IntEnum):
    WHOLE = 0
    """Forward and backward are one program, unless a break comes."""
    SEGMENT = 1
    """Backward is left to autograd, so hooks and the user's own functions are breaks."""
    EAGER = 2
    """No run begins here. The modules inside may still have their own."""


@dataclass
class SiteFindings:
    """What all sites of one `TrainStep` or `Accelerator` share."""

    eager_modules: set[nn.Module] = field(default_factory=set)
    programs: list[Program] = field(default_factory=list)
    """The forward programs of the running step, or of the last."""
    has_made_real_calls: bool = False
    """Whether that step has come to a break, after which it cannot be undone."""
    changes_weights: bool = False
    """Whether its Python has been seen to write to a parameter."""
    is_quiet: bool = False
    _warned: set[str] = field(default_factory=set)

    def warn_of_break(self, cause: str) -> None:
        self._warn(_BREAK, cause)

    def warn_of_eager(self, cause: str) -> None:
        self._warn(_EAGER, cause)

    def _warn(self, message: str, cause: str) -> None:
        if message not in self._warned and not self.is_quiet:
            self._warned.add(message)
            warnings.warn(message.format(cause), stacklevel=depth_of_user_code())


class RunSite:
    def __init__(
        self,
        steps: StaticSteps,
        findings: SiteFindings,
        level: Level,
        check: StepCheck | None = None,
    ) -> None:
        self.steps, self.findings, self.level = steps, findings, level
        self.state: Parallel = steps.state
        self.check = check or StepCheck(self.state.grid, self.state.device)
        self.check_backward = StepCheck(self.state.grid, self.state.device, is_step=False)
        self.expectations: dict[tuple[Ref, ...], Expectation] = {}
        """By the tensors that the Python held at a break, what it has last done with them."""
        self._setbacks, self._has_setback = 0, False

    def begin_run(self) -> None:
        if not self._has_setback:
            self._setbacks = 0
        self._has_setback = False

    def set_back(self, level: Level, run: Run | None = None) -> None:
        """`level` would have avoided it. With `run`, its modules have to run eagerly too."""
        self._setbacks += not self._has_setback
        self._has_setback = True
        if self._setbacks < _SETBACKS_TO_FALL:
            return
        self.level, self._setbacks = max(self.level, level), 0
        if run is not None:
            entered = (entry.note() for entry in run.entries if entry.key[0] is Event.ENTER)
            self.findings.eager_modules.update(entered)

    def shard_batch(self, run: Run, inputs: Mapping[Ref, Tensor]) -> dict[Ref, Tensor]:
        """The inputs for an eager replay. Those that it changes stay the Python's own."""
        shards = split_batch([inputs[ref] for ref in run.batch], self.state)
        changed = [inputs[ref] for ref in changed_inputs(run)]

        def stays(tensor: Tensor) -> bool:
            return not any(tensor is each or shares_memory(tensor, each) for each in changed)

        pairs = zip(run.batch, shards, strict=True)
        return {**inputs, **{ref: shard for ref, shard in pairs if stays(inputs[ref])}}
