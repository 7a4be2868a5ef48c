"""Making, moving and reading sharded tensors, and the ops that are easy to get wrong."""

import copy
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tensor_support import collectives, same, values

import meshwright as mw
from meshwright import Mesh, Partial, Replicate, Shard
from meshwright.comm import world
from meshwright.tensor import sharded
from ranks import run_ranks

LINE, SQUARE = Mesh(tp=4), Mesh(dp=2, tp=2)


def rows(tensor):
    return mw.shard(tensor, LINE, [Shard(0)])


def partial(*shape):
    terms = values(4, *shape)
    return mw.from_local(terms[world.rank()].clone(), LINE, [Partial()]), terms.sum(0)


def reductions_over_few_rows():
    for count in (1, 3, 5):
        for fold in (torch.mean, torch.var, torch.max, torch.argmax, torch.logsumexp):
            plain = values(count, 6)
            results = [fold(t, 0) for t in (rows(plain), plain)]
            for actual, expected in zip(*[r if isinstance(r, tuple) else [r] for r in results]):
                same(actual, expected)
            if fold is not torch.logsumexp:
                same(fold(rows(plain)), fold(plain))


def a_nan_on_any_rank_wins():
    for position in range(4):
        plain = values(4, 3)
        plain[position, 1] = torch.nan
        for fold in (torch.amax, torch.amin, torch.argmax):
            same(fold(rows(plain), 0), fold(plain, 0))


def uneven_widths_meet_even_ones():
    left, right = values(3, 14), values(3, 14, seed=1)
    uneven = mw.from_local(left.split([2, 3, 4, 5], 1)[world.rank()], LINE, [Shard(1)])
    assert uneven.shape == (3, 14) and uneven.local().shape[1] == 2 + world.rank()
    same(uneven + mw.shard(right, LINE, [Shard(1)]), left + right)


def two_axes_on_one_dim():
    plain = values(7, 3)
    tensor = mw.shard(plain, SQUARE, [Shard(0), Shard(0)])
    same(tensor.local(), plain.split([2, 2, 2, 1])[world.rank()])
    same(mw.from_local(tensor.local(), SQUARE, [Shard(0), Shard(0)]), plain)
    same(tensor.softmax(0).T @ tensor, plain.softmax(0).T @ plain)
    same(tensor.reshard({"tp": Shard(0)}).local(), plain.split([4, 3])[world.rank() % 2])


def partial_sums_pass_only_linear_ops():
    for step in (lambda t: t + 1, torch.abs, torch.relu, lambda t: t * t, lambda t: 1 / t):
        tensor, plain = partial(3, 4)
        same(step(tensor), step(plain))
    tensor, plain = partial(3, 4)
    with collectives() as calls:
        linear = (-tensor * 2 + tensor).T @ plain
    assert not calls
    same(linear, -plain.T @ plain)


def a_partial_result_is_reduced_once():
    left, right = values(3, 8), values(8, 5)
    product = mw.shard(left, LINE, [Shard(1)]) @ rows(right)
    view, term = product.view(15), product.local()
    before = term.clone()
    with collectives() as calls:
        results = product.relu(), view.abs(), product.exp()
    assert calls == [("all_reduce", 15)]
    same(results[1], (left @ right).view(15).abs())
    same(term, before)


def weighted_classes_differ_by_rank():
    labels, weight = torch.tensor([0, 0, 1, 1, 2, -100, 4]), values(5).abs()
    for placements in ([Shard(0), Shard(0)], [Shard(0), Shard(1)]):
        plain = values(7, 5).requires_grad_()
        scores = mw.shard(plain.detach(), SQUARE, placements).requires_grad_()
        targets = mw.shard(labels, SQUARE, {"dp": Shard(0)})
        losses = F.cross_entropy(scores, targets, weight), F.cross_entropy(plain, labels, weight)
        torch.autograd.backward(losses)
        assert losses[0].item() == pytest.approx(losses[1].item())
        same(scores.grad, plain.grad)


def norm_weights_under_a_cut_sequence():
    for norm in (F.layer_norm, F.rms_norm):
        x, plain = values(2, 7, 6), values(6).requires_grad_()
        weight = torch.nn.Parameter(mw.shard(plain.detach(), LINE, [Replicate()]))
        norm(mw.shard(x, LINE, [Shard(1)]), [6], weight).sin().sum().backward()
        norm(x, [6], plain).sin().sum().backward()
        same(weight.grad.local(), plain.grad)


