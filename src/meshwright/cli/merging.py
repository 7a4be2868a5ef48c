"""`meshwright export --merge`: finds an adapter's weights and its base's, and checks them."""

import warnings
from pathlib import Path
from typing import Any

import torch

from meshwright import limits
from meshwright.checkpoint.huggingface import adapters, base_files
from meshwright.checkpoint.huggingface.merge import export_merged
from meshwright.checkpoint.huggingface.pretrained import adapter_sources
from meshwright.checkpoint.huggingface.repository import Repository
from meshwright.checkpoint.manifest import Checkpoint, is_checkpoint, well_formed
from meshwright.checkpoint.restore import weight_sources
from meshwright.checkpoint.slots import slots_of
from meshwright.checkpoint.tensor_file import read_header
from meshwright.cli import pretrained
from meshwright.errors import CheckpointError, first_line

# Other starts, such as PiSSA's, take a part out of the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def merge(source: Path, out: Path, moved_base: str | None) -> Repository:
    """`source` is a checkpoint or an adapter's folder. Returns the base's repository."""
    pretrained.require_extra("transformers", "peft")
    checkpoint = Checkpoint(source) if is_checkpoint(source) else None
    fields = _adapter_config(source, checkpoint)
    reference = checkpoint.body["base"] if checkpoint else None
    named = {
        "source": fields.get("base_model_name_or_path") or "",
        "commit": fields.get("revision"),
    }
    repository = base_files.repository_of(reference or named, moved_base)
    config = pretrained.load_config(repository)
    wrapped = _wrapped(pretrained.build_empty_model(config), fields)
    slots = slots_of(wrapped)
    files = base_files.BaseFiles(repository, wrapped, slots)
    if checkpoint:
        checkpoint.verify(["model"])
        if reference:
            files.require_digest(base_files.joined_digest([files.checksums()]), reference)
        with well_formed(source):
            sources = weight_sources(checkpoint, slots, files.sources)
    else:
        own = adapter_sources(wrapped, slots, read_header(source / adapters.WEIGHTS))
        sources = files.sources | own
        for slot, values in sources.items():
            slot.check_fit(values)
    export_merged(out, pretrained.build_empty_model(config), wrapped, sources)
    return repository


def _adapter_config(source: Path, checkpoint: Checkpoint | None) -> dict[str, Any]:
    try:
        if checkpoint:
            fields = limits.parse_json(checkpoint.body["export"]["texts"][adapters.CONFIG])
        else:
            fields = limits.read_json(source / adapters.CONFIG)
        kind = fields.get("peft_type"), fields.get("task_type") or "CAUSAL_LM"
    except (KeyError, FileNotFoundError):
        raise CheckpointError(
            f"{source} holds no adapter, so there is nothing to --merge"
        ) from None
    except (ValueError, TypeError, AttributeError) as error:
        raise CheckpointError(f"the {adapters.CONFIG} of {source} is damaged: {error}") from error
    if kind != ("LORA", "CAUSAL_LM") or fields.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise CheckpointError(
            f"--merge takes plain LoRA on a causal language model, which {source} is not; "
            "use peft's merge_and_unload"
        )
    return fields


def _wrapped(model: Any, fields: dict[str, Any]) -> Any:
    import peft

    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            settings = peft.LoraConfig.from_peft_type(**fields | {"init_lora_weights": True})
            return peft.get_peft_model(model, settings)
    except Exception as error:  # such as targets that this base lacks
        raise CheckpointError(f"the adapter does not fit the base: {first_line(error)}") from error
