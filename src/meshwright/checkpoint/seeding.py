"""Values for tensors that no file holds, from the model's own initializers."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.checkpoint.scratch import Scratch
from meshwright.checkpoint.slots import Slot, listed
from meshwright.checkpoint.team import Team
from meshwright.errors import CheckpointError

_Call = tuple[nn.Module, Callable[[], object]]


def compute(team: Team, model: nn.Module, slots: list[Slot], wanted: list[Slot]) -> list[Slot]:
    """Write the shards of `wanted`, without committing them. Returns those that got no values.

    Every rank draws the whole stream, one tensor at a time, so the mesh cannot matter.
    """
    if not wanted:
        return []
    seed = team.gather(torch.initial_seed())[0]
    owners = {slot.places[0][0] for slot in wanted}
    calls = [call for call in _initializers(model) if not owners.isdisjoint(call[0].modules())]
    scratch = Scratch(team.ranks)
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        _standing_in(slots, wanted, scratch) as stand_ins,
    ):
        torch.default_generator.manual_seed(seed)
        for module, initialize in calls:
            try:
                with torch.device("cpu"), scratch:
                    initialize()
                    _adopt_replaced(module, stand_ins, scratch)
            except Exception as error:
                inside = set(module.modules())
                names = (slot.name for slot in wanted if slot.places[0][0] in inside)
                raise CheckpointError(
                    f"cannot compute {listed(names)}: initializing the "
                    f"{type(module).__name__} failed with {type(error).__name__}: {error}"
                ) from error
        scratch.release()
    return [slot for slot in wanted if slot.tensor.numel() and not scratch.complete.get(slot)]


def require_computed(left: list[Slot]) -> None:
    if left:
        raise CheckpointError(
            f"cannot compute {listed(slot.name for slot in left)}: no file holds the values, and "
            "no reset_parameters() or _init_weights() sets them all. Give the module such a "
            "method, or build that tensor on a real device"
        )


def _initializers(model: nn.Module) -> list[_Call]:
    """In the order of an ordinary construction: layers, then the model, then its adapters."""
    resets: list[_Call] = []
    inits: list[_Call] = []
    adapter_inits: list[_Call] = []
    seen: set[nn.Module] = set()

    def visit(module: nn.Module, init_weights: Callable[[nn.Module], object] | None) -> None:
        if module in seen:
            return
        seen.add(module)
        if is_tuner_layer(module):
            visit(module.get_submodule("base_layer"), init_weights)
            adapter_inits.append((module, partial(_initialize_adapters, model, module)))
            return
        init_weights = _method(module, "_init_weights", 1) or init_weights
        for child in module.children():
            visit(child, init_weights)
        names = ("reset_parameters", "_reset_parameters", "_init_weights")
        if reset := next(filter(None, (_method(module, name, 0) for name in names)), None):
            resets.append((module, reset))
        if init_weights:
            inits.append((module, partial(init_weights, module)))

    visit(model, None)
    return resets + inits + adapter_inits


def _method(module: nn.Module, name: str, arguments: int) -> Callable[..., object] | None:
    # Asking the class passes over wrappers that forward every attribute.
    if not callable(getattr(type(module), name, None)):
        return None
    method = getattr(module, name)
    try:
        inspect.signature(method).bind(*[None] * arguments)
    except TypeError:
        return None
    return method


@contextlib.contextmanager
def _standing_in(
    slots: list[Slot], wanted: list[Slot], scratch: Scratch
) -> Iterator[dict[Slot, Tensor]]:
    """Keep the model's real tensors out of the initializers' reach."""
    stand_ins = {slot: scratch.stand_in(slot) for slot in wanted}
    try:
        for slot in slots:
            _place(slot, _decoy(slot), slot.places)
        # Models tie their weights after initializing them, so only the first owner has a say.
        for slot, stand_in in stand_ins.items():
            _place(slot, stand_in, slot.places[:1])
        yield stand_ins
    finally:
        for slot in slots:
            _place(slot, slot.tensor, slot.places)


def _decoy(slot: Slot) -> Tensor:
    tensor = slot.tensor
    if not slot.is_parameter and type(tensor) is Tensor and not tensor.is_meta:
        return tensor.to("cpu", copy=True)
    decoy = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(decoy, tensor.requires_grad) if slot.is_parameter else decoy


def _place(slot: Slot, tensor: Tensor, places: list[tuple[nn.Module, str]]) -> None:
    for module, attribute in places:
        _torch.own_tensors(module)[not slot.is_parameter][attribute] = tensor


def _adopt_replaced(module: nn.Module, stand_ins: dict[Slot, Tensor], scratch: Scratch) -> None:
    """Take the values of an initializer that assigns a new tensor, or new `.data`."""
    inside = set(module.modules())
    for slot in stand_ins:
        owner, attribute = slot.places[0]
        found = getattr(owner, attribute) if owner in inside else None
        if found is None or scratch.is_stand_in(found, slot):
            continue
        with _torch.outside_tracing():
            stand_ins[slot] = scratch.stand_in(slot)
        stand_ins[slot].copy_(found)
        _place(slot, stand_ins[slot], slot.places[:1])


def is_tuner_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names") and hasattr(module, "base_layer")


def _initialize_adapters(model: nn.Module, layer: Any) -> None:
    """Seed a layer's LoRA weights. Other methods, and other starts, need the base's values."""
    if not hasattr(layer, "reset_lora_parameters"):
        return
    holder: Any = next(module for module in model.modules() if getattr(module, "peft_config", None))
    for name, config in holder.peft_config.items():
        start = getattr(config, "init_lora_weights", None)
        if start in (True, False, "gaussian"):
            for linears in (layer.lora_A, layer.lora_B):
                if name in linears:
                    linears[name].reset_parameters()
            layer.reset_lora_parameters(name, start)
