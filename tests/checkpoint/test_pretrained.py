"""Loading and exporting transformers folders, with `from_pretrained` as the oracle."""

import importlib.metadata
import json
import tomllib
import warnings
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from checkpoint_support import (
    FAMILIES,
    SMALL,
    SWEEP,
    assert_same,
    build,
    load_quietly,
    scatter,
    scrambled,
    tensors_of,
)
from safetensors.torch import load_file, save_file

import meshwright as mw
import zoo
from meshwright.checkpoint.huggingface import conversion, export
from meshwright.cli.main import main
from ranks import run_ranks


def stored(family, folder, **changes):
    torch.manual_seed(0)
    model = scrambled(build(family, **changes)).to(torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="8KB" if family != "gpt2" else "1GB")
    return folder


def opened(family, folder):
    model, report = FAMILIES[family][0].from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def edit(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


def keys_in(folder):
    return {key for path in folder.glob("*.safetensors") for key in load_file(path)}


def load_and_export(family, folder):
    model = scatter(build(family, "meta"), seed=len(family))
    load_quietly(folder / "source", model)
    with mock.patch.object(export, "LARGEST_FILE_BYTES", 20_000):
        mw.export(folder / "exported", model)
    mw.save(folder / "saved", model, None)
    again = scatter(build(family, "meta"), seed=99)
    mw.load(folder / "saved", again)
    assert_same(tensors_of(again), tensors_of(model))
    return tensors_of(model)


@pytest.mark.parametrize("family", SWEEP)
def test_a_meta_model_loads_saves_and_exports(family, tmp_path):
    expected = tensors_of(opened(family, stored(family, tmp_path / "source")))
    for tensors in run_ranks(4, load_and_export, family, tmp_path):
        assert_same(tensors, expected)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "by-command")]) == 0
    for name in ("exported", "by-command"):
        assert_same(tensors_of(opened(family, tmp_path / name)), expected)
        assert keys_in(tmp_path / name) == keys_in(tmp_path / "source")
    assert FAMILIES[family][0].from_pretrained(tmp_path / "exported").dtype == torch.float32


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_plain_model_keeps_its_parameter_objects(device, tmp_path):
    model = build("llama", device)
    before = list(model.parameters())
    assert load_quietly(stored("llama", tmp_path), model) is None
    assert all(a is b and a.requires_grad for a, b in zip(before, model.parameters(), strict=True))
    assert_same(tensors_of(model), tensors_of(opened("llama", tmp_path)))


def test_conversions_that_need_whole_tensors(tmp_path):
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    table = lambda *_, **__: [
        loading.WeightConverter(
            "mlp.fused.weight",
            ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
            [loading.Chunk(dim=0)],
        ),
        loading.WeightConverter("o_proj.weight", "o_proj.weight", [loading.Transpose(0, 1)]),
    ]
    original, model = scrambled(build("llama")), scatter(build("llama", "meta"), 0)
    with mock.patch.object(conversion_mapping, "get_model_conversion_mapping", table):
        original.save_pretrained(tmp_path / "source")
        assert "model.layers.0.mlp.fused.weight" in keys_in(tmp_path / "source")
        load_quietly(tmp_path / "source", model)
        mw.export(tmp_path / "exported", model)
    assert_same(tensors_of(model), tensors_of(original))
    assert_same(*(load_file(tmp_path / n / "model.safetensors") for n in ("exported", "source")))


def test_the_base_models_prefix_may_be_missing_or_extra(tmp_path):
    expected = opened("gpt2", stored("gpt2", tmp_path))
    base = build("gpt2", "meta", transformers.AutoModel)
    load_quietly(tmp_path, base)
    assert_same(tensors_of(base), tensors_of(expected.transformer))
    edit(tmp_path, lambda found: {k.removeprefix("transformer."): v for k, v in found.items()})
    load_quietly(tmp_path, model := build("gpt2", "meta"))
    assert_same(tensors_of(model), tensors_of(expected))


