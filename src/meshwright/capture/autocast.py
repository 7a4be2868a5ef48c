"""CUDA's autocast for grouped matrix products, which PyTorch leaves in the weights' fp32.

In fp32 they have no fused kernel, and loop over the experts with a host sync. Plain tensors outside
a capture are passed on as they are.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from meshwright.capture.recorder import active_recorder
from meshwright.tensor.sharded import ShardedTensor

_LOOPED = "transformers::grouped_mm_fallback"
"""What transformers calls, when it is traced, for weights that are not bf16."""
_libraries = {name: torch.library.Library(name, "IMPL") for name in ("aten", "transformers")}


@cache
def autocast_grouped_products() -> None:
    for name in ("aten::_grouped_mm", _LOOPED):
        _libraries[name.partition("::")[0]].impl(
            name, partial(_in_autocast_dtype, name), "AutocastCUDA"
        )


def _in_autocast_dtype(name: str, left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    dtype, is_sharded = torch.get_autocast_dtype("cuda"), isinstance(right, ShardedTensor)
    with torch.autocast("cuda", enabled=False):
        if (is_sharded or active_recorder.get()) and right.dtype == torch.float32:
            left, right = left.to(dtype), right.to(dtype)
            is_aligned = not any(size % 8 for size in right.shape[1:])
            if name == _LOOPED and dtype == torch.bfloat16 and is_aligned:
                return torch.ops.aten._grouped_mm(left, right, args[0].int())
        namespace, op = name.split("::")
        return getattr(getattr(torch.ops, namespace), op)(left, right, *args, **kwargs)
