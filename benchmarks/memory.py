"""Memory a rank under ZeRO-3, beside FSDP2's: python THIS_FILE

Each entry gets fresh processes, builds the model on the meta device, reads its own slices from
the same files and trains. "State" is the storage behind weights, gradients and optimizer state
at the update; its ideal is 16 bytes a parameter, shared equally. The peak is of resident memory
since the process began. "Growth" is resident memory at the end, less that after a fifth of the
steps: `--workload small --steps 500` shows a leak. Every figure is the worst rank's.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import safe_open
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers.utils.logging import disable_progress_bar

import meshwright as mw
from measuring import MIB, check_losses, markdown, mean_over_ranks, resident
from peers import own_rows_step, shard_fully
from workloads import WORKLOADS, adamw


def fsdp2(model, folder):
    shard_fully(model).to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    for name, parameter in model.named_parameters():
        local = parameter.detach().to_local()
        first = dist.get_rank() * -(-len(parameter) // dist.get_world_size())
        # Closing the file each time keeps its mapped pages out of the peak.
        with safe_open(folder / "model.safetensors", "pt") as file:
            local.copy_(file.get_slice(name)[first : first + len(local)])
    return own_rows_step(model, adamw(model.parameters()))


def zero3(model, folder):
    optimizer = adamw(model.parameters())
    mw.parallelize(model, optimizer, mw.Mesh(dp=-1, device="cpu"), mw.Plan(zero=3))
    mw.load(folder, model)
    return mw.TrainStep(model, optimizer)


ENTRIES = {"fsdp2": ("FSDP2", fsdp2), "mw-zero3": ("Meshwright ZeRO-3", zero3)}


@torch.no_grad()
def state_storages(optimizer):
    """Bytes by address, so that views of one buffer count it once, and whole."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    tensors = parameters + [p.grad for p in parameters if p.grad is not None]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    storages = {}
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            tensor = tensor.to_local()
        elif hasattr(tensor, "local"):
            tensor = tensor.local()
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return storages


def measure_rank(args):
    dist.init_process_group("gloo")
    workload, (name,) = WORKLOADS[args.workload], args.entries
    model = workload.meta_model()
    step = ENTRIES[name][1](model, args.rank_in)
    storages, losses, history = {}, [], []
    register_optimizer_step_post_hook(lambda done, *_: storages.update(state_storages(done)))
    for index in range(args.steps):
        storages.clear()
        losses.append(step(workload.batch(index)).item())
        history.append(resident())
    if not storages:
        sys.exit(f"{name} never called its optimizer's step, where the state is measured")
    result = {
        "state": sum(storages.values()),
        "peak": resident(peak=True),
        "growth": history[-1] - history[len(history) // 5],
        "losses": losses,
    }
    (args.rank_in / f"{name}-{dist.get_rank()}.json").write_text(json.dumps(result))
    dist.barrier()


def compare(args, folder):
    model = WORKLOADS[args.workload].model()
    parameters = model.num_parameters()
    disable_progress_bar()
    model.save_pretrained(folder, max_shard_size="100GB")
    del model
    ideal = 16 * parameters / args.ranks
    rows, losses = [], {}
    for name in args.entries:
        launcher = [sys.executable, "-m", "meshwright", "run", f"-n={args.ranks}", "--threads=1"]
        flags = [f"--workload={args.workload}", f"--steps={args.steps}", f"--entries={name}"]
        subprocess.run([*launcher, __file__, *flags, f"--rank-in={folder}"], check=True)
        ranks = [json.loads(path.read_text()) for path in folder.glob(f"{name}-*.json")]
        losses[name] = mean_over_ranks([rank["losses"] for rank in ranks])
        state, peak, growth = (max(r[key] for r in ranks) for key in ("state", "peak", "growth"))
        rows.append(
            {
                "entry": ENTRIES[name][0],
                "state MiB": f"{state / MIB:.0f}",
                "state / ideal": f"{state / ideal:.3f}",
                "peak resident MiB": f"{peak / MIB:.0f}",
                "growth MiB": f"{growth / MIB:.1f}",
            }
        )
    agreement = check_losses(losses)
    print(f"\n### {parameters / 1e6:.0f}M parameters on {args.ranks} ranks\n")
    print(f"{markdown(rows)}\n\n{agreement}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=("400m", "medium", "small"), default="400m")
    parser.add_argument("--entries", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    parser.add_argument("--ranks", type=int, choices=(2, 4), default=4)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rank-in", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_in:
        return measure_rank(args)
    with tempfile.TemporaryDirectory() as folder:
        return compare(args, Path(folder))


if __name__ == "__main__":
    main()
