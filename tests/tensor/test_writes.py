"""Views, in-place ops, indexing and plain tensors mixed in: right, or refused."""

import pytest
import torch
from tensor_support import collectives, same, values

import meshwright as mw
from meshwright import Mesh, Partial, Replicate, Shard
from meshwright.comm import world
from ranks import run_ranks

MESH = Mesh(tp=3)
PLACEMENTS = [Shard(0), Shard(1), Shard(1, [0, 5, 1]), Replicate(), Partial()]
MASK, INDEX = values(4, 6, seed=1) > 0, torch.tensor([3, 0, 2])


def assign(index, value):
    return lambda t: t.__setitem__(index, value)


def stale_view(t):
    view = t.view(3, 8)[1:]
    t.add_(1)
    return view * 1


def two_views(t):
    first, second = t.view(8, 3), t.view(2, 12).T
    first[2:5].neg_()
    second.clamp_(min=-0.5)
    return first + 0


def conjugate(t):
    pairs = torch.complex(t, t * 2)
    view = pairs.conj()
    view.mul_(1j)
    pairs.add_(2j)
    return view @ pairs.T + view.imag.sum()


def diagonal_of_expanded(t):
    return t[:2].unsqueeze(0).expand(2, 2, 6).diagonal().mul_(2)


WRITES = [
    lambda t: t.view(-1).clamp_(min=0), lambda t: t.view(3, 8)[1].zero_(),
    lambda t: t.diagonal().mul_(2), lambda t: t[::2, 1::2].exp_(),
    lambda t: t.T[2].fill_(3), lambda t: t.split(4, 1)[1].abs_(),
    lambda t: t.unfold(1, 2, 3).neg_(), lambda t: t.detach().add_(1), lambda t: t.data.mul_(2),
    lambda t: t.t_(), lambda t: t.unsqueeze_(0).transpose_(0, 2).squeeze_().relu_(),
    lambda t: t[:2].copy_(t[2:]), lambda t: t.masked_fill_(MASK, 2), lambda t: t.cumsum_(0),
    assign(1, 2.0), assign((1, 2), 5.0), assign(MASK, 0.0), assign(INDEX, values(3, 6)),
    assign((..., INDEX), values(3)), assign(MASK, values(int(MASK.sum()))),
    lambda t: t.__setitem__(t > 0, 1.0), lambda t: t[MASK], lambda t: t[t > 0], lambda t: t[-1, 2],
    lambda t: t[None, INDEX, 1:], lambda t: t[[0, 1], [5, 2]], lambda t: values(6, 2)[t.argmax(1)],
    lambda t: torch.add(t, 1, out=t), lambda t: torch.mul(values(4, 6), 2, out=t),
    lambda t: torch.mm(t, t.T, out=t.new_empty(4, 4)), lambda t: torch.neg(t, out=values(4, 6)),
    lambda t: torch.max(t, 0, out=(t.new_empty(6), t.new_empty(6, dtype=torch.int64)))[1],
    lambda t: values(4, 6).add_(t), lambda t: values(5, 6)[1:].copy_(t),
    lambda t: t.view(torch.int64), stale_view, two_views, conjugate, diagonal_of_expanded,
]  # fmt: skip


def write(position, mode):
    for placement in PLACEMENTS * 2:  # an op that was met before takes a shorter path
        plain = values(4, 6)
        tensor = mw.shard(plain, MESH, [placement])
        with mode():
            actual, expected = WRITES[position](tensor), WRITES[position](plain)
        same(actual, expected)
        same(tensor, plain)


@pytest.mark.parametrize("position", range(len(WRITES)))
def test_writes_and_indexing_match_plain_torch(position):
    run_ranks(3, write, position, torch.enable_grad)
    run_ranks(3, write, position, torch.inference_mode)


def a_partial_view_is_clamped_as_a_whole():
    terms = values(3, 4, 6)
    given = mw.from_local(terms[world.rank()].clone(), MESH, [Partial()])
    made = mw.shard(terms, MESH, [Shard(0)]).sum(0)
    plain = terms.sum(0)
    for tensor in (given, made, plain):
        tensor.view(-1)[3:17].clamp_(min=0)
    same(given, plain)
    same(made, plain)


def plain_tensors_are_never_written_in_part():
    plain = values(4, 6)
    tensor = mw.shard(plain, MESH, [Shard(0)]).zero_()
    tensor.data = plain
    tensor.zero_()
    tensor.full().add_(1)
    same(plain, values(4, 6))
    torch._foreach_add_([tensor, plain], [plain, tensor + 1])
    same(plain, values(4, 6) + 1)


def foreach_ops_count_their_writes():
    tensor = mw.shard(values(4, 6), MESH, [Shard(0)]).requires_grad_()
    loss = tensor.square().sum()
    with torch.no_grad():
        torch._foreach_mul_([tensor], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def data_can_be_replaced():
    layer = torch.nn.Linear(6, 4, bias=False)
    weight = layer.weight = torch.nn.Parameter(mw.shard(torch.zeros(4, 6), MESH, [Shard(0)]))
    shape = weight.local().shape
    weight.data = mw.shard(values(4, 6).float(), MESH, [Shard(1)])
    layer(torch.ones(6)).sum().backward()
    layer.double()
    assert layer.weight.dtype == layer.weight.grad.dtype == torch.float64
    assert layer.weight.local().shape == shape
    same(layer.weight.detach(), values(4, 6).float().double())
    source = mw.shard(values(4, 6), MESH, [Shard(0)])
    weight.data = source
    source.zero_()
    same(weight.detach(), torch.zeros(4, 6).double())
    with pytest.raises(mw.MeshwrightError, match="shape"):
        weight.data = torch.zeros(5, 6)


def what_cannot_be_right_is_refused():
    tensor = mw.shard(values(4, 6), MESH, [Shard(0)])
    view = tensor.view(3, 8)
    tensor.add_(1)
    for attempt, message in [
        (view.local, "take the view again"),
        (lambda: tensor.resize_(5, 6), "resize_"),
        (lambda: tensor[1:].as_strided([2], [1]), "as_strided"),
        (lambda: torch.neg(tensor, out=tensor.new_empty(0)), "resize"),
        (lambda: tensor.set_(tensor * 2), "set_"),
        (tensor.to_sparse, "sparse"),
        (tensor.share_memory_, "address"),
        (lambda: torch.from_dlpack(tensor), "address"),
    ]:
        with pytest.raises(mw.MeshwrightError, match=message):
            attempt()
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.index_select(tensor, 0, torch.arange(4).flip(0), out=tensor)
    same(tensor, values(4, 6) + 1)


def views_that_follow_the_cut_stay_local():
    tensor = mw.shard(values(6, 4), MESH, [Shard(0)])
    with collectives() as calls:
        tensor.view(3, 2, 4).permute(2, 0, 1)[1:].mul_(2)
        tensor[4].zero_()
    assert not calls


@pytest.mark.parametrize(
    "case",
    [
        a_partial_view_is_clamped_as_a_whole,
        plain_tensors_are_never_written_in_part,
        foreach_ops_count_their_writes,
        data_can_be_replaced,
        what_cannot_be_right_is_refused,
        views_that_follow_the_cut_stay_local,
    ],
)
def test_on_three_ranks(case):
    run_ranks(3, case)
