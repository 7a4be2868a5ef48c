"""Sets the planner's predictions beside real steps: meshwright run -n 2 --threads 1 THIS_FILE

The ranks calibrate on the planner's own small networks, which are none of the models here. Each
model then runs under a fixed list of plans and under the one that `auto_plan` chooses. The plans
take one step each in turn, so that all meet the same noise; a step's time is its slower rank's,
and a plan's time is the median. Memory is the peak of live tensors on the fuller rank in a warm
step, from PyTorch's profiler. Last, the planner gets 60% of the memory that plain dp needed.
"""

import argparse
import gc
import statistics
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

import meshwright as mw
from measuring import MIB, check_losses, markdown, timed_step
from meshwright.autoplan.auto import find_plan
from meshwright.autoplan.search.choices import Choice
from workloads import Workload, adamw

MODELS = {
    "wide": Workload(hidden=1024, layers=2, vocabulary=1024, rows=4, length=64),
    "deep": Workload(hidden=128, layers=16, vocabulary=1024, rows=8, length=96),
    "large-vocabulary": Workload(hidden=128, layers=2, vocabulary=32000, rows=8, length=64),
    "tiny-batch": Workload(hidden=512, layers=4, vocabulary=4096, rows=2, length=16),
}
# To develop the cost model on, so that it is not fitted to the models that are reported.
PRACTICE = {
    "practice-a": Workload(hidden=320, layers=5, vocabulary=6000, rows=6, length=80),
    "practice-b": Workload(hidden=768, layers=3, vocabulary=2500, rows=3, length=24, tied=True),
    "practice-c": Workload(hidden=64, layers=7, vocabulary=20000, rows=10, length=72),
}
CHOICES = [
    Choice(dp=2),
    Choice(dp=2, zero=1),
    Choice(dp=2, zero=3, microbatches=2, recompute=("model.layers.*",)),
    Choice(tp=2),
    Choice(tp=2, sequence=True),
    Choice(pp=2, microbatches=2),
    Choice(pp=2, microbatches=4, schedule="zero-bubble"),
]
LIMIT = 0.6


class Run:
    def __init__(self, workload, choice, plan):
        self.workload, self.model, self.losses, self.seconds = workload, workload.model(), [], []
        self.optimizer = adamw(self.model.parameters())
        mw.parallelize(self.model, self.optimizer, choice.mesh, plan, example=workload.batch(0))
        self.step = mw.TrainStep(self.model, self.optimizer, clip_norm=1.0)
        self.take_step()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            self.take_step()
        events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
        changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
        self.memory = worst(self.resident() + changes.cumsum(0).max().item())

    def resident(self):
        states = [value for state in self.optimizer.state.values() for value in state.values()]
        tensors = [*self.model.parameters(), *self.model.buffers(), *states]
        with torch.no_grad():
            shards = [t.local() if isinstance(t, mw.ShardedTensor) else t for t in tensors]
        return sum({t.data_ptr(): t.untyped_storage().nbytes() for t in shards}.values())

    def take_step(self):
        return worst(timed_step(self.step, self.workload.batch(len(self.losses)), self.losses))


def worst(value):
    figure = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(figure, dist.ReduceOp.MAX)
    return figure.item()


def plan_for(workload, cluster):
    model = workload.meta_model()
    return find_plan(model, workload.batch(0), cluster, optimizer=adamw([torch.zeros(1)]))


def compare(name, workload, cluster, rounds):
    """Returns the relative errors in time and in memory."""
    planned = plan_for(workload, cluster)
    predictor, choices = planned.predictor, list(dict.fromkeys([*CHOICES, planned.choice]))
    predictions = {choice: predictor.predict(choice) for choice in choices}
    runs = {choice: Run(workload, choice, predictor.plan(choice)) for choice in choices}
    gc.collect()
    gc.freeze()  # A full collection would be charged to one of the plans.
    for _ in range(rounds):
        for run in runs.values():
            run.seconds.append(run.take_step())
    gc.unfreeze()
    check_losses({str(choice): run.losses for choice, run in runs.items()})
    measured = {choice: statistics.median(run.seconds) for choice, run in runs.items()}
    errors = {
        choice: (own.seconds / measured[choice] - 1, own.peak / runs[choice].memory - 1)
        for choice, own in predictions.items()
    }
    rows = [
        {
            "plan": str(choice) + " (chosen)" * (choice == planned.choice),
            "predicted ms": f"{predictions[choice].seconds * 1e3:.0f}",
            "measured ms": f"{measured[choice] * 1e3:.0f}",
            "time error": f"{errors[choice][0]:+.1%}",
            "predicted MiB": f"{predictions[choice].peak / MIB:.1f}",
            "measured MiB": f"{runs[choice].memory / MIB:.1f}",
            "memory error": f"{errors[choice][1]:+.1%}",
        }
        for choice in choices
    ]
    say(f"\n### {name}\n\n{markdown(rows)}\n\n{summary(errors.values())}")
    behind = measured[planned.choice] / min(measured.values()) - 1
    say(f"The chosen plan is {behind:.1%} slower than the fastest measured.")
    return list(errors.values()), runs[CHOICES[0]].memory


def squeeze(workload, cluster, limit):
    try:
        planned = plan_for(workload, replace(cluster, memory=limit))
    except mw.MeshwrightError as error:
        return say(f"Under {limit / MIB:.1f} MiB: {error}.")
    used = Run(workload, planned.choice, planned.plan).memory
    verdict = "inside" if used <= limit else "OVER"
    say(f"Under {limit / MIB:.1f} MiB, {planned.choice} took {used / MIB:.1f} MiB: {verdict}.")


def summary(errors):
    times, memories = ([abs(error) for error in column] for column in zip(*errors, strict=True))
    return (
        f"Median error of {len(times)} plans: time {statistics.median(times):.1%} (worst "
        f"{max(times):.1%}), memory {statistics.median(memories):.1%} (worst {max(memories):.1%})."
    )


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS | PRACTICE, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5, help="timed steps a plan (default: 5)")
    parser.add_argument("--preset", action="store_true", help="use the cpu preset, uncalibrated")
    parser.add_argument("--no-limit", action="store_true", help="skip the memory limit")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    if dist.get_world_size() != 2:
        parser.error("the plans here are for 2 ranks")
    cluster = mw.Cluster.preset("cpu", 2) if args.preset else mw.Cluster.calibrate()
    say(" ".join(cluster.to_json().split()))
    errors = []
    for name in args.models:
        workload = (MODELS | PRACTICE)[name]
        found, plain = compare(name, workload, cluster, args.rounds)
        errors += found
        if not args.no_limit:
            squeeze(workload, cluster, int(LIMIT * plain))
    say(f"\n{summary(errors)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
