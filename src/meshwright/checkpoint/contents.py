"""What goes into a checkpoint, and which rank writes each part of it."""

from collections import Counter
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.checkpoint import optimizer_state, values
from meshwright.checkpoint.huggingface import model_folder
from meshwright.checkpoint.slots import slots_of
from meshwright.checkpoint.stored import whole
from meshwright.checkpoint.tensor_file import DTYPE_NAMES, check_storable
from meshwright.comm import world
from meshwright.layout.indices import Region
from meshwright.layout.layout import Layout
from meshwright.plan.optimizers import members_of
from meshwright.plan.parallelized import parallel_state
from meshwright.tensor.sharded import ShardedTensor, current, shard_of

Share = dict[str, tuple[Region, Tensor]]
"""By key, the piece of each tensor that this rank writes."""


class Contents:
    """Making it does not communicate. `in_base` names the weights that the base's files hold."""

    def __init__(self, model: nn.Module, optimizer: Any, extra: Any, in_base: set[str]) -> None:
        self.tensors: dict[str, Tensor] = {}
        slots = slots_of(model)
        export = model_folder.try_to_describe(model, slots)
        # `meshwright export` does without the base.
        in_base = in_base.difference(
            *(keys.values() for keys in export.get("weights", {}).values())
        )
        described = {}
        for slot in slots:
            slot.require_values()
            key = None if slot.name in in_base else self._keep(f"model/{slot.name}", slot.tensor)
            for name in slot.names:
                described[name] = {"tensor": key, "persistent": slot.is_persistent}
        state = parallel_state(model)
        scale = vars(state.loss_scale) if state and state.loss_scale else None
        random = {"cpu": torch.get_rng_state()}
        if device := next((slot.device for slot in slots if slot.device.type == "cuda"), None):
            random["cuda"] = torch.cuda.get_rng_state(device)
        module_state = {name: m.get_extra_state() for name, m in with_extra_state(model).items()}
        others = {
            "module_state": module_state,
            "loss_scale": scale,
            "random": random,
            "extra": extra,
        }
        self.body: dict[str, Any] = {
            "model": described,
            "optimizer": None,
            **{name: values.encode(value, name, self._keep) for name, value in others.items()},
            "export": export,
        }
        if states := [
            optimizer_state.describe(o, slots, self._keep) for o in members_of(optimizer)
        ]:
            self.body["optimizer"] = states if len(states) > 1 else states[0]
        self.digests = optimizer_state.plain_state_digests(optimizer, slots)
        self.body["tensors"] = {
            key: {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "pieces": []}
            for key, tensor in self.tensors.items()
        }

    def _keep(self, key: str, tensor: Tensor) -> str:
        check_storable(key, tensor)
        while key in self.tensors:
            key += "'"
        self.tensors[key] = tensor
        return key

    def share(self, leads: bool) -> Share:
        """Replicas take turns, so that no rank writes much more than another. All ranks call it."""
        share: Share = {}
        loads: Counter[int] = Counter()
        for key, tensor in self.tensors.items():
            if not isinstance(tensor, ShardedTensor):
                if leads and tensor.numel():
                    share[key] = whole(tensor.shape), tensor.detach()
                continue
            layout, local = _settled(tensor)
            for region, holders in _holders(layout).items():
                writer = min(holders, key=loads.__getitem__)
                loads[writer] += layout.numel * tensor.itemsize // len(_holders(layout))
                if writer == world.rank():
                    share[key] = region, local
        return share


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def _settled(tensor: ShardedTensor) -> tuple[Layout, Tensor]:
    if isinstance(tensor, nn.Parameter):
        return tensor._spec.layout, tensor._local
    layout = current(tensor)._spec.layout.reduced()
    return layout, shard_of(tensor, layout)


@lru_cache(maxsize=256)
def _holders(layout: Layout) -> dict[Region, list[int]]:
    holders: dict[Region, list[int]] = {}
    for rank in layout.grid.ranks:
        if all(layout.local_shape(rank)):
            holders.setdefault(layout.region(rank), []).append(rank)
    return holders
