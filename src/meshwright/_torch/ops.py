"""Ops, their schemas, and PyTorch's dispatcher."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
Args = Sequence[Any]
Kwargs = dict[str, Any]
"""The arguments of an op or of a module's call. Only the callee knows their types."""
ZERO_TENSOR = torch.ops.aten._efficientzerotensor.default
READ_SCALAR = torch.ops.aten._local_scalar_dense.default
_data_checks: list[Callable[[torch.Tensor, torch.Tensor], None]] = []
_kernels = torch.library.Library("aten", "IMPL")


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def op_name(op: OpOverload) -> str:
    """The name without namespace or overload, such as "add"."""
    return op.__name__.partition(".")[0]


def qualified_name(op: Any) -> str:
    """The name with its namespace, such as "aten::add"."""
    return getattr(op, "overloadpacket", op)._qualified_op_name


def overload_of(op: Any) -> Any:
    """The overload behind what `torch.library.custom_op` returns; anything else as it is."""
    return getattr(op, "_opoverload", op)


def raw_callable(function: Any) -> Any:
    """An overload's C++ entry point, which skips a Python frame."""
    return function._op if isinstance(function, OpOverload) else function


def is_composite(op: OpOverload) -> bool:
    """Whether C++ defines the op in terms of others; a Python decomposition does not count."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def run_composite(op: OpOverload, *args: object, **kwargs: object) -> Any:
    """Run the C++ definition of an op in terms of others, as autograd would have."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def has_registered_effect(op: OpOverload) -> bool:
    from torch._higher_order_ops.effects import _get_effect

    return _get_effect(op) is not None


def has_python_autograd(op: OpOverload | OpOverloadPacket) -> bool:
    """Whether its gradient, or the op itself in terms of others, was registered from Python."""
    namespace, name = qualified_name(op).split("::")
    registered = (key.split("/") for key in torch.library._impls)
    return any(
        (space, overload.partition(".")[0]) == (namespace, name) and ("Autograd" in key or not key)
        for space, overload, key in registered
    )


def before_data_assignment(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Call `check(target, value)` on `target.data = value`, if either is a dispatch subclass.

    The setter tells no subclass. It only asks this op, which sees them under a key of their own.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: torch.Tensor, value: torch.Tensor) -> bool:
        for each in _data_checks:
            each(target, value)
        return run_composite(op, target, value)

    if not _data_checks:
        _kernels.impl(op, kernel, "PythonTLSSnapshot")
    _data_checks.append(check)


def before_composite(op: OpOverload, check: Callable[..., None]) -> None:
    """Call `check` on the arguments of an op that is taken apart before a subclass can see it."""
    original = torch.library.get_kernel(op, "PythonTLSSnapshot")

    def kernel(keys: torch._C.DispatchKeySet, *args: object, **kwargs: object) -> object:
        check(*args, **kwargs)
        return original.call_boxed(keys, *args, **kwargs)

    _kernels.impl(op, kernel, "PythonTLSSnapshot", with_keyset=True)


@contextlib.contextmanager
def honouring_lazy_flags() -> Iterator[None]:
    """Inside, ops heed the `conj` and `neg` flags, which `__torch_dispatch__` turns off."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.Conjugate, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.Negative, False),
    ):
        yield


def with_python_dispatch() -> AbstractContextManager[object]:
    """Turn `__torch_dispatch__` on again. `torch.tensor([tensor])` reads its items without it."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False)


def below_autograd() -> AbstractContextManager[object]:
    """Skip autograd as inference mode does, but make tensors that can be updated outside."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def with_autograd_keys() -> AbstractContextManager[object]:
    """Undo `below_autograd` for a while."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (
        keys.AutogradFunctionality,
        keys.AutogradOther,
        keys.AutogradNestedTensor,
        keys.ADInplaceOrView,
    ):
        excluded = excluded.remove(key)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)
