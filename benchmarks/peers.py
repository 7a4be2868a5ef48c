"""PyTorch's own parallel stacks, DeepSpeed, and the floor.

Each function takes a workload and returns `step(global batch)`. That returns this rank's loss,
whose mean over the ranks that have one is the whole batch's, or None.
"""

from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaForCausalLM

from meshwright.comm import world
from workloads import adamw, microbatches


class UnsupportedError(Exception):
    """The stack cannot train this workload."""


def floor(workload):
    """One rank's share of the Linear layers' three matrix products, into ready buffers."""
    tokens = workload.rows * workload.length // dist.get_world_size()
    dtype = torch.bfloat16 if workload.device == "cuda" else torch.float32
    layers = (m for m in workload.model().modules() if isinstance(m, nn.Linear))
    weights = [layer.weight.detach().to(dtype) for layer in layers]
    buffers = {
        (outs, ins): [
            torch.randn(shape, dtype=dtype, device=workload.device)
            for shape in [(tokens, ins), (tokens, outs)] * 2 + [(outs, ins)]
        ]
        for outs, ins in {weight.shape for weight in weights}
    }

    def step(batch):
        for weight in weights:
            x, grad_y, grad_x, y, grad_weight = buffers[weight.shape]
            torch.mm(x, weight.T, out=y)
            torch.mm(grad_y, weight, out=grad_x)
            torch.mm(grad_y.T, x, out=grad_weight)

    return step


def _own_rows(batch):
    return {k: v.chunk(dist.get_world_size())[dist.get_rank()] for k, v in batch.items()}


def own_rows_step(model, optimizer, autocast=nullcontext, rows=_own_rows):
    """The usual data-parallel loop. Equal rows on all ranks make the mean of means exact."""

    def step(batch):
        with autocast():
            loss = model(**rows(batch)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def alone(workload):
    """Plain PyTorch on the first rank, with the whole batch. The others wait."""
    if dist.get_rank():
        return lambda batch: None
    model = workload.model()
    return own_rows_step(model, adamw(model.parameters()), workload.autocast, rows=dict)


def ddp(workload, compiled=False):
    """On one rank, plain PyTorch."""
    model = workload.model()
    if dist.get_world_size() > 1:
        model = DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True, forward_sync_buffers=False
        )
    optimizer = adamw(model.parameters())
    return own_rows_step(torch.compile(model) if compiled else model, optimizer, workload.autocast)


def shard_fully(model, device="cpu"):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    dtypes = (torch.bfloat16, torch.float32) if device == "cuda" else ()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(*dtypes))
    return model


def fsdp2(workload):
    model = shard_fully(workload.model(), workload.device)
    return own_rows_step(model, adamw(model.parameters()))


def deepspeed_zero(workload, stage):
    try:
        import deepspeed
    except ImportError:
        raise UnsupportedError("is not installed") from None

    if workload.device == "cuda":
        raise UnsupportedError("is set up only for CPUs")
    model = workload.model()
    config = {
        "train_batch_size": workload.rows,
        "zero_optimization": {"stage": stage},
        "gradient_clipping": 0.0,
        "steps_per_print": 1 << 30,
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=adamw(model.parameters()), config=config
    )

    def step(batch):
        loss = engine(**_own_rows(batch)).loss
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


def tensor_parallel(workload):
    """Megatron's plan, with the vocabulary sharded in the embedding, the head and the loss."""
    ranks = dist.get_world_size()
    if workload.kv_heads % ranks:
        raise UnsupportedError(f"cannot cut {workload.kv_heads} KV heads in {ranks}")
    model = workload.model()
    columns = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        **{f"model.layers.*.{name}_proj": ColwiseParallel() for name in columns},
        **{
            f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")
        },
        "lm_head": ColwiseParallel(use_local_output=False),
    }
    parallelize_module(model, init_device_mesh(workload.device, (ranks,)), plan)
    # A fused kernel cannot take sharded and plain tensors at once.
    optimizer = adamw(
        {"params": [p for p in model.parameters() if isinstance(p, DTensor) == sharded]}
        for sharded in (True, False)
    )

    def step(batch):
        with workload.autocast():
            logits = model(input_ids=batch["input_ids"]).logits
        with loss_parallel():
            loss = _next_token_loss(logits, batch["labels"])
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().to_local()

    return step


class _Stage(nn.Module):
    """Some layers of a Llama. The first stage also has the embedding, and the last the head."""

    def __init__(self, workload, layers, first, last):
        super().__init__()
        model, self.autocast = workload.model(), workload.autocast
        self.rotary = model.model.rotary_emb
        self.before = model.model.embed_tokens if first else nn.Identity()
        self.layers = model.model.layers[layers]
        self.after = nn.Sequential(model.model.norm, model.lm_head) if last else nn.Identity()

    def forward(self, x):
        with self.autocast():
            x = self.before(x)
            positions = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
            for layer in self.layers:
                x = layer(x, position_embeddings=positions)
            return self.after(x)


def pipeline(workload):
    """1F1B, cut where the stages' matrix products are closest to equal."""
    if workload.tied:
        raise UnsupportedError("would untie the embedding and the head")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    first, last = rank == 0, rank == ranks - 1
    with torch.device("meta"):
        outline = LlamaForCausalLM(workload.config())
    layer = sum(p.numel() for p in outline.model.layers[0].parameters())
    share = (workload.layers + outline.lm_head.weight.numel() / layer) / ranks
    part = _Stage(workload, slice(round(rank * share), round((rank + 1) * share)), first, last)
    stage = PipelineStage(part, rank, ranks, world.local_device(workload.device))
    schedule = Schedule1F1B(stage, microbatches(ranks), loss_fn=_next_token_loss)
    optimizer = adamw(part.parameters())

    def step(batch):
        losses = []
        targets = {"target": batch["labels"], "losses": losses} if last else {}
        schedule.step(*[batch["input_ids"]] * first, **targets, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).detach().mean() if losses else None

    return step


def _next_token_loss(logits, labels):
    following = F.pad(labels[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(logits.flatten(0, 1).float(), following.flatten())
