"""Lets transformers read a mask's values where its attention would differ without that.

If nothing is padded or packed, it builds no mask, and each attention module's `is_causal` decides.
On pending tensors it always builds one. That is the same only if the flags agree with the mask,
which they do not in a decoder that was made bidirectional by clearing them.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn


@contextlib.contextmanager
def honouring_causal_flags(model: nn.Module) -> Iterator[None]:
    """Does nothing unless transformers' masks are loaded."""
    names = getattr(sys.modules.get("transformers.masking_utils"), "__dict__", {})
    flags: set[bool] = set()

    def reading_if(flag: bool, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with _replacing(names, {"is_tracing": lambda *_: False} if flag in flags else {}):
            return function(*args, **kwargs)

    def beginning(function: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal flags
        flags = _flags_under(model, config)
        return reading_if(False, function, config, *args, **kwargs)

    wrappers: dict[str, Any] = {
        "_preprocess_mask_arguments": beginning,
        "_ignore_causal_mask_sdpa": partial(reading_if, False),
        "_ignore_bidirectional_mask_sdpa": partial(reading_if, True),
    }
    wrapped = {name: partial(wrap, names[name]) for name, wrap in wrappers.items() if name in names}
    with _replacing(names, wrapped):
        yield


def _flags_under(model: nn.Module, config: Any) -> set[bool]:
    """Those of the modules with this config. Another model, such as a teacher, may have any."""
    if config._attn_implementation != "sdpa":
        return set()
    owners = [own for own in map(vars, model.modules()) if own.get("config") is config]
    if not owners:
        return {False, True}
    return {bool(own["is_causal"]) for own in owners if "is_causal" in own}


@contextlib.contextmanager
def _replacing(names: dict[str, Any], replacements: dict[str, Any]) -> Iterator[None]:
    originals = {name: names[name] for name in replacements}
    names.update(replacements)
    try:
        yield
    finally:
        names.update(originals)
