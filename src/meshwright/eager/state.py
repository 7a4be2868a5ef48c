"""State dicts of plain tensors."""

from __future__ import annotations

import inspect
import traceback
from typing import Any

from torch import Tensor, nn

from meshwright.eager.adoption import adopt, state_of
from meshwright.tensor.sharded import ShardedTensor, plain


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Plain copies of the weights and buffers, under their own names. Every rank calls it."""
    if parallel := state_of(model):
        adopt(model, None, parallel)
    copies: dict[int, Any] = {}
    state = model.state_dict(keep_vars=True)
    for name, value in state.items():
        if isinstance(value, Tensor):
            if id(value) not in copies:  # tied weights stay one tensor
                copies[id(value)] = value, plain(value)
            state[name] = copies[id(value)][1]
    return state


def gather_for_saving(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """A state dict hook. `save_pretrained` writes the memory of the tensors that it asks for."""
    callers = traceback.walk_stack(inspect.currentframe())
    if all(frame.f_code.co_name != "save_pretrained" for frame, _ in callers):
        return
    copies: dict[Any, Tensor] = {}
    for name, value in state.items():
        if name.startswith(prefix) and isinstance(value, ShardedTensor):
            if (key := (value._memory, value._spec)) not in copies:  # tied weights stay one tensor
                copies[key] = plain(value).cpu()
            state[name] = copies[key]
