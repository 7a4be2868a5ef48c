"""Which torch calls are logged as they are, and which need something else."""

from __future__ import annotations

import types
from enum import Enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright import _torch
from meshwright.rules.constraint import constrained_to
from meshwright.rules.fp8 import fp8_linear
from meshwright.tensor.sharded import ShardedTensor
from meshwright.trace.patches import is_stock


class CallKind(Enum):
    ORDINARY = "It is logged, and returns pending tensors."
    ARITHMETIC = "The same, but its numbers are scalars, which may change from step to step."
    CHOOSES_KERNEL = "The same, with the backends that are allowed."
    PLAIN = "It needs no values, and does nothing to a tensor, so it runs as it is."
    DEVICE = "The same, but the step sees the batch on the model's device."
    REQUIRES_GRAD = "The log knows it."
    READ = "It takes values out of tensors."
    LITERAL = "It puts Python's values into a tensor."
    QUERY = "Only autograd knows the answer."
    IS_INFERENCE = "Only a real tensor knows the answer."
    AUTOGRAD = "It runs a backward pass."
    GRADIENT = "It reads or sets `.grad`."
    HOOK = "It registers a hook."
    COPY = "`copy.deepcopy`."
    ADDRESS = "It hands out a tensor's memory."
    SETS_DATA = "It assigns to `.data`."
    DUAL = "It gives a tensor a tangent."
    UNDECLARED = "It writes or shares memory, and its schema does not say so."
    SHARDING = "It is a method of sharded tensors."
    FOREIGN = "It runs Python that is not PyTorch's, so the calls that it makes are logged."
    PATCHED = "The same, but it has replaced one of PyTorch's functions, and is already running."

    __hash__ = object.__hash__  # Enum's own is written in Python


def describe_node(tensor: Tensor, new_number: int) -> tuple[str, int] | None:
    """The name of its autograd node, and the number which that got when it was first asked for."""
    if (node := tensor.grad_fn) is None:
        return None
    return node.name(), _torch.node_metadata(node).setdefault(describe_node, new_number)


def get_grad(tensor: Tensor) -> Tensor | None:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None


def set_grad(tensor: Tensor, grad: Tensor | None) -> None:
    tensor.grad = grad


_NAMES = {
    CallKind.ARITHMETIC: """
        add radd iadd sub rsub isub subtract mul rmul imul multiply div rdiv idiv truediv rtruediv
        itruediv divide true_divide floor_divide floordiv mod remainder fmod pow ipow eq ne lt le gt
        ge clamp clamp_min clamp_max clip lerp where masked_fill fill full full_like new_full
        scalar_tensor leaky_relu""",
    CallKind.CHOOSES_KERNEL: """
        scaled_dot_product_attention multi_head_attention_forward lstm gru rnn_tanh rnn_relu
        batch_norm instance_norm ctc_loss grid_sample""",
    CallKind.PLAIN: """
        shape size dim ndim ndimension numel nelement len dtype layout stride is_contiguous
        element_size itemsize nbytes is_floating_point is_complex is_signed is_sparse is_sparse_csr
        is_nested is_quantized is_mkldnn names has_names dir hash set_grad_enabled parse_to
        promote_types can_cast array_wrap""",
    CallKind.DEVICE: """
        device is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mtia get_device is_pinned
        is_shared""",
    CallKind.READ: """
        item tolist numpy array bool is_nonzero int float complex index repr format equal allclose
        reduce_ex contains""",
    CallKind.LITERAL: "tensor as_tensor asarray new_tensor",
    CallKind.QUERY: "is_view storage_offset is_conj is_neg is_set_to",
    CallKind.IS_INFERENCE: "is_inference",
    CallKind.HOOK: "register_hook register_post_accumulate_grad_hook",
    CallKind.COPY: "deepcopy",
    CallKind.DUAL: "make_dual",
    CallKind.UNDECLARED: """
        unsafe_chunk unsafe_split unsafe_split_with_sizes batch_norm_update_stats
        batch_norm_gather_stats batch_norm_gather_stats_with_counts apply map map2""",
    CallKind.ADDRESS: "data_ptr untyped_storage storage typed_storage dlpack cuda_array_interface",
}
_BY_NAME = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_VIEW_PROPERTIES = ("T", "H", "mT", "mH", "real", "imag", "data")
ADDS_TO_GRADIENTS = (Tensor.backward, torch.autograd.backward)
_AUTOGRAD = (*ADDS_TO_GRADIENTS, torch.autograd.grad)
_CONVERSIONS = (Tensor.bool, Tensor.int, Tensor.float, torch.complex)
"""These share their names with reads."""
_SHARDING = (ShardedTensor.full, ShardedTensor.local, ShardedTensor.reshard)


