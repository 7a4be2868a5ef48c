"""Fills a model from the files that transformers or peft wrote."""

import os
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from meshwright.checkpoint import seeding
from meshwright.checkpoint.huggingface import adapters, generation, hub
from meshwright.checkpoint.huggingface.conversion import is_transformers_model, sources_for
from meshwright.checkpoint.huggingface.repository import Repository
from meshwright.checkpoint.slots import Slot, listed, slots_of
from meshwright.checkpoint.stored import Readable, Stored, chunks, read
from meshwright.checkpoint.team import Team
from meshwright.checkpoint.tensor_file import FileTensor
from meshwright.errors import CheckpointError


@dataclass
class _Match:
    sources: dict[Slot, Readable]
    remarks: list[str] = field(default_factory=list)
    generation_config: Any = None


def load_pretrained(
    team: Team, source: str | os.PathLike[str], model: nn.Module, revision: str | None
) -> None:
    slots = slots_of(model)
    commit = team.by_leader(lambda: Repository(source, revision).commit)

    def find() -> _Match:
        repository = Repository(source, commit)
        entries, is_adapter = hub.open_weights(repository)
        match = (_match_adapter if is_adapter else _match_base)(model, slots, entries)
        match.generation_config = generation.from_repository(model, repository)
        return match

    def fill() -> None:
        for slot in slots:
            if slot in match.sources:
                slot.fill(match.sources[slot])

    match = team.together(find)
    rest = [slot for slot in slots if slot.is_unfilled and slot not in match.sources]
    seeding.require_computed(seeding.compute(team, model, slots, rest))
    team.together(fill)
    for slot in (*match.sources, *rest):
        slot.commit()
    generation.assign(model, match.generation_config)
    for remark in match.remarks:
        warnings.warn(f"{source} {remark}", stacklevel=3)


def _match_base(model: nn.Module, slots: list[Slot], entries: dict[str, FileTensor]) -> _Match:
    base = adapters.base_of(model)
    every_name = adapters.base_names(model, slots)
    named = {name: found for name, found in every_name.items() if found[0].is_persistent}
    sources, unused = sources_for(base, entries, named)
    match = _Match({})
    for name, source in sources.items():
        for slot in named.get(name, ()):
            slot.check_fit(source)
            if match.sources.setdefault(slot, source) is not source:
                _check_tie(slot, match.sources[slot], source)
    missing = {
        slot: name for name, found in named.items() for slot in found if slot not in match.sources
    }
    needed = [name for slot, name in missing.items() if slot.is_parameter and _is_base(base, name)]
    if needed or not match.sources:
        hint = f"; they hold {listed(unused)}, which the model lacks" if unused else ""
        raise CheckpointError(f"the files lack {listed(needed or missing.values())}{hint}")
    expected = _unless(base, "missing", [n for s, n in missing.items() if not s.is_parameter])
    if new := [name for slot, name in missing.items() if slot.is_parameter or name in expected]:
        match.remarks.append(f"does not hold {listed(new)}, which start untrained")
    # Older files hold buffers that are computed now.
    computed = {name.rpartition(".")[2] for name in every_name if name not in named}
    unused = [key for key in unused if key.rpartition(".")[2] not in computed]
    if unused := _unless(base, "unexpected", unused):
        match.remarks.append(f"holds {listed(unused)}, which the model does not use")
    return match


def _is_base(model: Any, name: str) -> bool:
    """Whether a parameter is worthless unless it is loaded. A task's head is not."""
    if not is_transformers_model(model):
        return True
    if not _unless(model, "missing", [name]):
        return False
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    # transformers keeps the optional first layer of classification heads inside the base.
    return name.startswith(prefix) and not name.startswith(f"{prefix}pooler.")


def _unless(model: Any, kind: str, names: Iterable[str]) -> list[str]:
    """The names that the model does not declare to be harmless if missing, or unexpected."""
    patterns = getattr(model, f"_keys_to_ignore_on_load_{kind}", None) or ()
    return [name for name in names if not any(re.search(pattern, name) for pattern in patterns)]


def _check_tie(slot: Slot, first: Readable, second: Readable) -> None:
    for chunk in () if slot.region is None else chunks(slot.region, first.dtype):
        if not torch.equal(read(first, chunk), read(second, chunk).to(first.dtype)):
            raise CheckpointError(
                f"{' and '.join(slot.names)} are tied in the model, but differ in the files"
            )


def _match_adapter(model: Any, slots: list[Slot], entries: dict[str, FileTensor]) -> _Match:
    if not adapters.is_wrapped(model):
        raise CheckpointError("it holds an adapter, and the model is not wrapped by peft")
    for name, found in adapters.base_names(model, slots).items():
        if found[0].is_unfilled:
            raise CheckpointError(f"it holds only an adapter: load the base first, for {name}")
    return _Match(adapter_sources(model, slots, entries))


def adapter_sources(
    model: Any, slots: list[Slot], entries: dict[str, FileTensor]
) -> dict[Slot, Readable]:
    adapter = next(iter(model.peft_config))
    if len(model.peft_config) > 1:
        adapter = model.active_adapter
    keys = adapters.stored_keys(model, slots, adapter)
    if lacking := [key for key in keys if key not in entries]:
        raise CheckpointError(f"the adapter lacks {listed(lacking)}")
    keys = {name: slot for slot in slots for name in slot.names} | keys
    if unknown := [key for key in entries if key not in keys]:
        raise CheckpointError(f"the adapter holds {listed(unknown)}, which the model lacks")
    sources: dict[Slot, Readable] = {keys[key]: Stored.of(entry) for key, entry in entries.items()}
    for slot in slots:
        if slot in sources:
            slot.check_fit(sources[slot])
    return sources
