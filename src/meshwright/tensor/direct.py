"""The hot path: an op that is one kernel on the shards as they lie, in one Python frame."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright.tensor.memory import Memory
from meshwright.tensor.prepared import Prepared
from meshwright.tensor.sharded import (
    ShardedTensor,
    overwrite,
)


def runner(found: Prepared) -> Callable[[Any, list[Any], Any], Any]:
    """`found.run` for a direct op on unwatched tensors, with every decision taken beforehand."""
    function, changes = found.function, found.changes_by_position
    if found.op is torch.ops.aten._to_copy.default and set(found.decision.call.kwargs) == {"dtype"}:
        function = partial(Tensor.to, copy=True)
    spec, strides = found.specs[0], found.strides[0]
    make, blueprint = spec.make_wrapper, (ShardedTensor, *spec.wrapper_arguments)
    is_partial, in_inference = spec.layout.is_partial, torch.is_inference_mode_enabled

    def compute(args: Any, shards: list[Any], kwargs: Any) -> Any:
        for position, value in changes:
            shards[position] = value
        local = function(*shards, **kwargs) if kwargs else function(*shards)
        if local.stride() != strides:
            local = spec.conforming(local)
        result: Any = make(*blueprint)
        result._local, result._spec, result._memory = local, spec, Memory()
        if is_partial:
            result._memory.partial_shard = local
        return result

    def view(args: Any, shards: list[Any], kwargs: Any) -> Any:
        for position, value in changes:
            shards[position] = value
        local = function(*shards, **kwargs) if kwargs else function(*shards)
        if in_inference():
            return found.views(local, args, kwargs or {})
        result: Any = make(*blueprint)
        result._local, result._spec, result._memory = local, spec, args[0]._memory
        return result

    def write(args: Any, shards: list[Any], kwargs: Any) -> Any:
        for position, value in changes:
            shards[position] = value
        local = function(*shards, **kwargs) if kwargs else function(*shards)
        tensor = args[0]
        if local is shards[0] and spec.layout is tensor._spec.layout:
            tensor._memory.writes += 1
        else:
            overwrite(tensor, local, spec.layout)
        return tensor

    return view if found.is_view else write if found.is_written else compute
