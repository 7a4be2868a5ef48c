"""Kernels that take addresses, as Triton's do, get real memory or are refused by name."""

import ctypes

import pytest
import torch
from torch import nn

import meshwright as mw
from oracle import check_model
from ranks import run_ranks


def copy_by_address(x):
    x = x.contiguous()
    result = torch.empty_like(x)
    ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
    return result


class Raw(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return copy_by_address(x)

    @staticmethod
    def backward(ctx, grad):
        return copy_by_address(grad)


@torch.library.custom_op("raw_pointers::copy", mutates_args=())
def wrapped(x: torch.Tensor) -> torch.Tensor:
    return copy_by_address(x)


wrapped.register_fake(lambda x: x.new_empty(x.shape))
wrapped.register_autograd(lambda ctx, grad: wrapped(grad))
mw.register_rule(wrapped, "... -> ...")


class Model(nn.Module):
    def __init__(self, is_wrapped=False):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.is_wrapped = nn.Linear(3, 4), is_wrapped

    def forward(self, x):
        return (wrapped if self.is_wrapped else Raw.apply)(self.layer(x)).sin().mean()


def wrapped_model():
    return Model(is_wrapped=True)


def loss_fn(model, batch):
    return model(batch)


BATCHES = [torch.arange(15.0).view(5, 3) / 7] * 2


def test_a_whole_tensor_gives_its_own_memory():
    check_model(Model, BATCHES, {"dp": 1}, mode="eager", loss_fn=loss_fn)


def refusal(static):
    model, _ = mw.parallelize(Model(), None, mw.Mesh(dp=2))
    with pytest.raises(mw.MeshwrightError, match="torch.library.custom_op") as raised:
        mw.TrainStep(model, None, loss_fn, static=static).evaluate(BATCHES[0])
    return str(raised.value)


@pytest.mark.parametrize("mode", ["static", "eager"])
def test_a_shard_is_refused_by_name_and_the_advice_works(mode):
    for message in run_ranks(2, refusal, mode == "static"):
        assert "copy_by_address" in message
    check_model(wrapped_model, BATCHES, {"dp": 2}, mode=mode, loss_fn=loss_fn)
