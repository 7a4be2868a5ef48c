"""Lets transformers read a mask's values, unless its attention is known to be the same without.

On one device it looks whether anything is padded or packed. If not, it builds no mask, and each
attention module's `is_causal` decides. On pending tensors it does not look, which saves a wait for
the GPU. That gives the same only if the flags agree with the mask, no code of the user's sees the
mask, and the mask does not change when all positions are shifted.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from meshwright import _torch

Names = dict[str, Any]
Function = Callable[..., Any]

_LIBRARIES = {"transformers", "kernels", "torch", "peft", "bitsandbytes", "meshwright"}
_ANY_FLAG = {False, True}
_NOT_TRACING = {"is_tracing": lambda *_: False}


@contextlib.contextmanager
def skipping_masks_as_usual(running: Sequence[nn.Module]) -> Iterator[None]:
    """`running` holds the model's modules whose calls have begun, at any moment."""
    names = _names_in("transformers.masking_utils")
    wrappers = _MaskBuilding(names, running).wrappers()
    wrapped = {name: partial(wrap, names[name]) for name, wrap in wrappers.items() if name in names}
    older_helpers = _names_in("transformers.modeling_attn_mask_utils")
    with _replacing(names, wrapped), _replacing(older_helpers, _NOT_TRACING):
        yield


class _MaskBuilding:
    """Each wrapper takes the function that it replaces, and then that one's arguments."""

    def __init__(self, names: Names, running: Sequence[nn.Module]) -> None:
        self._names, self._running = names, running
        self._flags: set[bool] = set()
        """Those of the attention modules that may get the mask which is being built."""
        self._shiftable = [
            names.get(f"{kind}_mask_function") for kind in ("causal", "bidirectional")
        ]

    def wrappers(self) -> dict[str, Function]:
        return {
            "_preprocess_mask_arguments": self._begin,
            "_ignore_causal_mask_sdpa": partial(self._read_if_flagged, False),
            "_ignore_bidirectional_mask_sdpa": partial(self._read_if_flagged, True),
            "sliding_window_causal_mask_function": self._note_shiftable,
            "sliding_window_bidirectional_mask_function": self._note_shiftable,
            "remap_positions_for_packed_sequence": self._remap_if_packed,
        }

    def _reading(self, is_on: bool = True) -> AbstractContextManager[None]:
        return _replacing(self._names, _NOT_TRACING if is_on else {})

    def _begin(
        self, stock: Function, config: Any, inputs_embeds: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        implementation = config._attn_implementation
        if implementation == "eager":  # it always gets a mask
            self._flags = set()
        elif self._running and implementation == "sdpa":
            self._flags = _flags_in(self._running[-1], inputs_embeds.shape[1] == 1)
        else:
            self._flags = _ANY_FLAG
        return self._read_if_flagged(False, stock, config, inputs_embeds, *args, **kwargs)

    def _read_if_flagged(self, flag: bool, stock: Function, *args: Any, **kwargs: Any) -> Any:
        with self._reading(flag in self._flags):
            return stock(*args, **kwargs)

    def _note_shiftable(self, stock: Function, *args: Any, **kwargs: Any) -> Function:
        self._shiftable.append(mask_function := stock(*args, **kwargs))
        return mask_function

    def _remap_if_packed(
        self, stock: Function, mask_function: Function, position_ids: Tensor
    ) -> Function:
        if mask_function not in self._shiftable:
            with self._reading():
                if self._names["find_packed_sequence_indices"](position_ids) is None:
                    return mask_function
        return stock(mask_function, position_ids)


def _flags_in(module: nn.Module, is_one_token: bool) -> set[bool]:
    """Its layers' `is_causal`. Either, unless only libraries' code runs inside its call."""
    layers = _torch.modules_in(module)
    code = [
        *map(type, layers),
        *_torch.forwards_and_hooks(layers),
        *(each for name, each in _names_in(type(module).__module__).items() if "_mask" in name),
        sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"],
    ]
    is_stock = all(map(_is_librarys, {id(each): each for each in code}.values()))
    if not (is_stock and inspect.isbuiltin(F.scaled_dot_product_attention)):
        return _ANY_FLAG
    flags = {bool(own["is_causal"]) for own in map(vars, layers) if "is_causal" in own}
    return set() if is_one_token else flags  # one token sees all keys, whatever the flag


def _is_librarys(code: Any) -> bool:
    """A function is known by where it was written, since a wrapper takes on another's name."""
    while isinstance(code, partial):
        code = code.func
    if inspect.isfunction(code):
        homes = (getattr(each, "__globals__", {}) for each in (code, inspect.unwrap(code)))
        modules = [home.get("__name__", "") for home in homes]
    else:
        modules = [(code if isinstance(code, type) else type(code)).__module__]
    return all(module.partition(".")[0] in _LIBRARIES for module in modules)


def _names_in(module: str) -> Names:
    """Empty, if it is not loaded."""
    return getattr(sys.modules.get(module), "__dict__", {})


@contextlib.contextmanager
def _replacing(names: Names, replacements: Names) -> Iterator[None]:
    originals = {name: names[name] for name in replacements if name in names}
    names.update({name: replacements[name] for name in originals})
    try:
        yield
    finally:
        names.update(originals)
