"""The dispatch mode that writes down each op, with its role and its module."""

from __future__ import annotations

import bisect
import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.capture.aliasing import Alias, check_overlap, check_result_type, functional_twin
from meshwright.capture.conditions import Condition
from meshwright.errors import CaptureError
from meshwright.ir.graph import Graph, ModuleCall, Node, Role, Source, Value
from meshwright.rules.call import bind, leaves, map_leaves, written_arguments
from meshwright.rules.table import rewrite_for, traits_of
from meshwright.tensor.fakes import run_on_fakes

aten = torch.ops.aten
is_capturing = ContextVar("is_capturing", default=False)
"""Whether the model's Python is running for a graph, so that eager mode's hooks must do nothing."""
CALLS_COLLECTIVE = (
    "it calls a collective of its own. Every tensor stands for the whole batch's already, so leave "
    "the collective out"
)

_IDENTITIES = {aten.detach.default, aten.alias.default, aten.clone.default, aten.lift_fresh.default}
_IDENTITIES |= {aten.lift_fresh_copy.default}
_PHYSICAL = {aten._conj.default: aten._conj_physical.default}
_PHYSICAL |= {aten._neg_view.default: aten.neg.default}
"""These views only set a flag, which the copies that a graph leaves out would have resolved."""
_RANDOM_FILLS = {"uniform", "normal_functional", "exponential", "random"}
_RANDOM_FILLS |= {"cauchy", "log_normal", "geometric"}
_INDEX_PUTS = "index_put", "index_put_impl", "unsafe_index_put"
_DEVICE_OF = torch.ops.prim.device.default


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    token = is_capturing.set(True)
    try:
        yield
    finally:
        is_capturing.reset(token)


class UnansweredError(CaptureError):
    """An op reads a value, and the recorder has no more answers."""

    def __init__(self, condition: Condition) -> None:
        super().__init__("it reads a value that it did not read before")
        self.condition = condition


