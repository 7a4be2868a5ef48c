"""Values that a step's Python reads from tensors that follow from the batch alone.

`if mask.any():` is answered under capture by running the ops that lead to it on the real batch.
The capture then holds for any batch that gives the same answer.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meshwright._torch import honouring_lazy_flags
from meshwright.capture.ir import Graph, Node, Sink, Source, Value
from meshwright.capture.state.places import Line
from meshwright.rules.call import map_leaves

MOST_CONDITIONS = 256
"""`tolist()` makes one for each element."""
may_read_batch = ContextVar("may_read_batch", default=True)


@dataclass(frozen=True)
class Condition:
    inputs: Mapping[Value, int]
    """The batch's tensors that it follows from, by index."""
    constants: Mapping[Value, Tensor]
    nodes: Sequence[Node]
    scalar: Value
    line: Line

    @staticmethod
    def on(
        scalar: Value, graph: Graph, constants: Mapping[Value, Tensor], line: Line
    ) -> Condition | None:
        """None if it depends on more than the batch and the `constants`."""
        needed = Graph(nodes=graph.nodes, outputs={(Sink.RESULT, 0): scalar})
        needed.prune(effects=False)
        leaves = {value for value in (scalar, *needed.users()) if value.node is None}
        inputs = {value: at for at, value in graph.sources(Source.BATCH).items() if value in leaves}
        if leaves - {*inputs, *constants} or any(node.draws for node in needed.nodes):
            return None
        return Condition(inputs, constants, needed.nodes, scalar, line)

    def answer(self, batch: Sequence[Tensor]) -> Any:
        """None if the batch has no values here, or an op fails on them."""
        if any(type(batch[at]) is not Tensor or batch[at].is_meta for at in self.inputs.values()):
            return None
        as_recorded = torch.autocast(self.scalar.device.type, enabled=False)
        try:
            with torch.no_grad(), as_recorded, honouring_lazy_flags():
                return self._evaluate(batch)
        except (RuntimeError, IndexError):  # the model might catch it, and no guard would know
            return None

    def _evaluate(self, batch: Sequence[Tensor]) -> Any:
        known = {value: batch[at].to(value.device) for value, at in self.inputs.items()}
        known |= self.constants
        for node in self.nodes:
            args, kwargs = map_leaves(Value, known.__getitem__, node.args, node.kwargs)
            # The graph has dropped the model's `contiguous()` calls, which its views need.
            args, kwargs = map_leaves(Tensor, Tensor.contiguous, args, kwargs)
            made = node.op(*args, **kwargs)  # type: ignore[operator]
            results = made if isinstance(made, list | tuple) else [made]
            known |= {v: tensor for v, tensor in zip(node.results, results) if v is not None}
        return known[self.scalar].item()
