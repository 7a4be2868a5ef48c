"""Resizing a program against padding to a few lengths, on one rank: python THIS_FILE

All entries train on the same rows and take turns. Times are the process's CPU time.
"""

import contextlib
import math
import random
import time
from unittest import mock

import torch

import meshwright as mw
from measuring import markdown
from meshwright.train.static.resizing import Resizing
from workloads import WORKLOADS, adamw

STEPS, ROWS, LONGEST = 200, 4, 256
ENTRIES = {
    "resized": (1, True),
    "a program for each length": (1, False),
    "padded to multiples of 16": (16, False),
    "padded to multiples of 64": (64, False),
}
"""What a batch's length is rounded up to, and whether programs may be resized."""


def batch(step, multiple):
    """Rows of log-normal length, as in instruction data, padded to the longest of them."""
    draw = random.Random(step)
    lengths = [min(LONGEST, round(draw.lognormvariate(math.log(64), 0.6))) for _ in range(ROWS)]
    width = -(-max(lengths) // multiple) * multiple
    generator = torch.Generator().manual_seed(step)
    ids = torch.randint(WORKLOADS["small"].vocabulary, (ROWS, LONGEST), generator=generator)
    ids, mask = ids[:, :width].contiguous(), torch.arange(width) < torch.tensor(lengths)[:, None]
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def train_step():
    model = WORKLOADS["small"].model()
    mw.parallelize(model, optimizer := adamw(model.parameters()), mw.Mesh(dp=1, device="cpu"))
    return mw.TrainStep(model, optimizer)


def main():
    torch.set_num_threads(1)
    train_step()(batch(0, 1))  # PyTorch imports much on its first capture
    steps = {name: train_step() for name in ENTRIES}
    seconds, losses = {name: [] for name in ENTRIES}, {}
    never_resizing = mock.patch.object(Resizing, "get", return_value=None)
    for index in range(STEPS):
        for name, (multiple, resizes) in ENTRIES.items():
            given = batch(index, multiple)
            with contextlib.nullcontext() if resizes else never_resizing:
                began = time.process_time()
                losses[name] = float(steps[name](given))
                seconds[name].append(time.process_time() - began)
    rows = [
        {
            "entry": name,
            "shapes": len({batch(index, multiple)["labels"].shape for index in range(STEPS)}),
            "all steps s": f"{sum(seconds[name]):.1f}",
            "last 100 steps s": f"{sum(seconds[name][-100:]):.1f}",
            "last loss": f"{losses[name]:.4f}",
        }
        for name, (multiple, _) in ENTRIES.items()
    ]
    print(markdown(rows))


if __name__ == "__main__":
    main()
