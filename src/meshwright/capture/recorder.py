"""The dispatch mode that writes down each op, with its role and its module."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.capture.aliasing import Alias, functional_twin
from meshwright.capture.conditions import MOST_CONDITIONS, Condition
from meshwright.capture.fakes import FakeResults
from meshwright.capture.ir import Graph, Node, Role, Source, Value
from meshwright.capture.state.places import CUT_OFF, Line
from meshwright.capture.state.stand_ins import Purpose
from meshwright.capture.state.tracer import Tracer
from meshwright.errors import CaptureError
from meshwright.rules.call import bind, leaves, map_leaves, written_arguments
from meshwright.rules.table import rewrite_for

aten = torch.ops.aten
active_recorder: ContextVar[Recorder | None] = ContextVar("active_recorder", default=None)
CAPTURE_SEED = 0x6D657368

_IDENTITIES = {aten.detach.default, aten.alias.default, aten.clone.default, aten.lift_fresh.default}
_IDENTITIES |= {aten.lift_fresh_copy.default}
_DEVICE_OF = torch.ops.prim.device.default
_ASSIGNS_DATA = "it assigns to a tensor's .data: keep the value in a buffer, and use copy_"


def _protect_real_tensors(target: Tensor, value: Tensor) -> None:
    """A stand-in as its data would destroy the values of a tensor from outside the model."""
    is_fake = [isinstance(tensor, _torch.FakeTensor) for tensor in (target, value)]
    if active_recorder.get() and is_fake == [False, True]:
        raise CaptureError(_ASSIGNS_DATA)


_torch.before_data_assignment(_protect_real_tensors)


def noticing_reads() -> Any:
    """`torch.tensor([tensor])` and `str(tensor)` read values where no dispatch mode sees it."""

    def noticing(method: Any, is_text: bool) -> Any:
        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            recorder = active_recorder.get()
            if recorder and (tracer := recorder.tracer) and not tracer.is_paused:
                # transformers spells out the message of a check before it knows the outcome.
                is_unseen = "transformers" in Path(tracer.line[0]).parts
                is_unseen |= tracer.journal.stand_ins.purpose is Purpose.PLAN
                if is_text and isinstance(tensor, _torch.FakeTensor) and not is_unseen:
                    raise CaptureError("it prints the values in a tensor")
                tracer.journal.note_method(tensor, "tolist")
            return method(tensor, *args, **kwargs)

        return read

    texts, numbers = ("__repr__", "__format__"), ("__float__", "__index__", "__complex__")
    methods = {name: noticing(getattr(Tensor, name), name in texts) for name in texts + numbers}
    return mock.patch.multiple(Tensor, **methods)


class Recorder(_torch.DispatchMode):
    """Runs on fake tensors, or with `fake_mode=None` on real ones, whose values may be read."""

    supports_higher_order_operators = True

    def __init__(self, fake_mode: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.fake_mode = Graph(), fake_mode
        has_plain_sizes = fake_mode is not None and fake_mode.shape_env is None
        self._results = FakeResults(fake_mode) if has_plain_sizes else None
        self.tracer: Tracer | None = None
        self.externals: list[Tensor] = []
        self.constants: dict[int, Tensor] = {}
        """By number, the stand-ins of those externals that the step itself has made."""
        self.lasting: set[Alias] = set()
        """Of the tensors that outlive the step."""
        self.generators: list[torch.Generator] = []
        self.lines: dict[Node, Line] = {}
        self.role, self.modules = Role.FORWARD, [""]
        self.microbatch: int | None = None
        self.position = 0
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}
        self._storages: dict[int, Any] = {}
        self._fakes: dict[int, tuple[Tensor, Tensor]] = {}
        self.derived: set[Value] = set()
        """What would be a sharded tensor in eager mode."""
        self._numbers: list[int] = []
        self._origins: list[tuple[int, str]] = []
        self._serving = (0, "")
        self._draws: dict[int, tuple[str, list[Value]]] = {}
        self.grad_candidates: list[Tensor] = []
        self.batch: Sequence[Tensor] | None = None
        """The real one, if the step's Python may read what follows from it."""
        self.answers: list[tuple[Condition, Any]] = []

    def add_input(self, source: Source, key: Any, tensor: Tensor, derived: bool) -> Value:
        value = self.graph.inputs[source, key] = Value.of(tensor)
        self._remember(tensor, alias := Alias(value))
        if source is not Source.BATCH:
            self.lasting.add(alias)
        if derived:
            self.derived.add(value)
        return value

    def stand_in(
        self, tensor: Tensor, device: torch.device | None = None, shape: Any = None
    ) -> Tensor:
        with _torch.outside_tracing(), self.fake_mode:
            return torch.empty(
                shape or tensor.shape, dtype=tensor.dtype, device=device or tensor.device
            )

    def value_of(self, tensor: Tensor) -> Value:
        return self.alias_of(tensor).read(self._emit)

    def alias_of(self, tensor: Tensor) -> Alias:
        return self._alias(self._known(tensor))

    def release(self) -> dict[int, int]:
        """Let go of all stand-ins. Returns, by their ids, the order in which they were made."""
        order = {key: number for number, key in enumerate(self._aliases)}
        for held in (self._aliases, self._storages, self._fakes, self.grad_candidates):
            held.clear()
        return order

    def check_seed(self) -> None:
        if self.fake_mode and torch.default_generator.initial_seed() != CAPTURE_SEED:
            raise CaptureError("it sets PyTorch's seed: draw from a torch.Generator instead")

    def start_backward(self) -> None:
        self.role, self._serving = Role.BACKWARD, (self.position - 1, "")

    def _remember(self, tensor: Tensor, alias: Alias) -> None:
        self._aliases[id(tensor)] = tensor, alias
        if self.fake_mode and tensor.layout == torch.strided:
            self._storages[id(tensor)] = tensor.untyped_storage()

    def _alias(self, tensor: Tensor) -> Alias:
        storage = self._storages.get(id(tensor))
        if storage is not None and storage is not tensor.untyped_storage():  # no op shows this
            raise CaptureError(_ASSIGNS_DATA)
        return self._aliases[id(tensor)][1]

    def _known(self, tensor: Tensor) -> Tensor:
        tensor = self.tracer.journal.stand_ins.of(tensor) if self.tracer else tensor
        if id(tensor) in self._aliases:
            return tensor
        if id(tensor) not in self._fakes:
            if isinstance(tensor, _torch.FakeTensor):
                raise CaptureError("it uses a tensor that an earlier capture left behind")
            fake = self.stand_in(tensor) if self.fake_mode else tensor
            self._fakes[id(tensor)] = tensor, fake
            self.add_input(Source.EXTERNAL, len(self.externals), fake, hasattr(tensor, "_spec"))
            self.externals.append(tensor)
        return self._fakes[id(tensor)][1]

    def _is_real(self, tensor: Tensor) -> bool:
        return bool(self.fake_mode) and not isinstance(tensor, _torch.FakeTensor)

    def _check_gradients(self, args: Any, kwargs: Any) -> None:
        for tensor in filter(self._is_real, leaves(Tensor, args, kwargs)):
            tie = vars(tensor).get(CUT_OFF)
            if tie == "memory" or (tie == "graph" and torch.is_grad_enabled()):
                raise CaptureError(
                    f"it uses a tensor from an earlier step that is tied to that step's {tie}: "
                    "keep tensor.detach().clone() instead"
                )
            if tensor.requires_grad and torch.is_grad_enabled():
                raise CaptureError(
                    f"it uses a tensor of shape {list(tensor.shape)} that requires grad but would "
                    "get none. If it is to learn, put it in the model or the optimizer, and read "
                    "it from there; if not, detach it"
                )

    def _detached(self, tensor: Tensor) -> Tensor:
        """It stays real, since `numpy()` detaches a tensor and then reads its memory."""
        fake = self._known(tensor)
        with _torch.outside_tracing():
            detached = tensor.detach()
        if vars(tensor).get(CUT_OFF) == "memory":
            vars(detached)[CUT_OFF] = "memory"
        self._fakes[id(detached)] = detached, fake
        return detached

    def _draw_now(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        """Python makes or seeds this generator in the step, so a later draw would be another."""
        if any(True for _ in leaves(Tensor, args, kwargs)):
            raise CaptureError(f"{op} draws from a generator that is made or seeded in the step")
        with _torch.outside_tracing():
            drawn = op(*args, **kwargs)
        return self._constant(drawn)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is _DEVICE_OF and type(args[0]) is _torch.FakeTensor:  # two in three calls
            return args[0].device
        if self.tracer:
            return self.tracer.untraced(self._dispatch, op, args, kwargs or {})
        return self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, _torch.OpOverload):
            raise CaptureError(f"it calls {op}, which holds a graph of its own")
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default and self.fake_mode:
            return self._constant(args[0])
        if op.namespace in ("c10d", "_c10d_functional"):
            raise CaptureError(
                "it calls a collective of its own. Every tensor stands for the whole batch's "
                "already, so leave the collective out"
            )
        if op is aten.set_.source_Tensor and args[0] is args[1]:  # as a new parametrization does
            return args[0]
        if op is aten.detach.default and self._is_real(args[0]):
            return self._detached(args[0])
        if op is not aten.detach.default:
            self._check_gradients(args, kwargs)
        args, kwargs = map_leaves(Tensor, self._known, args, kwargs)
        if (function := rewrite_for(op)) and self._should_rewrite(op, args, kwargs):
            with self:
                returned = function(op, bind(op, args, kwargs))
            if returned is not NotImplemented:
                return returned
        if (generator := kwargs.get("generator")) and self.tracer and self.fake_mode:
            if not self.tracer.journal.draws_undisturbed(generator):
                return self._draw_now(op, args, kwargs)
            self.generators.append(generator)
        value_args, value_kwargs = map_leaves(Tensor, self.value_of, args, kwargs)
        if op is _torch.READ_SCALAR and (answer := self._answer(value_args[0])) is not None:
            return answer
        if _torch.op_name(op).startswith("as_strided") and not _keeps_elements(*args[:4]):
            raise CaptureError(f"{op} depends on how a tensor lies in memory")
        returned = self._results.run(op, args, kwargs) if self._results else op(*args, **kwargs)
        tensors = list(returned) if isinstance(returned, list | tuple) else [returned]
        if any(isinstance(each, Tensor) for each in tensors) or returned is None:
            self._record(op, args, kwargs, (value_args, value_kwargs), tensors)
        return returned

    def _answer(self, scalar: Value) -> Any:
        if self.batch is None or self.tracer is None or len(self.answers) == MOST_CONDITIONS:
            return None
        externals = self.graph.sources(Source.EXTERNAL)
        constants = {externals[at]: self.externals[at] for at in self.constants}
        if scalar in constants:  # the fake knows it
            return None
        condition = Condition.on(scalar, self.graph, constants, self.tracer.line)
        with _torch.outside_tracing():
            answer = condition and condition.answer(self.batch)
        if condition and answer is not None:
            self.answers.append((condition, answer))
        return answer

    def _constant(self, tensor: Tensor) -> Tensor:
        """`torch.tensor(...)`: the fake remembers small values, so that they can be read."""
        with _torch.outside_tracing():
            copy = tensor.clone()  # it may share the memory of an array
        fake = self.constants[len(self.externals)] = aten.lift_fresh.default(copy)
        value = self.value_of(copy)
        if tensor.untyped_storage().resizable():
            self._remember(fake, Alias(value))
        else:  # a write shows as one to the external, and is refused
            self._remember(fake, self.alias_of(copy))
        return fake

    def _should_rewrite(self, op: Any, args: Any, kwargs: Any) -> bool:
        """Random ops on plain tensors keep PyTorch's own stream, as they do in eager mode."""
        is_draw = torch.Tag.nondeterministic_seeded in op.tags
        return (
            not is_draw
            or "attention" in _torch.op_name(op)
            or any(self.value_of(tensor) in self.derived for tensor in leaves(Tensor, args, kwargs))
        )

    def _record(self, op: Any, args: Any, kwargs: Any, values: Any, tensors: list[Any]) -> None:
        if _torch.op_name(op) in ("resize_", "set_", "resize_as_"):
            raise CaptureError(f"{op} changes the memory of a tensor")
        if _torch.op_name(op).startswith("as_strided"):
            op, values = aten.alias.default, (values[0][:1], {})
        elif torch.Tag.inplace_view in op.tags:
            op = functional_twin(op)
        elif written_arguments(op):
            return self._record_write(op, args, kwargs, values)
        models = [Value.of(each) if isinstance(each, Tensor) else None for each in tensors]
        results = self._emit(op, values[0], values[1], models if any(models) else [])
        parent = self._alias(args[0]) if op.is_view else None
        for index, (tensor, value) in enumerate(zip(tensors, results, strict=False)):
            if value is None:
                continue
            alias = Alias(value)
            if parent is not None:
                base, *rest = values[0]
                alias = Alias(value, parent, op, tuple(rest), values[1], results, index, base)
            self._remember(tensor, alias)
            if self.role is Role.FORWARD:
                self.grad_candidates.append(tensor)

    def _record_write(self, op: Any, args: Any, kwargs: Any, values: Any) -> None:
        twin, written = functional_twin(op), written_arguments(op)[0]
        target = bind(op, args, kwargs)[written]
        if not isinstance(target, Tensor):
            raise CaptureError(f"{op} changes a list of tensors in place")
        model = Value.of(target)
        if op is aten.copy_.default:
            value = values[0][1]
            if value.shape != model.shape:
                wide = value.twin(shape=model.shape)
                (value,) = self._emit(aten.expand.default, (value, list(model.shape)), {}, [wide])
            if self.value_of(target) in self.derived:
                self.derived.add(value)
        else:
            rest = {name: arg for name, arg in values[1].items() if name != written}
            dtypes = {tensor.dtype for tensor in leaves(Tensor, args, kwargs)}
            if len(dtypes) > 1 or not target.is_floating_point():  # the twin may promote
                computed = Value.of(twin(*args, **{name: kwargs[name] for name in rest}))
            else:
                computed = model
            (value,) = self._emit(twin, values[0], rest, [computed])
        if (value.dtype, value.device) != (model.dtype, model.device):
            conversion = {"dtype": model.dtype, "device": model.device}
            (value,) = self._emit(aten._to_copy.default, (value,), conversion, [model])
        self._alias(target).write(value, self._emit)

    def _emit(self, op: Any, args: Any, kwargs: Any, models: Sequence[Any]) -> list[Any]:
        if op in _IDENTITIES:
            return [args[0]]
        position, module = self._place()
        results = [model and Value(model.shape, model.dtype, model.device) for model in models]
        node = Node(
            op, tuple(args), kwargs, results, self.role, module, 0, position, self.microbatch
        )
        is_derived = not self.derived.isdisjoint(node.operands)
        if node.draws and self.fake_mode:
            if is_derived:
                raise CaptureError(f"the random op {op} has no form that is the same on every mesh")
            # Checkpointing rewinds the generator to repeat a draw: its state names the draw.
            with _torch.outside_tracing():
                token = int(torch.randint(2**62, (), device="cpu"))
            self.check_seed()  # `fork_rng` would hide a new one by the end of the step
            form = f"{op} {map_leaves(Value, lambda value: value.shape, args, kwargs)}"
            first_form, made = self._draws.setdefault(token, (form, node.made))
            if first_form != form:
                raise CaptureError("it rewinds PyTorch's generator, and then draws something else")
            if made is not node.made:
                return made
        if is_derived:
            self.derived.update(node.made)
        self.graph.nodes.append(node)
        if self.tracer:
            self.lines[node] = self.tracer.line
        return results

    def _place(self) -> tuple[int, str]:
        """The position and the module of the op that is being recorded."""
        if self.role is Role.FORWARD:
            self._numbers.append(_torch.next_autograd_number())
            self._origins.append((self.position, self.modules[-1]))
            self.position += 1
            return self._origins[-1]
        number = _torch.running_autograd_number()
        index = len(self._numbers) if number is None else bisect.bisect_right(self._numbers, number)
        if index < len(self._numbers) and self._origins[index][0] <= self._serving[0]:
            self._serving = self._origins[index]
        return self._serving


def _keeps_elements(tensor: Tensor, size: Any, strides: Any, storage_offset: Any = None) -> bool:
    """Whether `as_strided` changes only the strides of dims of size 1."""
    return (
        tuple(size) == tensor.shape
        and storage_offset in (None, tensor.storage_offset())
        and all(n == 1 or a == b for n, a, b in zip(size, strides, tensor.stride(), strict=True))
    )
