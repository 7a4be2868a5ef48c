"""Autograd's engine, its nodes, and tensors' hooks."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils import _python_dispatch

from meshwright._torch.kernels import never_compiled
from meshwright._torch.modes import DispatchMode, outside_tracing, untraced
from meshwright._torch.tensors import is_referred_to

AutogradNode = torch.autograd.graph.Node
running_backward_id = torch._C._current_graph_task_id
"""Returns a number for the running backward pass, or -1 outside one."""
set_grad_enabled = torch._C._set_grad_enabled
"""This is quicker than the context manager."""
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
"""Returns the pack and unpack hooks that are in force, or None."""


_backward_inputs: list[Any] = []


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    stack = []
    while hooks := saved_tensor_hooks():
        stack.append(hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


@functools.cache
def watch_backward_inputs() -> None:
    """From now on, `is_backward_input` works. The engine tells no node what it was asked for."""
    autograd: Any = torch.autograd
    run = autograd._engine_run_backward

    def watched(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        _backward_inputs.append(args[3] if len(args) > 3 else kwargs.get("inputs", ()))
        try:
            return run(outputs, *args, **kwargs)
        finally:
            _backward_inputs.pop()

    autograd._engine_run_backward = watched


def is_backward_input(tensor: torch.Tensor) -> bool:
    """Whether the running `torch.autograd.grad` or `backward` has it among its `inputs`."""
    inputs = _backward_inputs[-1] if _backward_inputs else ()
    edges = (each for each in inputs if not isinstance(each, torch.Tensor))
    return any(each is tensor for each in inputs) or any(e.node is tensor.grad_fn for e in edges)


def hook_registry(tensor: torch.Tensor) -> Mapping[int, Any]:
    """The hooks on a tensor's gradient, later ones too. They outlive the Python object."""
    torch.Tensor.register_hook(tensor, lambda _: None).remove()
    assert tensor._backward_hooks is not None
    return tensor._backward_hooks


