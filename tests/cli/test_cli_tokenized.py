"""Data that is already tokenized, and pretraining from a configuration."""

import json
import math
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from cli_support import make_model, metrics, write_lines
from transformers import AutoModelForCausalLM

from meshwright.cli.main import build_parser, main
from meshwright.cli.prepare import prepared
from meshwright.cli.run_folder import RunFolder
from meshwright.errors import MeshwrightError
from ranks import run_ranks

DOCUMENTS = [np.random.default_rng(n).integers(301, size=n).tolist() for n in (5, 9, 2, 13, 7)]
STREAM = [token for document in DOCUMENTS for token in document]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """`model` has no tokenizer, and `config` no weights either."""
    root = tmp_path_factory.mktemp("models")
    for path in make_model(root / "model").glob("tokenizer*"):
        path.unlink()
    shutil.copytree(root / "model", root / "config", ignore=shutil.ignore_patterns("*tensors"))
    return root


@pytest.fixture(autouse=True)
def in_a_copy(models, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(models, tmp_path / "copy"))
    with mock.patch.dict(os.environ):
        yield


def stored(data, flags=""):
    line = f"train model {data} --out out --seq-len 4 --batch-size 1 {flags}"
    with prepared(build_parser().parse_args(line.split())):
        return np.fromfile(RunFolder(Path("out")).tokens, "<u4").tolist()


def frame(name="input_ids", kind=list):
    return pd.DataFrame({name: list(map(kind, DOCUMENTS)), "source": "web"})


PADDED = [
    {"input_ids": [0, *ids, 0], "attention_mask": [0] + [1] * len(ids) + [0]} for ids in DOCUMENTS
]
WRITERS = {
    "a.jsonl": lambda path: write_lines(path, [{"input_ids": ids} for ids in DOCUMENTS]),
    "padded.json": lambda path: path.write_text(json.dumps(PADDED, indent=1)),
    "a.parquet": frame().to_parquet,
    "lists.csv": frame().to_csv,
    "arrays.csv": frame(kind=np.array).to_csv,
    "a.npy": lambda path: np.save(path, np.array(STREAM, ">u2")),
    "rows.npy": lambda path: np.save(path, np.asfortranarray(np.reshape(STREAM, (4, 9)))),
    "tokens.parquet": frame("tokens").to_parquet,
    "tokens.csv": frame("tokens").to_csv,
}


@pytest.mark.parametrize("name", WRITERS)
def test_ids_without_labels_are_joined_as_they_are(name):
    WRITERS[name](Path(name))
    assert stored(name, "--text-field tokens" if "tokens" in name else "") == STREAM


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 301]}, "line 2 has token 301, but the model's tokens are 0 to 300"),
        ({"input_ids": [1, -100]}, "has token -100"),
        ({"input_ids": [1, 2**70]}, "too large"),
        ({"input_ids": [[1, 2]]}, "input_ids must be a list of whole numbers"),
        ({"input_ids": [1.5]}, "must be a list of whole numbers"),
        ({"input_ids": "[1 2 ... 8 9]"}, "has lost its middle"),
        ({"input_ids": [1, 2], "labels": [2]}, "labels has 1 entries, and input_ids has 2"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, r"labels\[0\] is 2, .* not shifted"),
        ({"input_ids": [1, 2], "attention_mask": [1, 2]}, "only 0 and 1"),
        ({"input_ids": [1, 2], "seq_lengths": [1, 2]}, "does not add up"),
        ({"input_ids": [1, 2], "labels": [1, 2]}, "is tokens with labels, and the data before"),
        ({"text": "a"}, "is text, and the data before it is tokens without labels"),
    ],
)
def test_a_bad_record_of_ids_is_named(record, message):
    write_lines(Path("a.jsonl"), [{"input_ids": STREAM}, record])
    with pytest.raises(MeshwrightError, match=message):
        stored("a.jsonl")


def test_a_misspelt_field_is_named_once(capsys):
    write_lines(Path("a.jsonl"), [{"input_ids": ids, "label": ids} for ids in DOCUMENTS])
    stored("a.jsonl")
    assert capsys.readouterr().err.count("not used: 'label'") == 1


def test_arrays_that_are_not_of_ids_are_refused():
    np.save("objects.npy", np.array(DOCUMENTS, object))
    np.save("floats.npy", np.ones(9))
    np.array(STREAM, "u2").tofile("a.bin")
    for name, message in {
        "objects.npy": "cannot read objects.npy",
        "floats.npy": "not float64",
        "a.bin": "numpy.save",
    }.items():
        with pytest.raises(MeshwrightError, match=message):
            stored(name)


def test_samples_with_labels_have_the_loss_that_each_has_alone(capsys):
    labels = [[-100] * (len(ids) // 2) + ids[len(ids) // 2 :] for ids in DOCUMENTS]
    masks = [[int(label != -100) for label in each] for each in labels]
    a, b, c, d, e = DOCUMENTS
    records = [
        {"input_ids": [7, *a], "labels": [7, *labels[0]], "attention_mask": [0] + [1] * len(a)},
        {"input_ids": b + c, "completion_mask": masks[1] + masks[2], "seq_lengths": [9, 2]},
        {
            "input_ids": d + e,
            "labels": labels[3] + labels[4],
            "position_ids": [*range(13), *range(7)],
        },
    ]
    write_lines(Path("a.jsonl"), records)
    assert (
        main(["train", "model", "a.jsonl", "--out", "out", "--mesh", "dp=1", "--batch-size", "1"])
        == 0
    )
    model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    total = sum(
        model(torch.tensor([ids]), labels=torch.tensor([own])).loss.item() * sum(mask)
        for ids, own, mask in zip(DOCUMENTS, labels, masks)
    )
    assert metrics(Path("out"), "loss") == pytest.approx([total / sum(map(sum, masks))], abs=1e-5)
    assert main(["train", "model", "a.jsonl", "--show-sample"]) == 0
    assert f"{a[:2]}⟦{a[2:]}⟧" in capsys.readouterr().out


def pretrain(root, out, flags):
    line = f"train {root}/config/config.json {root}/a.npy --out {root}/{out} --from-scratch"
    with mock.patch.dict(os.environ):
        assert main(f"{line} --seq-len 4 --batch-size 3 --save-every 9 {flags}".split()) == 0


@pytest.mark.slow
def test_from_scratch_draws_the_weights_from_the_seed_on_any_mesh():
    np.save("a.npy", STREAM)
    pretrain(".", "one", "--mesh dp=1 --steps 2")
    pretrain(".", "other", "--mesh dp=1 --steps 1 --seed 1")
    run_ranks(2, pretrain, Path.cwd(), "two", "--mesh tp=2 --steps 1")
    pretrain(".", "two", "--mesh dp=1 --steps 2 --resume")
    losses = metrics(Path("one"), "loss")
    assert metrics(Path("two"), "loss") == pytest.approx(losses, abs=1e-5)
    assert losses[0] == pytest.approx(math.log(301), abs=0.2)
    one, other = (
        AutoModelForCausalLM.from_pretrained(out).lm_head.weight for out in ("one", "other")
    )
    assert one.std().item() == pytest.approx(0.02, rel=0.05)
    assert (one - other).std() > 0.02
