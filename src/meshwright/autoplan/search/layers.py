"""Cutting a model's lists of repeated layers down to a few, which then stand for the rest."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from meshwright.plan.patterns import is_inside


@dataclass(frozen=True)
class Stack:
    """A list of layers whose first `kept` are enough to know them all."""

    name: str
    layers: tuple[str, ...]
    kept: int
    stand_ins: tuple[int, ...]
    """For each layer, the kept one that does the same work."""


def stacks_of(model: nn.Module) -> list[Stack]:
    """The outermost lists of layers."""
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    found: list[Stack] = []
    for name, module in model.named_modules():
        if not isinstance(module, nn.ModuleList | nn.Sequential) or not any(
            True for _ in module.parameters()
        ):
            continue
        if any(is_inside(name, stack.name) for stack in found):
            continue
        children = dict(module.named_children())
        layers = tuple(f"{name}.{child}".lstrip(".") for child in children)
        kinds = [_kind(child) for child in children.values()]
        is_tied = any(uses[id(p)] > 1 for p in module.parameters()) or len(module) > len(kinds)
        stand_ins = list(range(len(kinds))) if is_tied else _stand_ins(kinds)
        found.append(Stack(name, layers, max(stand_ins) + 1, tuple(stand_ins)))
    return found


def _stand_ins(kinds: list[Hashable]) -> list[int]:
    """The ends of a list meet other neighbours than its middle, so they stand only for ends."""
    inner: dict[Hashable, int] = {}
    for index, kind in enumerate(kinds[1:-1], start=1):
        inner.setdefault(kind, index)
    last = kinds.index(kinds[-1], min(max(inner.values(), default=0) + 1, len(kinds) - 1))
    middle = [inner[kind] for kind in kinds[last:-1]]
    return [*range(last), *middle, last]


def _kind(layer: nn.Module) -> Any:
    """Numbers among the attributes are left out: they count layers, or grow with depth."""
    settings = tuple(
        (name, type(module), key, value)
        for name, module in layer.named_modules()
        for key, value in vars(module).items()
        if value is None or isinstance(value, str | bool)
    )
    weights = tuple((n, p.shape, p.dtype, p.requires_grad) for n, p in layer.named_parameters())
    return settings, weights


@contextlib.contextmanager
def shortened(model: nn.Module, stacks: list[Stack]) -> Iterator[None]:
    removed = []
    try:
        for stack in stacks:
            owner = model.get_submodule(stack.name)
            for name, layer in list(owner.named_children())[stack.kept :]:
                delattr(owner, name)
                removed.append((owner, name, layer))
        yield
    finally:
        for owner, name, layer in removed:
            owner.add_module(name, layer)


def lengthened(points: list[str], stacks: list[Stack]) -> list[tuple[str, int]] | None:
    """The whole model's parts, each with the shortened model's part that stands for it.

    Part `i + 1` begins at module `points[i]`. None if the layers are not parts, one after another.
    """
    parts = [(name, index) for index, name in enumerate(["", *points])]
    for stack in (stack for stack in stacks if stack.kept < len(stack.layers)):
        index_of = dict(parts)
        used = [index_of.get(name) for name in stack.layers[: stack.kept]]
        known = [index for index in used if index is not None]
        if not known or known != list(range(known[0], known[0] + len(known))):
            return None
        # The last kept layer's part also holds what follows the list, up to the next weights.
        whole = [
            (name, index)
            for name, at in zip(stack.layers, stack.stand_ins, strict=True)
            if (index := used[at]) is not None
        ]
        first = parts.index(whole[0])
        parts[first : first + len(known)] = whole
    return parts


def recompute_choices(model: nn.Module, stacks: list[Stack]) -> list[tuple[str, ...]]:
    """From least to most: nothing, one kind of block in every layer, whole layers."""
    blocks: dict[str, int] = Counter()
    for stack in stacks:
        for layer in stack.layers:
            for name, block in model.get_submodule(layer).named_children():
                if any(True for _ in block.children()):
                    size = sum(parameter.numel() for parameter in block.parameters())
                    blocks[f"{stack.name}.*.{name}".lstrip(".")] += size
    largest = sorted(blocks, key=blocks.__getitem__)[-2:] if len(blocks) > 1 else []
    layers = tuple(f"{stack.name}.*".lstrip(".") for stack in stacks)
    return [(), *((pattern,) for pattern in largest), *([layers] if layers else [])]
