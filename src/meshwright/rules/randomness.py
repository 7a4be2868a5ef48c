"""Random ops that give the same values on every mesh.

Each op draws one key from the CPU generator, which is what `torch.manual_seed` seeds and
`torch.utils.checkpoint` restores. An element's value is a hash of the key and its global index.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from meshwright._torch import op_name
from meshwright.layout.indices import IndexSet, Region
from meshwright.rules.call import OpCall
from meshwright.rules.kernels import index_tensor
from meshwright.rules.signature import Kernel, Signature, all_but
from meshwright.rules.table import rewrite, rule

Tensor = torch.Tensor

# The constants of SplitMix64 (Steele, Lea and Flood), as signed 64-bit integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def draw_key(generator: torch.Generator | None = None) -> Tensor:
    device = "cpu" if generator is None else generator.device
    return torch.randint(2**62, (), generator=generator, device=device)


def uniform_block(
    shape: Sequence[int], region: Region, like: Tensor, key: Tensor, dtype: Any
) -> Tensor:
    """One block of a tensor of numbers strictly between 0 and 1."""
    state = key.to(like.device, non_blocking=True).clone()
    for position, indices in enumerate(region):
        step = (math.prod(shape[position + 1 :]) * _INCREMENT + 2**63) % 2**64 - 2**63
        state = state.unsqueeze(-1) + index_tensor(indices, like.device) * step
    for shift, multiplier in _ROUNDS:
        state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    bits = 52 if dtype == torch.float64 else 23
    return ((state >> (64 - bits)) & (2**bits - 1)).to(dtype).add_(0.5).mul_(2.0**-bits)


def _whole_block(like: Tensor, key: Tensor, dtype: Any) -> Tensor:
    return uniform_block(like.shape, tuple(map(IndexSet.whole, like.shape)), like, key, dtype)


_library = torch.library.Library("meshwright", "FRAGMENT")
_library.define("uniform(Tensor like, Tensor key, ScalarType dtype) -> Tensor")
_library.impl("uniform", _whole_block, "CompositeExplicitAutograd")
torch.library.register_fake(
    "meshwright::uniform",
    lambda like, key, dtype: like.new_empty(like.shape, dtype=dtype),
    lib=_library,
)


@rule("meshwright::uniform")
def uniform(call: OpCall) -> Signature:
    each = all_but(len(call.shape))
    return Signature(
        [each, []],
        [each],
        unread=[0],
        handles_empty=True,
        local=lambda site: Kernel(partial(uniform_block, call.shape, site.results[0] or ())),
    )


def _uniform(like: Tensor, arguments: dict[str, Any], precise: bool = False) -> Tensor:
    dtype = torch.float64 if precise or like.dtype == torch.float64 else torch.float32
    return torch.ops.meshwright.uniform(like, draw_key(arguments.get("generator")), dtype)


def _deliver(op: Any, arguments: dict[str, Any], values: Tensor) -> Tensor:
    """Write the values in place, or return them in the dtype that the op would."""
    tensor = arguments["self"]
    if op_name(op).endswith("_"):
        return tensor.copy_(values)
    # Not `to`: below autograd it counts as a view, which could not be written to.
    return torch.ops.aten._to_copy.default(
        values,
        dtype=arguments.get("dtype") or tensor.dtype,
        device=arguments.get("device") or tensor.device,
    )


@rewrite("bernoulli")
def bernoulli(op: Any, arguments: dict[str, Any]) -> Tensor:
    chance = arguments.get("p", arguments["self"])
    return _deliver(op, arguments, _uniform(arguments["self"], arguments) < chance)


@rewrite("native_dropout")
def dropout(op: Any, arguments: dict[str, Any]) -> Any:
    tensor, dropped = arguments["input"], arguments["p"]
    if arguments["train"] is False:
        return tensor.clone(), torch.ones_like(tensor, dtype=torch.bool)
    kept = _uniform(tensor, arguments) < 1 - dropped
    return tensor * kept * (1 / (1 - dropped) if dropped < 1 else 0), kept


@rewrite("uniform rand_like")
def between(op: Any, arguments: dict[str, Any]) -> Any:
    if arguments["self"].is_complex():
        return NotImplemented
    low, high = arguments.get("from", 0.0), arguments.get("to", 1.0)
    # Rounding to a short float must not reach the upper bound.
    below_one = 1 - torch.finfo(arguments.get("dtype") or arguments["self"].dtype).eps / 2
    values = _uniform(arguments["self"], arguments).clamp_max(below_one)
    return _deliver(op, arguments, values * (high - low) + low)


@rewrite("normal_ randn_like")
def normal(op: Any, arguments: dict[str, Any]) -> Any:
    if arguments["self"].is_complex():
        return NotImplemented
    standard = torch.erfinv(_uniform(arguments["self"], arguments) * 2 - 1) * math.sqrt(2)
    return _deliver(
        op, arguments, standard * arguments.get("std", 1.0) + arguments.get("mean", 0.0)
    )


@rewrite("exponential")
def exponential(op: Any, arguments: dict[str, Any]) -> Tensor:
    return _deliver(
        op, arguments, _uniform(arguments["self"], arguments).log() / -arguments["lambd"]
    )


@rewrite("randint_like")
def integers(op: Any, arguments: dict[str, Any]) -> Tensor:
    low, high = arguments.get("low", 0), arguments["high"]
    values = _uniform(arguments["self"], arguments, precise=True)
    return _deliver(op, arguments, (values * (high - low)).floor() + low)
