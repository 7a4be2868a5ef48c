"""The programs that the passes leave."""

import pytest
import torch
from torch import nn

import meshwright as mw
import zoo
from compiling import collectives, compiled
from meshwright.compiler.codegen.transfers import is_cheap
from meshwright.ir.graph import Builtin, Role
from meshwright.ir.printer import format_graph
from meshwright.layout.placement import REPLICATE
from oracle import assert_same, check_zoo, parallel_run, plain_run


def total(model, batch):
    return model(batch).sum()


def test_inserted_nodes_take_the_role_of_what_they_serve():
    program = compiled(zoo.build("llama"), zoo.batch("llama"), {"dp": 2, "tp": 2})
    in_place = [node for node in program.nodes if node.op is Builtin.RESHARD or not is_cheap(node)]
    roles = [list(Role).index(node.role) for node in in_place if not node.is_constant]
    assert roles == sorted(roles)
    assert set(roles) == {0, 1}
    assert {node.role for node in program.nodes if node.name == "amax"} == {Role.FORWARD}


def test_gradients_are_bucketed_and_reduced_during_backward():
    model = zoo.build("llama", hidden_size=128, intermediate_size=600)
    program = compiled(model, zoo.batch("llama"), {"dp": 2})
    reductions = [
        node for node in collectives(program, "all_reduce[dp]") if node.role is Role.BACKWARD
    ]
    assert sum(len(node.operands) for node in reductions) == len(list(model.parameters()))
    assert len(reductions) == 7  # six large weights alone, and all the others together
    start = program.nodes.index(reductions[0])
    wait = program.nodes.index(program.users()[reductions[0].made[0]][0])
    assert "mm" in [node.name for node in program.nodes[start:wait]]


@pytest.mark.parametrize(("zero", "gathers", "scatters"), [(1, 1, 1), (2, 1, 3), (3, 3, 3)])
def test_zero_levels_differ_in_how_often_weights_and_gradients_move(zero, gathers, scatters):
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    program = compiled(
        model, torch.randn(6, 4), {"dp": 2}, mw.Plan(zero=zero, microbatches=3), total
    )
    weight = next(value for (_, key), value in program.inputs.items() if key == "1.weight")
    assert (
        sum(node.operands.count(weight) for node in collectives(program, "all_gather")) == gathers
    )
    assert (
        sum(len(node.operands) for node in collectives(program, "reduce_scatter")) == 2 * scatters
    )


def test_masks_are_built_for_a_ranks_own_rows_only():
    program = compiled(zoo.build("llama"), zoo.batch("llama"), {"dp": 2})
    (spans,) = [node for node in program.nodes if node.name == "mask_spans"]
    by_row = [value for value in (*spans.operands, *spans.made) if value.shape[:1] == (5,)]
    assert len(by_row) > 1
    assert all(value.placed.on("dp") != REPLICATE for value in by_row)


def test_the_program_prints_op_role_module_layout_and_bytes():
    text = format_graph(compiled(zoo.build("llama"), zoo.batch("llama"), {"tp": 2}), 0, ["clip"])
    rows = [line.split() for line in text.splitlines()]
    assert rows[1][:5] == ["role", "stage", "module", "op", "layout"]
    reduction = next(row for row in rows if "all_reduce[tp]" in " ".join(row))
    assert (reduction[0], reduction[2], reduction[-1]) == ("forward", "model.embed_tokens", "4,480")
    assert "tp:partial-sum" in text
    assert rows[-1][::3] == ["optimize", "clip()"]


class Sharing(nn.Module):
    """Gradients that are one tensor, or views of the seed, must not be clipped twice."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = (nn.Parameter(torch.randn(4, 3)) for _ in range(3))

    def forward(self, x):
        y = x * (self.a + self.b)
        return (y + y.t().t() * 2).square().sum() + self.c.sum()


def test_memory_is_reused_only_when_nothing_else_needs_it():
    batches = [torch.full((4, 3), float(step + 1)) for step in range(2)]
    actual, _ = parallel_run(Sharing(), batches, {"dp": 1}, loss_fn=total)
    assert_same(actual, plain_run(Sharing(), batches, loss_fn=total))
    assert batches[0].eq(1).all()


def test_inductor_compiles_like_layers_once():
    def layers(count):
        torch.manual_seed(0)
        kinds = (lambda: nn.Linear(6, 6), nn.Tanh, nn.SiLU, nn.Softsign)
        return nn.Sequential(*[nn.Sequential(*[kind() for kind in kinds]) for _ in range(count)])

    def compiled_functions(count):
        batches = [torch.randn(5, 6) for _ in range(2)]
        actual, step = parallel_run(
            layers(count), batches, {"dp": 1}, mode="compile", loss_fn=total
        )
        assert_same(actual, plain_run(layers(count), batches, loss_fn=total))
        regions = [node for node in step.program.graph.nodes if node.op is Builtin.REGION]
        assert len(regions) == 2 * count
        assert all(inner.role is region.role for region in regions for inner in region.body)
        return {each.function for region in regions for each in region.kernel.variants.values()}

    assert compiled_functions(3) == compiled_functions(7)


class SumOfOneBranch(nn.Linear):
    def forward(self, x):
        branch = super().forward(x).tanh()
        return torch.zeros_like(branch) + branch


def residual_total(layers, x):
    for layer in layers:
        x = x + layer(x)
    return x.sin().mean()


def test_results_that_inductor_merges_are_not_overwritten():
    def layers():
        torch.manual_seed(0)
        return nn.ModuleList([SumOfOneBranch(6, 6), SumOfOneBranch(6, 6)])

    batches = [torch.randn(3, 7, 6)] * 2
    actual, _ = parallel_run(layers(), batches, {"dp": 1}, mode="compile", loss_fn=residual_total)
    assert_same(actual, plain_run(layers(), batches, loss_fn=residual_total))


def test_inductor_keeps_roundings_and_nans():
    def loss_fn(model, x):
        z = model(x).tanh()
        error, nans = (z - z.bfloat16().float()).abs().sum(), (z.log() * 0).isnan().sum()
        bins = (x.abs().clamp(max=0.5).exp().log().round(decimals=1) // 0.1).mean()
        return 100 * error + z.sum() * (nans + bins)

    def layer():
        torch.manual_seed(0)
        return nn.Linear(6, 6)

    batches = [torch.randn(5, 6, generator=torch.Generator().manual_seed(0))]
    actual, _ = parallel_run(layer(), batches, {"dp": 1}, mode="compile", loss_fn=loss_fn)
    assert_same(actual, plain_run(layer(), batches, loss_fn=loss_fn))


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    model, _ = mw.parallelize(nn.Linear(2, 2), None, mw.Mesh(dp=1, device="cpu"))
    with pytest.raises(mw.MeshwrightError, match="C\\+\\+ compiler, but 'no-such-compiler'"):
        mw.TrainStep(model, None, compile=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "plan"),
    [
        ({"tp": 2}, mw.Plan(sequence=True)),
        ({"dp": 2}, mw.Plan(zero=3)),
        ({"pp": 2}, mw.Plan(microbatches=2)),
    ],
    ids=["tp", "zero", "pp"],
)
def test_inductor_on_every_layout(axes, plan):
    assert max(check_zoo("llama", axes, plan, "compile")) < 0.6
