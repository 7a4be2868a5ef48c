"""Runs a segment's forward program, and gives the Python its outputs, tied into autograd."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.layout.layout import Layout
from meshwright.runtime.call import StepCall
from meshwright.runtime.joined import JoinedCall, Owner
from meshwright.runtime.lazy_logits import LazyLogits, blank_logits
from meshwright.runtime.program import write_buffers
from meshwright.runtime.segment_nodes import InnerGate, Output, SourceGate
from meshwright.tensor import order
from meshwright.tensor.sharded import ShardedTensor, copy_of
from meshwright.tensor.strides import restrided
from meshwright.trace.eager import fill_kept
from meshwright.trace.encoding import Ref
from meshwright.trace.kept import OutputKey
from meshwright.trace.log import first_meta
from meshwright.trace.run import Run
from meshwright.trace.segment import SegmentPlan
from meshwright.trace.views import remade_view


def run_segment(call: StepCall, owner: Owner) -> None:
    """Run the forward program, and give the tensors that the Python holds their values."""
    plan, run = call.segment_plan, call.python
    if not plan.differentiable:
        outputs = call.program.run(call.tensors | call.numbers())
        with _torch.unprofiled():
            fill_kept(run, _with_views(run, plan, _finish_forward(call, outputs), None))
        return
    with torch.inference_mode(False), torch.enable_grad():
        node = JoinedCall(call, owner)
        outputs = node.forward(call)
    with torch.inference_mode(False), torch.enable_grad(), _torch.unprofiled():
        made = _finish_forward(call, outputs)
        if owner.state.loss_scale:  # a loop's scaling sees only the uses of sharded tensors
            scalars = [ref for ref in plan.differentiable if ref in made and not made[ref].ndim]
            whole = Layout.replicated(owner.state.grid, ())
            made |= {ref: copy_of(made[ref], whole) for ref in scalars}
        hidden = {ref: made[ref] for ref in plan.lazy}
        made |= {ref: blank_logits(hidden[ref], first_meta(run.entries, ref)) for ref in hidden}
        node.watch(tensors := fill_kept(run, _with_views(run, plan, made, node)))
    for ref, head in plan.lazy.items():
        weights = [run.inputs[weight] for weight in head.weights]
        on_read = partial(owner.note_read_logits, run.end.key[2])
        vars(tensors[ref])["_memory"].watcher = LazyLogits(
            hidden[ref], weights, head.dtype, on_read
        )


def _finish_forward(call: StepCall, outputs: Mapping[OutputKey, Tensor]) -> dict[Ref, Tensor]:
    """Make the program's writes, and return its outputs with the strides that the log has."""
    run = call.python
    uncounted = [call.tensors[key] for key in call.segment_plan.uncounted if key in call.tensors]
    with _torch.keeping_write_counts(uncounted):
        write_buffers(call.tensors, outputs)
        call.write_batch(outputs)
    run.draws.finish()
    made = {}
    for ref, key in call.segment_plan.outputs.items():
        strides = (
            run.kept[ref].stride() if ref in run.kept else first_meta(run.entries, ref).strides
        )
        made[ref] = restrided(outputs[key], strides)
    return made


def _with_views(
    run: Run, plan: SegmentPlan, outputs: dict[Ref, Tensor], node: JoinedCall | None
) -> dict[Ref, Tensor]:
    """Make the views again, and link each output to the sources and inner tensors before it."""
    tensors, device = run.inputs | outputs, run.inputs.device
    tokens: dict[Ref, list[Tensor]] = {ref: [] for ref in plan.differentiable}
    gates = []
    for users, refs in plan.source_groups.items():
        token = SourceGate.apply(node, refs, device, *(tensors[ref] for ref in refs))
        gates.append(token.grad_fn)
        for user in users:
            tokens[user].append(token)
    inner_tokens: dict[Ref, Tensor] = {}
    for ref in plan.order:
        if ref not in tensors:
            tensors[ref] = remade_view(run.entries, ref, tensors, run.scalars)
        elif ref in tokens:
            linked = tokens[ref] + [inner_tokens[r] for r in plan.links[ref] if r in inner_tokens]
            linked = linked or [torch.empty(0, device=device, requires_grad=True)]
            tensors[ref] = Output.apply(node, ref, gates, [tensors[ref]], *linked)
        if node is not None and ref in plan.inner:
            inner_tokens[ref] = InnerGate.apply(node, ref, device, tensors[ref])
        if isinstance(tensor := tensors[ref], ShardedTensor):
            tensor._tag = order.tag_for(("output", ref.index))
    return tensors
