"""Hub models, served by a stand-in on this host whose main branch can move at any request."""

import hashlib
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import datasets
import pytest
import torch
import transformers
from cli_support import make_model, metrics, sample_lines, write_lines
from huggingface_hub import constants
from transformers import AutoModelForCausalLM

import meshwright as mw
from meshwright.cli.main import main

NAME, FIRST, SECOND = "some/model", "1" * 40, "2" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].strip("/").split("/")
        is_api = parts[0] == "api"
        parts = parts[2:] if is_api else parts[parts[0] == "datasets" :]
        revision = parts[3] if len(parts) > 3 else "main"
        commit = hub.branches.get(revision, revision)
        if revision == "main" and hub.moves:
            hub.branches["main"] = SECOND
        status, body, headers = 200, b"", {"X-Repo-Commit": commit}
        if "/".join(parts[:2]) != NAME:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif not (hub.root / commit).is_dir():
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif is_api:
            about = {"id": NAME, "sha": commit, "siblings": []}
            listed = [
                {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": commit}
                for path in (hub.root / commit).glob("*.jsonl")
            ]
            body = json.dumps(listed if "tree" in parts else about).encode()
        elif (path := hub.root.joinpath(commit, *parts[4:])).is_file():
            body = path.read_bytes()
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        else:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    root = tmp_path_factory.mktemp("commits")
    for commit in (FIRST, SECOND):
        model = AutoModelForCausalLM.from_pretrained(make_model(root / commit))
        (root / commit / "model.safetensors").unlink()
        for parameter in model.parameters():
            parameter.data = parameter.data * int(commit[0])
        model.save_pretrained(root / commit, max_shard_size="20KB")
    for split in ("train", "test"):
        write_lines(root / FIRST / f"{split}.jsonl", [{"text": f"the {split} split"}])
    (root / "data.txt").write_text("\n".join(sample_lines(99)), encoding="utf-8")
    return root


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, mock.patch.dict(os.environ):
        server.root, server.branches, server.moves = commits, {"main": FIRST, "v2": SECOND}, False
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        # These clients took the address when they were made.
        monkeypatch.setattr(sys.modules["huggingface_hub.hf_api"].api, "endpoint", url)
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def assert_loads(hub, commit, name=NAME, **options):
    expected, model = (AutoModelForCausalLM.from_pretrained(hub.root / commit) for _ in range(2))
    for parameter in model.parameters():
        parameter.data.zero_()
    mw.load(name, model, **options)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_all_files_come_from_one_commit(hub):
    hub.moves = True
    assert_loads(hub, FIRST)
    assert_loads(hub, SECOND)
    assert_loads(hub, FIRST, revision=FIRST)
    for revision in ("v9", "9" * 40):
        with pytest.raises(mw.MeshwrightError, match=f"has no revision {revision}"):
            assert_loads(hub, FIRST, revision=revision)
    with pytest.raises(mw.MeshwrightError, match="found no folder or hub model some/other"):
        assert_loads(hub, FIRST, "some/other")


def test_offline_the_cache_serves_or_is_said_to_lack_it(hub, tmp_path, monkeypatch):
    assert_loads(hub, SECOND, revision="v2")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads(hub, SECOND, revision="v2")
    for pattern in ("model-00002-*", "model*"):
        for path in tmp_path.glob(f"cache/*/snapshots/*/{pattern}"):
            path.unlink()
        with pytest.raises(mw.MeshwrightError, match="the cache lacks .* offline mode is on"):
            assert_loads(hub, SECOND, revision="v2")
    with pytest.raises(mw.MeshwrightError, match="the cache lacks .* offline mode is on"):
        assert_loads(hub, FIRST)


@pytest.mark.slow
def test_a_run_keeps_to_the_commit_that_it_started_from(hub, tmp_path):
    def train(model, out, flags):
        line = ["train", str(model), str(hub.root / "data.txt"), "--out", str(tmp_path / out)]
        return main([*line, *f"--mesh dp=1 --batch-size 2 --seq-len 8 --lora 2 {flags}".split()])

    hub.moves = True
    assert train(NAME, "moved", "--steps 1 --save-every 1") == 0
    assert train(NAME, "moved", "--steps 2 --resume --revision v2") == 1
    assert train(NAME, "moved", "--steps 2 --resume") == 0
    assert train(hub.root / FIRST, "first", "--steps 2") == 0
    assert metrics(tmp_path / "moved", "loss") == metrics(tmp_path / "first", "loss")
    assert json.loads((tmp_path / "moved/adapter_config.json").read_text())["revision"] == FIRST


def test_a_data_set_gives_the_files_of_one_split(hub, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", constants.ENDPOINT)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # It asks another host.
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    for data, status, text in [
        (NAME, 0, "train split"),
        (f"{NAME}:test", 0, "test split"),
        (f"{NAME}:dev", 1, "has no split dev; it has train, test"),
        (f"{NAME}/extra", 1, "'extra' not found"),
        ("some/other", 1, "no file or folder some/other"),
    ]:
        assert main(["train", str(hub.root / FIRST), data, "--show-sample"]) == status
        assert text in capsys.readouterr()[status]