class _Kinds(dict[Any, CallKind]):
    def __missing__(self, function: Any) -> CallKind:
        kind = _kind_of(function)
        if kind is not CallKind.FOREIGN or not isinstance(function, types.FunctionType):
            self[function] = kind  # the user's functions may be made anew on every step
        return kind


kind_of = _Kinds().__getitem__


def _kind_of(function: Any) -> CallKind:
    if isinstance(function, _torch.OpOverload | _torch.OpOverloadPacket):
        return _kind_of_op(function)
    if function in _AUTOGRAD:
        return CallKind.AUTOGRAD
    if function in (describe_node, get_grad, set_grad):
        return CallKind.QUERY
    if function in _SHARDING:
        return CallKind.SHARDING
    if function in _CONVERSIONS or function is constrained_to or function is fp8_linear:
        return CallKind.ORDINARY
    if isinstance(function, types.FunctionType) and not is_stock(function):
        is_patch = any(function is each for each in (*vars(F).values(), *vars(Tensor).values()))
        return CallKind.PATCHED if is_patch else CallKind.FOREIGN
    if function.__name__ in ("__get__", "__set__", "__delete__"):
        return _kind_of_property(name_of(function), function.__name__ == "__get__")
    return CallKind.PLAIN if function is torch.device else _by_name(function.__name__)


def _by_name(name: str) -> CallKind:
    return _BY_NAME.get(name.strip("_"), CallKind.ORDINARY)


def _kind_of_op(op: Any) -> CallKind:
    namespace, name = _torch.qualified_name(op).split("::")
    if namespace == "profiler":
        return CallKind.PLAIN
    if namespace != "aten":
        return CallKind.FOREIGN if _torch.has_python_autograd(op) else CallKind.ORDINARY
    kind = _by_name(name)
    return kind if kind in (CallKind.ARITHMETIC, CallKind.UNDECLARED) else CallKind.ORDINARY


def _kind_of_property(name: str, is_read: bool) -> CallKind:
    if name in ("grad", "_grad"):
        return CallKind.GRADIENT
    if not is_read:
        return CallKind.SETS_DATA if name == "data" else CallKind.ORDINARY
    if name == "requires_grad":
        return CallKind.REQUIRES_GRAD
    if name in _VIEW_PROPERTIES:
        return CallKind.ORDINARY
    return _BY_NAME.get(name.strip("_"), CallKind.QUERY)


def as_on_real_tensors(function: Any, args: Any) -> Any:
    """For a method of a pending tensor that has since become sharded, that class's own."""
    name = name_of(function)
    if not (args and isinstance(args[0], ShardedTensor) and name in vars(ShardedTensor)):
        return function
    own = vars(ShardedTensor)[name]
    if isinstance(own, property):
        return getattr(own, function.__name__)
    return own if function is getattr(Tensor, name, None) else function


def name_of(function: Any) -> str:
    """For a property's getter or setter, that of the property."""
    if function.__name__ not in ("__get__", "__set__", "__delete__"):
        return function.__name__
    descriptor = function.__self__
    return getattr(descriptor, "fget", descriptor).__name__
