"""Calls that are not just logged: reads of values, literals, hooks and autograd's attributes."""

from __future__ import annotations

import copy
import weakref
from collections import UserList, deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor

from meshwright import _torch
from meshwright.capture.failures import ASSIGNS_DATA, READS_VALUES, TAKES_ADDRESS
from meshwright.errors import CaptureError
from meshwright.tensor.marks import memory_identity
from meshwright.tensor.nested import replacing_tensors, tensors_of
from meshwright.tensor.sharded import ShardedTensor
from meshwright.trace.ambient import ambient
from meshwright.trace.backward import Callbacks
from meshwright.trace.calls import (
    ADDS_TO_GRADIENTS,
    CallKind,
    describe_node,
    get_grad,
    name_of,
    set_grad,
)
from meshwright.trace.cursor import Cursor
from meshwright.trace.encoding import Meta, Ref, UnloggableError
from meshwright.trace.inputs import Refuse
from meshwright.trace.leaf_hooks import LeafHooks
from meshwright.trace.log import memory_roots, written_by
from meshwright.trace.old_gradients import OldGradients
from meshwright.trace.pending import Pending, users_attributes

Call = Callable[[Any, Any, Any, tuple[Any, ...]], Any]
"""Logs an ordinary call."""


class SpecialCalls:
    """Its methods run with the tracer off, so real tensors answer for themselves."""

    def __init__(
        self, cursor: Cursor, callbacks: Callbacks, resumed: Callable[[], Any], is_planning: bool
    ) -> None:
        self._cursor, self._callbacks, self._resumed = cursor, callbacks, resumed
        self._is_planning = is_planning
        self.hooks = LeafHooks(cursor, callbacks)
        self.old_gradients = OldGradients(cursor)
        self._exposed: list[tuple[int, Ref, weakref.ref[numpy.ndarray]]] = []
        """Tensors whose memory the Python holds as arrays, and since which entry."""
        self._nodes: list[_GradFn] = []

    def run(
        self, kind: CallKind, function: Any, args: Any, kwargs: dict[str, Any], call: Call
    ) -> Any:
        cursor = self._cursor
        match kind:
            case CallKind.DEVICE if name_of(function) in ("is_pinned", "is_shared"):
                return self._asks_of_memory(function, *args)
            case CallKind.DEVICE:
                if id(args[0]) in cursor.inputs.moved:
                    blank = Meta((), (), torch.float32, cursor.inputs.device, False)
                    args = Pending(blank), *args[1:]
                return function(*args, **kwargs)
            case CallKind.REQUIRES_GRAD:
                return cursor.requires_grad(args[0])
            case CallKind.READ:
                return self.read(function, args, kwargs)
            case CallKind.LITERAL:
                return self._literal(function, args, kwargs, call)
            case CallKind.QUERY:
                return self._query(function, args, kwargs)
            case CallKind.IS_INFERENCE if not isinstance(args[0], Pending):
                return function(*args)
            case CallKind.AUTOGRAD:
                self._open(function, args, kwargs)
                if function in ADDS_TO_GRADIENTS:
                    self.old_gradients.note_backward()
                return self._callbacks.differentiate(has_result=function is torch.autograd.grad)
            case CallKind.GRADIENT:
                return self._gradient(function, args, call)
            case CallKind.HOOK:
                return self._register_hook(function, *args, **kwargs)
            case CallKind.COPY:
                return self._deep_copy(*args)
        raise CaptureError(_REFUSALS[kind].format(name=name_of(function)))

    def read(
        self, function: Any, args: Any, kwargs: dict[str, Any], values: list[Tensor] | None = None
    ) -> Any:
        """`values` are those of the call's tensors, if the caller has computed them."""
        cursor, name = self._cursor, name_of(function)
        refs = [cursor.ref_of(tensor) for tensor in tensors_of((args, kwargs))]
        self.old_gradients.note_read(refs)
        if not (values or self._is_planning) and cursor.inputs.has_written_alias():
            raise CaptureError("it reads a value after a write to memory that two tensors share")
        try:
            values = values or cursor.values(refs)
        except CaptureError as error:
            if name not in ("__repr__", "__format__") or str(error) != READS_VALUES:
                raise
            if self._is_planning:
                return "tensor(...)"
            raise CaptureError("it prints the values in a tensor") from None
        args, kwargs = replacing_tensors((args, kwargs), values)
        with _torch.untraced():
            is_sharded_method = getattr(ShardedTensor, name, None) is function
            result = (getattr(Tensor, name) if is_sharded_method else function)(*args, **kwargs)
        if isinstance(result, numpy.ndarray) and not result.flags.owndata:
            cursor.inputs.watch_array(values[0])  # the program would not see a write
            self._exposed.append((len(cursor.entries), refs[0], weakref.ref(result)))
        return result

    def check_arrays(self) -> None:
        """An array would not see the program's writes either."""
        entries = self._cursor.entries
        roots = memory_roots(entries) if self._exposed else {}
        for position, ref, watch in self._exposed:
            if (array := watch()) is not None:  # the Python keeps it, and it may be a copy
                array.flags.writeable = False
                position = 0 if roots.get(ref, ref) in self._cursor.inputs else position
            written = (each for entry in entries[position:] for each in written_by(entry))
            if any(roots.get(each, each) is roots.get(ref, ref) for each in written):
                raise CaptureError(
                    "it writes to a tensor whose memory it holds as an array: copy it"
                )

    def _asks_of_memory(self, question: Any, tensor: Tensor, *_: object) -> bool:
        """A view answers as its base does. Memory that the step has made or moved is ordinary."""
        cursor = self._cursor
        real = cursor.inputs.get(root := cursor.root(cursor.ref_of(tensor)))
        if real is None or isinstance(real, ShardedTensor):
            return False
        with _torch.untraced():
            return real.device == cursor.meta(root).device and question(real)

    def _deep_copy(self, tensor: Tensor, memo: dict[Any, Any]) -> Tensor:
        cursor = self._cursor
        root = cursor.root(cursor.ref_of(tensor))
        memory = memory_identity(cursor.inputs[root]) if root in cursor.inputs else root
        has_gradient = not isinstance(tensor, Pending) and tensor.grad is not None
        if has_gradient or (Pending, memory) in memo:
            raise CaptureError("it deep-copies views of one tensor, or a tensor with its .grad")
        memo[Pending, memory] = None
        with self._resumed():
            copied = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            vars(copied).update(copy.deepcopy(users_attributes(tensor), memo))
        return copied

    def _literal(self, function: Any, args: Any, kwargs: dict[str, Any], call: Call) -> Tensor:
        """It is made on the host, and is an input of the program, so its values may change."""
        cursor, name, options = self._cursor, name_of(function), dict(kwargs)
        if name == "new_tensor":
            like, *args = args
            with self._resumed():
                options["dtype"] = options.get("dtype") or like.dtype
                options["device"] = options.get("device") or like.device
            function = torch.tensor
        data = args[0] if args else options.pop("data" if "data" in options else "obj")
        if isinstance(data, Tensor):
            return call(function, [data], options, ambient())
        data = _as_lists(data)
        if isinstance(data, list) and (inside := tensors_of(data)):
            data = replacing_tensors(data, cursor.values([*map(cursor.ref_of, inside)]))
        device = torch.device(options.pop("device", None) or "cpu")
        requires_grad = options.pop("requires_grad", False)
        with _torch.untraced():
            made = function(data, *args[1:], **options)
        if device.type == "cpu" and _torch.may_share_an_array(made) and not requires_grad:
            return made
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        cursor.add_input(made, device)
        with self._resumed():
            return made.clone().requires_grad_() if requires_grad else made.clone()

    def _open(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Log a call whose result only a rehearsal can tell."""
        cursor = self._cursor
        try:
            values = cursor.encode([*args, *kwargs.values()])
        except UnloggableError as error:
            raise CaptureError(f"it hands a {error} to {name_of(function)}") from None
        self.hooks.watch()
        cursor.mark((function, values, (*kwargs,), ambient()))

    def _query(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_untouched(args[0]):
            return function(*args, **kwargs)
        if name_of(function) == "grad_fn":
            return self._node_of(args[0])
        if name_of(function) == "_version" and not isinstance(args[0], Pending):
            raise CaptureError("it writes to a tensor from outside the step, and reads its version")
        self._open(function, args, kwargs)
        return self._callbacks.finish_call()

    def _node_of(self, tensor: Tensor) -> _GradFn | None:
        """One object for each node, since code compares them."""
        if (found := self._query(describe_node, (tensor, len(self._nodes)), {})) is None:
            return None
        name, number = found
        if number == len(self._nodes):
            ref, special = self._cursor.ref_of(tensor), weakref.proxy(self)
            add_hook = partial(SpecialCalls._hook_node, special, number, ref)
            self._nodes.append(_node_class(name)(name, add_hook, self._cursor.inputs.refuse))
        return self._nodes[number]

    def _hook_node(self, number: int, ref: Ref, register: Any, hook: Any) -> Any:
        """The log names a node by a tensor that has it."""
        with _torch.no_function_modes():
            is_same = self._node_of(self._cursor.tensor(ref)) is self._nodes[number]
        if not is_same:
            self._cursor.inputs.refuse("it hooks the node that a tensor had before a write")
        return self._callbacks.add_hook(ref, register, hook)

    def _is_untouched(self, tensor: Tensor) -> bool:
        """Whether it is real, and the logged calls leave it as it is."""
        cursor = self._cursor
        if isinstance(tensor, Pending):
            return False
        if (ref := cursor.refs.get(id(tensor))) is None:
            return True
        if cursor.requires_grad(tensor) != tensor.requires_grad:
            return False
        writes = [each for entry in cursor.entries for each in written_by(entry)]
        roots = memory_roots(cursor.entries) if writes else {}
        return not any(roots.get(each, each) is ref for each in writes)

    def _gradient(self, function: Any, args: Any, call: Call) -> Tensor | None:
        """A real tensor's `.grad` is the sum of its own and of what this step has added."""
        tensor = args[0]
        if function.__name__ != "__get__":
            self._set_gradient(tensor, args[1] if len(args) > 1 else None)
            return None
        self.hooks.check_gradient_is_final(tensor)
        earlier, added = None if isinstance(tensor, Pending) else tensor.grad, None
        if self._callbacks.has_differentiated:
            self._open(get_grad, args, {})
            added = self._callbacks.finish_call()
        if earlier is None:
            return added
        if added is None:
            self.old_gradients.note_fresh(earlier)
            return earlier
        total = call(torch.add, (earlier, added), None, ambient())
        self.old_gradients.note_own_sum()
        self._set_gradient(tensor, total)
        return total

    def _set_gradient(self, tensor: Tensor, grad: Tensor | None) -> None:
        if not isinstance(tensor, Pending) and tensor.grad is not None:
            self.old_gradients.note_replaced(tensor.grad)
            tensor.grad = None
        if grad is not None or self._callbacks.has_differentiated:
            self._callbacks.has_differentiated = True
            self._open(set_grad, (tensor, grad), {})
            self._callbacks.finish_call()

    def _register_hook(self, register: Any, tensor: Tensor, hook: Any) -> Any:
        cursor = self._cursor
        ref = cursor.ref_of(tensor)
        self.hooks.watch()
        if ref in cursor.inputs and tensor.requires_grad:  # it stays there, as on one device
            handle = register(tensor, hook)
            cursor.unwatched.append(ref)
            self.hooks.watch()
            return handle
        if register is not Tensor.register_hook:
            raise CaptureError(f"it calls {register.__name__} on a tensor that it has made")
        if not cursor.requires_grad(tensor):
            raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
        return self._callbacks.add_hook(ref, _hook_on_tensor, hook)


def _as_lists(data: Any) -> Any:
    """The data of a literal, with a list in the place of each sequence that could hold tensors."""
    is_sequence = isinstance(data, list | tuple | deque | UserList)
    return [*map(_as_lists, data)] if is_sequence else data


class _GradFn:
    """As much of an autograd node as modules' backward hooks need."""

    _refuse: Refuse

    def __init__(self, name: str, add_hook: Callable[[Any, Any], Any], refuse: Refuse) -> None:
        vars(self).update(
            name=lambda: name,
            _refuse=refuse,
            register_hook=partial(add_hook, _hook_after_node),
            register_prehook=partial(add_hook, _hook_before_node),
        )

    def __getattr__(self, name: str) -> NoReturn:
        self._refuse(f"it reads {name} of an autograd node")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        self._refuse(f"it sets {name} of an autograd node")


@cache
def _node_class(name: str) -> type[_GradFn]:
    """Code that walks a graph tells nodes apart by the names of their classes."""
    return type(name.rpartition("::")[2], (_GradFn,), {})


def _hook_on_tensor(tensor: Any, hook: Any) -> None:
    """In the log, `register_hook` itself stands for a hook that a real tensor has already."""
    Tensor.register_hook(tensor, hook)  # type: ignore[no-untyped-call]


def _hook_after_node(tensor: Any, hook: Any) -> None:
    tensor.grad_fn.register_hook(hook)


def _hook_before_node(tensor: Any, hook: Any) -> None:
    tensor.grad_fn.register_prehook(hook)


_REFUSALS = {
    CallKind.IS_INFERENCE: "it asks whether an activation was made in inference mode",
    CallKind.ADDRESS: TAKES_ADDRESS,
    CallKind.SETS_DATA: ASSIGNS_DATA,
    CallKind.SHARDING: "it calls {name}() on a sharded tensor. In a static step every tensor "
    "stands for the whole already, so leave that out",
    CallKind.UNDECLARED: "it calls {name}, which does not declare what memory it writes or shares",
    CallKind.DUAL: "it uses forward-mode autograd",
    CallKind.PATCHED: "one of PyTorch's functions has been replaced by {name}, which calls it",
}