def a_cut_vocabulary_stays_cut():
    tokens, plain = torch.arange(0, 202, 29), values(203, 4).requires_grad_()
    table = torch.nn.Parameter(rows(plain.detach()))
    loss = lambda w: F.cross_entropy(F.linear(F.embedding(tokens, w).tanh(), w), tokens.flip(0))
    reshard = mock.patch.object(sharded, "shard_of", side_effect=AssertionError("made whole"))
    with collectives() as calls, reshard:
        loss(table).backward()
    assert max(size for _, size in calls) <= len(tokens) * 4
    loss(plain).backward()
    same(table.grad, plain.grad)


def moves_between_meshes_carry_gradients():
    plain = values(5, 6).requires_grad_()
    first = mw.shard(plain, Mesh(a=2, ranks=[0, 1]), [Shard(0)])
    second = first.sin().median(0)[0].reshard([Shard(0)], Mesh(b=3, ranks=[3, 2, 1]))
    assert (second.local().numel() == 0) == (world.rank() == 0)
    result = second.square().reshard([Shard(0), Partial()], SQUARE).full()
    expected = plain.sin().median(0)[0].square()
    same(result, expected)
    same(*[torch.autograd.grad(t @ values(6), plain)[0] for t in (result, expected)])
    with pytest.raises(mw.MeshwrightError, match="bring them to one mesh"):
        first + second


def shards_carry_gradients():
    plain = values(6, 3).requires_grad_()
    local = plain.detach().split([1, 0, 2, 3])[world.rank()].requires_grad_()
    middle = mw.from_local(local, LINE, [Shard(0)]).softmax(0).local().square()
    mw.from_local(middle, LINE, [Shard(0)]).sum().backward()
    plain.softmax(0).square().sum().backward()
    same(local.grad, plain.grad.split([1, 0, 2, 3])[world.rank()])


def ranks_off_the_mesh_pass_a_stand_in():
    local = values(2).requires_grad_() if world.rank() < 2 else torch.empty(0)
    whole = mw.from_local(local, Mesh(a=2, ranks=[0, 1]), [Shard(0)]).full()
    same(whole, values(2).repeat(2))
    whole.square().sum().backward()
    if world.rank() < 2:
        same(local.grad, 2 * values(2))


def cuda_attention_stays_cut():
    """On the meta device, which has the shapes of CUDA's kernels."""
    heads = torch.empty(2, 9, 32, 8, dtype=torch.float16, device="meta")
    query = mw.shard(heads, Mesh(tp=4, device="meta"), [Shard(1, [4, 0, 2, 3])]).requires_grad_()
    for name, extra in [("flash", ()), ("efficient", (None, True)), ("cudnn", (None, True))]:
        kernel = getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention")
        with collectives() as calls:
            output = kernel(query, query, query, *extra)[0]
            (grad,) = torch.autograd.grad(output, query, torch.ones_like(output))
        assert not calls
        assert output.local().shape == grad.local().shape == query.local().shape


def second_derivatives():
    plain, grads = values(5, 3).requires_grad_(), []
    for leaf in (rows(plain.detach()).requires_grad_(), plain):
        (first,) = torch.autograd.grad((leaf.T @ leaf).tanh().sum(), leaf, create_graph=True)
        grads += torch.autograd.grad(first.square().sum(), leaf)
    same(*grads)


def gradients_accumulate_apart():
    joined = lambda shard: mw.from_local(shard, LINE, [Shard(0)])
    whole = rows(values(5, 3))
    for start, use in [(whole, lambda t: t), (whole, type(whole).local), (whole.local(), joined)]:
        left, right = (torch.nn.Parameter(start.clone()) for _ in range(2))
        for _ in range(2):
            (use(left) + use(right)).backward(use(start).clone())
        left.grad.zero_()
        assert torch.equal(right.grad, 2 * start)


def one_rank_may_look():
    tensor = rows(values(5, 3))
    total = tensor.sum()
    if world.rank() == 0:
        assert "shape=[5, 3]" in repr(tensor) and "tp:dim0=2+1+1+1" in f"{tensor}"
        assert "| 4:5" in tensor.draw() and tensor.local().shape == (2, 3)
        assert f"{total:.3f}" == f"{values(5, 3).sum():.3f}"


