"""A checkpoint of adapters refers to its base's files, and knows when they are others."""

import shutil

import peft
import pytest
import torch
from checkpoint_support import assert_same, build, scatter, scrambled, tensors_of
from safetensors.torch import load_file, save_file

import meshwright as mw
from meshwright.checkpoint import manifest
from meshwright.checkpoint.huggingface import base_files
from ranks import run_ranks

CHANGED = "base_model.model.model.norm.weight"


def wrapped(base):
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))


def trained(folder):
    """With one frozen weight that no longer equals the files', in its last element alone."""
    torch.manual_seed(1)
    base = build("llama").from_pretrained(folder / "base")
    model = wrapped(base)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or name == CHANGED:
            parameter.data.view(-1)[-1] += 1
    return model


def save(folder, model):
    mw.save(folder / "saved", scatter(model, 0), None, base=folder / "base")


def save_on_ranks(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(base_files, "BLOCK_BYTES", 4096)
        save(folder, trained(folder))


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    scrambled(build("llama")).save_pretrained(tmp_path / "base", max_shard_size="20KB")
    return tmp_path


def test_only_what_differs_from_the_base_is_stored_and_any_mesh_loads_it(folder, monkeypatch):
    run_ranks(2, save_on_ranks, folder)
    monkeypatch.setattr(base_files, "BLOCK_BYTES", 4096)
    expected = trained(folder)
    stored = manifest.read_manifest(folder / "saved")["model"]
    own = {name for name, _ in expected.named_parameters() if stored[name]["tensor"]}
    assert own == {CHANGED, *(name for name in stored if "lora_" in name)}
    with torch.device("meta"):
        model = wrapped(build("llama", "meta"))
    mw.load(folder / "saved", model)
    assert_same(tensors_of(model), tensors_of(expected))


def test_a_base_that_has_moved_or_changed(folder):
    save(folder, trained(folder))
    expected, model = tensors_of(trained(folder)), wrapped(build("llama"))
    before = tensors_of(model)
    shutil.copytree((folder / "base").rename(folder / "moved"), folder / "changed")
    path = next((folder / "changed").glob("*.safetensors"))
    save_file({key: value + 1 for key, value in load_file(path).items()}, path, {"format": "pt"})
    with pytest.raises(mw.MeshwrightError, match="needs its base model.*no folder.*`base=`"):
        mw.load(folder / "saved", model)
    with pytest.raises(mw.MeshwrightError, match="changed are not those of the base model"):
        mw.load(folder / "saved", model, base=folder / "changed")
    assert_same(tensors_of(model), before)
    mw.load(folder / "saved", model, base=folder / "moved")
    assert_same(tensors_of(model), expected)


def test_only_a_peft_model_has_a_base(folder):
    with pytest.raises(mw.MeshwrightError, match="only a model that peft has wrapped"):
        save(folder, build("llama"))