def test_a_new_head_is_seeded_with_a_warning(tmp_path):
    expected = tensors_of(opened("bert", stored("bert", tmp_path)))
    model = scatter(build("bert", "meta", transformers.AutoModelForSequenceClassification), 0)
    with pytest.warns(UserWarning) as caught:
        mw.load(tmp_path, model)
    assert "classifier.weight" in str(caught[0].message)
    assert "cls.predictions" in str(caught[1].message)
    for name, tensor in tensors_of(model).items():
        if name in expected:
            assert_same(tensor, expected[name])
        else:
            assert 0.01 < tensor.std() < 0.03 if name.endswith("weight") else not tensor.any()


WEIGHT = "transformer.h.1.mlp.c_fc.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda found: {k: v for k, v in found.items() if k != WEIGHT}, f"lack {WEIGHT}"),
        (lambda found: {f"other.{k}": v for k, v in found.items()}, "they hold other."),
        (lambda found: found | {WEIGHT: torch.ones(3)}, f"{WEIGHT} has shape .3. in the files"),
        (lambda found: found | {WEIGHT: found[WEIGHT].to(torch.int8)}, "quantized"),
        (lambda found: found | {"lm_head.weight": torch.ones(37, 24)}, "tied in the model"),
    ],
)
def test_files_that_do_not_fit_change_nothing(change, message, tmp_path):
    edit(stored("gpt2", tmp_path), change)
    model = build("gpt2")
    before = tensors_of(model)
    with pytest.raises(mw.MeshwrightError, match=message):
        mw.load(tmp_path, model)
    assert_same(tensors_of(model), before)


def test_damaged_folders_are_named(tmp_path):
    def refused(path, message):
        with pytest.raises(mw.MeshwrightError, match=message):
            mw.load(path, build("llama", "meta"))

    refused(tmp_path / "nothing", "there is no folder")
    (tmp_path / "pytorch_model.bin").write_bytes(b"never opened")
    refused(tmp_path, "no weights in .safetensors files")
    first, second, *_ = sorted(stored("llama", tmp_path).glob("*.safetensors"))
    refused(first, "is a file")
    contents = first.read_bytes()
    first.write_bytes(contents[:-1])
    refused(tmp_path, f"{first.name} is truncated")
    first.write_bytes(contents)
    second.unlink()
    refused(tmp_path, f"{second.name} is missing")
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"lm_head.weight": "../model.safetensors"}})
    )
    refused(tmp_path, "points outside its folder")


def with_lora(family, device, **settings):
    with torch.device(device), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        settings = {"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
        return peft.get_peft_model(build(family, device), peft.LoraConfig(**settings))


def lora_round_trip(family, settings, folder):
    model = scatter(with_lora(family, "meta", **settings), 3)
    load_quietly(folder / "base", model)
    fresh = tensors_of(model)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1)
    mw.export(folder / "adapter", model)
    mw.save(folder / "saved", model, None)
    again = scatter(with_lora(family, "meta", **settings), 4)
    with pytest.raises(mw.MeshwrightError, match="load the base first"):
        mw.load(folder / "adapter", again)
    mw.load(folder / "base", again)
    mw.load(folder / "adapter", again)
    assert_same(tensors_of(again), tensors_of(model))
    return fresh, tensors_of(model)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"modules_to_save": ["model.norm"]}),
        pytest.param(
            "gpt2", {"target_modules": ["c_attn", "c_proj", "wpe"]}, marks=pytest.mark.slow
        ),
    ],
)
def test_lora_starts_as_the_base_and_exports_its_adapters(family, settings, tmp_path):
    stored(family, tmp_path / "base")
    fresh, trained = run_ranks(2, lora_round_trip, family, settings, tmp_path)[0]
    model = with_lora(family, "cpu", **settings).eval()
    model.load_state_dict({name: fresh[name] for name in model.state_dict()})
    tokens = torch.arange(SMALL["vocab_size"])[None, :9]
    assert_same(model(tokens).logits, opened(family, tmp_path / "base")(tokens).logits)
    assert all(tensor.std() > 0.01 for name, tensor in fresh.items() if ".lora_A." in name)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "by-command")]) == 0
    for name in ("adapter", "by-command"):
        assert not any("base_layer" in key for key in keys_in(tmp_path / name))
        base = opened(family, tmp_path / "base")
        assert_same(tensors_of(peft.PeftModel.from_pretrained(base, tmp_path / name)), trained)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"modules_to_save": ["embed_tokens"]},
        {"trainable_token_indices": [38]},
    ],
    ids=["frozen", "adapted", "trained", "some tokens"],
)
def test_resized_embeddings_are_exported_beside_lora(settings, tied, tmp_path):
    stored("llama", tmp_path / "base", tie_word_embeddings=tied)

    def resized(seed, size=40):
        model = opened("llama", tmp_path / "base")
        torch.manual_seed(seed)
        model.resize_token_embeddings(size, mean_resizing=False)
        return model

    def wrapped(base, **settings):
        settings = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False} | settings
        return peft.get_peft_model(base, peft.LoraConfig(**settings))

    model, tokens = wrapped(resized(1), **settings), torch.arange(30, 40)[None]
    mw.export(tmp_path / "adapter", model)
    mw.save(tmp_path / "saved", model, None)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "by-command")]) == 0
    for name in ("adapter", "by-command"):
        again = peft.PeftModel.from_pretrained(resized(2), tmp_path / name)
        assert_same(again(tokens).logits, model(tokens).logits)
    mw.load(tmp_path / "adapter", again := wrapped(resized(3), **settings))
    assert_same(again(tokens).logits, model(tokens).logits)
    mw.export(tmp_path / "same size", wrapped(resized(1, SMALL["vocab_size"])))
    assert all(".lora_" in key for key in keys_in(tmp_path / "same size"))


