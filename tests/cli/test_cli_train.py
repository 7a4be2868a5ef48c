"""`meshwright train` from end to end, against a plain PyTorch loop."""

import contextlib
import io
import os
import signal
from unittest import mock

import peft
import psutil
import pytest
import torch
from cli_support import make_model, metrics, sample_lines
from forked import finished, forked, inherited
from transformers import AutoModelForCausalLM, AutoTokenizer, MixtralConfig

from meshwright.cli.data.tokens import Batches
from meshwright.cli.main import main
from meshwright.cli.run_folder import RunFolder
from ranks import run_ranks

RECIPE = ["--batch-size", 3, "--seq-len", 16, "--lr", 0.003]
LONG = 150
SAVE = ["--save-every", 100]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    make_model(root / "model")
    make_model(root / "dropout", dropout=0.2)
    (root / "data.txt").write_text("\n".join(sample_lines(300)), encoding="utf-8")
    return root


@pytest.fixture(scope="module")
def unbroken(files):
    """The losses of a run with dropout that nothing interrupted."""
    assert train_here(files, files / "unbroken", "--steps", LONG, model="dropout") == 0
    return metrics(files / "unbroken", "loss")


def line(files, out, *flags, model="model"):
    words = ["train", files / model, files / "data.txt", "--out", out, *RECIPE, *flags]
    return [str(word) for word in words]


def train_here(files, out, *flags, model="model"):
    with mock.patch.dict(os.environ):
        return main(line(files, out, *flags, model=model))


def batches_of(out):
    """The run must have a checkpoint, or its tokens are gone."""
    folder = RunFolder(out)
    record = folder.read_record()
    held_out = record.recipe.held_out_rows(record.tokens)
    return Batches(folder.tokens, record.tokens, 16, 3, held_out, seed=0)


def assert_matches_plain_pytorch(files, out, rates):
    model = AutoModelForCausalLM.from_pretrained(files / "model", dtype=torch.float32).train()
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer, batches, losses, norms = torch.optim.AdamW(groups), batches_of(out), [], []
    for step, rate in enumerate(rates, start=1):
        for group in optimizer.param_groups:
            group["lr"] = rate
        loss = model(**batches.training(step)).loss
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    assert metrics(out, "step") == list(range(1, len(rates) + 1))
    assert metrics(out, "loss") == pytest.approx(losses, abs=1e-4)
    assert metrics(out, "grad_norm") == pytest.approx(norms, rel=1e-3)
    assert min(metrics(out, "tokens_per_second")) > 0
    trained = AutoModelForCausalLM.from_pretrained(out)
    assert trained.dtype == torch.float32
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=2e-4, rtol=0)
    return model.eval()


def steps_logged(out):
    path = out / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def test_one_process_with_schedule_and_evaluation(files, tmp_path, capsys):
    flags = ["--steps", 5, "--warmup-steps", 2, "--decay", "linear", "--eval-every", 2]
    assert train_here(files, tmp_path, *flags, *SAVE) == 0
    bar = capsys.readouterr().err
    assert all(word in bar for word in ("step 5/5", "left", "loss", "tokens/s"))
    model = assert_matches_plain_pytorch(files, tmp_path, [0.0015, 0.003, 0.003, 0.002, 0.001])
    ids = torch.cat([batch["input_ids"] for batch in batches_of(tmp_path).held_out(32)])
    first, second, last = metrics(tmp_path, "eval_loss")
    assert first > second > last == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)
    tokenizers = [AutoTokenizer.from_pretrained(path) for path in (tmp_path, files / "model")]
    assert tokenizers[0].get_vocab() == tokenizers[1].get_vocab()

    before = (tmp_path / "metrics.jsonl").read_text()
    assert train_here(files, tmp_path) == 1
    assert train_here(files, tmp_path, "--resume") == 0
    assert train_here(files, tmp_path, "--resume", "--steps", 4) == 1
    assert (tmp_path / "metrics.jsonl").read_text() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--mesh pp=2 --microbatches 2 --no-shared-memory",
        "--mesh dp=2 --zero 3 --recompute model.layers.*",
        "--mesh dp=2 --compile",
    ],
)
def test_a_mesh_gives_the_numbers_of_one_device(files, tmp_path, flags):
    result = finished(*line(files, tmp_path, "--steps", 4, *SAVE, *flags.split()))
    assert result.returncode == 0, result.stderr
    assert_matches_plain_pytorch(files, tmp_path, [0.003] * 4)


