"""Models that start on the meta device, so that no rank ever holds all of their weights."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from meshwright.checkpoint.load import load
from meshwright.train.loader.noise import Noise

EMPTY = {"device_map": "meta", "use_kernels": False}
"""For `from_pretrained`, which has no kernels for that device."""
_PLAIN_LOADING = {"dtype", "attn_implementation", "revision", "trust_remote_code", "use_cache"}


def can_start_empty(args: Any, options: dict[str, Any]) -> bool:
    """Whether nothing reads or changes the weights while TRL sets up a model from its name."""
    adapters = options.get("peft_config")
    is_plain = adapters is None or (
        type(adapters).__name__ == "LoraConfig"
        and adapters.init_lora_weights in (True, False, "gaussian")
        and not (adapters.use_dora or adapters.modules_to_save or adapters.trainable_token_indices)
    )
    return (
        is_plain
        and hasattr(args, "model_init_kwargs")
        and _PLAIN_LOADING.issuperset(args.model_init_kwargs or ())
        and options.get("quantization_config") is None
        and not getattr(args, "chat_template_path", None)
        and not getattr(args, "precompute_ref_log_probs", False)
        and not getattr(args, "cast_lm_head_to_fp32", False)
    )


@contextlib.contextmanager
def new_parameters() -> Iterator[dict[tuple[nn.Module, str], nn.Parameter]]:
    """Those that are made with values. peft then moves its own to their base's device."""
    made: dict[tuple[nn.Module, str], nn.Parameter] = {}

    def note(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not parameter.is_meta:
            made[module, name] = parameter

    with register_module_parameter_registration_hook(note):
        yield made


def restore_values(made: dict[tuple[nn.Module, str], nn.Parameter]) -> None:
    """So adapters start from the values that they would have beside a loaded base."""
    for (module, name), original in made.items():
        now = getattr(module, name, None)
        if now is not None and now.is_meta:
            setattr(module, name, nn.Parameter(original.detach().to(now.dtype), now.requires_grad))


def origin_of(model: Any) -> tuple[str | None, str | None] | None:
    """For a model that lacks weights, the name and revision to load; no name means the seed."""
    return pretrained_name(model) if any(p.is_meta for p in model.parameters()) else None


def pretrained_name(model: Any) -> tuple[str | None, str | None]:
    # from_pretrained marks what it has read. A model that is built from a config has a name too.
    is_marked = any(getattr(p, "_is_hf_initialized", False) for p in model.parameters())
    if is_marked and getattr(getattr(model, "config", None), "name_or_path", None):
        return model.config.name_or_path, getattr(model.config, "_commit_hash", None)
    return None, None


def fill(model: nn.Module, source: str | None, revision: str | None) -> None:
    with Noise(None).seeded(None), warnings.catch_warnings():  # the generators are put back
        warnings.filterwarnings("ignore", r".* does not hold \S*lora_")
        load(source, model, revision=revision)
