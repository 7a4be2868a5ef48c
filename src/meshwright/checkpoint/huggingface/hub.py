"""Finds the safetensors files of a transformers model, in a folder or on the hub."""

from pathlib import Path

from meshwright import limits
from meshwright.checkpoint.huggingface import adapters
from meshwright.checkpoint.huggingface.repository import Repository
from meshwright.checkpoint.tensor_file import FileTensor, read_header
from meshwright.errors import CheckpointError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def open_weights(repository: Repository) -> tuple[dict[str, FileTensor], bool]:
    """The stored tensors by key, and whether they are an adapter's. Downloads what is needed."""
    find = repository.find
    if path := find(WEIGHTS):
        return read_header(path), False
    if path := find(INDEX):
        return _read_indexed(path, repository), False
    if path := find(adapters.WEIGHTS):
        return read_header(path), True
    raise repository.lacks(
        "the weights",
        f"{repository.source} holds no checkpoint and no weights in .safetensors files "
        "(pickled weights, such as pytorch_model.bin, are never read)",
    )


def _read_indexed(index: Path, repository: Repository) -> dict[str, FileTensor]:
    try:
        file_of = limits.read_json(index)["weight_map"]
        names = {name: Path(name) for name in file_of.values()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{index} is damaged: {error}") from error
    headers = {}
    for name, relative in names.items():
        if relative.is_absolute() or ".." in relative.parts:
            raise CheckpointError(f"{index} points outside its folder, to {name}")
        if (path := repository.find(name)) is None:
            raise repository.lacks(name, f"{index.parent / name} is missing")
        headers[name] = read_header(path)
    for key, name in file_of.items():
        if key not in headers[name]:
            raise CheckpointError(f"{index.parent / name} lacks {key}, which the index promises")
    return {key: headers[name][key] for key, name in file_of.items()}
