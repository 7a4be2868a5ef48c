"""Random ops that give the same values on every mesh.

Each op draws one key from the CPU generator, which is what `torch.manual_seed` seeds and
`torch.utils.checkpoint` restores. An element's value is a hash of the key and its global index.
Where the plan asks for it, `native_random` gives the values instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy
import torch
from torch import Tensor

from meshwright import _torch
from meshwright._torch import OpOverload, op_name, outside_tracing
from meshwright.layout.indices import IndexSet, Region
from meshwright.rules.call import OpCall, bind
from meshwright.rules.factories import like as like_rule
from meshwright.rules.kernels import index_tensor
from meshwright.rules.native_random import Native, call_seeded, define_twin, draw_key, native_for
from meshwright.rules.signature import Kernel, Signature, all_but
from meshwright.rules.table import declare, library, rewrite, rule

aten = torch.ops.aten

# The constants of SplitMix64 (Steele, Lea and Flood), as signed 64-bit integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def _step(shape: Sequence[int], position: int) -> int:
    """What an index of this dim adds to the state."""
    return (math.prod(shape[position + 1 :]) * _INCREMENT + 2**63) % 2**64 - 2**63


def _bits(dtype: torch.dtype) -> int:
    return 52 if dtype == torch.float64 else 23


def uniform_block(
    shape: Sequence[int], region: Region, like: Tensor, key: Tensor, dtype: torch.dtype
) -> Tensor:
    """Makes one shard of a tensor of random numbers strictly between 0 and 1."""
    state = key.to(like.device, non_blocking=True).clone()
    for position, indices in enumerate(region):
        state = state.unsqueeze(-1) + index_tensor(indices, like.device) * _step(shape, position)
    for shift, multiplier in _ROUNDS:
        state = (state ^ ((state >> shift) & (2 ** (64 - shift) - 1))) * multiplier
    bits = _bits(dtype)
    return ((state >> (64 - bits)) & (2**bits - 1)).to(dtype).add_(0.5).mul_(2.0**-bits)


_NO_CHANCE = "bernoulli expects probabilities from 0 to 1"
# For torch's jiterator, whose results have their operands' dtype: a word holds `width` booleans.
MASK_KERNEL = f"""
template <typename T> T meshwright_mask(T outer, T inner, T key, T width, T shift, T bound) {{
    unsigned long long word = 0, first = (unsigned long long)key + outer + inner;
    for (int at = 0; at < width; at++) {{
        unsigned long long state = first + at * {_INCREMENT % 2**64}ULL;
        state = (state ^ (state >> {_ROUNDS[0][0]})) * {_ROUNDS[0][1] % 2**64}ULL;
        state = (state ^ (state >> {_ROUNDS[1][0]})) * {_ROUNDS[1][1] % 2**64}ULL;
        word |= (unsigned long long)((T)(state >> shift) < bound) << 8 * at;
    }}
    return word;
}}
"""


def mask_block(
    shape: Sequence[int],
    region: Region,
    like: Tensor,
    key: Tensor,
    dtype: torch.dtype,
    chance: float,
) -> Tensor:
    """Says where `uniform_block` is below `chance`. Inductor and the planner trace plain ops."""
    if type(like) is Tensor and like.is_cuda and region and all(held.size for held in region):
        kernel = _torch.elementwise_cuda_kernel(MASK_KERNEL, ("key", "width", "shift", "bound"))
        return mask_by_words(kernel, tuple(shape), region, like.device, int(key), dtype, chance)
    return uniform_block(shape, region, like, key, dtype) < chance


def mask_by_words(
    kernel: Callable[..., Tensor],
    shape: tuple[int, ...],
    region: Region,
    device: torch.device,
    key: int,
    dtype: torch.dtype,
    chance: float,
) -> Tensor:
    outer, inner, width = _states(shape, region, device)
    bits, chance = _bits(dtype), float(numpy.float32(chance) if dtype == torch.float32 else chance)
    bound = math.ceil(chance * 2**bits - 0.5)
    words = kernel(outer, inner, key=key, width=width, shift=64 - bits, bound=bound)
    flags = words.contiguous().view(torch.bool)[..., :: 8 // width]
    return flags[..., : region[-1].size].contiguous()


@lru_cache(maxsize=64)
def _states(
    shape: tuple[int, ...], region: Region, device: torch.device
) -> tuple[Tensor, Tensor, int]:
    """What each row and each word of a row add to the key, and how many flags a word has."""
    width = 8 if len(region[-1].runs) == 1 else 1
    with outside_tracing(), torch.inference_mode(False):
        outer = torch.zeros((), dtype=torch.int64, device=device)
        for position, indices in enumerate(region[:-1]):
            outer = outer.unsqueeze(-1) + index_tensor(indices, device) * _step(shape, position)
        return outer.unsqueeze(-1), index_tensor(region[-1], device)[::width] * _INCREMENT, width


def _define(
    name: str, more: str, block: Callable[..., Tensor], result: torch.dtype | None = None
) -> None:
    """Defines an op whose kernel makes any shard of its result from the shard's indices."""

    def full(like: Tensor, *args: Any) -> Tensor:
        return block(like.shape, tuple(map(IndexSet.whole, like.shape)), like, *args)

    def fake(like: Tensor, key: Tensor, dtype: torch.dtype, *args: Any) -> Tensor:
        return like.new_empty(like.shape, dtype=result or dtype)

    library.define(f"{name}(Tensor like, Tensor key, ScalarType dtype{more}) -> Tensor")
    library.impl(name, full, "CompositeExplicitAutograd")
    torch.library.register_fake(f"meshwright::{name}", fake, lib=library)

    @rule(f"meshwright::{name}")
    def by_block(call: OpCall) -> Signature:
        each = all_but(len(call.shape))
        local = lambda site: Kernel(partial(block, call.shape, site.results[0] or ()))
        return Signature([each, []], [each], unread=[0], handles_empty=True, local=local)