def with_history_of(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`values`, as the same result of the same autograd node as `tensor`, and with its write count.

    Autograd gives a saved tensor's history to whatever an unpack hook returns in its place.
    """
    with _Returning(values.detach()):
        counted = tensor.detach()
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: counted):
        saver = _Save.apply(tensor)
    return saver.grad_fn.saved_tensors[0]


class _Returning(DispatchMode):
    def __init__(self, result: torch.Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._result = result

    def __torch_dispatch__(self, *_: object, **__: object) -> torch.Tensor:  # type: ignore[override]
        return self._result


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(tensor)
        return torch.empty(0, device="cpu")


def node_metadata(node: Any) -> dict[object, Any]:
    """Torch's annotation takes this property for a method."""
    return node.metadata


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_reaches_all_leaves() -> bool:
    """Whether backward is a full one: not `torch.autograd.grad` or `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def in_custom_function() -> bool:
    """Whether the forward of a `torch.autograd.Function` is running, and not just `no_grad`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_plain_backward() -> bool:
    """Whether the running pass fills every leaf's `.grad`, unlike `autograd.grad`."""
    return bool(torch.autograd._is_checkpoint_valid())  # type: ignore[no-untyped-call]


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, run `callback` when the outermost pass ends.

    Reentrant checkpointing runs passes inside a node of another pass.
    """

    def at_end() -> None:
        outer_node = torch._C._current_autograd_node()
        if outer_node is None:
            callback()
            return

        def requeue(*_: object) -> None:
            handle.remove()
            after_backward(callback)

        handle = outer_node.register_hook(requeue)

    torch.autograd.Variable._execution_engine.queue_callback(at_end)


def inside_backward(function: Callable[[], Any], resumed: Callable[[], Any]) -> Any:
    """Call `function` from the hook of a tiny backward pass, so that it sees one running.

    The final callbacks that it queues run inside `resumed()`.
    """
    results, modes = [], _python_dispatch._get_current_dispatch_mode_stack()

    def before_final_callbacks() -> None:  # the engine puts the thread's modes back after them
        resumed().__enter__()
        for mode in modes:
            torch._C._push_on_torch_dispatch_stack(mode)

    def hook(_: torch.Tensor) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(before_final_callbacks)
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            results.append(function())

    with outside_tracing(), torch.inference_mode(False):
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(hook)
        leaf.backward()
    return results.pop()


def checkpoint_input_saver(function: Any, args: Any) -> Any:
    """torch 2.11's checkpoint keeps its inputs in an autograd node. This keeps them without one.

    None for any other `autograd.Function`.
    """
    if function is not getattr(torch.utils.checkpoint, "_NoopSaveInputs", None):
        return None
    node = SimpleNamespace(saved_tensors=(), get_args=lambda _: list(args[1:]))
    return SimpleNamespace(grad_fn=node if torch.is_grad_enabled() else None)


@functools.cache
def intercept_functions(apply: Callable[[Any, Any, Any], Any]) -> None:
    """`apply(cls, args, kwargs)` goes before each `autograd.Function`, which no mode is told of.

    Where it returns NotImplemented, the function is applied as usual.
    """
    from torch._dynamo.eval_frame import skip_code

    base: Any = torch.autograd.function._SingleLevelFunction
    first = never_compiled(apply)

    def intercepted(cls: Any, *args: Any, **kwargs: Any) -> Any:
        result = first(cls, args, kwargs)
        return super(base, cls).apply(*args, **kwargs) if result is NotImplemented else result

    skip_code(intercepted.__code__)  # `torch.compile` fails on it, anywhere in the process
    base.apply = classmethod(intercepted)


@functools.cache
def report_script_errors(report: Callable[[Exception], None]) -> None:
    """`report` sees each error that leaves TorchScript, whose calls no mode is told of."""
    from torch._dynamo.eval_frame import skip_code

    def reporting(call: Callable[..., Any]) -> Callable[..., Any]:
        def reported(script: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return call(script, *args, **kwargs)
            except Exception as error:
                report(error)
                raise

        skip_code(reported.__code__)
        return reported

    scripts: tuple[Any, ...] = torch.ScriptFunction, torch.ScriptMethod
    for kind in scripts:
        kind.__call__ = reporting(kind.__call__)


def next_autograd_number() -> int:
    return torch.autograd._get_sequence_nr()


def running_autograd_number() -> int | None:
    """Inside backward, the number that the running node got when forward made it."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def autograd_number(node: AutogradNode) -> int:
    """A node's sequence number. Among ready nodes, autograd runs the highest first."""
    return node._sequence_nr()


@functools.cache
def saves_tensors(kind: type) -> bool:
    """Whether autograd nodes of this class hold tensors, which a backward pass then frees."""
    return any(name.startswith("_raw_saved_") for name in dir(kind))


def set_autograd_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def running_node_leaf() -> torch.Tensor | None:
    """Inside backward, the leaf that takes the running node's first gradient, if one does."""
    node = torch._C._current_autograd_node()
    edges = node.next_functions if node is not None else ()
    return getattr(edges[0][0], "variable", None) if edges else None


def accumulating_leaf() -> torch.Tensor | None:
    """Inside a hook on a leaf's gradient, that leaf."""
    return getattr(torch._C._current_autograd_node(), "variable", None)


def gradient_hooks(tensor: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """The hooks on a gradient before it is accumulated, and on the tensor afterwards."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [*before.values()] if before else [], [*after.values()] if after else []


def count_gradient_hooks(tensor: torch.Tensor) -> int:
    return len(tensor._backward_hooks or ()) + len(tensor._post_accumulate_grad_hooks or ())


def keep_gradient_hooks(tensor: Any, before: list[Any], after: list[Any]) -> None:
    """Remove a tensor's hooks, except for these, which `gradient_hooks` has returned."""
    for hooks, kept in (
        (tensor._backward_hooks, before),
        (tensor._post_accumulate_grad_hooks, after),
    ):
        for key in [key for key, hook in (hooks or {}).items() if hook not in kept]:
            del hooks[key]


def forget_gradient_hooks(tensor: Any) -> None:
    """Drop the hooks that `swap_tensors` leaves behind, which autograd no longer calls."""
    tensor._backward_hooks = tensor._post_accumulate_grad_hooks = None


def has_accumulator_hooks(tensor: torch.Tensor) -> bool:
    """Whether the autograd node that adds to a leaf's `.grad` has hooks of its own."""
    with untraced(), torch.inference_mode(False), torch.enable_grad():
        if not (tensor.is_leaf and tensor.requires_grad and is_referred_to(tensor)):
            return False
        node = torch.autograd.graph.get_gradient_edge(tensor).node
    return has_node_hooks(node)


class OwnHook(functools.partial[Any]):
    """A hook of ours on an autograd node. It changes no value, and needs no whole one."""


def has_node_hooks(node: AutogradNode) -> bool:
    """Whether it has any but `OwnHook`s. Only a hook's handle leads to the others."""
    hooks: list[object] = []
    for register in (node.register_prehook, node.register_hook):
        with register(OwnHook(lambda *_: None)) as handle:
            hooks += (handle.hooks_dict_ref() or {}).values()
    return not all(isinstance(hook, OwnHook) for hook in hooks)
