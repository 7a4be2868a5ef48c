"""What an exported folder holds, as data that a checkpoint can keep for `meshwright export`."""

import copy
from typing import Any

from torch import nn

from meshwright.checkpoint.huggingface import adapters, generation, hub
from meshwright.checkpoint.huggingface.conversion import is_transformers_model
from meshwright.checkpoint.slots import Slot


def describe(model: Any, slots: list[Slot]) -> dict[str, Any]:
    """`texts` has the small files. `weights` has, for each file, the model's name for each key."""
    if adapters.is_wrapped(model):
        return _describe_adapters(model, slots)
    keys = {name: slot.name for slot in slots if slot.is_persistent for name in slot.names}
    texts, stock_class = generation.texts_of(model), None
    if is_transformers_model(model):
        for tied, original in model.all_tied_weights_keys.items():
            if tied != original and original in keys and keys.get(tied) == keys[original]:
                del keys[tied]
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        texts["config.json"] = config.to_json_string()
        kinds = type(model).__mro__
        stock = (k.__name__ for k in kinds if k.__module__.startswith("transformers.models."))
        stock_class = next(stock, None)
    return {"texts": texts, "weights": {hub.WEIGHTS: keys}, "transformers_class": stock_class}


def _describe_adapters(model: Any, slots: list[Slot]) -> dict[str, Any]:
    texts, weights = generation.texts_of(model), {}
    for adapter in model.peft_config:
        folder, keys = adapters.folder_of(adapter), adapters.stored_keys(model, slots, adapter)
        keys |= adapters.resized_embeddings(model, slots, adapter)
        texts[folder + adapters.CONFIG] = adapters.config_text(model, adapter)
        weights[folder + adapters.WEIGHTS] = {key: slot.name for key, slot in keys.items()}
    return {"texts": texts, "weights": weights, "transformers_class": None}


def try_to_describe(model: nn.Module, slots: list[Slot]) -> dict[str, Any]:
    """A model that cannot be exported must still be saved."""
    try:
        return describe(model, slots)
    except Exception as error:
        return {"problem": f"{type(error).__name__}: {error}"}
