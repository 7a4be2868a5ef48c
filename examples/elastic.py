"""A script that goes on when hosts come and go: each start plans for the ranks at hand, and loads.

On every host:
meshwright run --nnodes 1:4 --max-restarts 3 --rdzv-endpoint host0:29400 THIS_FILE /shared/run
"""

import os
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import meshwright as mw


def batch_of(number):
    """It follows from the step's number, so a restart sees the same rows."""
    starts = torch.randint(50, (6, 1), generator=torch.Generator().manual_seed(number))
    tokens = (starts + torch.arange(12)) % 50
    return {"input_ids": tokens, "labels": tokens}


folder, is_first = Path(sys.argv[1]), os.environ.get("RANK", "0") == "0"
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))
optimizer = torch.optim.AdamW(model.parameters())

mesh, plan = mw.auto_plan(model, batch_of(0), mw.Cluster.calibrate(), optimizer=optimizer)
mw.parallelize(model, optimizer, mesh, plan, example=batch_of(0))
done = mw.load(folder, model, optimizer) if (folder / "manifest.json").exists() else 0
if is_first:
    print(f"from step {done + 1} on {mesh}")

step = mw.TrainStep(model, optimizer)
for number in range(done + 1, 101):
    loss = step(batch_of(number))
    if is_first:
        print(f"step {number}: loss {loss:.5f}")
    if number % 10 == 0:
        mw.save(folder, model, optimizer, extra=number)
