"""Recording a function of a model and a batch, forward and backward, on global shapes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshwright import _torch
from meshwright.capture.conditions import Condition, may_read_batch
from meshwright.capture.failures import PLAN_BY_HAND, RUN_EAGERLY, explained, stops_capture
from meshwright.capture.ir import Graph, ModuleCall, Node, Role, Source, Value
from meshwright.capture.outputs import (
    Key,
    collect_batch_writes,
    collect_kept,
    collect_outputs,
    empty_out,
)
from meshwright.capture.recorder import CAPTURE_SEED, Recorder, active_recorder, noticing_reads
from meshwright.capture.sizes import Domain
from meshwright.capture.state.effects import Effects
from meshwright.capture.state.journal import Journal
from meshwright.capture.state.native import SCALARS
from meshwright.capture.state.places import Line
from meshwright.capture.state.stand_ins import Purpose, StandIns
from meshwright.capture.state.tracer import Tracer
from meshwright.errors import CaptureError, InexactError, MeshwrightError
from meshwright.rules.call import bind, written_arguments
from meshwright.tensor.nested import map_nested, replacing_tensors, tensors_of
from meshwright.tensor.sharded import GradientLayout

Function = Callable[[nn.Module, Any], Any]
Part = Callable[[Any], tuple[Any, float]]
"""Takes one microbatch out of the batch, and gives its weight in the loss."""

_SHARDED_FIELDS = ("_spec", "_local", "_memory")


@dataclass
class Captured:
    graph: Graph
    results: Any
    """What the function returned, with an empty tensor in the place of each tensor."""
    tensors: dict[tuple[Source, Any], Tensor]
    """The graph's inputs, other than the batch."""
    constants: list[int]
    """The externals that the step's Python made itself."""
    effects: Effects
    kept: list[tuple[Key, Tensor]]
    """Tensors that the step's Python has kept, still empty, and the outputs that fill them."""
    lines: dict[Node, Line]
    answers: list[tuple[Condition, Any]]
    is_unfused: bool = False


def capture(*args: Any, unfused: bool = False, **options: Any) -> Captured:
    """`_capture`. Where fused attention cannot draw our dropout masks, it is done `unfused`."""
    if not unfused:
        with contextlib.suppress(InexactError):
            return _capture(*args, **options)
    with sdpa_kernel(SDPBackend.MATH):
        return replace(_capture(*args, **options), is_unfused=True)


