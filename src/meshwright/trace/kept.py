"""Tensors that a step's Python keeps, as for logging. They get their values after the program."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.errors import CaptureError
from meshwright.ir.graph import Sink
from meshwright.tensor.sharded import ShardedTensor
from meshwright.tensor.strides import copy_with_gaps, may_overlap, restrided
from meshwright.trace.encoding import Ref
from meshwright.trace.history import History
from meshwright.trace.log import Entry, first_meta, maker_of, memory_roots
from meshwright.trace.pending import fill
from meshwright.trace.replay import Replay
from meshwright.trace.run import Run
from meshwright.trace.views import base_of, remade_view

OutputKey = tuple[Sink, Any]
_LARGEST_PLAIN = 1 << 16
"""A kept tensor of more elements stays sharded, as it would be in eager mode."""


@dataclass
class KeptTensors:
    outputs: dict[Ref, OutputKey] = field(default_factory=dict)
    """For a tensor that the step has made, its values. For a real one, its gradient."""
    views: list[Ref] = field(default_factory=list)
    """Those that share the memory of an input or of each other. They are made as views again."""
    histories: dict[Ref, History] = field(default_factory=dict)
    """Of those that require grad, and of the real tensors whose history the step changes."""

    @torch.no_grad()
    @_torch.unprofiled()
    def fill(self, run: Run, outputs: Mapping[OutputKey, Tensor]) -> None:
        made = {}
        for ref, key in self.outputs.items():
            if ref in run.inputs:
                _add_gradient(run.inputs[ref], outputs[key])
            else:
                made[ref] = _copied(outputs[key], run.kept.get(ref))
        made |= as_views(run, self.views, {**run.inputs, **made}) if self.views else {}
        for ref, pending in run.kept.items():
            fill(pending, made[ref].detach() if ref in self.histories else made[ref])
        for ref, history in self.histories.items():
            history.give_to(run.inputs[ref] if ref in run.inputs else run.kept[ref])


def _add_gradient(tensor: Tensor, gradient: Tensor) -> None:
    gradient = gradient.to(tensor.device, copy=True)
    tensor.grad = gradient if tensor.grad is None else tensor.grad.add_(gradient)


def plan_kept(
    replay: Replay, kept: Sequence[Ref], inputs: Sequence[Ref], run: Run, model: nn.Module
) -> KeptTensors:
    """Adds outputs to the replay's graph. `inputs` are the real tensors but for parameters."""
    plan, recorder = KeptTensors(), replay.recorder

    def add_output(ref: Ref, sink: Sink, tensor: Tensor) -> None:
        plan.outputs[ref] = sink, len(recorder.graph.sinks(sink))
        recorder.graph.outputs[plan.outputs[ref]] = recorder.value_of(tensor)

    for ref in inputs:
        real, fake = run.inputs[ref], replay.tensors[ref]
        # A batch that was left requiring grad could not be used for another step.
        if History.of(fake) not in (History.of(real), History.LEAF):
            plan.histories[ref] = History.of(fake)
        if fake.is_leaf and fake.grad is not None:
            is_sharded = isinstance(real, ShardedTensor)
            add_output(ref, Sink.RESULT if is_sharded else Sink.KEPT, fake.grad)
    roots = memory_roots(replay.entries) if kept else {}
    sharers = Counter(roots.get(ref, ref) for ref in kept)
    reshaped = reshaped_in_place(replay.entries, roots) if kept else set()
    buffers = {id(buffer) for buffer in model.buffers()}
    for ref in kept:
        fake, root = replay.tensors[ref], roots.get(ref, ref)
        if isinstance(run.kept[ref], nn.Parameter):
            raise CaptureError("it makes a parameter in forward: run the model once before")
        if fake.retains_grad or (fake.is_leaf and fake.grad is not None):
            raise CaptureError("it keeps a tensor for its .grad: keep that from a register_hook")
        if fake.requires_grad:
            plan.histories[ref] = History.of(fake)
        if root in run.inputs:
            is_view = run.inputs[root].device == fake.device
        else:
            is_view = sharers[root] > 1 or may_overlap(fake)
        is_view = is_view and root is not ref and root not in reshaped
        if is_view:
            plan.views.append(ref)
        made = root if is_view else ref
        if made not in run.inputs and made not in plan.outputs:
            value = recorder.value_of(replay.tensors[made])
            is_large = value in recorder.derived and value.numel > _LARGEST_PLAIN
            sink = Sink.RESULT if is_large and id(run.kept[ref]) not in buffers else Sink.KEPT
            add_output(made, sink, replay.tensors[made])
    return plan


