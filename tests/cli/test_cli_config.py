"""`--config`, the settings that a run writes, trackers, and what is on the screen meanwhile."""

import argparse
import importlib.machinery
import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from accelerate import PartialState
from cli_support import COMMAND, make_model, metrics, sample_lines
from forked import finished

from meshwright.cli import messages, train
from meshwright.cli.config import Flags
from meshwright.cli.main import build_parser, main

BASE = 'model = "model"\ndata = "data.txt"\nout = "out"\n'
SMALL = "batch-size = 2\nseq_len = 16\nlr = 3e-3\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def in_a_folder(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(model)
    Path("data.txt").write_text("\n".join(sample_lines(40)), encoding="utf-8")
    with mock.patch.dict(os.environ):
        yield


def run(text, flags=""):
    Path("run.toml").write_text(text)
    return main(["train", "--config", "run.toml", *flags.split()])


def train_flags():
    parser = argparse.ArgumentParser(exit_on_error=False)
    train.add_arguments(parser)
    return Flags(parser)


def filled_in(content, flags=""):
    Path("run.toml").write_bytes(content)
    argv = ["train", "--config", "run.toml", *flags.split()]
    args = build_parser().parse_args(argv)
    args.argv = argv
    train_flags().fill_in(args)
    return args


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_means_what_its_flags_do_also_for_the_ranks(encoding):
    text = BASE + SMALL + 'recompute = ["a.*", "b"]\nlora-targets = ["v", "q"]\ncompile = true\n'
    text += (
        'resume = false\nrevision = 1.10\nreport-to = ["wandb", "mlflow"]\n[mesh]\ntp = 2\ndp = -1'
    )
    flags = "model data.txt --out out --batch-size 2 --seq-len 16 --lr 0.003 --recompute a.* "
    flags += "--recompute b --lora-targets q,v --compile --revision 1.10 --mesh tp=2,dp=-1 "
    expected = build_parser().parse_args(["train", *flags.split(), "--report-to=wandb,mlflow"])
    args = filled_in(text.replace("\n", "\r\n").encode(encoding))
    for found in (args, build_parser().parse_args(args.argv)):
        assert train_flags().settings(found) == train_flags().settings(expected)
        assert (found.out, found.resume, list(found.mesh)) == (Path("out"), False, ["tp", "dp"])