def conversions():
    plain = values(5, 3)
    tensor = rows(plain)
    assert tensor.tolist() == plain.tolist() and (tensor.numpy() == plain.numpy()).all()
    assert torch.equal(tensor, plain) and len(tensor) == 5
    copied = copy.deepcopy(tensor).zero_()
    same(tensor + copied, plain)
    with pytest.raises(mw.MeshwrightError, match="cannot be pickled"):
        pickle.dumps(tensor)
    with torch.autocast("cpu", torch.bfloat16):
        same(tensor.float() @ plain.float().T, plain.float() @ plain.float().T)


def bad_shards_are_refused_everywhere():
    with pytest.raises(mw.MeshwrightError, match="do not fit together"):
        mw.from_local(torch.ones(2, 1 + world.rank()), LINE, [Shard(0)])
    with pytest.raises(mw.MeshwrightError, match="differ in dtype"):
        mw.from_local(torch.ones(2) if world.rank() else torch.ones(2).long(), LINE, [Shard(0)])
    with pytest.raises(mw.MeshwrightError, match="expected a tensor"):
        mw.shard([1, 2], LINE, [Shard(0)])


def an_op_without_a_rule_warns_once():
    plain = values(5, 3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            same(rows(plain).renorm(2, 1, 0.5), plain.renorm(2, 1, 0.5))
    (warning,) = caught
    assert "renorm" in str(warning.message) and "120 bytes" in str(warning.message)
    assert warning.filename == __file__


def a_custom_op_takes_a_rule():
    @torch.library.custom_op("samples::project", mutates_args=())
    def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return x.tanh() @ weight.T

    x, weight = values(2, 3, 6), values(5, 6)
    inputs = mw.shard(x, SQUARE, [Shard(1), Shard(2)]), mw.shard(weight, SQUARE, {"tp": Shard(1)})
    with pytest.warns(UserWarning, match="samples.project"):
        same(project(*inputs), project(x, weight))
    mw.register_rule(project, "... k, n k -> ... n")
    with pytest.raises(mw.MeshwrightError, match="register_fake"):
        project(*inputs)
    project.register_fake(lambda x, weight: x @ weight.T)
    with collectives() as calls:
        result = project(*inputs)
    assert not calls
    same(result, project(x, weight))
    mw.register_rule(project, "m k -> m")
    with pytest.raises(mw.MeshwrightError, match="does not fit"):
        project(*inputs)


def dtensors_come_and_go():
    from torch.distributed.tensor import DTensor

    plain = values(5, 3).requires_grad_()
    for placements in ([Shard(0), Shard(0)], [Shard(1), Replicate()], [Partial(), Shard(0)]):
        theirs = mw.shard(plain, SQUARE, placements).to_dtensor()
        assert isinstance(theirs, DTensor)
        same(theirs.full_tensor(), plain)
        ours = mw.shard(theirs * 2, LINE, [Shard(1)])
        same(ours, plain * 2)
        same(torch.autograd.grad(ours.square().sum(), plain)[0], plain * 8)


@pytest.mark.parametrize(
    "case",
    [
        reductions_over_few_rows,
        uneven_widths_meet_even_ones,
        two_axes_on_one_dim,
        partial_sums_pass_only_linear_ops,
        a_partial_result_is_reduced_once,
        weighted_classes_differ_by_rank,
        norm_weights_under_a_cut_sequence,
        a_cut_vocabulary_stays_cut,
        moves_between_meshes_carry_gradients,
        shards_carry_gradients,
        ranks_off_the_mesh_pass_a_stand_in,
        cuda_attention_stays_cut,
        second_derivatives,
        gradients_accumulate_apart,
        one_rank_may_look,
        conversions,
        bad_shards_are_refused_everywhere,
        an_op_without_a_rule_warns_once,
        a_custom_op_takes_a_rule,
        dtensors_come_and_go,
    ],
)
def test_on_four_ranks(case):
    run_ranks(4, case)


def test_a_nan_on_any_rank_wins(shared_memory):
    run_ranks(4, a_nan_on_any_rank_wins, shared_memory=shared_memory)


def test_a_world_of_one():
    plain = values(5, 3)
    same(mw.shard(plain, Mesh(dp=1), [Shard(0)]).softmax(0).local(), plain.softmax(0))