class Recorder(_torch.DispatchMode):
    """Runs on fake tensors, or with `fake_mode=None` on real ones, whose values may be read."""

    supports_higher_order_operators = True

    def __init__(self, fake_mode: Any, module_names: Mapping[nn.Module, str] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph, self.fake_mode = Graph(), fake_mode
        self.externals: dict[int, Tensor] = {}
        """Real tensors that no one has declared, such as an index list's. Keys count down."""
        self.role, self.modules = Role.FORWARD, [""]
        self.microbatch: int | None = None
        self.position = 0
        self.derived: set[Value] = set()
        """What would be a sharded tensor in eager mode."""
        self.answers: list[Any] = []
        """The values that the next ops read, in order."""
        self.memories_in_backward: set[int] | None = None
        """If it is a set, it gains the storages that are handed to ops in backward."""
        self._module_names = module_names or {}
        self._open_calls: list[tuple[str | None, int]] = []
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}
        self._fakes: dict[int, tuple[Tensor, Tensor]] = {}
        self._numbers: list[int] = []
        self._origins: list[tuple[int, str]] = []
        self._serving = (0, "")
        self._draw: tuple[Any, int] | None = None
        self._draws: dict[Any, tuple[str, Node]] = {}
        self._grad_candidates: list[Tensor] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with capturing(), _torch.quiet_fakes(), self.fake_mode or contextlib.nullcontext(), self:
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, fake tensors are made without a trace."""
        with _torch.outside_tracing(), self.fake_mode:
            yield

    def begin(self, role: Role, microbatch: int | None) -> None:
        self.role, self.microbatch = role, microbatch
        if role is Role.FORWARD:
            self.position = 0
            return
        self._serving = self.position - 1, ""
        for tensor in self._grad_candidates:
            # A hook on a changed view crashes autograd.
            if tensor.requires_grad and tensor.ndim and not _torch.is_changed_view(tensor):
                tensor.register_hook(self._hint(self.value_of(tensor)))
        self._grad_candidates.clear()

    def _hint(self, value: Value) -> Callable[[Tensor | None], None]:
        """A hook that tells a gradient whose it is."""
        # Python's collector cannot see a cycle through autograd's nodes.
        recorder = weakref.proxy(self)

        def note(grad: Tensor | None) -> None:
            if grad is not None and (made := recorder.value_of(grad)).like is None:
                made.like = value if made.shape == value.shape else None

        return note

    def begin_draw(self, token: Any) -> None:
        """Random ops that follow equal tokens are the same draws."""
        self._draw = token, 0

    def name_of(self, module: nn.Module | None) -> str | None:
        """None unless it is part of the model."""
        return None if module is None else self._module_names.get(module)

    def enter(self, module: nn.Module | None) -> None:
        name = self.name_of(module)
        self._open_calls.append((name, self.position))
        self.modules.append(self.modules[-1] if name is None else name)

    def leave(self, outputs: Sequence[Tensor]) -> None:
        (name, begin), _ = self._open_calls.pop(), self.modules.pop()
        if name is not None and self.role is Role.FORWARD and not self.microbatch:
            values = [self.value_of(tensor) for tensor in outputs]
            self.graph.calls.append(ModuleCall(name, begin, self.position, values))

    def add_input(self, source: Source, key: Any, tensor: Tensor, derived: bool) -> Value:
        value = self.graph.inputs[source, key] = Value.of(tensor)
        self._aliases[id(tensor)] = tensor, Alias(value)
        if derived:
            self.derived.add(value)
        return value

    def value_of(self, tensor: Tensor) -> Value:
        return self._alias(self._known(tensor)).read(self._emit)

    def _alias(self, tensor: Tensor) -> Alias:
        return self._aliases[id(tensor)][1]

    def _known(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._aliases:
            return tensor
        if id(tensor) not in self._fakes:
            if isinstance(tensor, _torch.FakeTensor):
                raise CaptureError("it uses a tensor that no op has made")
            fake, key = tensor, -1 - len(self.externals)
            if self.fake_mode:
                with self.paused():
                    fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            self._fakes[id(tensor)], self.externals[key] = (tensor, fake), tensor
            self.add_input(Source.EXTERNAL, key, fake, hasattr(tensor, "_spec"))
        return self._fakes[id(tensor)][1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is _DEVICE_OF and type(args[0]) is _torch.FakeTensor:  # two in three calls
            return args[0].device
        return self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, _torch.OpOverload):
            raise CaptureError(f"it calls {op}, which holds a graph of its own")
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default and self.fake_mode:
            return self._constant(args[0])
        if op.is_view and isinstance(args[0], complex):  # the gradient of x * 1j conjugates 1j
            with _torch.outside_tracing():
                number = op(torch.tensor(args[0], dtype=torch.complex128)).resolve_conj()
            return self._constant(number) if self.fake_mode else number
        if op.namespace in ("c10d", "_c10d_functional"):
            raise CaptureError(CALLS_COLLECTIVE)
        if op is aten.set_.source_Tensor and args[0] is args[1]:  # as a new parametrization does
            return args[0]
        if op is _torch.ZERO_TENSOR:  # ops on that would get their results without being dispatched
            op = aten.zeros.default
        if self.fake_mode and _assigns_through_mask(op, args):
            raise CaptureError("it assigns through a mask, whose values decide a gradient's shape")
        args, kwargs = map_leaves(Tensor, self._known, args, kwargs)
        if self.memories_in_backward is not None:
            self.memories_in_backward.update(
                map(_torch.storage_identity, leaves(Tensor, args, kwargs))
            )
        if (function := rewrite_for(op)) and self._should_rewrite(op, args, kwargs):
            with self:
                returned = function(op, bind(op, args, kwargs))
            if returned is not NotImplemented:
                return returned
        if _is_factory_with_out(op, args, kwargs):  # no overload has just its inputs
            out = kwargs["out"]
            with self:
                made = op.overloadpacket(*args, dtype=out.dtype, device=out.device)
                if made.shape == out.shape:
                    return out.copy_(made)
        value_args, value_kwargs = map_leaves(Tensor, self.value_of, args, kwargs)
        if op is _torch.READ_SCALAR and self.fake_mode:
            return self._answer(value_args[0])
        # A graph of real tensors is only planned from, so it may hold an op that it could not run.
        if self.fake_mode and traits_of(op).depends_on_strides and not _keeps_elements(*args[:4]):
            raise CaptureError(f"{op} depends on how a tensor lies in memory")
        returned = self._run(op, args, kwargs)
        tensors = list(returned) if isinstance(returned, list | tuple) else [returned]
        has_numbers = any(isinstance(each, int | float) for each in tensors)
        if has_numbers and self.fake_mode and traits_of(op).is_impure:
            raise CaptureError(f"it calls {op}, which returns a number that only its kernel knows")
        if any(isinstance(each, Tensor) for each in tensors) or returned is None:
            self._record(op, args, kwargs, (value_args, value_kwargs), tensors)
        return returned

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self.fake_mode:
            return run_on_fakes(self.fake_mode, op, args, kwargs)
        return op(*args, **kwargs)

    def _answer(self, scalar: Value) -> Any:
        if self.answers:
            return self.answers.pop(0)
        inputs = self.graph.sources(Source.EXTERNAL)
        constants = {inputs[key]: tensor for key, tensor in self.externals.items()}
        raise UnansweredError(Condition.on(scalar, self.graph, constants))

    def _constant(self, tensor: Tensor) -> Tensor:
        """A number or a list that a call has put into a tensor."""
        with self.paused():
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        self._aliases[id(fake)] = fake, Alias(self.value_of(tensor))
        return fake

    def _should_rewrite(self, op: Any, args: Any, kwargs: Any) -> bool:
        """Random ops on plain tensors keep PyTorch's own stream, as they do in eager mode."""
        return not traits_of(op).draws or any(
            self.value_of(tensor) in self.derived for tensor in leaves(Tensor, args, kwargs)
        )

    def _record(self, op: Any, args: Any, kwargs: Any, values: Any, tensors: list[Any]) -> None:
        if _torch.op_name(op) in ("resize_", "set_", "resize_as_"):
            raise CaptureError(f"{op} changes the memory of a tensor")
        if traits_of(op).depends_on_strides and _keeps_elements(*args[:4]):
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
            self._aliases[id(tensor)] = tensor, alias
            if self.role is Role.FORWARD:
                self._grad_candidates.append(tensor)

    def _record_write(self, op: Any, args: Any, kwargs: Any, values: Any) -> None:
        twin, written = functional_twin(op), written_arguments(op)[0]
        target = bind(op, args, kwargs)[written]
        if not isinstance(target, Tensor):
            raise CaptureError(f"{op} changes a list of tensors in place")
        model = Value.of(target)
        if model.shape != self.value_of(target).shape:
            raise CaptureError("it resizes a tensor in place, as `out=` does with an empty one")
        if self.fake_mode:
            others = {name: arg for name, arg in bind(op, args, kwargs).items() if name != written}
            # An overload with `out` lacks its twin's tags.
            check_overlap(op if written == "self" else twin, target, leaves(Tensor, (), others))
        if op is aten.copy_.default:
            value = values[0][1]
            if value.shape != model.shape:
                wide = value.twin(shape=model.shape)
                (value,) = self._emit(aten.expand.default, (value, list(model.shape)), {}, [wide])
            if self.value_of(target) in self.derived:
                self.derived.add(value)
        else:
            rest = {name: arg for name, arg in values[1].items() if name != written}
            options = {name: kwargs[name] for name in rest}
            computed = model if traits_of(op).draws else Value.of(self._run(twin, args, options))
            check_result_type(op, computed.dtype, model.dtype)
            if twin is aten.bernoulli.p:  # unlike `op`, it has no default for its chance
                values = (values[0][0], bind(op, args, kwargs)["p"]), rest
            (value,) = self._emit(twin, values[0], rest, [computed])
        if (value.dtype, value.device) != (model.dtype, model.device):
            conversion = {"dtype": model.dtype, "device": model.device}
            (value,) = self._emit(aten._to_copy.default, (value,), conversion, [model])
        self._alias(target).write(value, self._emit)

    def _emit(self, op: Any, args: Any, kwargs: Any, models: Sequence[Any]) -> list[Any]:
        if op in _IDENTITIES:
            return [args[0]]
        op = _PHYSICAL.get(op, op)
        position, module = self._place()
        results = [model and Value(model.shape, model.dtype, model.device) for model in models]
        node = Node(
            op, tuple(args), kwargs, results, self.role, module, 0, position, self.microbatch
        )
        is_derived = not self.derived.isdisjoint(node.operands)
        if may_draw(node) and self.fake_mode:
            if is_derived and node.draws:
                raise CaptureError(f"the random op {op} has no form that is the same on every mesh")
            if (repeated := self._repeated_draw(node)) is not None:
                return repeated
        if is_derived:
            self.derived.update(node.made)
        self.graph.nodes.append(node)
        return results

    def _repeated_draw(self, node: Node) -> list[Value] | None:
        """Checkpointing rewinds the generator to repeat a draw, which the program makes once."""
        if self._draw is None:
            return None
        shapes = map_leaves(Value, lambda value: value.shape, node.args, node.kwargs)
        form = f"{node.op} {shapes}"
        first_form, first = self._draws.setdefault(self._draw, (form, node))
        self._draw = self._draw[0], self._draw[1] + 1
        if first is node:
            return None
        # What an op draws also depends on its operands, which only backward is known to repeat.
        is_alike = not node.is_impure and _read_by_draw(first) == _read_by_draw(node)
        if first_form != form or not (is_alike or _torch.in_backward()):
            raise CaptureError("it rewinds PyTorch's generator, and then draws something else")
        return first.made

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


