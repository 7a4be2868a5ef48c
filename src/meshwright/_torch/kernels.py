"""Calling, choosing and compiling kernels."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch


def foreach_norm(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors))


def foreach_copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def foreach_multiply(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def assert_later(condition: torch.Tensor, message: str) -> None:
    """Raise unless it is true. A GPU is not waited for, and fails when it gets there."""
    torch._assert_async(condition, message)


def without_autocast() -> AbstractContextManager[object]:
    return torch._C._DisableAutocast()


def packs_linear(dtype: torch.dtype) -> bool:
    """Whether oneDNN is there, and multiplies this dtype on this CPU."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    has_bf16 = dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return dtype == torch.float32 or has_bf16


def pack_linear(weight: torch.Tensor) -> torch.Tensor:
    """A linear layer's weight in the order in which oneDNN reads it, for `packed_linear`."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, None)


def packed_linear(
    rows: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`packed` may also be a plain weight that is contiguous, or whose transpose is."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, packed, bias, "none", [], "")


def allow_foreach(kind: type[torch.Tensor]) -> None:
    """Let stock optimizers pick their foreach kernels for a tensor subclass, as for DTensor."""
    from torch.optim.optimizer import _foreach_supported_types

    _foreach_supported_types.append(kind)


_KERNEL_FLAGS = [
    (getattr(torch._C, f"_get_{getter}"), getattr(torch._C, f"_set_{setter}"))
    for getter, setter in [
        ("mkldnn_enabled", "mkldnn_enabled"),
        ("cudnn_enabled", "cudnn_enabled"),
        ("flash_sdp_enabled", "sdp_use_flash"),
        ("mem_efficient_sdp_enabled", "sdp_use_mem_efficient"),
        ("cudnn_sdp_enabled", "sdp_use_cudnn"),
        ("math_sdp_enabled", "sdp_use_math"),
        ("math_sdp_allow_fp16_bf16_reduction", "math_sdp_allow_fp16_bf16_reduction"),
    ]
]


def allowed_kernels() -> tuple[bool, ...]:
    """The state in C++ that decides which op attention or a recurrent layer becomes."""
    return tuple([is_allowed() for is_allowed, _ in _KERNEL_FLAGS])


def matmul_precision(device_type: str) -> str:
    """What fp32 matmuls compute in, whichever of PyTorch's settings has chosen it."""
    backend = "cuda" if device_type == "cuda" else "mkldnn"
    precision = torch._C._get_fp32_precision_getter(backend, "matmul")
    return "ieee" if precision == "none" else precision


def may_use_onednn() -> bool:
    """Whether the user allows it, and no mode looks on that knows only ATen's matmuls."""
    return torch._C._get_mkldnn_enabled() and not torch._C._len_torch_dispatch_stack()


def allow_kernels(flags: tuple[bool, ...]) -> None:
    for (_, allow), flag in zip(_KERNEL_FLAGS, flags, strict=True):
        allow(flag)


@functools.cache
def elementwise_cuda_kernel(source: str, scalars: tuple[str, ...]) -> Callable[..., torch.Tensor]:
    """Compile a kernel with NVRTC, which comes with torch. `scalars` name its integer arguments."""
    return torch.cuda.jiterator._create_jit_fn(source, **dict.fromkeys(scalars, 0))


def inductor(function: Callable[..., Any], examples: list[torch.Tensor]) -> Callable[..., Any]:
    """Compile a function of tensors for exactly these shapes and strides. Cached on disk."""
    from torch import _inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    # Fresh tensors, so that the compiler assumes nothing of how the examples share memory.
    fresh: list[Any] = [
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in examples
    ]
    # By default it leaves out casts to bf16 and back, and takes NaN * 0 for 0.
    with _inductor.config.patch(emulate_precision_casts=True, joint_graph_constant_folding=False):
        graph = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*fresh)
        return _inductor.compile(graph, fresh, {"size_asserts": False, "compile_threads": 1})


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return torch._disable_dynamo(function)