def reshaped_in_place(entries: Sequence[Entry], roots: Mapping[Ref, Ref]) -> set[Ref]:
    """The roots of tensors that a call such as `unsqueeze_` has changed."""
    metas = {ref: meta for entry in entries for ref, meta in zip(entry.refs, entry.metas)}
    changes = (change for entry in entries for change in entry.changed)
    return {roots.get(ref, ref) for ref, meta in changes if meta.strides != metas[ref].strides}


@torch.no_grad()
def as_on_one_device(run: Run, results: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that a step returns, with their strides, and as views where one is another's."""
    refs, known = run.end.key[1], {}
    for ref, result in zip(refs, results, strict=True):
        if isinstance(result, ShardedTensor):
            meta = first_meta(run.entries, ref)
            known[ref] = restrided(result, meta.strides) if meta.shape == result.shape else result
    if len(known) > 1 and (views := [r for r in known if known.keys() & _bases(run.entries, r)]):
        roots = memory_roots(run.entries)
        reshaped = reshaped_in_place(run.entries, roots)
        views = [ref for ref in views if roots[ref] not in reshaped]
        known |= as_views(run, views, {ref: known[ref] for ref in known if ref not in views})
    return [known.get(ref, result) for ref, result in zip(refs, results, strict=True)]


def _bases(entries: Sequence[Entry], ref: Ref) -> Iterator[Ref]:
    """The tensor of which it is a view, and so on."""
    entry = entries[maker_of(entries, ref)]
    if entry.outcome.made[ref.index - entry.count].base is not None:
        yield (base := base_of(entries, ref))
        yield from _bases(entries, base)


def views_of_batch(run: Run) -> tuple[list[Ref], set[Ref]]:
    """The Python's views of the batch, which an eager replay would make of its shards instead.

    Returns those that can be made again of the batch itself, and the tensors of the batch whose
    views cannot, since autograd or a change of shape ties them to the replay.
    """
    roots = memory_roots(run.entries)
    views = [ref for ref in run.kept if ref in roots and roots[ref] in run.batch]
    views = [ref for ref in views if run.kept[ref].device == run.inputs[roots[ref]].device]
    if not views:
        return [], set()
    tied = reshaped_in_place(run.entries, roots) & {roots[ref] for ref in views}
    tied |= {roots[ref] for ref in views if run.kept[ref].requires_grad}
    return [ref for ref in views if roots[ref] not in tied], tied


def as_views(run: Run, views: Sequence[Ref], known: dict[Ref, Tensor]) -> dict[Ref, Tensor]:
    """Repeats the calls that led from tensors that are `known` to `views`."""
    made: dict[Ref, Tensor] = {}
    for view in views:
        chain, ref = [], view
        while ref not in known and ref not in made:
            chain.append(ref)
            ref = base_of(run.entries, ref)
        if ref not in made and ref not in run.inputs:  # the calls count on its strides
            made[ref] = restrided(known[ref], first_meta(run.entries, ref).strides)
        for ref in reversed(chain):
            made[ref] = remade_view(run.entries, ref, ChainMap(made, known), run.scalars)
    return made


def _copied(values: Tensor, pending: Tensor | None) -> Tensor:
    """Laid out in memory as on one device."""
    if pending is None or pending.is_contiguous():
        return values.clone()
    return copy_with_gaps(values, pending.stride())