def _assigns_through_mask(op: _torch.OpOverload, args: _torch.Args) -> bool:
    """Forward alone could be captured, but backward would take `grad[mask]`."""
    if traits_of(op).name.strip("_") not in _INDEX_PUTS or not torch.is_grad_enabled():
        return False
    has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
    return has_mask and bool(args[2].requires_grad)


def _is_factory_with_out(op: _torch.OpOverload, args: _torch.Args, kwargs: _torch.Kwargs) -> bool:
    """As `torch.eye(3, out=x)` is."""
    if kwargs.keys() != {"out"} or op.namespace != "aten" or traits_of(op).draws:
        return False
    return next(iter(leaves(Tensor, args, {})), None) is None


def may_draw(node: Node) -> bool:
    return node.draws or (node.is_impure and bool(node.made))


def _read_by_draw(node: Node) -> list[Value]:
    """The operands on whose values a random op's result depends."""
    is_bernoulli_fill = node.op in (aten.bernoulli.p, aten.bernoulli.Tensor)
    fills = is_bernoulli_fill or node.name in _RANDOM_FILLS or node.name.endswith("_like")
    return list(node.operands)[fills:]


def _keeps_elements(tensor: Tensor, size: Any, strides: Any, storage_offset: Any = None) -> bool:
    """Whether `as_strided` changes only the strides of dims of size 1."""
    return (
        not isinstance(size, Tensor)  # `as_strided_scatter` has its source there
        and tuple(size) == tensor.shape
        and storage_offset in (None, tensor.storage_offset())
        and all(n == 1 or a == b for n, a, b in zip(size, strides, tensor.stride(), strict=True))
    )
