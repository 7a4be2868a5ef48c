"""`__torch_dispatch__` for sharded tensors: it picks a handler for each op, and caches its work.

Most ops have a sharding rule and go to `_ByRule`. The others run replicated, in `fallback.py`.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright._torch import Args, Kwargs, OpOverload
from meshwright.errors import InexactError
from meshwright.layout.layout import Layout
from meshwright.layout.placement import Split
from meshwright.rules.call import bind, leaves, map_leaves, pure_twin, written_arguments
from meshwright.rules.solver import meets_activation
from meshwright.rules.table import rewrite_for, rule_cache, rule_for, traits_of
from meshwright.tensor import (
    aliases,
    blockwise,
    direct,
    experts,
    fallback,
    foreach,
    order,
    outside,
    prepared,
    replicated,
    selection,
)
from meshwright.tensor.marks import WriteMark, eager_casts
from meshwright.tensor.sharded import (
    ShardedTensor,
    plain,
)
from meshwright.tensor.strides import is_dense

_MOST_CACHED_CALLS = 32768
"""The limit for all ops together. A transformer's step adds about 125 for each new shape."""
_SELF_KEYED_TYPES = {int, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
"""Types whose values equal no value of another type, unlike 1, 1.0 and True."""
_BY_VALUES = {**selection.HANDLERS, torch.ops.aten._grouped_mm.default: experts.grouped_matmul}
"""The ops that may read their indices, to choose layouts that no rule could know."""
_handlers = rule_cache()
_cached_calls: list[tuple[_ByRule, CallKey]] = []
_eviction = random.Random(0)  # not the global generator, which is the user's
_default_dtype, _backward_id = torch.get_default_dtype, _torch.running_backward_id

OWN_COLLECTIVE = (
    "a torch.distributed collective, such as all_reduce or barrier. Every rank already has the "
    "full batch's values, so a sum over the ranks would count them again: drop it, and any "
    "factor of the world size. To keep a batch for each rank, use mw.DataParallel"
)

Handler = Callable[[OpOverload, Args, Kwargs], Any]
CallKey = tuple[object, ...]
"""All that decides how a call of an op runs: its tensors' specs and its other arguments."""


def dispatch(
    kind: type[ShardedTensor],
    op: OpOverload,
    types: object,
    args: Args = (),
    kwargs: Kwargs | None = None,
) -> Any:
    """`ShardedTensor.__torch_dispatch__`. Every op pays for each line up to the first return.

    Calls that `_ByRule` has met before, and found to be one local kernel, end here.
    """
    try:
        handler, runners, floats_matter, _ = _handlers[id(op)]  # ops hash in Python, slowly
    except KeyError:
        handler = _handler_for(op)
        runners, floats_matter = getattr(handler, "runners", None), not traits_of(op).is_pointwise
        _handlers[id(op)] = (handler, runners, floats_matter, op)
    if runners:
        key: list[object] = [_backward_id() >= 0, None, _default_dtype()]
        shards: list[object] = []
        for value in args:
            if type(value) is kind and value._memory.watcher is None:
                key.append(value._spec)
                shards.append(value._local)
            elif type(value) is int:
                key.append(value)
                shards.append(value)
            elif type(value) is float and not floats_matter:
                key.append(float)
                shards.append(value)
            else:
                shards += _scan((value,), key, None, floats_matter)
        if kwargs:
            key += kwargs
            for value in kwargs.values():
                if type(value) in _SELF_KEYED_TYPES:
                    key.append(value)
                else:
                    _scan((value,), key, None, floats_matter)
        run = runners.get(tuple(key))
        if run is not None:
            return run(args, shards, kwargs)
    return handler(op, args, kwargs or {})


def _handler_for(op: OpOverload) -> Handler:
    name = _torch.op_name(op)
    if "c10d" in op.namespace:
        raise InexactError(f"a sharded tensor was given to {OWN_COLLECTIVE}")
    if rewrite_for(op):
        return partial(_run_rewritten, _rule_handler(op))
    if traits_of(op).takes_random_key:
        return partial(_run_keyed_random, _rule_handler(op))
    if name == "record_stream":
        return lambda op, args, kwargs: args[0]._local.record_stream(args[1])
    if name in ("_conj", "_neg_view"):
        return aliases.flipped
    if torch.Tag.inplace_view in op.tags:
        return _view_in_place
    if foreach.is_foreach(op):
        return _run_foreach
    if name == "_pack_padded_sequence":
        return _run_pack_padded_sequence
    if name == "_has_same_storage_numel":  # forward-mode autograd asks
        return lambda op, args, kwargs: (
            args[0].numel() == args[1].numel() and all(map(is_dense, args))
        )
    if _torch.qualified_name(op) in blockwise.UPDATES:
        return blockwise.run_update
    if name == "_to_copy":
        return _ToCopy(op)
    if name == "is_same_size":
        return lambda op, args, kwargs: args[0].shape == args[1].shape
    if rule_for(op) is None and _torch.is_composite(op):  # reaches us under inference_mode
        return lambda op, args, kwargs: _torch.run_composite(op, *args, **kwargs)
    if any(argument.is_out for argument in _torch.schema_of(op).arguments):
        return _run_with_out
    return _rule_handler(op)


def _run_pack_padded_sequence(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Recurrent layers read the batch sizes straight from memory, so those must be plain."""
    data, batch_sizes = fallback.run_replicated(op, args, kwargs)
    return data, plain(batch_sizes)


def _rule_handler(op: OpOverload) -> Handler:
    ruled: Handler = _run_replicated if rule_for(op) is None else _ByRule(op)
    if op in _BY_VALUES:
        return partial(_run_by_values, ruled)
    if op is torch.ops.aten.empty_like.default:
        return lambda op, args, kwargs: selection.mark_unread(ruled(op, args, kwargs))
    return ruled


def _run_by_values(ruled: Handler, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    returned = _BY_VALUES[op](op, bind(op, args, kwargs))
    if returned is NotImplemented:
        return ruled(op, args, kwargs)
    _note_plain_operands(op, args, kwargs, list(leaves(Tensor, args, kwargs)))
    return returned


def _run_replicated(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    _note_plain_operands(op, args, kwargs, list(leaves(Tensor, args, kwargs)))
    return fallback.run_replicated(op, args, kwargs)


def _run_foreach(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    # An optimizer's lists hold a plain step count for each parameter.
    listed = [item for arg in args if type(arg) is list for item in arg]
    operands = [item for item in listed if type(item) is Tensor and item.ndim]
    operands += [arg for arg in args if type(arg) is Tensor]
    if operands:
        sharded = list(leaves(ShardedTensor, args, kwargs))
        _note_plain_operands(op, args, kwargs, sharded + operands)
    return foreach.run_foreach(op, args, kwargs)


def _note_plain_operands(
    op: OpOverload, args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]
) -> None:
    """Put an op's plain operands in the ledger, so that the ranks compare them."""
    # Other ops of backward get forward's operands again, or workspaces that are a rank's own.
    if _torch.in_forward_mode() or (_torch.in_backward() and not _is_arithmetic(op)):
        return
    sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    is_differentiated = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    if not is_differentiated and not any(tensor.ndim for tensor in sharded):
        return  # one rank may compute with a scalar for its log
    ledger = replicated.ledger(sharded[0]._spec.layout.grid)
    if not ledger.is_on:
        return
    # Memory that the op overwrites or ignores may be uninitialized.
    unread = [kwargs.get(name) for name in written_arguments(op)]
    if _may_overwrite_first(op, args, kwargs):
        unread += args[0] if type(args[0]) is list else args[:1]
    for tensor in tensors:
        if type(tensor) in (Tensor, nn.Parameter) and all(tensor is not each for each in unread):
            ledger.note(f"a plain operand of {_torch.op_name(op)}", tensor)


@cache
def _is_arithmetic(op: OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags or _torch.op_name(op) in ("mm", "bmm", "mv")


def _may_overwrite_first(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    """Whether the op may ignore the values of its first operand."""
    if kwargs.get("beta") == 0 or kwargs.get("include_self") is False:
        return True
    if "index_put" in _torch.op_name(op):
        return not bind(op, args, kwargs).get("accumulate", True)
    return _fills_first_operand(op)


@cache
def _fills_first_operand(op: OpOverload) -> bool:
    name = _torch.op_name(op)
    if op.namespace == "aten" and ("add" in name.replace("pad", "") or "reduce" in name):
        return False
    if written_arguments(op):
        return "fill" in name or not _is_arithmetic(op)
    return "copy" in name or "scatter" in name


class _ByRule:
    """Runs one op by its sharding rule, and caches how for each `CallKey`."""

    def __init__(self, op: OpOverload) -> None:
        self.known: dict[CallKey, prepared.Prepared | None] = {}
        self.runners: dict[CallKey, direct.Runner] = {}
        # An optimizer's step size changes every step, and a pointwise rule never looks at it.
        self.floats_matter = not traits_of(op).is_pointwise
        self.expands_gradient = traits_of(op).spreads_gradient

    def __call__(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        backward = _torch.in_backward()
        wanted = _leaf_layout() if self.expands_gradient else None
        key: list[object] = [backward, wanted, _default_dtype()]
        tensors: list[Any] = []
        shards = _scan(args, key, tensors, self.floats_matter)
        local_kwargs = kwargs
        if kwargs:
            key += kwargs
            values = _scan(kwargs.values(), key, tensors, self.floats_matter)
            local_kwargs = dict(zip(kwargs, values, strict=True))
        if _PLAIN_REQUIRES_GRAD in key:
            grid = fallback.common_grid(op, [t for t in tensors if isinstance(t, ShardedTensor)])
            outside.check_sources([t for t in tensors if not isinstance(t, ShardedTensor)], grid)
        is_watched = _WATCHED in key
        if is_watched:
            args, kwargs, changed = _apply_watchers(op, args, kwargs, tensors)
            if changed:
                return self(op, args, kwargs)
        has_plain = any(not isinstance(tensor, ShardedTensor) for tensor in tensors)
        found = self.known.get(frozen := tuple(key), _UNKNOWN)
        if found is _UNKNOWN:
            found = prepared.prepare(op, args, kwargs, tensors, backward, wanted)
            self._cache(frozen, found)
            if found and found.is_direct and not (is_watched or has_plain or self.expands_gradient):
                self._add_runner(frozen, found)
        if found is None:
            return _run_replicated(op, args, kwargs)
        for index, axes in found.reductions:
            if tensors[index]._memory.partial_shard is not None:
                aliases.reduce_in_place(tensors[index], axes)
                return self(op, args, kwargs)
        if has_plain:
            _note_plain_operands(op, args, kwargs, tensors)
        return found.run(args, kwargs, tensors, shards, local_kwargs)

    def _add_runner(self, key: CallKey, found: prepared.Prepared) -> None:
        self.runners[key] = direct.runner(found)

    def _cache(self, key: CallKey, found: prepared.Prepared | None) -> None:
        """Add an entry, and if the cache is full, evict one of any op.

        The victim is random. Hits then need no bookkeeping, and a loop over more shapes than fit
        still hits in part, which it never would if the oldest went.
        """
        if len(_cached_calls) < _MOST_CACHED_CALLS:
            _cached_calls.append((self, key))
        else:
            slot = _eviction.randrange(len(_cached_calls))
            handler, victim = _cached_calls[slot]
            handler.known.pop(victim, None)
            handler.runners.pop(victim, None)
            _cached_calls[slot] = self, key
        self.known[key] = found


class _ToCopy(_ByRule):
    def __call__(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        """Forward-mode autograd works out shapes on the meta device, where nothing can be sent."""
        if kwargs.get("device") == torch.device("meta") and _torch.in_forward_mode():
            return torch.empty(
                args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype, device="meta"
            )
        source, copy = args[0], super().__call__(op, args, kwargs)
        if source._memory.watcher is not None and kwargs.keys() == {"dtype"}:
            source._memory.watcher.converted(source, copy)
        if source.requires_grad and source.is_leaf and torch.is_autocast_cache_enabled():
            eager_casts[copy] = source, WriteMark.of(source)
        return copy

    def _add_runner(self, key: CallKey, found: prepared.Prepared) -> None:
        if not found.specs[0].operand.is_weight:
            super()._add_runner(key, found)


_UNKNOWN: Any = object()
_WATCHED = object()
"""In a key, marks a tensor whose watcher must be asked first."""
_PLAIN_REQUIRES_GRAD = object()
"""In a key, marks a plain tensor that requires grad."""


def _leaf_layout() -> Layout | None:
    """In backward, the layout of the leaf whose gradient the running node computes."""
    leaf = _torch.running_node_leaf()
    return leaf._spec.layout.reduced() if isinstance(leaf, ShardedTensor) else None


def _scan(
    values: Iterable[Any], key: list[object], tensors: list[Tensor] | None, floats_matter: bool
) -> list[object]:
    """Extend the cache key and the list of tensors; return the values with shards in place."""
    shards = []
    for value in values:
        kind = type(value)
        if issubclass(kind, ShardedTensor):
            watcher = value._memory.watcher
            if watcher is not None:
                if type(watcher) is aliases.ReducedInPlace:
                    watcher.peek(value)
                else:
                    key.append(_WATCHED)
            key.append(value._spec)
            if tensors is not None:
                tensors.append(value)
            value = value._local
        elif kind in _SELF_KEYED_TYPES:
            key.append(value)
        elif kind is float:
            key.append(repr(value) if floats_matter else float)
        elif kind is list or kind is tuple:
            key.append((len(value),))
            value = _scan(value, key, tensors, floats_matter)
        elif kind is bool:
            key.append((kind, value))
        elif isinstance(value, Tensor):
            key.append((value.shape, value.stride(), value.dtype, value.device))
            if value.requires_grad and torch.is_grad_enabled():
                key.append(_PLAIN_REQUIRES_GRAD)
            if tensors is not None:
                tensors.append(value)
        else:
            key.append((kind, value))
        shards.append(value)
    return shards


def _apply_watchers(
    op: OpOverload, args: Args, kwargs: Kwargs, tensors: list[Any]
) -> tuple[Args, Kwargs, bool]:
    """Let watchers update or replace their tensors; say whether the cache key is now stale."""
    sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
    for_activation = meets_activation(op, [tensor._spec.operand for tensor in sharded]) or (
        not written_arguments(op)
        and any(t.ndim for t in tensors if not isinstance(t, ShardedTensor))
    )
    before = [tensor._spec for tensor in sharded]

    def read(tensor: ShardedTensor) -> Tensor:
        watcher = tensor._memory.watcher
        return tensor if watcher is None else watcher.read(tensor, for_activation)

    args, kwargs = map_leaves(ShardedTensor, read, args, kwargs)
    now = list(leaves(ShardedTensor, args, kwargs))
    is_replaced = any(old is not new for old, new in zip(sharded, now, strict=True))
    return args, kwargs, is_replaced or before != [tensor._spec for tensor in now]


def _run_rewritten(ruled: Handler, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    function = rewrite_for(op)
    assert function is not None
    returned = function(op, bind(op, args, kwargs))
    return ruled(op, args, kwargs) if returned is NotImplemented else returned


def _run_keyed_random(ruled: Handler, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Run a random op that takes a key, after all ranks have taken the first rank's."""
    like = next(leaves(ShardedTensor, args, {}))
    layout = like._spec.layout
    # Only ranks that hold the same elements need the same key for the same tensor.
    axes = zip(layout.placements, layout.grid.sizes, strict=True)
    has_no_replicas = all(size == 1 or isinstance(placement, Split) for placement, size in axes)
    key = kwargs["seed"] if "seed" in kwargs else args[1]
    fallback.agreed_key(key, layout.grid, 0 if has_no_replicas else order.tag_of(like))
    return ruled(op, args, kwargs)


def _view_in_place(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    tensor, name = args[0], _torch.op_name(op)
    functional = getattr(torch.ops.aten, name.removesuffix("_"), None)
    if name not in ("squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_", "detach_"):
        if name == "resize_" and tuple(args[1]) == tensor.shape:
            return tensor
        if name == "set_" and len(args) == 2 and args[1] is tensor:  # as a new parametrization does
            return tensor
        raise InexactError(f"{op} would change the memory of a sharded tensor: make a new one")
    view = functional(*args, **kwargs)  # type: ignore[misc]
    _torch.restride_wrapper(tensor, view)
    tensor.__dict__.update(view.__dict__)
    return tensor


def _run_with_out(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """`op(..., out=t)` is the op without `out`, and a copy."""
    outs, functional = (
        [kwargs[name] for name in written_arguments(op) if name in kwargs],
        _without_out(op),
    )
    if functional is None or len(outs) != 1 or not isinstance(outs[0], ShardedTensor):
        return fallback.run_replicated(op, args, kwargs)
    if any(arg is outs[0] for arg in args) and not traits_of(functional).is_pointwise:
        return fallback.run_replicated(op, args, kwargs)  # the kernel decides if it may overlap
    result = functional(*args, **{k: value for k, value in kwargs.items() if value is not outs[0]})
    if result.shape != outs[0].shape or result.dtype != outs[0].dtype:
        return fallback.run_replicated(op, args, kwargs)
    return outs[0].copy_(result)


@cache
def _without_out(op: OpOverload) -> Any:
    return pure_twin(op, [op.overloadpacket])
