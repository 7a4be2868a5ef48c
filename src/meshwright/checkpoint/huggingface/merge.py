"""Writes a base model with its adapter added in, one layer at a time."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.checkpoint.huggingface import adapters, model_folder
from meshwright.checkpoint.huggingface.export import Export
from meshwright.checkpoint.seeding import is_tuner_layer
from meshwright.checkpoint.slots import Slot, slots_of
from meshwright.checkpoint.stored import Readable, read
from meshwright.errors import CheckpointError


def export_merged(
    folder: Path, plain: nn.Module, wrapped: nn.Module, sources: dict[Slot, Readable]
) -> None:
    """Both models are on the meta device. `sources` has the values of the wrapped one's tensors."""
    slots, by_name = slots_of(plain), {name: slot for slot in sources for name in slot.names}
    named = adapters.base_names(wrapped, list(sources))
    origins = {slot.name: _origin(slot, named, wrapped) for slot in slots if slot.is_persistent}

    def merged(name: str) -> Tensor:
        origin, layer_name = origins[name]
        if layer_name is None:
            return read(sources[origin]).to(origin.tensor.dtype)
        layer: Any = copy.deepcopy(wrapped.get_submodule(layer_name)).to_empty(device="cpu")
        for key, tensor in layer.state_dict().items():
            tensor.copy_(read(sources[by_name[f"{layer_name}.{key}"]]))
        for module in filter(is_tuner_layer, list(layer.modules())):
            module.merge()
        return layer.state_dict()[origin.name.removeprefix(f"{layer_name}.")]

    job = Export(model_folder.describe(plain, slots), {s.name: s.tensor for s in slots}, plain)
    with torch.no_grad():
        job.write(folder, map(merged, job.order))


def _origin(
    slot: Slot, named: dict[str, list[Slot]], wrapped: nn.Module
) -> tuple[Slot, str | None]:
    """The wrapped model's tensor that this one comes from, and its outermost adapted layer."""
    if lacking := [name for name in slot.names if name not in named]:
        raise CheckpointError(f"the files lack {lacking[0]}")
    # A module that is trained whole has a copy beside the original.
    origin, *others = (
        max(named[name], key=lambda found: ".modules_to_save." in found.name) for name in slot.names
    )
    prefixes = (name[:at] for name in origin.names for at, c in enumerate(name) if c == ".")
    layer = next((name for name in prefixes if is_tuner_layer(wrapped.get_submodule(name))), None)
    if others and (layer or set(others) != {origin}):
        raise CheckpointError(
            f"{' and '.join(slot.names)} are tied, and the adapter changes each in its own way, "
            "so it cannot be merged"
        )
    return origin, layer