def _by_element(call: OpCall) -> Signature:
    each = all_but(len(call.shape))
    return Signature([each], [each] * len(call.results))


_define("uniform", "", uniform_block)
_define("mask", ", float chance", mask_block, torch.bool)
define_twin(aten.rand_like.default, like_rule)
define_twin(aten.native_dropout.default, _by_element)


declare("meshwright::uniform meshwright::mask", takes_random_key=True, reads_any_strides=True)
declare("rand_like randn_like randint_like", is_factory=True)
declare("rand_like", reads_any_strides=True)


def _wide(like: Tensor) -> torch.dtype:
    return torch.float64 if like.dtype == torch.float64 else torch.float32


def _uniform(like: Tensor, arguments: dict[str, Any], dtype: torch.dtype | None = None) -> Tensor:
    key, dtype = draw_key(arguments.get("generator")), dtype or _wide(like)
    if native_for(key) is not Native.ALL:
        return torch.ops.meshwright.uniform(like, key, dtype)
    return _native_uniform(like, key, dtype).clamp_min(2.0 ** -(_bits(dtype) + 1))


def _native_uniform(like: Tensor, key: Tensor, dtype: torch.dtype) -> Tensor:
    options = {"dtype": dtype, "memory_format": torch.contiguous_format}
    return call_seeded(aten.rand_like.default, bind(aten.rand_like.default, [like], options), key)