def _capture(
    model: nn.Module,
    function: Function,
    batch: Any,
    device: torch.device,
    *,
    purpose: Purpose = Purpose.PLAN,
    roots: Sequence[Any] = (),
    parameters: Mapping[str, Tensor] | None = None,
    backward: bool = False,
    parts: Sequence[Part] = (),
    scale: Tensor | None = None,
    real: bool = False,
    domain: Domain | None = None,
) -> Captured:
    """Record `function(model, batch)`. With `backward` its first tensor must be the loss.

    `roots` are the user's objects that `function` calls. `parameters` default to the model's.
    With `parts`, the loss is the weighted sum of theirs. `scale` multiplies it for backward.
    With `real`, the model's plain tensors are used as they are, so that a branch on values is
    followed instead of refused. With `domain`, the batch has that one's symbolic shapes.
    """
    options: Any = {"allow_non_fake_inputs": True, "shape_env": domain and domain.environment}
    recorder = Recorder(None if real else _torch.guarded_fake_mode(**options))
    if may_read_batch.get() and not real and purpose is not Purpose.SAMPLE:
        recorder.batch = tensors_of(batch)
    weights = parameters or dict(model.named_parameters())
    tensors: dict[tuple[Source, Any], Tensor] = {(Source.PARAMETER, n): weights[n] for n in weights}
    tensors |= {(Source.BUFFER, name): buffer for name, buffer in model.named_buffers()}

    def stand_in(source: Source, key: Any, tensor: Tensor) -> Tensor:
        if not real:
            shape = domain.shapes[key] if domain and source is Source.BATCH else tensor.shape
            made = recorder.stand_in(tensor, device, shape)
        else:
            made = tensor.detach() if source is Source.PARAMETER else tensor.clone()
        if source is Source.PARAMETER:
            made = nn.Parameter(made, tensor.requires_grad)
            for hook in _torch.gradient_hooks(tensor)[0] if tensor.requires_grad else ():
                if not isinstance(hook, GradientLayout):
                    made.register_hook(hook)
        own = {name: item for name, item in vars(tensor).items() if name not in _SHARDED_FIELDS}
        vars(made).update(own | vars(made))
        is_sharded = source is not Source.BUFFER or hasattr(tensor, "_spec")
        recorder.add_input(source, key, made, is_sharded)
        return made

    stand_ins = {key: stand_in(*key, tensor) for key, tensor in tensors.items()}
    settings = {key: _settings(tensor) for key, tensor in stand_ins.items()}
    journal = Journal(StandIns([(tensors[key], stand_ins[key]) for key in tensors], purpose))
    observer = _ModuleTracker(model, recorder)
    tracer = recorder.tracer = Tracer(journal, observer)

    def run() -> Any:
        given = [stand_in(Source.BATCH, index, t) for index, t in enumerate(tensors_of(batch))]
        call = lambda part: function(model, part)
        with (
            _UndoWrites(weights, recorder) if real else contextlib.nullcontext(),
            _recording(recorder),
            torch.set_grad_enabled(backward),
        ):
            journal.add_roots(model, weights.values(), [function, *roots])
            with observer.raising_failures(), tracer.tracing():
                if backward:
                    result = _differentiate(
                        recorder, call, replacing_tensors(batch, given), parts, scale
                    )
                else:
                    result = _weighted(recorder, call, replacing_tensors(batch, given), parts)
            collect_outputs(recorder, journal, tensors, stand_ins, result)
            collect_batch_writes(recorder, given if purpose is not Purpose.PLAN else [])
            return map_nested(result, _placeholder)

    with explained(PLAN_BY_HAND if real else RUN_EAGERLY), contextlib.ExitStack() as unless_kept:
        try:
            results = run()
        except InexactError as error:  # the caller would try again
            if purpose is Purpose.STEP and journal.has_advanced_iterators:
                raise CaptureError(str(error)) from error
            raise
        finally:
            effects = Effects(journal)
            unless_kept.callback(effects.undo)
        kept = []
        if purpose is not Purpose.PLAN:
            for key, tensor in stand_ins.items():
                if _settings(tensor) != settings[key]:
                    raise CaptureError(
                        f"it sets requires_grad, a hook or an attribute on the tensor {key[1]}: "
                        "do that between steps"
                    )
            kept = collect_kept(recorder, effects, model)
        constants = list(recorder.constants)
        recorder.constants.clear()
        order = recorder.release()
        if purpose is Purpose.STEP:
            empty_out(sorted((tensor for _, tensor in kept), key=lambda t: -order[id(t)]))
            unless_kept.pop_all()
    graph = recorder.graph
    graph.prune()
    used = {*graph.users(), *graph.outputs.values()}
    graph.inputs = {
        k: v for k, v in graph.inputs.items() if k[0] is not Source.EXTERNAL or v in used
    }
    externals = graph.sources(Source.EXTERNAL)
    tensors |= {(Source.EXTERNAL, index): recorder.externals[index] for index in externals}
    constants = [index for index in constants if index in externals]
    return Captured(
        graph, results, tensors, constants, effects, kept, recorder.lines, recorder.answers
    )


def _settings(tensor: Tensor) -> Any:
    """What a step can change on a stand-in, where it would be lost."""
    return [*map(id, vars(tensor).values())], tensor.requires_grad, _torch.gradient_hooks(tensor)


def _placeholder(path: Any, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        with _torch.outside_tracing():
            return torch.empty(0)
    # Making a symbolic number plain adds a guard on its value.
    plain = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}.get(type(leaf))
    leaf = plain(leaf) if plain else leaf
    return leaf if isinstance(leaf, SCALARS) else None  # an object could hide fake tensors


def _weighted(
    recorder: Recorder, run: Any, batch: Any, parts: Sequence[Part], then: Any = None
) -> Any:
    total = None
    for index, part in enumerate(parts) if parts else [(None, None)]:
        recorder.role, recorder.microbatch, recorder.position = Role.FORWARD, index, 0
        rows, weight = part(batch) if part else (batch, 1.0)
        result = run(rows)
        result = result if weight == 1.0 else map_nested(result, partial(_share, weight))
        if total is None:
            total = result
        else:
            sums = [a.detach() + b.detach() for a, b in zip(tensors_of(total), tensors_of(result))]
            total = replacing_tensors(total, sums)
        if then:
            then(tensors_of(result)[0])
    return total


