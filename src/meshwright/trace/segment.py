"""The outputs of a segment: a run that ends at a graph break, or with a module's call.

They are the tensors that the Python still holds. The forward program makes their values. Those
that share memory are made again as views, of an output or of an input.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from meshwright import _torch
from meshwright.errors import CaptureError
from meshwright.ir.graph import Graph, InputKey, Node, Role, Sink, Source, Value
from meshwright.tensor.strides import may_overlap
from meshwright.trace.ambient import Ambient
from meshwright.trace.encoding import Ref
from meshwright.trace.heads import Head, head_of
from meshwright.trace.kept import OutputKey, reshaped_in_place
from meshwright.trace.links import autograd_nodes, find_links
from meshwright.trace.log import (
    Entry,
    Event,
    Expectation,
    first_meta,
    maker_of,
    memory_roots,
    written_by,
)
from meshwright.trace.replay import Replay
from meshwright.trace.tangents import keep_tangents
from meshwright.trace.views import base_of


@dataclass
class SegmentPlan:
    outputs: dict[Ref, OutputKey] = field(default_factory=dict)
    order: list[Ref] = field(default_factory=list)
    """The outputs and the views, each after all from which it was computed."""
    differentiable: list[Ref] = field(default_factory=list)
    """The outputs that require grad."""
    differentiated: tuple[Ref, ...] = ()
    """Those of them whose gradients the backward program takes."""
    inner: set[Ref] = field(default_factory=set)
    """The held tensors that require grad, and from which the segment has computed others."""
    sources: dict[Ref, InputKey] = field(default_factory=dict)
    """The inputs that some output's gradient reaches."""
    links: dict[Ref, list[Ref]] = field(default_factory=dict)
    """For each output that requires grad, the nearest sources and inner tensors before it."""
    saved: set[Ref] = field(default_factory=set)
    """The inputs of calls that autograd has seen, which backward may read."""
    needed: set[Ref] = field(default_factory=set)
    """The inputs on whose values the backward program's gradients depend."""
    read_by_backward: set[Ref] = field(default_factory=set)
    """The held tensors and inputs whose memory any backward reads, as `tanh`'s reads its result."""
    uncounted: set[InputKey] = field(default_factory=set)
    """The inputs whose writes autograd has not counted, as with `.data` or BatchNorm's buffers."""
    is_last_backward: bool = False
    """Whether PyTorch would allow no backward pass after this one, without `retain_graph`."""
    lazy: dict[Ref, Head] = field(default_factory=dict)
    """Logits, for which the program returns the head's input."""
    recomputed: frozenset[str] = frozenset()
    """The modules that ran under a checkpoint."""

    def linked_from(self, outputs: Iterable[Ref]) -> set[Ref]:
        """The outputs, and all that their links lead to."""
        found = set(outputs)
        for ref in reversed(self.order):
            if ref in found:
                found.update(self.links.get(ref, ()))
        return found

    @cached_property
    def source_groups(self) -> dict[tuple[Ref, ...], list[Ref]]:
        """The sources, by the outputs that link to them."""
        linked = {output: set(links) for output, links in self.links.items()}
        groups: dict[tuple[Ref, ...], list[Ref]] = {}
        for ref in self.sources:
            if outputs := tuple(output for output in linked if ref in linked[output]):
                groups.setdefault(outputs, []).append(ref)
        return groups


def plan_segment(
    replay: Replay,
    held: Sequence[Ref],
    expectation: Expectation,
    inputs: Mapping[Ref, InputKey],
    buffers: Collection[Ref],
) -> SegmentPlan:
    """Adds the outputs and gradients to the replay's graph. `buffers` become plain tensors.

    At first, gradients are expected for the last scalar, or else for outputs that are not inner.
    """
    entries, tensors, graph = replay.entries, replay.tensors, replay.recorder.graph
    forward = entries[: next(at for at, entry in enumerate(entries) if entry.key[0] is Event.CUT)]
    if any(ref.index >= forward[-1].count for ref in held):
        raise CaptureError("the backward of an autograd.Function keeps a tensor")
    plan, used = SegmentPlan(recomputed=_checkpointed(replay, forward)), _seen_by_autograd(forward)
    _add_outputs(plan, replay, forward, held, buffers)
    _add_gradients(plan, replay, inputs)
    plan.differentiable = [r for r in plan.order if r in plan.outputs and tensors[r].requires_grad]
    plan.inner = {ref for ref in held if ref in used and tensors[ref].requires_grad}
    targets = [*plan.sources, *(ref for ref in plan.order if ref in plan.inner)]
    plan.links = find_links(tensors, plan.order, plan.differentiable, targets)
    plan.saved = {e.refs[0] for e in forward if e.key[0] is Event.INPUT and e.refs[0] in used}
    if (differentiated := expectation.differentiated) is None:
        scalars = [ref for ref in plan.differentiable if not tensors[ref].ndim]
        last = [ref for ref in plan.differentiable if ref not in plan.inner]
        differentiated = tuple(scalars[-1:] or last or plan.differentiable)
    plan.differentiated = differentiated
    plan.read_by_backward = _read_by_backward(replay, [*plan.order, *inputs])
    # A backward program may also recompute from a weight, or use a copy of it.
    plan.read_by_backward |= {r for r in _needed(graph, inputs) if inputs[r][0] is Source.PARAMETER}
    if not expectation.reads_logits:
        _leave_out_logits(plan, replay, forward)
    if plan.differentiable:
        _check_repeatable(graph)
    keep_tangents(graph, {ref.index for ref in differentiated})
    _drop_unreached_gradients(plan, replay)
    plan.needed = _needed(graph, inputs)
    plan.uncounted = {key for ref, key in inputs.items() if not _torch.write_count(tensors[ref])}
    plan.is_last_backward = _frees_all(
        [tensors[ref] for ref in differentiated], [tensors[ref] for ref in plan.differentiable]
    )
    return plan


