"""A segment's forward and backward programs, joined by the nodes of `segment_nodes.py`.

The backward program is compiled for the gradients of certain outputs. If others come, another is
compiled and forward runs again for it. What no program can give comes from an eager replay of the
log: a gradient of a gradient, the gradient that reaches an inner output from a later one, or one
that reads a tensor which has been overwritten since.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from meshwright import _torch
from meshwright._torch import AutogradNode
from meshwright.errors import InexactError
from meshwright.ir.graph import InputKey, Sink, Source
from meshwright.plan.parallelized import Parallel, random_mode
from meshwright.runtime.call import StepCall
from meshwright.runtime.overwrites import Overwrite, SavedTensor
from meshwright.runtime.segment_nodes import Guard
from meshwright.tensor.gradient_watch import GradientWatch
from meshwright.tensor.marks import WriteMark
from meshwright.tensor.sharded import (
    ShardedTensor,
    layout_of,
    plain,
    relayout,
)
from meshwright.tensor.strides import copy_with_gaps
from meshwright.trace.draw_tree import current_states, drawing_from
from meshwright.trace.eager import changed_inputs, replay_forward, stand_ins
from meshwright.trace.encoding import Ref
from meshwright.trace.inputs import is_parameter
from meshwright.trace.kept import OutputKey
from meshwright.trace.run import Run
from meshwright.trace.segment import gradient_key

Gradients = dict[Ref, Tensor]
_CHANGED = (
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: a weight has changed between the forward and the backward program of a module's "
    "call. If backward does not need that weight, use static=False"
)
_CHANGED_DATA = (
    "a weight was changed through .data between the forward and the backward program of a module's "
    "call, which would not use the values that PyTorch uses: pass static=False"
)
_TOO_LATE = (
    "an output of a module's call has got its gradient after the call's backward program has run, "
    "as it may from another device or thread: use static=False"
)
_CHANGED_GRADIENT = (
    "a hook has changed in place a gradient that an output of a module's call shares: have it "
    "return a new tensor, or use static=False"
)
_SECOND_ORDER = (
    "after a graph break, a gradient of a gradient does not pass through the outputs of a module's "
    "call, so it cannot be hooked or asked for there: use static=False"
)
_FREED = (
    "Trying to backward through the graph a second time: what a module's call saved for backward "
    "has been freed. Specify retain_graph=True in the first backward pass"
)


class Owner(Protocol):
    """The place in the user's code whose call this is."""

    state: Parallel

    @property
    def changes_weights(self) -> bool:
        """Whether the Python has written to a parameter, and so may do it again."""

    def call_for(self, call: StepCall, differentiated: tuple[Ref, ...]) -> StepCall | None:
        """The call whose backward takes these gradients, or None. All ranks ask at once."""

    def shard_batch(self, run: Run, inputs: Mapping[Ref, Tensor]) -> dict[Ref, Tensor]: ...

    def note_read_logits(self, held: tuple[Ref, ...]) -> None: ...

    def note_eager_backward(self, run: Run) -> None: ...


@dataclass
class _BackwardPass:
    """One backward pass through a call's nodes."""

    arrived: Gradients = field(default_factory=dict)
    """The gradients that the outputs have got from outside the segment."""
    versions: dict[Ref, int] = field(default_factory=dict)
    """Of those gradients. PyTorch would have used each at once, before a later hook changes it."""
    watched: set[Ref] = field(default_factory=set)
    """Inner tensors whose whole gradient is wanted, and so goes through the real ones."""
    overwritten: dict[Ref, Overwrite] = field(default_factory=dict)
    inputs: dict[Ref, Tensor] = field(default_factory=dict)
    replayed: dict[Ref, Tensor] = field(default_factory=dict)
    found: dict[Ref, Tensor | None] | None = None
    """Once they are computed, the sources' gradients that no gate has taken yet."""

    def check_arrived(self) -> None:
        if any(_torch.write_count(self.arrived[ref]) != n for ref, n in self.versions.items()):
            raise InexactError(_CHANGED_GRADIENT)


