"""One call of a static step, as the key under which its recordings are kept."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy
from torch import Tensor

from meshwright.capture.sizes import Shapes
from meshwright.capture.state.native import SCALARS
from meshwright.errors import CaptureError
from meshwright.tensor.nested import leaves_of


class Task(Enum):
    TRAIN = "step"
    BACKWARD = "backward"
    """Like TRAIN, but the loss has a weight, and the gradients wait for those of other batches."""
    EVALUATE = "evaluate"
    PREDICT = "predict"

    @property
    def trains(self) -> bool:
        return self in (Task.TRAIN, Task.BACKWARD)


@dataclass
class StepRequest:
    task: Task
    function: Any
    batch: Any
    kind: Any
    """All about the call but the sizes in the batch and the Python state."""
    shapes: Shapes

    @staticmethod
    def of(task: Task, function: Any, batch: Any, settings: Any) -> StepRequest:
        """`settings` are whatever else decides which ops run."""
        kind: list[Any] = [task, type(batch), settings]
        shapes = []
        for path, leaf in leaves_of(batch):
            if isinstance(leaf, Tensor):
                if task.trains and leaf.requires_grad:
                    raise CaptureError(
                        "the batch holds a tensor that requires grad, and a static step would give "
                        "it no gradient: detach it, or use TrainStep(static=False)"
                    )
                kind += path, leaf.ndim, leaf.dtype, getattr(leaf, "_spec", None)
                shapes.append(tuple(leaf.shape))
            elif isinstance(leaf, (*SCALARS, Enum, numpy.generic)):
                kind += path, repr(leaf)
            else:
                raise CaptureError(
                    f"the batch holds a {type(leaf).__name__} at {list(path)}; a static step takes "
                    "tensors and scalars in tuples, lists, mappings and dataclasses. Convert it, "
                    "or use TrainStep(static=False)"
                )
        return StepRequest(task, function, batch, tuple(kind), tuple(shapes))

    @property
    def key(self) -> Any:
        return self.kind, self.shapes
