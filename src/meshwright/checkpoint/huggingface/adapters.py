"""What a model wrapped by peft needs: its base's names, and its adapters' files."""

import contextlib
import copy
import json
import re
import sys
from typing import Any

import torch
from torch import nn

from meshwright.checkpoint.huggingface.conversion import is_transformers_model
from meshwright.checkpoint.seeding import is_tuner_layer
from meshwright.checkpoint.slots import Slot

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_WRAPPING = re.compile(r"\b(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\.")


def is_wrapped(model: nn.Module) -> bool:
    return "peft" in sys.modules and bool(getattr(model, "peft_config", None))


def base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def base_names(model: nn.Module, slots: list[Slot]) -> dict[str, list[Slot]]:
    """The tensors under the names that they had before wrapping. Adapters have none."""
    if not is_wrapped(model):
        return {name: [slot] for slot in slots for name in slot.names}
    base = base_of(model)
    modules = list(model.named_modules(remove_duplicate=False))
    prefix = next(name and f"{name}." for name, module in modules if module is base)
    layers = {name for name, module in modules if is_tuner_layer(module)}
    found: dict[str, list[Slot]] = {}
    for slot in slots:
        for name in slot.names:
            parts = name.split(".")
            steps = (part for at, part in enumerate(parts) if ".".join(parts[:at]) in layers)
            if name.startswith(prefix) and all(step == "base_layer" for step in steps):
                found.setdefault(_WRAPPING.sub("", name.removeprefix(prefix)), []).append(slot)
    return found


def folder_of(adapter: str) -> str:
    return "" if adapter == "default" else f"{adapter}/"


def stored_keys(model: Any, slots: list[Slot], adapter: str) -> dict[str, Slot]:
    """The contents of an adapter's file."""
    import peft

    marks = {slot: torch.empty(slot.tensor.shape, device="meta") for slot in slots}
    by_mark = {id(mark): slot for slot, mark in marks.items()}
    state = {name: marks[slot] for slot in slots if slot.is_persistent for name in slot.names}
    chosen = peft.get_peft_model_state_dict(model, state, adapter, save_embedding_layers=False)
    keys = {key: by_mark[id(mark)] for key, mark in chosen.items()}
    # Weights of the base that were trained beside the adapter would otherwise be lost.
    base = {slot for found in base_names(model, slots).values() for slot in found}
    rest = base - set(keys.values())
    trained = (s for s in slots if s in rest and s.is_parameter and s.tensor.requires_grad)
    return keys | {slot.name: slot for slot in trained if ".modules_to_save." not in slot.name}


def resized_embeddings(model: Any, slots: list[Slot], adapter: str) -> dict[str, Slot]:
    """The base's embeddings and head, by key, unless its files are known to have their size."""
    base, config = base_of(model), model.peft_config[adapter]
    if not is_transformers_model(base) or not config.base_model_name_or_path:
        return {}
    size = getattr(base.config.get_text_config(), "vocab_size", None)
    with contextlib.suppress(Exception):  # The files may be gone. A save never waits for the hub.
        stored = type(base.config).from_pretrained(
            config.base_model_name_or_path, revision=config.revision, local_files_only=True
        )
        if stored.get_text_config().vocab_size == size:
            return {}
    layers = (base.get_input_embeddings(), base.get_output_embeddings()) if size else ()
    inside = {id(p) for layer in layers if layer is not None for p in layer.parameters()}
    of_base = {slot for found in base_names(model, slots).values() for slot in found}
    chosen = (slot for slot in slots if slot in of_base and id(slot.tensor) in inside)
    return {slot.name: slot for slot in chosen if ".modules_to_save." not in slot.name}


def config_text(model: Any, adapter: str) -> str:
    config = copy.copy(model.peft_config[adapter])
    config.inference_mode = True
    fields = config.to_dict()
    if config.task_type is None:
        kind = type(base_of(model))
        fields["auto_mapping"] = {
            "base_model_class": kind.__name__,
            "parent_library": kind.__module__,
        }
    return json.dumps(fields, indent=2, sort_keys=True, default=sorted)