def train_as_rank(words):
    with contextlib.redirect_stderr(io.StringIO()) as said, mock.patch.dict(os.environ):
        assert main(words) == 0, said.getvalue()
    return said.getvalue()


def test_ranks_of_another_launcher_give_the_numbers_of_one_device(files, tmp_path):
    flags = ["--steps", 4, "--mesh", "tp=2", "--sequence-parallel", *SAVE]
    run_ranks(2, train_as_rank, line(files, tmp_path, *flags))
    assert_matches_plain_pytorch(files, tmp_path, [0.003] * 4)


@pytest.mark.parametrize(
    "mesh", ["--mesh=tp=2", pytest.param("--devices=2", marks=pytest.mark.slow)]
)
def test_muon_with_warmup_stable_decay_gives_torchs_numbers(files, tmp_path, mesh):
    flags = ["--optimizer", "muon", "--decay", "wsd", "--decay-steps", 2, mesh, *SAVE]
    run_ranks(2, train_as_rank, line(files, tmp_path, *flags, "--steps", 1))
    assert train_here(files, tmp_path, "--resume", "--steps", 3, "--mesh", "dp=1", *SAVE) == 0
    model = AutoModelForCausalLM.from_pretrained(files / "model", dtype=torch.float32).train()
    hidden = [weight for name, weight in model.named_parameters() if "proj" in name]
    norms = {"params": [w for w in model.parameters() if w.ndim == 1], "weight_decay": 0.0}
    optimizers = [
        torch.optim.Muon(hidden, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([{"params": [model.lm_head.weight]}, norms]),
    ]
    for step, rate in enumerate([0.003, 0.003, 0.0015], start=1):
        model(**batches_of(tmp_path).training(step)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
    trained = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=2e-4, rtol=0)


def test_one_of_several_tasks_does_not_train(files, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    assert train_here(files, tmp_path / "out") == 1
    assert "one of several tasks" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_pipeline_gets_microbatches_unless_the_model_cannot_have_them(files, tmp_path):
    flags = ["--steps", 2, "--mesh", "pp=2", *SAVE]
    said, _ = run_ranks(2, train_as_rank, line(files, tmp_path / "a", *flags))
    assert "in 3 microbatches" in said
    assert_matches_plain_pytorch(files, tmp_path / "a", [0.003] * 2)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    config = MixtralConfig(vocab_size=301, output_router_logits=True, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(files / "balanced")
    AutoTokenizer.from_pretrained(files / "model").save_pretrained(files / "balanced")
    run_ranks(2, train_as_rank, line(files, tmp_path / "b", *flags, model="balanced"))
    expected = model(**batches_of(tmp_path / "b").training(1)).loss.item()
    assert metrics(tmp_path / "b", "loss")[0] == pytest.approx(expected, abs=1e-4)


def test_lora_starts_from_the_model_and_leaves_adapters(files, tmp_path):
    flags = ["--steps", 8, "--lora", 2, "--eval-fraction", 0.05, "--recompute", "model.layers.*"]
    assert train_here(files, tmp_path, *flags) == 0
    base = AutoModelForCausalLM.from_pretrained(files / "model", dtype=torch.float32)
    batches = batches_of(tmp_path)
    first = base(**batches.training(1)).loss.item()
    assert metrics(tmp_path, "loss")[0] == pytest.approx(first, abs=1e-4)
    ids = torch.cat([batch["input_ids"] for batch in batches.held_out(32)])
    before = base(ids, labels=ids).loss.item()
    after = peft.PeftModel.from_pretrained(base, tmp_path)(input_ids=ids, labels=ids).loss.item()
    assert metrics(tmp_path, "eval_loss") == pytest.approx([after], abs=1e-4)
    assert after < before - 1e-3


def test_lora_takes_its_alpha_and_targets(files, tmp_path):
    flags = ["--lora", 2, "--lora-alpha", 64, "--lora-targets", "v_proj,up_proj"]
    assert train_here(files, tmp_path, *flags, "--steps", 2, "--eval-fraction", 0.05) == 0
    base = AutoModelForCausalLM.from_pretrained(files / "model", dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, tmp_path)
    scales = {n.split(".")[-1]: m.scaling for n, m in model.named_modules() if hasattr(m, "lora_A")}
    assert scales == {"v_proj": {"default": 32}, "up_proj": {"default": 32}}
    ids = torch.cat([batch["input_ids"] for batch in batches_of(tmp_path).held_out(32)])
    after = model(input_ids=ids, labels=ids).loss.item()
    assert metrics(tmp_path, "eval_loss") == pytest.approx([after], abs=1e-4)


@pytest.mark.slow
def test_lora_trains_a_mixture_of_experts(files, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(vocab_size=301, num_local_experts=3, **sizes, **heads)
    AutoModelForCausalLM.from_config(config).save_pretrained(files / "experts")
    AutoTokenizer.from_pretrained(files / "model").save_pretrained(files / "experts")
    flags = ["--steps", 4, "--lora", 2, "--eval-fraction", 0.05]
    assert train_here(files, tmp_path, *flags, model="experts") == 0
    base = AutoModelForCausalLM.from_pretrained(files / "experts")
    ids = torch.cat([batch["input_ids"] for batch in batches_of(tmp_path).held_out(32)])
    before = base(ids, labels=ids).loss.item()
    after = peft.PeftModel.from_pretrained(base, tmp_path)(input_ids=ids, labels=ids).loss.item()
    assert metrics(tmp_path, "eval_loss") == pytest.approx([after], abs=1e-5)
    assert after < before - 1e-4


@pytest.mark.slow
def test_a_finished_run_with_a_checkpoint_can_go_further(files, tmp_path, unbroken):
    assert train_here(files, tmp_path, "--steps", 5, "--save-every", 2, model="dropout") == 0
    assert RunFolder(tmp_path).saved_steps() == [4, 5]
    assert main(["export", str(tmp_path), str(tmp_path / "newest")]) == 0
    for name in ("model.safetensors", "tokenizer.json"):
        assert (tmp_path / "newest" / name).read_bytes() == (tmp_path / name).read_bytes()
    assert train_here(files, tmp_path, "--steps", 8, "--resume", model="dropout") == 0
    assert metrics(tmp_path, "loss") == pytest.approx(unbroken[:8], abs=1e-5)


def test_divergence_is_an_error_and_saves_nothing_spoilt(files, tmp_path, capsys):
    assert train_here(files, tmp_path, "--steps", 20, "--lr", 1e30) == 1
    assert "training has diverged" in capsys.readouterr().err
    assert not list(tmp_path.glob("*.safetensors"))


def assert_stops_and_resumes(files, out, unbroken, process, number):
    process.send_signal(number)
    assert process.wait().returncode == 128 + number, process.stderr
    assert "Traceback" not in process.stderr
    stopped = RunFolder(out).saved_steps()[-1]
    assert stopped == metrics(out, "step")[-1] < LONG - 4
    assert train_here(files, out, "--resume", "--steps", stopped + 4, model="dropout") == 0
    assert metrics(out, "step") == list(range(1, stopped + 5))
    assert metrics(out, "loss") == pytest.approx(unbroken[: stopped + 4], abs=1e-3)


def test_ctrl_c_saves(files, tmp_path, unbroken):
    with forked(*line(files, tmp_path, "--steps", 10**6, model="dropout")) as process:
        process.until(lambda: steps_logged(tmp_path) >= 2)
        assert_stops_and_resumes(files, tmp_path, unbroken, process, signal.SIGINT)


@pytest.mark.slow
def test_a_killed_rank_restarts_from_the_last_save_and_sigterm_saves(files, tmp_path, unbroken):
    """In one run, since starting ranks is what takes time. Another mesh then resumes it."""
    flags = ["--steps", 10**6, "--mesh", "dp=2", "--save-every", 5, "--max-restarts", 1]
    with forked(*line(files, tmp_path, *flags, "--no-shared-memory", model="dropout")) as process:
        process.until(lambda: steps_logged(tmp_path) >= 7)
        launcher = psutil.Process(process.pid)
        launcher.children()[-1].kill()
        process.until(lambda: process.stderr.count(" to 1000000, ") == 2)
        before = steps_logged(tmp_path)
        process.until(lambda: steps_logged(tmp_path) > before)
        sockets = [c for each in (launcher, *launcher.children()) for c in each.net_connections()]
        assert_stops_and_resumes(files, tmp_path, unbroken, process, signal.SIGTERM)
    assert process.stderr.count("steps 1 to") == 1
    listening = {c.laddr for c in sockets if c.status == psutil.CONN_LISTEN}
    assert {address.ip for address in listening - inherited()} == {"127.0.0.1"}
