"""`meshwright train`, checkpoints and the benchmark, from end to end on null GPUs."""

import contextlib
import io
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from gpu_jobs import library, run_logged

from cli.cli_support import make_model, sample_lines
from meshwright.cli.main import main


def command(words):
    library.nullgpu_read_zeros(1)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        assert main(words) == 0, said.getvalue()
    return said.getvalue()


def test_train_fills_a_pipeline_draws_natively_and_resumes_on_another_mesh(tmp_path):
    model, data = make_model(tmp_path / "model", dropout=0.1), tmp_path / "data.txt"
    data.write_text("\n".join(sample_lines(300)), encoding="utf-8")
    words = ["train", str(model), str(data), "--out", str(tmp_path / "out"), "--seq-len", "16"]
    words += ["--save-every", "2", "--resume", "--mesh"]
    first, _ = run_logged(2, command, [*words, "pp=2", "--steps", "2"])
    assert "in 8 microbatches" in first.result
    assert "--precision bf16" in first.result
    flags = ["dp=2", "--zero", "3", "--steps", "3", "--precision", "bf16"]
    second, _ = run_logged(2, command, [*words, *flags])
    assert "steps 3 to 3" in second.result
    assert "fp32" not in second.result
    assert second.log.attention
    assert not second.warnings


def race_on_gpus():
    sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
    import step_time

    step_time.world.local_device()
    workload = replace(step_time.WORKLOADS["small"].on_gpus(2), layers=2, length=32)
    results = {}
    for name in step_time.USUAL_ENTRIES:
        # Compiling takes minutes, and torch's pipeline sends its shapes through NCCL.
        if "compile" not in name and name != "torch-pp":
            library.nullgpu_read_zeros(name.startswith("mw"))
            results |= step_time.race(workload, [name], warm_up=1, rounds=1)[0]
    return step_time.table(results)


@pytest.mark.slow
def test_the_benchmark_runs_on_gpus():
    table = run_logged(2, race_on_gpus)[0].result
    assert all(peer in table for peer in ("DDP", "FSDP2", "torch TP", "V schedule"))
