"""Things that people do to and in their models, beyond calling layers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune, rnn

import meshwright as mw
from oracle import check_model, check_script, sgd, short_id

BATCHES = list(torch.randn(2, 5, 6, generator=torch.Generator().manual_seed(0)))
LAYOUTS = [({"dp": 2}, mw.Plan(zero=3)), ({"tp": 2}, mw.Plan()), ({"pp": 2}, mw.Plan())]
on_every_axis = pytest.mark.parametrize(("axes", "plan"), LAYOUTS, ids=short_id)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6))


def squared(model, x):
    return model(x).square().mean()


def with_sharded_buffers(setting):
    """A pruning mask and a running value, both made from a parallelized weight."""
    model = layers()

    def loss(model, x):
        last = model[2]
        last.anchor.mul_(0.5).add_(last.weight.detach())
        return squared(model, x) + (last.weight - last.anchor).square().sum()

    model[2].register_buffer("anchor", torch.zeros(6, 9))
    step = setting.prepare(model, sgd(model), BATCHES[0], loss)
    model[2].anchor = model[2].weight.detach() * 0.5
    prune.l1_unstructured(model[0], "weight", 0.5)
    return [step(x) for x in BATCHES], model[2].anchor


@on_every_axis
def test_a_static_step_reads_and_writes_sharded_buffers(axes, plan):
    check_script(with_sharded_buffers, axes, plan, "static")


def pruned_last():
    model = layers()
    prune.l1_unstructured(model[2], "weight", 0.5)
    return model


def test_a_pruned_last_layer_can_be_parallelized():
    check_model(pruned_last, BATCHES, {"dp": 2}, loss_fn=squared)


def test_a_plain_tensor_refuses_sharded_data_and_stays_usable():
    average = torch.ones(3)
    weight = mw.shard(torch.full((3,), 3.0), mw.Mesh(x=1, device="cpu"), [mw.Shard(0)])
    with pytest.raises(mw.MeshwrightError, match=r"tensor\.data\.copy_\(value\)"):
        average.data = (average.data + weight) / 2
    average.data.copy_((average.data + weight) / 2)
    assert average.tolist() == [2, 2, 2]


class Packs(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.recurrent = nn.Linear(1, 2), nn.LSTM(2, 3)

    def forward(self, x):
        lengths = (x > 0).sum(1).clamp(min=1)
        packed = rnn.pack_padded_sequence(self.first(x[..., None]), lengths, True, False)
        return rnn.pad_packed_sequence(self.recurrent(packed)[0])[0]


def test_packed_sequences_run_eagerly():
    check_model(Packs, BATCHES, {"dp": 2}, mode="loop", loss_fn=squared)


def packs_for_a_part(model, x):
    lengths = (x > 0).sum(1).clamp(min=1)
    packed = rnn.pack_padded_sequence(model.first(x[..., None]), lengths, True, False)
    return rnn.pad_packed_sequence(model.recurrent(packed)[0])[0].square().mean()


@pytest.mark.filterwarnings("ignore:graph break")
@pytest.mark.parametrize("mode", ["static", "eager"])
def test_a_packed_sequence_may_be_the_input_of_the_outermost_call(mode):
    check_model(Packs, BATCHES, {"dp": 2}, mode=mode, loss_fn=packs_for_a_part)


def gradient_penalty(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


@on_every_axis
def test_a_gradient_penalty(axes, plan):
    check_model(layers, BATCHES, axes, plan, loss_fn=gradient_penalty)


def preference(model, x):
    return -F.logsigmoid(30 * model(x)).mean()


@pytest.mark.parametrize("mode", ["static", "loop"])
def test_log_sigmoid_does_not_mix_rows(mode):
    plan = mw.Plan(microbatches=2)
    check_model(layers, BATCHES, {"dp": 2}, plan, mode, loss_fn=preference)


class OfDicts(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.ModuleDict({"mlp": layers()}) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = x + block["mlp"](x)
        return x


def test_blocks_that_are_dicts_can_be_split():
    assert max(check_model(OfDicts, BATCHES, {"pp": 2}, loss_fn=squared)) < 0.6