def _share(weight: float, path: Any, value: Tensor) -> Tensor:
    """Of the loss or a metric, in the mean over microbatches."""
    if value.ndim or not value.is_floating_point():
        raise MeshwrightError(
            f"the metric {path[-1]!r} is no float scalar, and with exact=False the microbatches' "
            "metrics are averaged like their losses: return a mean, or use microbatches=1"
        )
    return value * weight


def _differentiate(
    recorder: Recorder, run: Any, batch: Any, parts: Sequence[Part], scale: Tensor | None
) -> Any:
    def hint(value: Value) -> Callable[[Tensor | None], None]:
        def note(grad: Tensor | None) -> None:
            if grad is not None and (made := recorder.value_of(grad)).like is None:
                made.like = value if made.shape == value.shape else None

        return note

    def add_hints() -> None:
        for tensor in recorder.grad_candidates:
            # A hook on a changed view crashes autograd.
            if tensor.requires_grad and tensor.ndim and not _torch.is_changed_view(tensor):
                tensor.register_hook(hint(recorder.value_of(tensor)))
        recorder.grad_candidates.clear()

    def backward(loss: Tensor) -> None:
        if not loss.requires_grad:
            raise MeshwrightError("the loss depends on no parameter that requires grad")
        loss = loss if scale is None else loss * scale
        assert recorder.tracer is not None
        recorder.tracer.untraced(add_hints)
        recorder.start_backward()
        # Not ones_like: the seed must not wait for the loss of all microbatches.
        seed = torch.ones(loss.shape, dtype=loss.dtype, device=loss.device)
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(loss.device.type, enabled=False),
        ):
            loss.backward(seed)

    return _weighted(recorder, run, batch, parts, backward)


@contextlib.contextmanager
def _recording(recorder: Recorder) -> Iterator[None]:
    token = active_recorder.set(recorder)
    with contextlib.ExitStack() as stack:
        stack.callback(active_recorder.reset, token)
        stack.enter_context(torch.random.fork_rng([]))
        torch.default_generator.manual_seed(CAPTURE_SEED)
        if recorder.fake_mode:
            stack.enter_context(_torch.claiming_to_compile())
            stack.enter_context(_torch.quiet_fakes())
            stack.enter_context(recorder.fake_mode)
            stack.enter_context(noticing_reads())
        with recorder:
            yield
        recorder.check_seed()


class _UndoWrites(_torch.DispatchMode):
    """On real tensors, a run must leave the weights and the tensors from outside as they were."""

    def __init__(self, weights: Mapping[str, Tensor], recorder: Recorder) -> None:
        super().__init__()
        self.weights, self.recorder = weights.values(), recorder
        self.saved: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for name in written_arguments(op):
            for target in tensors_of(bind(op, args, kwargs or {})[name]):
                kept = (*self.weights, *self.recorder.externals)
                if any(_torch.shares_memory(target, tensor) for tensor in kept):
                    self.saved.append((target, target.clone()))
        return op(*args, **(kwargs or {}))

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        with torch.no_grad():
            for target, values in reversed(self.saved):
                target.copy_(values)


class _ModuleTracker:
    """Tells the recorder which module is running, and remembers failures that the model catches."""

    def __init__(self, model: nn.Module, recorder: Recorder) -> None:
        self.names = {id(module): name for name, module in model.named_modules()}
        self.recorder, self.begins = recorder, list[int]()
        self.failure: BaseException | None = None

    def module_entered(self, module: Any) -> None:
        if id(module) in self.names:
            self.recorder.modules.append(self.names[id(module)])
            self.begins.append(self.recorder.position)

    def module_left(self, module: Any, output: Any) -> None:
        if id(module) not in self.names:
            return
        recorder, begin = self.recorder, self.begins.pop()
        if recorder.role is Role.FORWARD and not recorder.microbatch:
            outputs = [recorder.value_of(tensor) for tensor in tensors_of(output)]
            call = ModuleCall(self.names[id(module)], begin, recorder.position, outputs)
            recorder.graph.calls.append(call)
        recorder.modules.pop()

    def raised(self, error: BaseException) -> None:
        if self.failure is None and stops_capture(error):
            self.failure = error

    @contextlib.contextmanager
    def raising_failures(self) -> Iterator[None]:
        """An `except` in the model must not take a path that real tensors would not take."""
        try:
            yield
        except Exception:
            if self.failure is None:
                raise
        if self.failure is not None:
            raise self.failure
