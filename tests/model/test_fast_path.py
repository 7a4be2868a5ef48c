"""In inference, `nn.TransformerEncoder` gives padded positions the values of one device."""

import copy

import pytest
import torch
from torch import nn
from torch.backends import mha

import meshwright as mw
from oracle import TOLERANCE, check_script, sgd, whole
from ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")
X = torch.randn(3, 4, 8, generator=torch.Generator().manual_seed(0))
AT_THE_END = torch.arange(4) >= torch.tensor([[4], [1], [3]])
WITH_A_GAP = torch.cat([AT_THE_END[:2], torch.tensor([[False, True, False, False]])])


def encoder(**options):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 5, dropout=0.0, batch_first=True)
    norm = nn.LayerNorm(8)
    nn.init.normal_(norm.bias)
    return nn.TransformerEncoder(layer, 2, norm, **options).eval()


def _compare(options, is_enabled, static):
    plain = encoder(**options)
    model, _ = mw.parallelize(copy.deepcopy(plain), None, mw.Mesh(dp=2))
    step = mw.TrainStep(model, None)
    mha.set_fastpath_enabled(is_enabled)
    try:
        for mask in (AT_THE_END, WITH_A_GAP):
            batch = {"src": X, "src_key_padding_mask": mask}
            torch.testing.assert_close(whole(model(**batch)), plain(**batch), **TOLERANCE)
            with torch.no_grad():
                actual = step.predict(batch) if static else model(**batch)
                torch.testing.assert_close(whole(actual), plain(**batch), **TOLERANCE)
    finally:
        mha.set_fastpath_enabled(True)


@pytest.mark.parametrize(
    ("options", "is_enabled", "static"),
    [
        ({}, True, True),
        ({}, True, False),
        ({}, False, False),
        ({"mask_check": False}, True, False),
        ({"enable_nested_tensor": False}, True, False),
    ],
    ids=str,
)
def test_padded_positions(options, is_enabled, static):
    run_ranks(2, _compare, options, is_enabled, static)


def _taught(setting):
    teacher = encoder().requires_grad_(False)
    model = nn.Linear(8, 8)

    def loss_fn(model, batch):
        return (model(batch[0]) - teacher(batch[0], src_key_padding_mask=batch[1])).square().mean()

    train = setting.prepare(model, sgd(model), None, loss_fn)
    return [train((X, AT_THE_END)) for _ in range(2)], teacher(X, src_key_padding_mask=AT_THE_END)


@pytest.mark.parametrize("mode", ["static", "eager"])
def test_an_encoder_outside_the_model(mode):
    check_script(_taught, {"dp": 2}, mode=mode)
