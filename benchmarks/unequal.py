"""Planned shares against even ones, with one rank at half speed: meshwright run -n 2 THIS_FILE

Each rank gets a core, and a process that only spins shares the second one. The model is medium's,
with 6 rows. The plans take one step each in turn.
"""

import contextlib
import os
import statistics
import subprocess
import sys
from dataclasses import replace

import torch
import torch.distributed as dist

import meshwright as mw
from measuring import check_losses, markdown, timed_step
from meshwright.autoplan.search.choices import Choice
from meshwright.autoplan.search.predictor import Predictor
from workloads import WORKLOADS, adamw

WORKLOAD, WARM_UP, ROUNDS = replace(WORKLOADS["medium"], rows=6), 2, 7


@contextlib.contextmanager
def second_rank_slowed():
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[dist.get_rank()]])
    spinning = [sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: pass"]
    rivals = [subprocess.Popen(spinning) for _ in range(dist.get_rank())]
    try:
        yield
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()


def race(choice, planned):
    steps = {}
    for name, plan in {"even": mw.Plan(), "planned": planned}.items():
        model = WORKLOAD.model()
        optimizer = adamw(model.parameters())
        mw.parallelize(model, optimizer, choice.mesh, plan, example=WORKLOAD.batch(0))
        steps[name] = mw.TrainStep(model, optimizer)
    losses, seconds = {name: [] for name in steps}, torch.zeros(WARM_UP + ROUNDS, 2)
    for number in range(len(seconds)):
        for at, (name, step) in enumerate(steps.items()):
            seconds[number, at] = timed_step(step, WORKLOAD.batch(number), losses[name])
    check_losses(losses)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    even, shared = map(statistics.median, seconds[WARM_UP:].T.tolist())
    return {
        "mesh": str(choice.mesh),
        "shares": str(dict(planned.shares)),
        "even ms": f"{even * 1e3:.0f}",
        "planned ms": f"{shared * 1e3:.0f}",
        "speed-up": f"{even / shared:.2f}",
    }


def main():
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    with second_rank_slowed():
        predictor = Predictor(WORKLOAD.model(), WORKLOAD.batch(0), mw.Cluster.calibrate())
        rows = [race(choice, predictor.plan(choice)) for choice in (Choice(dp=2), Choice(tp=2))]
    if dist.get_rank() == 0:
        print(f"\n### one rank at half speed\n\n{markdown(rows)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
