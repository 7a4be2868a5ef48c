"""A model's buffers stay plain tensors, with rank 0's values."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.errors import MeshwrightError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid
from meshwright.model.sharing import from_first_rank, is_owned_on
from meshwright.tensor.sharded import ShardedTensor
from meshwright.tensor.strides import without_repeats

_SHARED_AT = "_meshwright_shared_at"


def share_buffers(modules: Iterable[nn.Module], grid: Grid, device: torch.device) -> None:
    """Give all buffers rank 0's values, on `device`. Each stays the same Python object."""
    buffers = dict.fromkeys(buffer for module in modules for buffer in module.buffers(False))
    moved: dict[Hashable, tuple[Tensor, Tensor]] = {}
    for buffer in buffers:
        if buffer.is_meta or isinstance(buffer, ShardedTensor):
            continue
        with torch.inference_mode(buffer.is_inference()), torch.no_grad():
            if not is_owned_on(buffer, device):
                view = buffer.data_ptr(), buffer.shape, buffer.stride(), buffer.dtype
                if view not in moved:
                    moved[view] = buffer.data, buffer.to(device, copy=True)
                buffer.data = moved[view][1]
            distinct = without_repeats(buffer.data, buffer)
            first = from_first_rank(distinct, Layout.replicated(grid, distinct.shape), grid)
            if not _torch.shares_memory(first, distinct):
                distinct.copy_(first)
        vars(buffer)[_SHARED_AT] = _torch.write_count(buffer)


def is_as_shared(buffer: Tensor) -> bool:
    """Whether it got the first rank's values, and has not been written to since."""
    return vars(buffer).get(_SHARED_AT) == _torch.write_count(buffer)


def check_buffers_filled(model: nn.Module) -> None:
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            raise MeshwrightError(
                f"the buffer {name} has no values: the model was built on the meta device. "
                "Fill it with mw.load(name_or_folder, model) or mw.load(None, model)"
            )