def test_the_generation_config_travels_with_the_weights(tmp_path):
    source = build("llama")
    source.generation_config.update(eos_token_id=[2, 7], do_sample=True, temperature=0.5)
    source.save_pretrained(tmp_path / "source")
    model = build("llama", "meta")
    model.generation_config.max_new_tokens = 9
    mw.load(tmp_path / "source", model)
    mw.save(tmp_path / "saved", model, None)
    mw.load(tmp_path / "saved", resumed := build("llama", "meta"))
    mw.export(tmp_path / "exported", resumed)
    found = opened("llama", tmp_path / "exported").generation_config
    assert (found.eos_token_id, found.temperature, found.max_new_tokens) == ([2, 7], 0.5, 9)

    (tmp_path / "source/generation_config.json").write_text("{")
    with pytest.raises(mw.MeshwrightError, match="generation_config.json is damaged"):
        mw.load(tmp_path / "source", model)
    (tmp_path / "source/generation_config.json").unlink()
    config = tmp_path / "source/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_beams": 3}))
    mw.load(tmp_path / "source", older := build("llama", "meta"))
    assert older.generation_config.num_beams == 3


def test_adapters_that_start_from_the_bases_values_are_refused(tmp_path):
    with pytest.raises(mw.MeshwrightError, match="may have taken values from the base"):
        mw.load(stored("llama", tmp_path), with_lora("llama", "meta", use_dora=True))


def test_an_export_replaces_an_earlier_one_in_other_files(tmp_path):
    for largest in (10**9, 9000, 15000, 10**9):
        model = scrambled(build("llama"))
        with mock.patch.object(export, "LARGEST_FILE_BYTES", largest):
            mw.export(tmp_path, model)
        assert_same(tensors_of(opened("llama", tmp_path)), tensors_of(model))
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["config.json", "generation_config.json", "model.safetensors"]


def export_onto_a_file(path):
    model = scatter(build("llama"), 0)
    with pytest.raises(mw.MeshwrightError, match="cannot export .*on rank 0"):
        mw.export(path, model)
    with pytest.raises(mw.MeshwrightError, match="embed_tokens.weight has no values"):
        mw.export(path, scatter(build("llama", "meta"), 0))


def test_a_failed_export_raises_on_every_rank(tmp_path):
    (tmp_path / "file").touch()
    run_ranks(2, export_onto_a_file, tmp_path / "file")


def test_an_old_transformers_is_refused(tmp_path, monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert conversion.TRANSFORMERS in project["optional-dependencies"]["hf"]
    (model := zoo.build("llama")).save_pretrained(tmp_path)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "5.0.0")
    conversion.require_recent_transformers.cache_clear()
    with pytest.raises(mw.MeshwrightError, match="pip install 'transformers>="):
        mw.load(tmp_path, model)
