"""A constant triangular mask becomes causal attention, and no other mask does."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zoo
from compiling import captured, setup_for
from meshwright.compiler.rewrites.causal import find_causal_attention
from oracle import check_model, check_zoo


def lower(n):
    return torch.ones(n, n, dtype=torch.bool).tril()


def triangle(x):
    return lower(x.shape[1])


def window(x):
    return triangle(x).triu(-11)


def with_least_float(x):
    return torch.zeros(x.shape[1], x.shape[1]).masked_fill(~triangle(x), torch.finfo().min)


def with_bias(x):
    return with_least_float(x) + torch.arange(x.shape[1]) / 4


def from_the_data(x):
    return triangle(x) | (x[:, None, None, :, 0] > 1)


def one_head_sees_all(x):
    return torch.stack([triangle(x), torch.ones_like(triangle(x))])[None]


class Attends(nn.Module):
    def __init__(self, mask, scale=None):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.mask, self.scale = nn.Linear(6, 24), mask, scale

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=self.mask(x), scale=self.scale)


def loss(model, batch):
    return model(batch).sin().mean()


def batch(length):
    return torch.randn(3, length, 6, generator=torch.Generator().manual_seed(length))


def masked(graph):
    attention = [node for node in graph.nodes if "attention" in node.name]
    assert all(node.kwargs["attn_mask"] for node in attention)
    find_causal_attention(graph, setup_for(nn.Linear(1, 1), torch.ones(1)))
    return [node.kwargs["attn_mask"] is not None for node in attention]


@pytest.mark.parametrize(
    ("mask", "length", "stays"),
    [
        (triangle, 7, False),
        (with_least_float, 7, False),
        (window, 12, False),
        (window, 13, True),
        (with_bias, 7, True),
        (from_the_data, 7, True),
        (one_head_sees_all, 7, True),
    ],
)
def test_only_a_causal_mask_is_dropped(mask, length, stays):
    assert masked(captured(Attends(mask), batch(length), loss)) == [stays] * 2
    check_model(partial(Attends, mask), [batch(length)] * 2, {"dp": 2}, loss_fn=loss)


@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_a_scale_that_is_not_positive_keeps_its_mask(scale):
    check_model(partial(Attends, triangle, scale), [batch(7)], {"dp": 1}, loss_fn=loss)


def test_a_window_comes_back_when_the_sequence_outgrows_it():
    batches = [batch(length) for length in (4, 6, 5, 7, 8, 30, 13, 12)]
    check_model(partial(Attends, window), batches, {"dp": 2}, loss_fn=loss)


def test_a_library_model_keeps_only_its_sliding_masks():
    batches = [zoo.batch("qwen2", seed, padded=False) for seed in range(2)]
    sliding = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
    model = zoo.build("qwen2", use_cache=False, **sliding)
    assert masked(captured(model, batches[0])) == [False, True, True, False]
    check_zoo("qwen2", {"tp": 2}, batches=batches, use_cache=False, **sliding)
