"""A training script in which rank 1 fails: `failing_rank.py PHASE HOW FOLDER`, on three ranks.

With `--serve` it is the launcher of comm/scenarios.py, which never ends a rank itself.
"""

import gc
import os
import sys
import time

import torch
from torch import nn

import meshwright as mw
from comm.scenarios import boom, kill_self, serve

armed = set()


def fail_in(phase):
    if phase in armed and os.environ["RANK"] == "1":
        print(f"fault at {time.time()}", flush=True)
        (kill_self if "killed" in armed else boom)()


@torch.library.custom_op("failing::through", mutates_args=())
def through(x: torch.Tensor, phase: str) -> torch.Tensor:
    """An op, so that it runs inside the static program too."""
    fail_in(phase)
    return x.clone()


through.register_fake(lambda x, phase: torch.empty_like(x))
through.register_autograd(lambda ctx, grad: (through(grad, "backward"), None))


class Through(nn.Module):
    def forward(self, x):
        return through(x, "forward")


def train(phase, how, folder):
    print(f"process {os.getpid()}", flush=True)
    torch.set_num_threads(1)
    mw.register_rule(through, "... -> ...")
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), Through()) for _ in range(3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: fail_in("update"))
    static = how != "eager"
    mesh = mw.Mesh(pp=3) if static else mw.Mesh(dp=3)
    mw.parallelize(model, optimizer, mesh, mw.Plan(split="", zero=3, microbatches=1 + static))
    step = mw.TrainStep(model, optimizer, lambda model, x: model(x).sum(), static=static)
    # Opening a file in the checkpoint's folder is the one thing that every save must do.
    sys.addaudithook(
        lambda event, args: event == "open" and folder in str(args[0]) and fail_in("save")
    )
    for name in ("good", "bad"):
        step(torch.ones(5, 4))
        if name == "good" or phase == "save":
            mw.save(os.path.join(folder, os.environ["MASTER_PORT"], name), model, optimizer)
        armed.update((phase, how))
    step(torch.ones(5, 4))


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        for name in ("TrainStep", "parallelize", "save"):  # imported once, before the forks
            getattr(mw, name)
        torch.optim.SGD([torch.ones(1)])
        gc.freeze()  # or each fork would copy all that memory, just to exit
        sys.argv[1:] = serve()
    train(*sys.argv[1:])
