"""`export`: streams a model, or a checkpoint, into a folder that `from_pretrained` opens."""

import contextlib
import json
import os
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.checkpoint import tensor_file
from meshwright.checkpoint.durable import draft_of, sync, write_text
from meshwright.checkpoint.huggingface import adapters, hub, model_folder
from meshwright.checkpoint.huggingface.conversion import independent_groups, to_file_keys
from meshwright.checkpoint.manifest import MANIFEST, Checkpoint, well_formed
from meshwright.checkpoint.slots import slots_of, unwrapped
from meshwright.checkpoint.stored import read
from meshwright.checkpoint.team import Team
from meshwright.comm.reshard import reshard_local
from meshwright.errors import CheckpointError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid
from meshwright.tensor.sharded import ShardedTensor

LARGEST_FILE_BYTES = 5 * 10**9
_WEIGHT_FILE = re.compile(r"model(-[0-9]{5}-of-[0-9]{5})?\.safetensors")
_RELATIVE_FILE = re.compile(r"([^/\\.][^/\\]*/)?[^/\\.][^/\\]*\.(json|safetensors)")


def export(path: str | os.PathLike[str], model: nn.Module) -> None:
    """Write the weights and configuration, or a peft model's adapters. All ranks call it.

    One rank writes, and holds one tensor whole at a time.
    """
    model = unwrapped(model)
    team, slots = Team.of(model, f"export {path}"), slots_of(model)
    tensors = {slot.name: slot.tensor for slot in slots}

    def plan() -> Export:
        for slot in slots:
            slot.require_values()
        return Export(described, tensors, None if adapters.is_wrapped(model) else model)

    # It may depend on files that only some hosts have.
    described = team.by_leader(lambda: model_folder.describe(model, slots))
    job = team.together(plan)
    stream = (_gathered(tensors[name], team.ranks[0]) for name in job.order)

    def write() -> None:
        try:
            if team.leads:
                job.write(Path(path), stream)
        finally:
            deque(stream, maxlen=0)  # The other ranks go on sending, whatever happened here.

    with torch.no_grad():
        team.together(write)


def export_checkpoint(source: Path, folder: Path) -> None:
    """The same from a checkpoint, in one process and without the model."""
    checkpoint = Checkpoint(source)
    checkpoint.verify(["model"])
    with well_formed(source):
        described = checkpoint.body["export"]
        if "problem" in described:
            raise CheckpointError(
                f"the model in {source} cannot be exported: {described['problem']}"
            )
        records = checkpoint.body["model"].items()
        stored = {name: checkpoint.stored(r["tensor"]) for name, r in records if r["tensor"]}
        outline = {name: _meta(tensor) for name, tensor in stored.items()}
        job = Export(described, outline, _empty_model(described, source))
    job.write(folder, (read(stored[name]) for name in job.order))


def _empty_model(described: dict[str, Any], source: Path) -> Any:
    """transformers' tables of stored keys are looked up by a model."""
    if described["transformers_class"] is None:
        return None
    try:
        import transformers
    except ImportError as error:
        raise CheckpointError("exporting this model needs `pip install transformers`") from error
    kind: Any = getattr(transformers, described["transformers_class"], None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise CheckpointError(
            f"{source / MANIFEST} names {described['transformers_class']}, "
            "which this version of transformers lacks"
        )
    with torch.device("meta"):
        return kind(kind.config_class.from_dict(json.loads(described["texts"]["config.json"])))


def _gathered(tensor: Tensor, rank: int) -> Tensor:
    if not isinstance(tensor, ShardedTensor):
        return tensor
    target = Layout.replicated(Grid(("writer",), (1,), (rank,)), tensor.shape)
    return reshard_local(tensor._local, tensor._spec.layout, target)


def _meta(like: Any) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")


class Export:
    """Lays out the files from shapes alone. `write` takes the model's tensors in `order`."""

    def __init__(self, described: dict[str, Any], tensors: dict[str, Tensor], model: Any) -> None:
        self.texts, self.model = dict(described["texts"]), model
        for name in (*self.texts, *described["weights"]):
            if not _RELATIVE_FILE.fullmatch(name):
                raise CheckpointError(f"the file name {name!r} points outside the folder")
        self.order: list[str] = []
        # For each file, groups of keys that convert together, and what each group becomes.
        self.files: dict[str, list[tuple[list[str], dict[str, Tensor]]]] = {}
        for file, names in described["weights"].items():
            for name in names.values():
                tensor_file.check_storable(name, tensors[name])
            outline = {key: _meta(tensors[name]) for key, name in names.items()}
            groups = independent_groups(model, outline)
            groups.sort(key=lambda keys: -outline[keys[0]].itemsize)
            self.order += [names[key] for keys in groups for key in keys]
            parts = [(keys, to_file_keys(model, {k: outline[k] for k in keys})) for keys in groups]
            self.files |= self._split(parts) if file == hub.WEIGHTS else {file: parts}

    def _split(self, parts: list[Any]) -> dict[str, Any]:
        files: list[list[Any]] = [[]]
        sizes = [0]
        for keys, outline in parts:
            size = sum(tensor.nbytes for tensor in outline.values())
            if files[-1] and sizes[-1] + size > LARGEST_FILE_BYTES:
                files.append([])
                sizes.append(0)
            files[-1].append((keys, outline))
            sizes[-1] += size
        if len(files) == 1:
            return {hub.WEIGHTS: files[0]}
        names = [f"model-{i + 1:05d}-of-{len(files):05d}.safetensors" for i in range(len(files))]
        file_of = {key: name for name, file in zip(names, files) for _, got in file for key in got}
        index = {"metadata": {"total_size": sum(sizes)}, "weight_map": file_of}
        self.texts[hub.INDEX] = json.dumps(index, indent=2) + "\n"
        return dict(zip(names, files))

    def write(self, folder: Path, stream: Iterator[Tensor]) -> None:
        drafts = {name: draft_of(folder / name) for name in self.files}
        try:
            for name, parts in self.files.items():
                drafts[name].parent.mkdir(parents=True, exist_ok=True)
                outline = {key: like for _, results in parts for key, like in results.items()}
                tensor_file.write_tensors(drafts[name], outline, self._converted(parts, stream))
            if any(_WEIGHT_FILE.fullmatch(name) for name in self.files):
                self._remove_earlier(folder)
            for name, draft in drafts.items():
                draft.replace(folder / name)
                sync(draft.parent)
            for name, text in self.texts.items():
                write_text(folder / name, text)
        finally:
            for draft in drafts.values():
                with contextlib.suppress(OSError):
                    draft.unlink()

    def _converted(self, parts: list[Any], stream: Iterator[Tensor]) -> Iterator[Tensor]:
        for keys, outline in parts:
            results = to_file_keys(self.model, dict(zip(keys, islice(stream, len(keys)))))
            yield from (results.pop(key) for key in outline)

    def _remove_earlier(self, folder: Path) -> None:
        """An earlier export's files would be opened in place of ours, or mixed with them."""
        (folder / hub.INDEX).unlink(missing_ok=True)
        for path in folder.iterdir():
            if _WEIGHT_FILE.fullmatch(path.name) and path.name not in self.files:
                path.unlink()
