"""A loop of your own on a pipeline: Muon with AdamW, accumulation, and a metric.

meshwright run -n 2 examples/plain_loop.py runs/loop
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import meshwright as mw


def counting():
    """Rows that count upwards. Every rank draws the same ones."""
    return (torch.randint(50, (6, 1)) + torch.arange(12)) % 50


def loss_fn(model, tokens):
    output = model(tokens, labels=tokens)
    is_right = output.logits[:, :-1].argmax(-1) == tokens[:, 1:]
    return output.loss, {"accuracy": is_right.float().mean()}


torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes))
matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
others = [weight for weight in model.parameters() if all(weight is not m for m in matrices)]
optimizers = [torch.optim.Muon(matrices, lr=1e-3), torch.optim.AdamW(others, lr=2e-2)]

plan = mw.Plan(microbatches=2)
mw.parallelize(model, optimizers, mw.Mesh(pp=-1), plan, example=counting(), loss_fn=loss_fn)
step = mw.TrainStep(model, optimizers, clip_norm=1.0)
for number in range(8):
    loss = sum(step.backward(counting(), weight=1 / 2) for _ in range(2)) / 2
    step.update()
    print(f"step {number}: loss {loss:.3f}, accuracy {step.metrics['accuracy']:.0%}")
mw.save(sys.argv[1], model, optimizers)
