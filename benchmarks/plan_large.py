"""Plans for large models on H100s, with no GPU: python THIS_FILE [search] [published]

`search` runs `meshwright plan` and measures the command. `published` predicts the plans of
torchtitan's benchmarks of December 2024 (docs/benchmarks/llama3_h100_202412_torchtitan.md there).
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

import meshwright as mw
from measuring import markdown
from meshwright.autoplan.search.choices import Choice
from meshwright.autoplan.search.predictor import Predictor
from meshwright.cli import pretrained

LENGTH, GIB = 8192, 2**30
# Size, devices, rows, their length, and the rank of any adapters.
SEARCHES = [
    ("8b", 8, 16),
    ("8b", 8, 1, 131_072),
    ("70b", 8, 16, LENGTH, 16),
    ("70b", 32, 64),
    ("405b", 1024, 256),
    ("qwen3-30b-a3b", 8, 16),
    ("deepseek-v3", 256, 512),
]
LAYERS = ("model.layers.*",)
SHARDED = {"tp": 8, "zero": 3, "sequence": True, "recompute": LAYERS}
# Size, rows, the nearest plan, and the tokens a second and GiB measured on each GPU. The 8B run
# recomputed single ops, which lies between the first two. The 405B run states no microbatch count.
PUBLISHED = [
    ("8b", 16, Choice(dp=8, zero=3), 5762, 82.4),
    ("8b", 16, Choice(dp=8, zero=3, recompute=LAYERS), 5762, 82.4),
    ("70b", 512, Choice(dp=32, **SHARDED), 829, 71.9),
    ("405b", 256, Choice(dp=8, pp=8, microbatches=8, **SHARDED), 100, 82.5),
    ("405b", 256, Choice(dp=8, pp=8, microbatches=8, schedule="interleaved", **SHARDED), 128, 72.7),
]


def config_path(size):
    name = f"llama-3.1-{size}" if size[0].isdigit() else size
    return Path(__file__).with_name("configs") / f"{name}.json"


def search(size, devices, rows, length=LENGTH, lora=0):
    flags = f"--devices {devices} --hardware h100 --batch-size {rows} --seq-len {length}".split()
    flags += ["--lora", str(lora)] if lora else []
    command = [sys.executable, "-m", "meshwright", "plan", config_path(size), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    print(output, file=sys.stderr)
    if status:
        sys.exit(f"planning {size} failed")
    chosen = next(line for line in output.splitlines() if line.endswith("  chosen"))
    mesh, plan, _, memory, *_ = re.split(r"  +", chosen)
    return {
        "model": size.upper() + (", LoRA" if lora else ""),
        "GPUs": f"{devices:,}",
        "batch": f"{rows} x {length:,}",
        "chosen plan": f"{mesh}: {plan}",
        "tokens/s a GPU": re.search(r"train ([\d,]+) tokens", output)[1],
        "memory": memory,
        "gap": re.search(r"is within (\S+) of", output)[1],
        "CPU": f"{usage.ru_utime + usage.ru_stime:.0f} s",
        "peak RSS": f"{usage.ru_maxrss * 1024 / 1e9:.2f} GB",
    }


def published(size, rows, choice, speed, memory):
    model = pretrained.build_empty_model(pretrained.load_config(config_path(size)))
    tokens = torch.empty(rows, LENGTH, dtype=torch.long, device="meta")
    batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    devices = choice.dp * choice.pp * choice.tp
    # Their H100s have 96 GB of HBM2e at 2.4 TB/s; the preset takes 80% of a peak.
    cluster = mw.Cluster.preset("h100", devices, memory=96 * 10**9, memory_bandwidth=0.8 * 2.4e12)
    optimizer = torch.optim.AdamW([torch.zeros(1)], fused=True)
    prediction = Predictor(model, batch, cluster, None, optimizer, "bf16").predict(choice)
    return {
        "model": size.upper(),
        "GPUs": str(devices),
        "plan": str(choice),
        "predicted tokens/s": f"{tokens.numel() / prediction.seconds / devices:,.0f}",
        "measured tokens/s": f"{speed:,}",
        "predicted GiB": f"{prediction.peak / GIB:.1f}",
        "measured GiB": str(memory),
    }


if __name__ == "__main__":
    tables = {"search": (search, SEARCHES), "published": (published, PUBLISHED)}
    for name in sys.argv[1:] or tables:
        function, cases = tables[name]
        print(markdown([function(*case) for case in cases]), end="\n\n", flush=True)