def _add_outputs(
    plan: SegmentPlan,
    replay: Replay,
    forward: Sequence[Entry],
    held: Sequence[Ref],
    buffers: Collection[Ref],
) -> None:
    recorder, roots = replay.recorder, memory_roots(forward)
    sharers, views = Counter(roots.get(ref, ref) for ref in held), set()
    reshaped = reshaped_in_place(forward, roots)
    changed = {ref for entry in forward for ref, _ in entry.changed}
    for ref in held:
        fake, root = replay.tensors[ref], roots.get(ref, ref)
        is_input = forward[maker_of(forward, root)].key[0] is Event.INPUT
        if fake.retains_grad or (
            fake.requires_grad and fake.is_leaf and (root is ref or ref in changed)
        ):
            raise CaptureError("it keeps a tensor for its .grad")
        if root is not ref and (is_input or sharers[root] > 1 or may_overlap(fake)):
            if root in reshaped:
                raise CaptureError("it keeps views of a tensor that it has reshaped in place")
            views.update(chain := _views_up_to(forward, ref, root))
            _check_history_follows(replay, forward, chain)
            if is_input:
                continue
            ref = root
        value = recorder.value_of(replay.tensors[ref])
        is_sharded = value in recorder.derived and ref not in buffers
        plan.outputs[ref] = Sink.RESULT if is_sharded else Sink.KEPT, ref.index
        recorder.graph.outputs[plan.outputs[ref]] = value
    writes = {roots.get(r, r): at for at, entry in enumerate(forward) for r in written_by(entry)}

    def last_change(ref: Ref) -> tuple[int, int]:
        return max(maker_of(forward, ref), writes.get(roots.get(ref, ref), 0)), ref.index

    plan.order = sorted({*plan.outputs, *views}, key=last_change)


def _leave_out_logits(plan: SegmentPlan, replay: Replay, forward: Sequence[Entry]) -> None:
    recorder, roots = replay.recorder, memory_roots(forward)
    viewed = {roots[ref] for ref in plan.order if ref in roots}
    for ref in plan.differentiable:
        is_unused = ref in plan.inner and ref not in {
            *viewed,
            *plan.differentiated,
            *plan.read_by_backward,
        }
        if is_unused and plan.outputs[ref][0] is Sink.RESULT and (head := head_of(forward, ref)):
            plan.lazy[ref] = head
            del recorder.graph.outputs[plan.outputs[ref]]
            plan.outputs[ref] = Sink.RESULT, -1 - ref.index
            recorder.graph.outputs[plan.outputs[ref]] = recorder.value_of(
                replay.tensors[head.hidden]
            )


def _views_up_to(entries: Sequence[Entry], ref: Ref, root: Ref) -> list[Ref]:
    """`ref`, the view that it was made from, and so on up to `root`."""
    chain = []
    while ref is not root:
        chain.append(ref)
        if not entries[maker_of(entries, ref)].is_call:
            raise CaptureError("it keeps a view that an autograd.Function has returned")
        ref = base_of(entries, ref)
    return chain


def _check_history_follows(replay: Replay, forward: Sequence[Entry], views: Sequence[Ref]) -> None:
    """A view that is made again gets its autograd history from its base alone."""
    start = maker_of(forward, views[-1])
    family = {*views, base_of(forward, views[-1])}
    flagged = {
        ref for entry in forward[start:] if not entry.outcome.written for ref, _ in entry.changed
    }
    is_detached = any(
        not _torch.is_view(tensor) and tensor.requires_grad
        for tensor in map(replay.tensors.__getitem__, views)
    )
    if is_detached or not flagged.isdisjoint(family):
        raise CaptureError("it keeps an alias of a tensor, with an autograd history of its own")


