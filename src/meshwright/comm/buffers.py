"""Checks on the tensors that are communicated, and the reductions applied to them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from meshwright.errors import CommunicationError

REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "prod": torch.mul,
}
SUMMABLE = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32}
"""The dtypes that gloo and NCCL add themselves."""


def writable(tensor: Tensor) -> Tensor:
    """A flat view of a tensor's memory, outside autograd."""
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise CommunicationError(
            f"only contiguous tensors can be communicated, not one of shape "
            f"{tuple(tensor.shape)} with strides {tensor.stride()} or a lazy conjugate"
        )
    count = tensor.numel()
    # Transports copy by address, and fake, meta and wrapper tensors have none.
    if count and (hasattr(tensor, "_spec") or not tensor.data_ptr()):
        raise CommunicationError(f"a {type(tensor).__name__} without memory cannot be communicated")
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.as_strided((count,), (1,))


def readable(tensor: Tensor) -> Tensor:
    """Like `writable` for a tensor that is only read, which may therefore be a copy."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return writable(tensor)


def as_bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8)


def copy_unless_same(output: Tensor, source: Tensor) -> None:
    if output.data_ptr() != source.data_ptr():
        with torch.inference_mode():
            output.copy_(source)


def fold(output: Tensor, parts: Sequence[Tensor], op: str) -> None:
    """Reduce two or more parts from first to last, so that every rank gets the same bits.

    `output` may be the same memory as one of the parts.
    """
    if output.is_inference() and not torch.is_inference_mode_enabled():  # it began in that mode
        with torch.inference_mode():
            return fold(output, parts, op)
    reduce = REDUCTIONS[op]
    total = parts[0]
    if len(parts) > 2:
        # Half-precision parts are summed in float32 and rounded once.
        if output.is_floating_point() and output.element_size() < 4:
            total = total.float()
        total = reduce(total, parts[1])
        for part in parts[2:-1]:
            reduce(total, part, out=total)
    reduce(total, parts[-1], out=output)
