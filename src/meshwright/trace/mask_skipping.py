"""Lets transformers read a mask's values, unless its attention is known to be the same without.

If nothing is padded or packed, it builds no mask, and each attention module's `is_causal` decides.
On pending tensors it always builds one, which saves a wait for the GPU. That is the same only if
the flags agree with the mask, and no code of the user's sees it.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn

from meshwright import _torch

_LIBRARIES = {"transformers", "kernels", "torch", "peft", "bitsandbytes", "meshwright"}
_ANY_FLAG = {False, True}


@contextlib.contextmanager
def skipping_masks_as_usual(running: Sequence[nn.Module]) -> Iterator[None]:
    """`running` holds the model's modules whose calls have begun, at any moment."""
    names = getattr(sys.modules.get("transformers.masking_utils"), "__dict__", {})
    flags: set[bool] = set()

    def reading_if(flag: bool, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _replacing(names, {"is_tracing": lambda *_: False} if flag in flags else {}):
            return function(*args, **kwargs)

    def beginning(function: Any, config: Any, inputs_embeds: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal flags
        implementation = config._attn_implementation
        if implementation == "eager":  # it always gets a mask
            flags = set()
        elif running and implementation == "sdpa":
            flags = _flags_in(running[-1], inputs_embeds.shape[1] == 1)
        else:
            flags = _ANY_FLAG
        return reading_if(False, function, config, inputs_embeds, *args, **kwargs)

    wrappers: dict[str, Any] = {
        "_preprocess_mask_arguments": beginning,
        "_ignore_causal_mask_sdpa": partial(reading_if, False),
        "_ignore_bidirectional_mask_sdpa": partial(reading_if, True),
    }
    wrapped = {name: partial(wrap, names[name]) for name, wrap in wrappers.items() if name in names}
    with _replacing(names, wrapped):
        yield


def _flags_in(module: nn.Module, is_one_token: bool) -> set[bool]:
    """Its layers' `is_causal`. Either, unless only libraries' code runs inside its call."""
    layers = _torch.modules_in(module)
    attention = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"]
    functions = {id(each): each for each in (attention, *_torch.forwards_and_hooks(layers))}
    if not all(map(_is_librarys, functions.values())):
        return _ANY_FLAG
    flags = {bool(own["is_causal"]) for own in map(vars, layers) if "is_causal" in own}
    return set() if is_one_token else flags  # one token sees all keys, whatever the flag


def _is_librarys(function: Any) -> bool:
    while isinstance(function, partial):
        function = function.func
    homes = (getattr(each, "__globals__", None) for each in (function, inspect.unwrap(function)))
    modules = (home.get("__name__", "") if home else type(function).__module__ for home in homes)
    return all(module.partition(".")[0] in _LIBRARIES for module in modules)


@contextlib.contextmanager
def _replacing(names: dict[str, Any], replacements: dict[str, Any]) -> Iterator[None]:
    originals = {name: names[name] for name in replacements}
    names.update(replacements)
    try:
        yield
    finally:
        names.update(originals)
