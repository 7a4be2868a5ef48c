"""Weights, inputs and results keep their strides, which decide whether `reshape` copies."""

from functools import partial

import pytest
import torch
from torch import nn

import meshwright as mw
import zoo
from covering import covering
from meshwright.tensor.strides import copy_with_gaps
from oracle import check_model, check_script, sgd, short_id, whole

pytestmark = pytest.mark.filterwarnings("ignore:graph break", "ignore:a part of the step runs")


class Aliasing(nn.Module):
    """Each write goes to a copy, and would reach the original if that were contiguous."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.plain = nn.Conv2d(2, 3, 2)
        self.weight = nn.Parameter(torch.randn(6, 5).t())

    def forward(self, images, nhwc, rows):
        hidden, other = self.convolution(images), self.plain(nhwc)
        total = hidden.flatten(1).relu_().mean() + other.flatten(1).relu_().mean()
        clamped = self.weight.detach().contiguous().clamp_(-0.1, 0.1)
        total = total + (rows.contiguous().div_(4) @ (self.weight - clamped).T).square().mean()
        total = total + hidden.permute(0, 2, 3, 1).view(-1, 3).abs().mean() + other.abs().mean()
        return total + (rows @ self.weight.T).square().mean(), hidden


def trains_with_aliases(setting, loss_fn):
    torch.manual_seed(0)
    model, images, data = Aliasing(), torch.randn(5, 2, 4, 4), torch.randn(5, 7)
    batch = images, images.contiguous(memory_format=torch.channels_last), data[:, :-1]
    train = setting.prepare(model, sgd(model), None, loss_fn)
    history = [train(batch) for _ in range(3)]
    hidden = setting.step.predict(batch)[1] if hasattr(setting, "step") else model(*batch)[1]
    strides = [each.stride() for each in (hidden, *model.parameters())]
    return history, data, whole(dict(model.state_dict())), strides


def whole_step(model, batch):
    return model(*batch)[0]


def hooks_after_a_break(model, batch):
    """The hook makes backward replay forward eagerly, on copies of the inputs."""
    total, hidden = model(*batch)
    total.item()
    hidden.register_hook(lambda grad: grad * 2)
    return total


@pytest.mark.parametrize(
    ("mode", "zero", "loss_fn"),
    [("static", 0, whole_step), ("loop", 3, whole_step), ("static", 1, hooks_after_a_break)],
)
def test_a_copy_on_one_device_is_a_copy(mode, zero, loss_fn):
    check_script(trains_with_aliases, {"dp": 2}, mw.Plan(zero=zero), mode, args=(loss_fn,))


def transposed_llama():
    model = zoo.build("llama", vocab_size=4_001)  # dp shards the update of so large a weight
    for weight in model.parameters():
        weight.data = weight.data.t().contiguous().t()
    return model


def fused_adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-2, fused=True)


@pytest.mark.parametrize(
    ("axes", "zero", "mode", "make_optimizer"),
    covering(
        [{"dp": 2}, {"dp": 3}],
        [0, 3],
        ["static", "loop"],
        [fused_adam, sgd],
        slow=1,
    ),
    ids=short_id,
)
def test_transposed_weights_train(axes, zero, mode, make_optimizer):
    batches = [zoo.batch("llama", seed) for seed in range(3)]
    check = partial(check_model, transposed_llama, batches, make_optimizer=make_optimizer)
    check(axes, mw.Plan(zero=zero), mode)


@pytest.mark.parametrize("seed", range(3))
def test_a_copy_with_gaps_is_reshaped_like_its_original(seed):
    generator = torch.Generator().manual_seed(seed)
    cuts = [slice(None), slice(1, None), slice(None, None, 2), slice(1)]
    for _ in range(100):
        chosen = torch.randint(4, (3,), generator=generator).tolist()
        tensor = torch.randn(3, 4, 6)[tuple(cuts[at] for at in chosen)]
        tensor = tensor.permute(torch.randperm(3, generator=generator).tolist())
        tensor = tensor.expand(-1, 2, -1) if tensor.shape[1] == 1 else tensor
        copy = copy_with_gaps(tensor)
        assert torch.equal(copy, tensor) and copy.is_contiguous() == tensor.is_contiguous()
        for dims in (0, 1), (1, 2), (0, 2):
            is_view = [each.flatten(*dims).data_ptr() == each.data_ptr() for each in (tensor, copy)]
            assert is_view[0] == is_view[1], (tensor.shape, tensor.stride(), copy.stride())