def test_a_flag_wins_and_the_clash_is_named(capsys):
    text = BASE + SMALL + 'keep = 5\nrecompute = "a"'
    args = filled_in(text.encode(), "--lr 0.003 --keep 2 --recompute b")
    assert (args.lr, args.keep, args.recompute) == (0.003, 2, ["b"])
    first, second = sorted(capsys.readouterr().err.splitlines())
    assert "run.toml has keep = 5, but the command line wins with --keep 2" in first
    assert "--recompute b" in second


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("warmup-step = 2", "", "warmup-step is not a setting; did you mean warmup-steps?"),
        ("learning_rate = 1e-3", "", "learning_rate is not a setting; did you mean lr?"),
        ('config = "other.toml"', "", "config is not a setting"),
        ("[training]\nlr = 1", "", "remove the line [training]"),
        ("seq-len = 8\nseq_len = 8", "", "has both seq-len and seq_len"),
        ("steps = 1.5", "", "run.toml: steps: expected a whole number"),
        ("steps = true", "", "run.toml: steps: expected a value"),
        ('compile = "no"', "", "run.toml: compile: expected true or false"),
        ('optimizer = "sgd"', "", "run.toml: optimizer: invalid choice"),
        ("lr = 0,1", "", "run.toml is not TOML in UTF-8: Expected newline"),
        ("epochs = 2", "--steps 3", "give only one (run.toml sets epochs)"),
        ('mesh = "dp=1"', "--devices 1", "give only one (run.toml sets mesh)"),
    ],
)
def test_a_bad_file_gets_one_line(text, flags, message, capsys):
    assert run(BASE + text, flags) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-alpah 2", "--lora-alpah is not a flag; did you mean --lora-alpha?"),
        ("--num_train_epochs=2", "--num_train_epochs is not a flag; did you mean --epochs?"),
        ("--xyz", "unrecognized arguments: --xyz (see `meshwright train --help`)"),
    ],
)
def test_an_unknown_flag_gets_the_nearest_one(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(BASE, flags)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_runs_own_settings_repeat_it_and_resume_it():
    text = 'lora = 2\nlora-alpha = 3\nepochs = 0.2\neval-data = "data.txt"\nmesh = "dp=1"'
    assert run(BASE + SMALL + text) == 0
    written = tomllib.loads(Path("out/train.toml").read_text())
    expected = {"lr": 0.003, "lora-alpha": 3, "epochs": 0.2, "seed": 0, "precision": "fp32"}
    assert written | expected == written
    assert not written.keys() & {"model", "data", "eval-data", "steps", "out"}
    assert main(["train", "--config", "out/train.toml", "--out", "again"]) == 0
    for name in ("loss", "eval_loss"):
        assert metrics(Path("again"), name) == metrics(Path("out"), name) != []
    steps = len(metrics(Path("out"), "loss"))
    assert (
        main(["train", "--config", "out/train.toml", "--out", "out", "--resume", "--epochs", "0.4"])
        == 0
    )
    assert len(metrics(Path("out"), "loss")) >= 2 * steps
    assert tomllib.loads(Path("out/train.toml").read_text()) == written | {"epochs": 0.4}


@pytest.mark.slow
def test_ranks_get_the_files_settings_and_say_what_they_are_busy_with():
    Path("run.toml").write_text(BASE + SMALL + 'steps = 9\nmesh = "tp=2"')
    result = finished("train", "--config", "run.toml", "--steps", 2)
    assert result.returncode == 0, result.stderr
    assert metrics(Path("out"), "learning_rate") == [0.003] * 2
    assert result.stderr.count("the command line wins") == 1
    for activity in ("starting 2 ranks", "loading the weights", "compiling"):
        assert result.stdout.count(f"meshwright: {activity}") == 1


def test_the_first_line_comes_before_torch_is_imported():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "train", "model", "data.txt"]
    with subprocess.Popen(
        [*command, "--out", "out"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            lines = (line for line in process.stdout if "torch" in line.split(".")[0])
            assert next(lines) == "meshwright: importing torch\n"
        finally:
            process.kill()


def test_a_slow_part_keeps_saying_so(monkeypatch, capsys):
    monkeypatch.setattr(messages, "_SECONDS_BETWEEN_REMINDERS", 0.001)
    said, deadline = "", time.monotonic() + 60
    with messages.busy("waiting"):
        while said.count("still waiting") < 2:
            assert time.monotonic() < deadline
            said += capsys.readouterr().out
    assert said.startswith("meshwright: waiting\n")


@pytest.fixture
def services(monkeypatch):
    """Stand-ins for the two clients, under accelerate's real trackers."""
    wandb, mlflow = mock.MagicMock(), mock.MagicMock()
    wandb.init.return_value.id, mlflow.start_run.return_value.info.run_id = "w1", "m1"
    mlflow.utils.validation.MAX_PARAM_VAL_LENGTH = 500
    mlflow.utils.validation.MAX_PARAMS_TAGS_PER_BATCH = 100
    for name, module in {"wandb": wandb, "mlflow": mlflow}.items():
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        monkeypatch.setitem(sys.modules, name, module)
    with mock.patch.dict(PartialState._shared_state, clear=True):
        yield wandb, mlflow


def test_trackers_get_each_step_and_a_resume_goes_on_in_their_runs(services, capsys):
    wandb, mlflow = services
    text = BASE + SMALL + 'report-to = "wandb,mlflow"\nsave-every = 2\nmesh = "dp=1"'
    assert run(text, "--steps 2") == 0
    mlflow.log_metrics.side_effect = ConnectionError("the server is gone")
    assert run(text, "--steps 4 --resume") == 0
    expected = list(enumerate(metrics(Path("out"), "loss"), start=1))
    for log, count in [(wandb.init.return_value.log, 4), (mlflow.log_metrics, 3)]:
        assert [(c.kwargs["step"], c.args[0]["loss"]) for c in log.call_args_list] == expected[
            :count
        ]
    assert capsys.readouterr().err.count("mlflow failed") == 1
    assert [call.kwargs.get("id") for call in wandb.init.call_args_list] == [None, "w1"]
    assert [call.kwargs["run_id"] for call in mlflow.start_run.call_args_list] == [None, "m1"]
    ((settings,), _), *later = mlflow.log_params.call_args_list
    assert settings["lr"] == 0.003 and "data" not in settings and not later
    assert not Path("out/tensorboard").exists()


def test_a_tracker_that_cannot_start_stops_the_run(services, monkeypatch, capsys):
    services[0].init.side_effect = RuntimeError("no API key")
    assert run(BASE + SMALL, "--report-to wandb --mesh dp=1") == 1
    assert "--report-to wandb: no API key" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert run(BASE + SMALL, "--report-to wandb") == 1
    assert "pip install wandb" in capsys.readouterr().err
