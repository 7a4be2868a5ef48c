"""Hand-written tensor plans and sequence parallelism, in both modes."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn

import meshwright as mw
import oracle
import zoo
from covering import covering
from meshwright.comm import world
from meshwright.ir.printer import op_label
from oracle import check_model, check_zoo, short_id
from ranks import run_ranks

slow = pytest.mark.slow
both_modes = pytest.mark.parametrize("mode", ["simulated", "loop"])


def squared(model, batch):
    return model(batch).square().mean()


def _one_linear(size, style, features):
    def build():
        torch.manual_seed(0)
        return nn.Linear(*features)

    plain, x = build(), torch.randn(9, features[0], requires_grad=True)
    expected = plain(x)
    expected.square().mean().backward()

    def own(tensor):  # over 6 ranks: 3, 3, 3, 3, 3, 1; over 7, one rank gets nothing
        chunks = [*tensor.chunk(size, -1), *[tensor[:, :0]] * size]
        return chunks[world.rank()] if style == mw.Rowwise("local") else tensor

    model, plan = build(), mw.Plan(tensor={"": style})
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    mw.parallelize(model, optimizer, mw.Mesh(tp=size), plan)
    assert model.weight.local().numel() <= plain.weight.numel() // size + max(features)
    given = own(x).detach().requires_grad_()
    output = model(given)
    output.square().mean().backward()
    actual = oracle.whole([output, model.weight.grad, model.bias.grad, given.grad])
    torch.testing.assert_close(actual, [expected, plain.weight.grad, plain.bias.grad, own(x.grad)])
    loss = mw.TrainStep(model, optimizer, squared)(given.detach())
    torch.testing.assert_close(loss, expected.square().mean())
    stepped = {name: p - p.grad for name, p in plain.named_parameters()}
    torch.testing.assert_close(dict(mw.full_state_dict(model)), stepped)


@pytest.mark.parametrize("size", [1, 2, 3, 4, *(pytest.param(n, marks=slow) for n in (6, 7))])
def test_one_linear_layer_at_every_world_size(size):
    run_ranks(size, _one_linear, size, mw.Rowwise(input="local"), (16, 10))
    run_ranks(size, _one_linear, size, mw.Colwise(), (10, 12))


LLAMA = {
    "model.embed_tokens": mw.Rowwise(),
    "**.[qkv]_proj": mw.Colwise(),
    "**.o_proj": mw.Rowwise(),
    "**.gate_proj": mw.Colwise(),
    "**.up_proj": mw.Colwise(),
    "**.down_proj": mw.Rowwise(),
    "lm_head": mw.Colwise(),
}
GPT2 = {
    "**.c_attn": mw.Colwise(parts=3),
    "**.c_fc": mw.Colwise(),
    "**.c_proj": mw.Rowwise(),
    "**.wpe": mw.Colwise(),
    "**.ln_?": mw.SequenceParallel(),
    "transformer.h.0": mw.Constrain(inputs=mw.Shard(1), outputs=mw.Shard(2)),
}
PHI3 = {"**.qkv_proj": mw.Colwise(parts=[32, 16, 16]), "**.gate_up_proj": mw.Colwise(parts=2)}
PHI3 |= {"**.o_proj": mw.Rowwise(), "**.down_proj": mw.Rowwise()}
RESNET = {"**.layer.0.convolution": mw.Colwise(), "**.layer.1.convolution": mw.Rowwise()}


@both_modes
@pytest.mark.parametrize(
    ("name", "styles", "sequence"),
    [
        ("llama", LLAMA, True),
        pytest.param("gpt2", GPT2, False, marks=slow),
        pytest.param("llama", LLAMA, False, marks=slow),
        pytest.param("phi3", PHI3, False, marks=slow),
        pytest.param("resnet", RESNET, False, marks=slow),
    ],
)
def test_hand_written_plans(name, styles, sequence, mode):
    assert max(check_zoo(name, {"tp": 3}, mw.Plan(tensor=styles, sequence=sequence), mode)) < 0.7


def _without_example(static):
    model, batch = zoo.build("llama", num_hidden_layers=1), zoo.batch("llama")
    expected = oracle.plain_run(zoo.build("llama", num_hidden_layers=1), [batch])
    optimizer = oracle.sgd(model)
    mw.parallelize(model, optimizer, mw.Mesh(tp=3), mw.Plan(tensor=LLAMA))
    step = mw.TrainStep(model, optimizer, static=static, clip_norm=oracle.CLIP)
    history = [(step(batch).item(), step.grad_norm.item())]
    oracle.assert_same((history, mw.full_state_dict(model)), expected)


@pytest.mark.parametrize("static", [True, False])
def test_a_hand_written_plan_needs_no_example_though_its_cuts_split_heads(static):
    run_ranks(3, _without_example, static)


@dataclass
class Pair:
    note: str
    hidden: torch.Tensor
    nothing: None = None


class Nested(nn.Module):
    def forward(self, listed, scale, named=None):
        return {"count": 2, "pair": Pair("a", listed[1] * scale), "rest": (None, named["x"].tanh())}


class AroundNested(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.inner, self.convolution = nn.Linear(4, 5), Nested(), nn.Conv1d(7, 5, 2)

    def forward(self, x):
        hidden = self.first(x)
        out = self.inner([None, hidden], 2.0, named={"x": hidden + 1})
        assert (out["count"], out["pair"].note, out["rest"][0]) == (2, "a", None)
        if isinstance(hidden, mw.ShardedTensor):
            assert out["pair"].hidden.local().shape[1] < 7 and out["rest"][1].local().shape[2] < 5
        return self.convolution(out["pair"].hidden * out["rest"][1])


@both_modes
def test_constraints_reach_into_nested_values(mode):
    inputs = {"listed": mw.Shard(0), 2: mw.Shard(1)}
    styles = {"inner": mw.Constrain(inputs, {"pair": mw.Shard(1), "rest": mw.Shard(-1)})}
    plan = mw.Plan(tensor={**styles, "first": mw.Colwise(), "convolution": mw.Rowwise()})
    check_model(AroundNested, [torch.randn(3, 7, 4)] * 2, {"tp": 2}, plan, mode, loss_fn=squared)


def _refused(styles, message):
    model = zoo.build("llama", num_hidden_layers=1)
    with pytest.raises(mw.MeshwrightError, match=message):
        mw.parallelize(
            model, None, mw.Mesh(tp=2), mw.Plan(tensor=styles), example=zoo.batch("llama")
        )
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


@pytest.mark.parametrize(
    ("styles", "message"),
    [
        ({"q_proj": mw.Colwise()}, "matches no module; near names: 'model.layers.0.self_attn.q_"),
        ({"model.norm": mw.Colwise()}, "Colwise on model.norm cannot work"),
        (
            {"lm_head": mw.Colwise(), "**.embed_tokens": mw.Colwise()},
            "lm_head shard the same weight",
        ),
        ({"**.q_proj": mw.Colwise(parts=3)}, "layers.0.self_attn.q_proj cannot work: parts=3"),
        ({"**.embed_tokens": mw.Rowwise("local")}, "model.embed_tokens cannot work"),
        ({"model.norm": mw.SequenceParallel(3)}, "model.norm cannot work"),
        ({"model.layers": mw.Constrain(mw.Shard(0))}, "model.layers cannot work: it never runs"),
        ({"model.norm": mw.Constrain({"x": mw.Shard(0)})}, "model.norm names the input 'x'"),
        ({"model.norm": mw.Constrain(mw.Shard(5))}, "model.norm cannot work"),
        ({"model.norm": mw.Constrain(None, [mw.Shard(5)])}, "model.norm cannot work"),
        ({"model.norm": mw.Constrain(None, {"x": mw.Shard(0)})}, "model.norm.*'x'"),
        ({"model.norm": mw.Constrain(None, mw.Shard(1, (1, 2)))}, "model.norm cannot work"),
    ],
)
def test_a_plan_that_cannot_work_is_refused_before_the_model_changes(styles, message):
    run_ranks(2, _refused, styles, message)


@pytest.mark.parametrize(
    ("name", "axes", "mode"),
    [
        *covering(
            [("llama", {"tp": 2}), ("bert", {"dp": 2, "tp": 2})], ["loop", "simulated"], slow=1
        ),
        *(
            pytest.param(name, {"tp": 3}, mode, marks=slow)
            for name in ("t5", "vit", "gemma2", "lora")
            for mode in ("simulated", "loop")
        ),
    ],
    ids=short_id,
)
def test_sequence_parallelism_at_length_7(name, axes, mode):
    check_zoo(name, axes, mw.Plan(sequence=True), mode)


class Blocks(nn.Module):
    def __init__(self, sequence_first):
        super().__init__()
        torch.manual_seed(0)
        self.sequence_first = sequence_first
        self.norms = nn.ModuleList(nn.LayerNorm(6) for _ in range(3))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 25), nn.GELU(), nn.Linear(25, 6)) for _ in range(3)
        )

    def forward(self, x):
        x = x.transpose(0, 1) if self.sequence_first else x
        for norm, mlp in zip(self.norms, self.mlps):
            x = x + mlp(norm(x))
        return x


def _sequence_shards(sequence_first):
    model, x, seen = Blocks(sequence_first), torch.randn(5, 7, 6), []
    plan = mw.Plan(sequence=True)
    mw.parallelize(model, None, mw.Mesh(tp=2), plan, example=x, loss_fn=squared)
    model.norms[1].register_forward_pre_hook(lambda _, args: seen.append(args[0].local().shape))
    model(x)
    return tuple(seen[0])


@pytest.mark.slow
@pytest.mark.parametrize("sequence_first", [False, True])
def test_the_residual_stream_is_cut_along_the_sequence(sequence_first):
    shapes = [(4, 5, 6), (3, 5, 6)] if sequence_first else [(5, 4, 6), (5, 3, 6)]
    assert run_ranks(2, _sequence_shards, sequence_first) == shapes
    build, batches = partial(Blocks, sequence_first), [torch.randn(5, n, 6) for n in (7, 1, 5)]
    for mode in ("simulated", "loop"):
        check_model(build, batches, {"tp": 2}, mw.Plan(sequence=True), mode, loss_fn=squared)


def collectives_by_rank(sequence):
    model, plan = zoo.build("llama", num_hidden_layers=3), mw.Plan(sequence=sequence)
    _, step = oracle.simulated_run(model, [zoo.batch("llama")], {"tp": 2}, plan)
    return [_collectives(graph, rank) for rank, graph in enumerate(step.graphs)]


def _collectives(graph, rank):
    counts, norm_lengths = Counter(), set()
    for node in graph.nodes:
        if node.module.startswith("model.layers.1"):
            is_activation = any(value.numel >= 5 * 7 * 32 for value in node.operands)
            if op_label(node).endswith("[tp]") and is_activation:
                counts[node.role.value, op_label(node)[:-4]] += 1
            if node.name == "rsqrt":
                norm_lengths.add(node.made[0].placed.local_shape(rank)[1])
    return dict(counts), norm_lengths


def test_reduce_scatter_and_all_gather_replace_all_reduce():
    roles = ("forward", "backward")
    assert collectives_by_rank(False)[0] == ({(r, "all_reduce"): 2 for r in roles}, {7})
    pairs = {(role, move): 2 for role in roles for move in ("reduce_scatter", "all_gather")}
    assert collectives_by_rank(True) == [(pairs, {4}), (pairs, {3})]