def _deliver(op: OpOverload, arguments: dict[str, Any], values: Tensor) -> Tensor:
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
def bernoulli(op: OpOverload, arguments: dict[str, Any]) -> Tensor:
    like, chance = arguments["self"], arguments.get("p", arguments["self"])
    if isinstance(chance, Tensor):
        aten._assert_async.msg(((chance >= 0) & (chance <= 1)).all(), _NO_CHANCE)
        return _deliver(op, arguments, _uniform(like, arguments) < chance)
    if not 0 <= chance <= 1:
        raise RuntimeError(f"{_NO_CHANCE}, not {chance}")
    key = draw_key(arguments.get("generator"))
    if native_for(key) is Native.ALL:
        return _deliver(op, arguments, _native_uniform(like, key, _wide(like)) < chance)
    return _deliver(op, arguments, torch.ops.meshwright.mask(like, key, _wide(like), chance))


@rewrite("native_dropout")
def dropout(op: OpOverload, arguments: dict[str, Any]) -> Any:
    tensor, dropped = arguments["input"], arguments["p"]
    if arguments["train"] is False:
        return tensor.clone(), torch.ones_like(tensor, dtype=torch.bool)
    if native_for(key := draw_key()) is Native.ALL:
        return call_seeded(op, arguments, key)
    kept = torch.ops.meshwright.mask(tensor, key, _wide(tensor), 1 - dropped)
    return aten.native_dropout_backward(tensor, kept, 1 / (1 - dropped) if dropped < 1 else 0), kept


@rewrite("uniform rand_like")
def between(op: OpOverload, arguments: dict[str, Any]) -> Any:
    if arguments["self"].is_complex():
        return NotImplemented
    low, high = arguments.get("from", 0.0), arguments.get("to", 1.0)
    # Rounding to half precision must not reach the upper bound.
    below_one = 1 - torch.finfo(arguments.get("dtype") or arguments["self"].dtype).eps / 2
    values = _uniform(arguments["self"], arguments).clamp_max(below_one)
    return _deliver(op, arguments, values * (high - low) + low)


@rewrite("normal_ randn_like")
def normal(op: OpOverload, arguments: dict[str, Any]) -> Any:
    if arguments["self"].is_complex():
        return NotImplemented
    standard = torch.erfinv(_uniform(arguments["self"], arguments) * 2 - 1) * math.sqrt(2)
    return _deliver(
        op, arguments, standard * arguments.get("std", 1.0) + arguments.get("mean", 0.0)
    )


@rewrite("exponential")
def exponential(op: OpOverload, arguments: dict[str, Any]) -> Tensor:
    return _deliver(
        op, arguments, _uniform(arguments["self"], arguments).log() / -arguments["lambd"]
    )


@rewrite("multinomial")
def multinomial(op: OpOverload, arguments: dict[str, Any]) -> Any:
    """Without replacement the largest of weight / Exp(1) win, as in PyTorch's own kernel."""
    weights, count = arguments["self"], arguments["num_samples"]
    repeats = arguments["replacement"] and count > 1
    if weights.ndim not in (1, 2) or not weights.is_floating_point() or not weights.numel():
        return NotImplemented
    if count < 1 or (count > weights.shape[-1] and not repeats):
        return NotImplemented
    dtype = torch.float64 if repeats else _wide(weights)
    weights = aten._to_copy.default(weights, dtype=dtype)
    least, most = weights.amin(-1), weights.amax(-1)
    aten._assert_async.msg(
        ((least >= 0) & (most > 0) & (most < math.inf)).all(),
        "invalid multinomial distribution: each row needs finite weights of 0 or more, not all 0",
    )
    if repeats:
        totals = weights.cumsum(-1)
        total = aten.slice.Tensor(totals, -1, -1)
        draws = _uniform(total.expand(*weights.shape[:-1], count), arguments)
        return torch.searchsorted(totals, draws * total)
    scores = weights / most.unsqueeze(-1) / _uniform(weights, arguments).log().neg()
    return scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices


@rewrite("randint_like")
def integers(op: OpOverload, arguments: dict[str, Any]) -> Tensor:
    low, high = arguments.get("low", 0), arguments["high"]
    values = _uniform(arguments["self"], arguments, torch.float64)
    return _deliver(op, arguments, (values * (high - low)).floor() + low)
