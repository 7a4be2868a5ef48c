"""Compile a model for any rank of any mesh, in this process and with no ranks."""

import torch

import meshwright as mw
from meshwright.capture.batches import default_loss, row_tensors
from meshwright.capture.capture import capture
from meshwright.capture.ir import Builtin, Source
from meshwright.capture.printer import op_label
from meshwright.compiler.driver import Setup, partition_step, program_for
from meshwright.layout.mesh import Grid
from meshwright.placement.arrange import arrange, recomputed_modules, sketch
from oracle import world_of

CPU = torch.device("cpu")


def arranged(model, batch, axes, plan=None, loss_fn=None):
    grid = Grid.of(mw.Mesh(**axes), world_of(axes))
    return grid, arrange(model, grid, plan or mw.Plan(), sketch(model, batch, loss_fn, CPU), batch)


def captured(model, batch, loss_fn=default_loss):
    return capture(model, loss_fn, batch, CPU, backward=True).graph


def compiled(model, batch, axes, plan=None, loss_fn=default_loss, pipeline_rank=0):
    plan = plan or mw.Plan()
    grid, arrangement = arranged(model, batch, axes, plan, loss_fn)
    layouts = {(Source.PARAMETER, name): layout for name, layout in arrangement.layouts.items()}
    setup = Setup(
        grid,
        arrangement.stages,
        layouts,
        row_tensors(batch),
        plan.microbatches,
        plan.zero,
        recomputed_modules(model, plan),
    )
    step = partition_step(captured(model, batch, loss_fn), setup)
    return program_for(step, pipeline_rank, ["measure_norm", "step_optimizer"])


def collectives(program, label=""):
    return [n for n in program.nodes if n.op is Builtin.START and op_label(n).startswith(label)]
