"""A substitute for `nn.Transformer`'s fast path, whose nested tensors cannot be sharded.

The fast path is turned off. Where an encoder would have taken it, hooks treat padding as it does:
each sample keeps as many leading positions as its mask has open ones, and the rest are zero.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import mha

from meshwright._torch import Args, Kwargs
from meshwright.model.adoption import KNOWN

_was_enabled = ContextVar("was_enabled", default=False)
_FROM_ENCODER = ["src_mask", "is_causal", "src_key_padding_mask"]
"""The keywords with which `TransformerEncoder.forward` calls a layer, in their order."""


@contextlib.contextmanager
def without_fast_path() -> Iterator[None]:
    """For every encoder that is called inside, also one that is no part of the model."""
    is_enabled, forward = mha.get_fastpath_enabled(), nn.TransformerEncoder.forward
    token = _was_enabled.set(is_enabled or _was_enabled.get())
    mha.set_fastpath_enabled(False)
    if is_enabled:
        nn.TransformerEncoder.forward = _padding_as_fast_path(forward)  # type: ignore[method-assign]
    try:
        yield
    finally:
        if is_enabled:
            nn.TransformerEncoder.forward = forward  # type: ignore[method-assign]
        mha.set_fastpath_enabled(is_enabled)
        _was_enabled.reset(token)


def _padding_as_fast_path(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(forward)
    def padded(encoder: nn.TransformerEncoder, *args: Any, **kwargs: Any) -> Tensor:
        with contextlib.nullcontext() if KNOWN in vars(encoder) else pad_as_fast_path(encoder):
            return forward(encoder, *args, **kwargs)

    return padded


def pad_as_fast_path(encoder: nn.TransformerEncoder) -> contextlib.ExitStack:
    """Returns what removes the hooks. A parallelized model's encoders keep them."""
    hide, zero = partial(_hide_padding, encoder), partial(_zero_padding, encoder)
    hooks = contextlib.ExitStack()
    for layer in dict.fromkeys(encoder.layers):
        hooks.enter_context(layer.register_forward_pre_hook(hide, with_kwargs=True))
        hooks.enter_context(layer.register_forward_hook(zero, with_kwargs=True, prepend=True))
    return hooks


def _hide_padding(
    encoder: nn.TransformerEncoder, layer: nn.Module, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs] | None:
    if (dropped := _dropped(encoder, layer, args, kwargs)) is None:
        return None
    mask = kwargs["src_key_padding_mask"]
    mask = (mask if encoder.mask_check else torch.zeros_like(mask)).masked_fill(dropped, -torch.inf)
    return args, {**kwargs, "src_key_padding_mask": mask}


def _zero_padding(
    encoder: nn.TransformerEncoder, layer: nn.Module, args: Args, kwargs: Kwargs, output: Tensor
) -> Tensor | None:
    dropped = _dropped(encoder, layer, args, kwargs) if layer is encoder.layers[-1] else None
    return None if dropped is None else output.masked_fill(dropped[..., None], 0)


def _dropped(
    encoder: nn.TransformerEncoder, layer: nn.Module, args: Args, kwargs: Kwargs
) -> Tensor | None:
    """The positions that the fast path would leave out, found without reading the mask."""
    if encoder.layers[0].training or list(kwargs) != _FROM_ENCODER:
        return None
    if not (_was_enabled.get() and encoder.use_nested_tensor) or torch.is_autocast_enabled():
        return None
    source, mask = args[0], kwargs["src_key_padding_mask"]
    if mask is None or kwargs["src_mask"] is not None or source.ndim != 3:
        return None
    if torch.is_grad_enabled() and any(t.requires_grad for t in (source, *layer.parameters())):
        return None
    is_padding = mask != 0
    dropped = torch.arange(mask.shape[1], device=mask.device) >= (~is_padding).sum(1, keepdim=True)
    # With a check, one sample whose padding is not at its end keeps the whole batch off the path.
    return dropped & (dropped == is_padding).all() if encoder.mask_check else dropped