def _add_gradients(plan: SegmentPlan, replay: Replay, inputs: Mapping[Ref, InputKey]) -> None:
    for ref, (source, name) in inputs.items():
        fake = replay.tensors[ref]
        if fake.requires_grad != first_meta(replay.entries, ref).requires_grad or not fake.is_leaf:
            raise CaptureError("it changes whether a tensor from before it requires grad")
        if fake.grad is not None:
            plan.sources[ref] = source, name
            key = gradient_key(ref, (source, name))
            replay.recorder.graph.outputs[key] = replay.recorder.value_of(fake.grad)


def _drop_unreached_gradients(plan: SegmentPlan, replay: Replay) -> None:
    """Some come from no tangent, as the zeros of `weight ** 0` do, and so have stayed."""
    nodes = autograd_nodes(replay.tensors[ref] for ref in plan.differentiated)
    reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    for ref, key in plan.sources.items():
        if id(replay.tensors[ref]) not in reached:
            replay.recorder.graph.outputs.pop(gradient_key(ref, key), None)


def _gradient_nodes(graph: Graph) -> Iterable[Node]:
    gradients = [value for (sink, _), value in graph.outputs.items() if sink.is_gradient]
    return graph.ancestors(value.node for value in gradients if value.node)


def _needed(graph: Graph, inputs: Mapping[Ref, InputKey]) -> set[Ref]:
    read = {value for node in _gradient_nodes(graph) for value in node.operands}
    return {ref for ref, key in inputs.items() if graph.inputs[key] in read}


def _read_by_backward(replay: Replay, refs: Iterable[Ref]) -> set[Ref]:
    """By values alone, a clone is its original. By memory alone, unread arguments count."""
    recorder = replay.recorder
    backward = [node for node in _gradient_nodes(recorder.graph) if node.role is Role.BACKWARD]
    saved = {_base(value) for node in backward for value in node.operands}
    memories = recorder.memories_in_backward or ()
    seen = [ref for ref in refs if _torch.storage_identity(replay.tensors[ref]) in memories]
    return {ref for ref in seen if _base(recorder.value_of(replay.tensors[ref])) in saved}


def _base(value: Value) -> Value:
    while value.node and value.node.is_view:
        value = value.node.operands[0]
    return value


def _frees_all(differentiated: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    """Whether a backward pass from `differentiated` frees something that each output needs."""
    spent = {node for node in autograd_nodes(differentiated) if _torch.saves_tensors(type(node))}
    for node in sorted(autograd_nodes(outputs), key=_torch.autograd_number):
        if any(child in spent for child, _ in node.next_functions):
            spent.add(node)
    return all(output.grad_fn in spent for output in outputs)


def gradient_key(ref: Ref, key: InputKey) -> OutputKey:
    is_parameter = key[0] is Source.PARAMETER
    return (Sink.GRADIENT, key[1]) if is_parameter else (Sink.INPUT_GRADIENT, ref.index)


def _seen_by_autograd(entries: Sequence[Entry]) -> set[Ref]:
    """The tensors that a call has read to make, or to change, one that requires grad."""
    used: set[Ref] = set()
    for entry in entries:
        if entry.key[0] is Event.APPLY:
            used.update(entry.key[2])
        elif entry.is_call and Ambient(*entry.key[3]).grad:
            written = written_by(entry)
            if written or any(meta.requires_grad for meta in entry.metas):
                used.update(ref for ref in entry.operands if ref not in written)
    return used


def _checkpointed(replay: Replay, entries: Sequence[Entry]) -> frozenset[str]:
    """The modules that have made calls under a checkpoint, and none outside with grad mode on."""
    running: list[str | None] = []
    inside, outside = set[str | None](), set[str | None]()
    for entry in entries:
        if entry.key[0] is Event.ENTER:
            running.append(replay.recorder.name_of(entry.note()))
        elif entry.key[0] is Event.LEAVE:
            running.pop()
        elif entry.is_call and (settings := Ambient(*entry.key[3])).grad:
            (inside if settings.packs else outside).update(running)
    return frozenset(name for name in inside - outside if name is not None)


def _check_repeatable(graph: Graph) -> None:
    """Forward may have to run again for backward, and backward runs at no known time."""
    for node in graph.nodes:
        if node.is_impure:
            raise CaptureError(f"it calls {node.name}, a custom op that is not known to be pure")
        if node.draws and node.role is Role.BACKWARD:
            raise CaptureError("its backward draws random numbers")
