"""The cuts that `Plan(tensor="auto")` finds, and the communication that they cost."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional

import zoo
from compiling import arranged, collectives, compiled
from covering import all_slow, covering
from meshwright.ir.flops import flops
from meshwright.ir.graph import Role, Sink
from meshwright.ir.printer import op_label
from meshwright.layout.placement import REPLICATE


def cuts(name, ranks, padded=True, **changes):
    _, arrangement = arranged(
        zoo.build(name, **changes), zoo.batch(name, padded=padded), {"tp": ranks}
    )
    return {name: str(layout) for name, layout in arrangement.layouts.items()}


def heads(query, kv):
    return {
        "hidden_size": 36,
        "head_dim": 4,
        "num_attention_heads": query,
        "num_key_value_heads": kv,
    }


@pytest.mark.parametrize("padded", [True, False])
def test_nine_heads_are_cut_on_whole_kv_groups(padded):
    found = cuts("llama", 2, padded, **heads(9, 3))
    assert found["model.layers.0.self_attn.q_proj.weight"] == "tp:dim0=24+12"
    assert found["model.layers.0.self_attn.k_proj.weight"] == "tp:dim0=8+4"
    assert found["model.layers.0.self_attn.o_proj.weight"] == "tp:dim1=24+12"
    assert found["model.embed_tokens.weight"] == "tp:dim0=27+26"
    assert found["model.norm.weight"] == "replicated"


@pytest.mark.parametrize("padded", [True, False])
def test_few_kv_heads_are_replicated(padded):
    found = cuts("llama", 3, padded, **heads(12, 2))
    assert found["model.layers.1.self_attn.q_proj.weight"] == "tp:dim0=16+16+16"
    assert found["model.layers.1.self_attn.v_proj.weight"] == "replicated"


def test_fused_weights_are_cut_inside_each_part():
    gpt2 = cuts("gpt2", 3)
    assert gpt2["transformer.h.0.attn.c_attn.weight"] == "tp:dim1=(16+8+8)x3"
    assert gpt2["transformer.h.0.attn.c_attn.bias"] == "tp:dim0=(16+8+8)x3"
    assert cuts("phi3", 3)["model.layers.0.mlp.gate_up_proj.weight"] == "tp:dim0=(15+15+14)x2"
    assert cuts("phi3", 2)["model.layers.0.self_attn.qkv_proj.weight"] == "tp:dim0=16+16+8+8+8+8"


def test_position_bias_follows_the_heads():
    table = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    assert cuts("t5", 3)[table] == "tp:dim1=2+1+1"


class StackedAttention(nn.Module):
    """Q, K and V come out of a view as its outermost dim."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(12, 36), nn.Linear(12, 12)

    def forward(self, x):
        q, k, v = self.a(x).view(*x.shape[:2], 3, 3, 4).permute(2, 0, 3, 1, 4).unbind(0)
        return self.b(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def test_names_and_architectures_play_no_part():
    layouts = arranged(StackedAttention(), torch.randn(2, 5, 12), {"tp": 2})[1].layouts
    assert str(layouts["a.weight"]) == "tp:dim0=(8+4)x3"
    assert str(layouts["b.weight"]) == "tp:dim1=8+4"
    layer = nn.TransformerEncoderLayer(12, 3, 20, dropout=0.0)
    layouts = arranged(layer, torch.randn(5, 2, 12), {"tp": 2})[1].layouts
    assert str(layouts["self_attn.in_proj_weight"]) == "tp:dim0=(8+4)x3"
    assert str(layouts["linear2.weight"]) == "tp:dim1=10+10"


def activation_collectives(name, layers, padded, **changes):
    model = zoo.build(name, num_hidden_layers=layers, **changes)
    program = compiled(model, zoo.batch(name, padded=padded), {"tp": 2})
    gradients = set(program.sinks(Sink.GRADIENT).values())
    users = program.users()
    return Counter(
        (node.role, op_label(node))
        for node in collectives(program)
        if gradients.isdisjoint(users[node.made[0]][0].made)
    )


BLOCKS = [("llama", heads(9, 3)), ("llama", heads(4, 1)), ("gpt2", {})]
MORE_BLOCKS = [("llama", {}), ("bert", {}), ("gemma2", {})]


@pytest.mark.parametrize(
    ("name", "changes", "padded"),
    covering(BLOCKS, [True, False], slow=1) + all_slow(MORE_BLOCKS, [True, False]),
)
def test_a_block_costs_two_all_reduces_each_way(name, changes, padded):
    added = activation_collectives(name, 2, padded, **changes)
    added.subtract(activation_collectives(name, 1, padded, **changes))
    assert +added == {(Role.FORWARD, "all_reduce[tp]"): 2, (Role.BACKWARD, "all_reduce[tp]"): 2}


@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2", "neox", "t5"])
def test_the_logits_are_never_gathered(name):
    program = compiled(zoo.build(name, num_hidden_layers=1), zoo.batch(name), {"tp": 2})
    assert {op_label(node) for node in collectives(program)} == {"all_reduce[tp]"}
    wide = [v for node in program.nodes for v in node.made if zoo.VOCABULARY in v.shape]
    assert wide
    assert all(value.placed.on("tp") != REPLICATE for value in wide)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "vit"])
def test_every_large_product_is_divided_over_both_axes(name):
    program = compiled(zoo.build(name), zoo.batch(name), {"dp": 2, "tp": 2})
    products = [node for node in program.nodes if flops(node)]
    for axis, least in (("dp", 0.99), ("tp", 0.85)):
        divided = [node for node in products if node.made[0].placed.on(axis) != REPLICATE]
        assert sum(map(flops, divided)) >= least * sum(map(flops, products))
