"""Races SFTTrainer on ZeRO-3 against the stock class with FSDP2.

    meshwright run -n 2 --threads 1 benchmarks/sft_trainer.py

A trainer owns its loop, so the two take turns at whole runs. A step's time is from one step's end
to the next, on the slower rank, and an entry's time is the median.
"""

import argparse
import os
import statistics
import tempfile
import time
from itertools import pairwise

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl

import meshwright as mw
from measuring import check_losses, markdown
from peers import shard_fully
from workloads import WORKLOADS

WARM_UP = 3


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *args, **kwargs):
        self.ends.append(time.perf_counter())


def stock(model, **options):
    """accelerate sets FSDP up only on accelerators, so the model is sharded here."""
    shard_fully(model)._is_accelerate_prepared = True
    return trl.SFTTrainer(model, **options)


ENTRIES = {
    "SFTTrainer with FSDP2": stock,
    "mw.trainer(SFTTrainer), ZeRO-3": mw.trainer(trl.SFTTrainer, mw.Mesh(dp=-1), mw.Plan(zero=3)),
}


def run(build, workload, steps, checkpointing, folder):
    """The milliseconds of each warm step, and all losses."""
    rows = torch.cat([workload.batch(step)["input_ids"] for step in range(WARM_UP + steps)])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
    config = trl.SFTConfig(
        folder,
        per_device_train_batch_size=workload.rows // int(os.environ["WORLD_SIZE"]),
        num_train_epochs=1,
        learning_rate=3e-4,
        train_sampling_strategy="sequential",
        pad_to_multiple_of=None,
        gradient_checkpointing=checkpointing,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    trainer = build(
        workload.model(),
        args=config,
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows.tolist()}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>"
        ),
        callbacks=[clock := Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    seconds = torch.tensor([end - start for start, end in pairwise(clock.ends[WARM_UP - 1 :])])
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return (1000 * seconds).tolist(), losses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="medium")
    parser.add_argument("--turns", type=int, default=3, help="runs of each entry (default: 3)")
    parser.add_argument("--steps", type=int, default=8, help="timed steps a run (default: 8)")
    parser.add_argument("--checkpointing", action="store_true", help="as TRL does by default")
    args = parser.parse_args()
    datasets.disable_progress_bars()
    dist.init_process_group("gloo")
    times, losses = {name: [] for name in ENTRIES}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, build in [*ENTRIES.items()] * args.turns:
            workload = WORKLOADS[args.workload]
            steps, losses[name] = run(build, workload, args.steps, args.checkpointing, folder)
            times[name] += steps
    agreement = check_losses(losses)
    medians = {name: statistics.median(steps) for name, steps in times.items()}
    peer = next(iter(medians.values()))
    rows = [
        {"entry": name, "median ms": f"{own:.1f}", "FSDP2's time / this": f"{peer / own:.2f}"}
        for name, own in medians.items()
    ]
    if dist.get_rank() == 0:
        print(f"\n### {args.workload}, SFTTrainer\n\n{markdown(rows)}\n")
        print(f"Medians of {args.turns * args.steps} steps. {agreement}", flush=True)
    dist.all_reduce(torch.zeros(1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