class JoinedCall:
    """What backward needs of one call."""

    def __init__(self, call: StepCall, owner: Owner) -> None:
        self._call, self._owner, self._plan = call, owner, call.segment_plan
        inputs = call.python.inputs
        weights = {ref for ref, tensor in inputs.items() if is_parameter(tensor)}
        self._weights = set() if owner.changes_weights else weights
        """These are too large to copy, and must stay as they are until backward."""
        self._copies = {
            ref: copy_with_gaps(t) for ref, t in inputs.items() if ref not in self._weights
        }
        self._to_watch = self._plan.read_by_backward - self._weights
        self._marks = {ref: WriteMark.of(tensor) for ref, tensor in inputs.items()}
        self._generators = current_states(call.python.draws.first_states)
        self._saved: list[Tensor] | None = None
        self._outputs: dict[Ref, GradientWatch] = {}
        """Those that later ops or backward have read."""
        self._read_by_backward: dict[Ref, SavedTensor] = {}
        self._passes: dict[int, _BackwardPass] = {}
        """By their numbers. A hook may run one inside another."""
        self._is_freed = False

    def forward(self, call: StepCall) -> dict[OutputKey, Tensor]:
        given = call.recording.inputs.items()
        copies = {key: self._copies[ref] for key, ref in given if ref in self._copies}
        outputs = call.program.run(call.tensors | copies | call.numbers())
        self._call = call
        self._saved = [outputs.pop(key) for key in list(outputs) if key[0] is Sink.SAVED]
        return outputs

    def watch(self, tensors: Mapping[Ref, Tensor]) -> None:
        plan = self._plan
        for ref in plan.inner | plan.read_by_backward.intersection(plan.differentiable):
            self._outputs[ref] = GradientWatch(tensors[ref])
        run = self._call.python
        changed = changed_inputs(run) if run.inputs.written else set()
        for ref in self._to_watch:
            values = None if ref in changed else self._copies.get(ref)
            self._read_by_backward[ref] = SavedTensor(tensors[ref], values)

    def is_read_by_backward(self, ref: Ref) -> bool:
        return ref in self._to_watch

    def _current_pass(self) -> _BackwardPass:
        if (number := _torch.running_backward_id()) not in self._passes:
            read = {} if self._is_freed else self._read_by_backward
            overwritten = {ref: change for ref, each in read.items() if (change := each.change())}
            self._passes[number] = _BackwardPass(overwritten=overwritten)
            _torch.after_backward(partial(self._passes.__delitem__, number))
        return self._passes[number]

    def arrive(self, ref: Ref, grad: Tensor | None) -> None:
        current = self._current_pass()
        if grad is None:
            return
        if current.found is not None:
            raise InexactError(_TOO_LATE)
        if self._is_freed:
            raise RuntimeError(_FREED)
        current.arrived[ref], current.versions[ref] = grad, _torch.write_count(grad)

    def inner_gradient(self, ref: Ref, node: AutogradNode) -> Tensor | None:
        """What the later outputs give to an inner tensor, if it or its `node` is watched."""
        current = self._current_pass()
        if not (self._outputs[ref].is_wanted() or _torch.has_node_hooks(node)):
            return None
        if current.found is not None:
            raise InexactError(_TOO_LATE)
        if not current.arrived:
            return None
        current.check_arrived()
        current.watched.add(ref)
        _, found = self._eager_gradients(current, [ref], [])
        grad = self._like(found.get(ref), self._outputs[ref].tensor())
        return self._guarded({ref: grad}, current)[ref]

    def source_gradients(self, refs: Sequence[Ref]) -> list[Tensor | None]:
        """The first gate to ask has the gradients of all sources computed."""
        current = self._current_pass()
        if (found := current.found) is None:
            found = self._backward(current)
            self._passes[_torch.running_backward_id()] = _BackwardPass(found=found)
        return [found.pop(ref, None) for ref in refs]

    def _backward(self, current: _BackwardPass) -> dict[Ref, Tensor | None]:
        plan = self._plan
        differentiated = tuple(ref for ref in plan.differentiable if ref in current.arrived)
        if not differentiated:
            return {}
        current.check_arrived()
        inputs = self._call.python.inputs
        is_batched = any(map(_torch.is_batched, current.arrived.values()))
        is_eager = current.watched or current.overwritten or torch.is_grad_enabled() or is_batched
        if is_eager or (call := self._owner.call_for(self._call, differentiated)) is None:
            found, _ = self._eager_gradients(current, [], [*plan.sources])
        else:
            found = self._run_backward(call, current.arrived)
            frees_graph = _torch.is_plain_backward() and not _torch.backward_keeps_graph()
            if frees_graph and call.segment_plan.is_last_backward:
                self._free()
        grads = {ref: self._like(found.get(ref), inputs[ref]) for ref in plan.sources}
        return self._guarded(grads, current)

    def _guarded(
        self, grads: dict[Ref, Tensor | None], current: _BackwardPass
    ) -> dict[Ref, Tensor | None]:
        """Under `create_graph` they follow from a replay's tensors, not from the real outputs."""
        given = {ref: g for ref, g in grads.items() if g is not None and g.requires_grad}
        if not given:
            return grads
        bypassed = self._plan.linked_from(current.arrived) & self._outputs.keys()
        refs = [ref for ref in self._plan.order if ref in bypassed]
        alive = [tensor for ref in refs if (tensor := self._outputs[ref].tensor()) is not None]
        check = partial(self._check_unwatched, refs)
        guarded = Guard.apply(check, len(given), *given.values(), *alive)
        return grads | dict(zip(given, guarded, strict=True))

    def _check_unwatched(self, refs: Sequence[Ref]) -> None:
        if any(self._outputs[ref].is_wanted() for ref in refs):
            raise InexactError(_SECOND_ORDER)

    def _free(self) -> None:
        """A loop may keep each step's loss, as in `total += loss`, and with it this node."""
        self._is_freed = True
        del self._call, self._copies, self._read_by_backward

    def _run_backward(self, call: StepCall, arrived: Gradients) -> Mapping[Ref, Tensor | None]:
        if call.program.backward is None:
            return {}
        weights = call.segment_plan.needed & self._weights
        if self._saved is None or call is not self._call:
            self._saved = None
            with self._repeating(weights):
                self.forward(call)
        self._check_unchanged(weights & self._plan.saved)
        saved = self._saved
        assert saved is not None
        self._saved = list(saved) if _torch.backward_keeps_graph() else None
        tangents: dict[InputKey, Tensor] = {
            (Source.TANGENT, ref.index): grad for ref, grad in arrived.items()
        }
        outputs = call.program.backward.run(call.tensors | tangents, saved=saved)
        sources = call.segment_plan.sources.items()
        return {ref: outputs.pop(gradient_key(ref, key), None) for ref, key in sources}

    @contextlib.contextmanager
    def _repeating(self, weights: set[Ref]) -> Iterator[None]:
        """Inside, forward can run again and give the same, as far as it depends on `weights`."""
        self._check_unchanged(weights)
        with drawing_from(self._generators), random_mode(self._owner.state.plan):
            yield

    def _check_unchanged(self, refs: Iterable[Ref]) -> None:
        for ref in refs:
            now, before = WriteMark.of(self._call.python.inputs[ref]), self._marks[ref]
            if now.version != before.version:
                raise RuntimeError(_CHANGED)
            if now != before:
                raise InexactError(_CHANGED_DATA)

    def _eager_gradients(
        self, current: _BackwardPass, inner: Sequence[Ref], sources: Sequence[Ref]
    ) -> tuple[Mapping[Ref, Tensor | None], Gradients]:
        """Those of some inputs, and those of some inner tensors."""
        if not current.replayed:
            self._replay(current)
        replayed, found = current.replayed, dict[Ref, Tensor]()

        def divert(ref: Ref, grad: Tensor | None) -> Tensor | None:
            """A watched tensor hands on only what has come back through the real one."""
            if grad is not None:
                found[ref] = grad
                return current.arrived.get(ref, torch.zeros_like(grad))
            return None

        targets = [*(current.inputs[ref] for ref in sources), *(replayed[ref] for ref in inner)]
        with contextlib.ExitStack() as hooks:
            for ref in current.watched:
                hooks.enter_context(replayed[ref].register_hook(partial(divert, ref)))
            grads = torch.autograd.grad(
                [replayed[ref] for ref in current.arrived],
                targets,
                [*current.arrived.values()],
                retain_graph=bool(inner) or torch.is_grad_enabled(),
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        return dict(zip(sources, grads)), {ref: found[ref] for ref in inner if ref in found}

    def _replay(self, current: _BackwardPass) -> None:
        run, plan, owner = self._call.python, self._plan, self._owner
        if self._generators and (owner.state.plan.random == "native" or not owner.state.plan.exact):
            raise InexactError(
                "this backward pass needs an eager forward, which would draw other native random "
                "numbers than the program has: use static=False"
            )
        owner.note_eager_backward(run)
        self._saved = None
        is_differentiated = torch.is_grad_enabled()
        with self._repeating(self._weights), torch.enable_grad():
            written = {
                ref: copy_with_gaps(self._copies[ref])
                for ref in current.overwritten.keys() & self._copies
            }
            current.inputs = stand_ins(run, run.inputs | self._copies | written)
            if is_differentiated:  # the gradient of the gradient must reach the real inputs
                self._check_unchanged(set(plan.sources))
                changed = changed_inputs(run)
                # Not a set: autograd takes these nodes in an order that the ranks must share.
                tied = [ref for ref in plan.sources if ref not in changed]
                current.inputs |= {ref: torch.ops.aten.alias(run.inputs[ref]) for ref in tied}
            inputs = owner.shard_batch(run, current.inputs)
            wanted = {*plan.differentiable, *plan.inner, *current.overwritten}
            current.replayed = replay_forward(run, inputs, wanted)
        for ref, change in current.overwritten.items():
            change.repeat_on(current.replayed[ref])

    def _like(self, grad: Tensor | None, tensor: Tensor | None) -> Tensor | None:
        """A gradient in the form that the autograd node before `tensor` expects."""
        if grad is None or tensor is None or _torch.is_batched(grad):
            return grad
        if not isinstance(tensor, ShardedTensor):
            if isinstance(grad, ShardedTensor):
                grad = grad.full() if torch.is_grad_enabled() else plain(grad)
            return grad.to(tensor.device)
        return grad if tensor.is_leaf else relayout(grad, layout_of(tensor).reduced())
