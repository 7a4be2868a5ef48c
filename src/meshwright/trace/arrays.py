"""NumPy arrays among a call's arguments, as in `x[indices]`. They are logged as tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from meshwright import _torch
from meshwright.tensor.nested import KeyPath, leaves_of, map_nested, tensors_of

_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)


def has_arrays(arguments: object) -> bool:
    return any(_is_array(leaf) for _, leaf in leaves_of(arguments))


def with_tensors(
    function: Any, args: Any, kwargs: Any, requires_grad: Callable[[Tensor], bool]
) -> tuple[Any, Any]:
    """They are copies, except where PyTorch saves an index array itself for backward."""
    is_saved = function in _INDEXING and torch.is_grad_enabled()
    is_saved = is_saved and any(map(requires_grad, tensors_of(args)))

    def convert(path: KeyPath, leaf: Any) -> object:
        if not _is_array(leaf):
            return leaf
        can_share = leaf.dtype == numpy.int64 and min(leaf.strides, default=0) >= 0
        is_shared = is_saved and can_share and leaf.flags.writeable
        return torch.from_numpy(leaf if is_shared else leaf.copy())

    with _torch.untraced():
        return map_nested((args, kwargs), convert)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, numpy.ndarray) and leaf.dtype.kind in "biufc"
