"""A step with graph breaks has plain PyTorch's numbers, and its module calls are still programs."""

import contextlib
import warnings
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
import zoo
from meshwright.comm import world
from meshwright.ir.graph import Sink
from meshwright.runtime import joined, segments
from oracle import TOLERANCE, Setting, check_script, sgd, short_id, whole
from spying import counting_captures

BATCHES = list(torch.randn(6, 5, 4, generator=torch.Generator().manual_seed(0)))
ALONE = Setting({"dp": 1}, mode="static")
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings(
    "ignore:graph break", "ignore:a part of the step runs eagerly", "ignore:.*sharding rule"
)


@contextlib.contextmanager
def counting_replays():
    """`call_count` is the number of logs that ran eagerly, in forward or for backward."""
    spy = mock.Mock(side_effect=segments.replay_forward)
    with (
        mock.patch.object(segments, "replay_forward", spy),
        mock.patch.object(joined, "replay_forward", spy),
    ):
        yield spy


def mlp():
    torch.manual_seed(0)
    first = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6))
    return nn.Sequential(first, nn.Sequential(nn.Tanh(), nn.Linear(6, 3)))


def history(setting, loss_fn, batches=BATCHES, model=None):
    """Also what the Python has logged, and how often it ran."""
    model, state, steps = model or mlp(), SimpleNamespace(log=[], calls=0, total=torch.zeros(3)), []

    def loss(model, x):
        state.calls += 1
        return loss_fn(state, model, x).square().mean()

    train = setting.prepare(model, sgd(model), None, loss)
    for batch in batches:
        steps.append((train(batch.clone()), state.calls, whole(state.log), whole(state.total)))
    return steps, whole(dict(model.state_dict())), torch.rand(2)


def prints(state, model, x):
    output = model(x)
    state.log.append(float(f"{output.mean():.6f}"))
    return output


def lists(state, model, x):
    state.log.append((output := model(x)).tolist())
    return output


def branches(state, model, x):
    hidden = model[0](x)
    return model[1](hidden if hidden.mean() > 0.05 else -hidden)


def breaks_now_and_then(state, model, x):
    output = model(x)
    return output / output.std().item() if state.calls % 3 == 1 else output


def selects(state, model, x):
    hidden = model[0](x)
    return model[1](hidden[hidden[:, 0] > hidden[:, 0].min()])


def holds_views(state, model, x):
    """They go on sharing their memory after the break."""
    output = model(x) * 2
    left, right = output[:, :2], output[:, 2:]
    column, row = output[:, 0], model[1][1].weight.t()[0]
    state.log.append((left.sum() + row.sum()).item())
    column.mul_(3)
    return left * right + row[:2]


def overwrites_an_input(state, model, x):
    """Backward needs the values that forward has seen."""
    output = model(x.clone()) * state.total.clone().cos()
    state.log.append(output.sum().item())
    x.zero_()
    state.total += 1
    return output


def overwrites_an_output(state, model, x):
    output = model(x).exp().clone()
    output.sum().item()
    return output.mul_(0.5)


def draws(state, model, x):
    output = model(x) * torch.rand(3)
    state.log.append(torch.rand(()).item())
    return output + torch.rand(3)


def seeds_between_draws(state, model, x):
    output = model(x) * torch.rand(3)
    torch.manual_seed(state.calls)
    return output + torch.rand(3)


def uses_other_outputs(state, model, x):
    """Forward must run again, with the same draws, and the unused layer gets no gradient."""
    hidden = model[0](x) * torch.rand(6)
    scalar = model[1](hidden).sum()
    state.log.append(scalar.item())
    return hidden if state.calls % 2 else scalar


def differentiates_twice(state, model, x):
    output = model(x)
    output.sum().item()
    (grad,) = torch.autograd.grad(output.sum(), model[0][0].bias, retain_graph=True)
    state.log.append(grad)
    return output


def hooks_before_the_break(state, model, x):
    hidden = model[0](x)
    hidden.register_hook(lambda grad: grad * state.calls)
    output = model[1](hidden)
    return output / output.detach().abs().max().item()


def hooks_an_inner_output(state, model, x):
    hidden = model[0](x)
    part = hidden[:, :3]
    output = model[1](hidden) + part.sin()
    output.sum().item()
    hidden.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    part.register_hook(lambda grad: 2 * grad)
    return output + hidden[:, 3:]


def attacks_an_inner_output(state, model, x):
    hidden = model[0](x)
    output = model[1](hidden)
    output.sum().item()
    slope, other = torch.autograd.grad(output.sum(), [hidden, model[0][0].bias], retain_graph=True)
    state.log.append(other)
    return output + model[1](hidden + slope.sign())


def penalizes_the_gradient(state, model, x):
    output = model(x.requires_grad_())
    output.sum().item()
    return torch.autograd.grad(output.sum(), x, create_graph=True)[0]


def reads_after_differentiating(state, model, x):
    slope = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0]
    return slope / slope.norm().item()


def reads_in_a_hook(state, model, x):
    hidden = model[0](x) * torch.rand(6)
    hidden.register_hook(lambda grad: grad / grad.norm().item())
    return model[1](hidden)


def clamps_a_weight(state, model, x):
    with torch.no_grad():
        model[0][0].weight.clamp_(-0.3, 0.3)
    return model(x)


def assigns_data(state, model, x):
    model[1][1].bias.data = model[1][1].bias.data * 0.5
    return model(x)


def keeps_a_gradient(state, model, x):
    if hasattr(state, "hidden"):
        state.log.append(state.hidden.grad)
    state.hidden = model[0](x)
    state.hidden.retain_grad()
    return model[1](state.hidden)


def freezes_a_weight(state, model, x):
    model[0][0].bias.requires_grad_(state.calls < 3)
    return model(x)


class Reversing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.state = state
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad * len(ctx.state.log), None


def has_a_function(state, model, x):
    """Its backward must run after the line that follows the break."""
    output = model[1](Reversing.apply(model[0](x), state))
    state.log.append(output.sum().item())
    return output


def checkpoints(state, model, x):
    def inner(hidden):
        state.calls += 1
        return model[1](hidden) * torch.rand(3)

    output = checkpoint(inner, model[0](x), use_reentrant=False)
    state.log.append(output.sum().item())
    return output


def breaks_in_a_checkpoint(state, model, x):
    inner = lambda hidden: (output := model[1](hidden.sin()))[output > output.min()].exp()
    return checkpoint(inner, model[0](x), use_reentrant=False)


def catches_an_error(state, model, x):
    output = model(x)
    output.sum().item()
    with contextlib.suppress(RuntimeError):
        model[0](output)
    return output + model(x)


AS_PROGRAMS = [
    *(prints, branches, breaks_now_and_then, selects, holds_views, overwrites_an_input),
    *(overwrites_an_output, draws, seeds_between_draws, uses_other_outputs, differentiates_twice),
    *(catches_an_error, lists),
]
PARTLY_EAGER = [
    *(hooks_before_the_break, hooks_an_inner_output, attacks_an_inner_output, reads_in_a_hook),
    *(penalizes_the_gradient, reads_after_differentiating, clamps_a_weight, assigns_data),
    *(keeps_a_gradient, freezes_a_weight, has_a_function, checkpoints, breaks_in_a_checkpoint),
]


QUICK = [branches, holds_views, uses_other_outputs, hooks_an_inner_output]
QUICK_ALONE = [
    *(prints, overwrites_an_output, draws, differentiates_twice, penalizes_the_gradient),
    *(reads_in_a_hook, has_a_function, checkpoints, clamps_a_weight),
]


@pytest.mark.parametrize(
    "loss_fn",
    [pytest.param(f, marks=[] if f in QUICK_ALONE else slow) for f in AS_PROGRAMS + PARTLY_EAGER],
)
def test_a_step_with_a_break_does_what_pytorch_does(loss_fn):
    with counting_replays() as replays:
        actual = history(ALONE, loss_fn)
    torch.testing.assert_close(actual, history(Setting(), loss_fn), **TOLERANCE)
    if loss_fn in AS_PROGRAMS:
        assert ALONE.step.program is not None and not replays.call_count


SPLIT = {"split": {"1": mw.SplitPoint.BEGINNING}, "microbatches": 2}
MESHES = [
    pytest.param({"pp": 2}, mw.Plan(**SPLIT), marks=slow),
    ({"dp": 2}, mw.Plan(zero=3, microbatches=2)),
    pytest.param({"tp": 2}, mw.Plan(tensor={"0.0": mw.Colwise(), "0.2": mw.Rowwise()}), marks=slow),
]


def _all_histories(setting, functions):
    return {each.__name__: history(setting, each, BATCHES[:4]) for each in functions}


@pytest.mark.parametrize(("axes", "plan"), MESHES, ids=short_id)
@pytest.mark.parametrize(
    "functions",
    [QUICK, pytest.param(sorted({*AS_PROGRAMS, *PARTLY_EAGER} - {*QUICK}, key=repr), marks=slow)],
    ids=["quick", "others"],
)
def test_on_a_mesh(functions, axes, plan):
    check_script(_all_histories, axes, plan, "static", args=(functions,))


def _prints_on_one_rank(setting, reads_scalar):
    def loss_fn(state, model, x):
        output = model(x * torch.rand(4))
        output = output.square().mean() if reads_scalar else output
        if setting.axes is None or world.rank() == 1:
            expected.append((100 * output.detach().mean()).item())
        return output

    expected = []
    steps = history(setting, loss_fn, BATCHES[:4])
    return steps, expected if setting.axes is None else world.everyone().all_gather_json(expected)[
        1
    ]


@pytest.mark.parametrize("reads_scalar", [False, True])
@pytest.mark.parametrize(("axes", "plan"), MESHES[:2], ids=short_id)
def test_one_rank_alone_may_print(axes, plan, reads_scalar):
    check_script(_prints_on_one_rank, axes, plan, "static", args=(reads_scalar,))


def one_rank_reads_first(state, model, x):
    """Both ranks come to a read after the same number of calls."""
    hidden = model[0](x)
    output = model[1](hidden)
    if state.is_reader and state.calls > 1:
        hidden.sum().item()
    state.log.append(output.sum().item())
    return output


def _reads_at_different_places(setting):
    def loss_fn(state, model, x):
        state.is_reader = setting.axes is None or world.rank() == 1
        return one_rank_reads_first(state, model, x)

    return history(setting, loss_fn, BATCHES[:3])


@slow
def test_ranks_may_read_different_values_at_the_same_time():
    check_script(_reads_at_different_places, {"dp": 2}, mw.Plan(zero=3), "static")


def logged_loss(model, batch):
    loss = model(**batch, use_cache=False).loss
    assert not loss.isnan()
    return loss


def _language_model(setting, name="llama", lengths=(7, 7), checkpoints=False, **changes):
    model, batches = zoo.build(name, **changes), [zoo.batch(name, n, length=n) for n in lengths]
    if checkpoints:
        model.gradient_checkpointing_enable()
    with counting_replays() as replays, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train = setting.prepare(model, sgd(model), batches[0], logged_loss)
        steps = [train(batch) for batch in batches]
    if setting.mode == "static":
        (message,) = [str(each.message) for each in caught if "graph break" in str(each.message)]
        assert "assert not loss.isnan()" in message and not replays.call_count
        program = setting.step.program
        for half in (program, program.backward):
            microbatches = {node.microbatch for node in half.graph.nodes} - {None}
            assert len(microbatches) == setting.plan.microbatches
    return steps, whole(dict(model.state_dict()))


@pytest.mark.parametrize(
    ("axes", "plan", "options"),
    [
        ({"pp": 2}, mw.Plan(microbatches=3), {"checkpoints": True}),
        pytest.param({"cp": 2}, mw.Plan(zero=3), {}, marks=slow),
        pytest.param({"tp": 2}, mw.Plan(sequence=True, microbatches=2), {}, marks=slow),
        pytest.param({"ep": 2}, mw.Plan(), {"name": "mixtral"}, marks=slow),
        pytest.param(
            {"dp": 2}, mw.Plan(zero=2, microbatches=2), {"num_hidden_layers": 7}, marks=slow
        ),
        pytest.param(
            {"dp": 2, "pp": 2}, mw.Plan(zero=3, microbatches=2), {"name": "lora"}, marks=slow
        ),
        *(
            pytest.param(
                {"pp": 2},
                mw.Plan(microbatches=4, schedule=name),
                {"num_hidden_layers": 4},
                marks=slow,
            )
            for name in ("zero-bubble", "interleaved", "zero-bubble-v")
        ),
    ],
    ids=short_id,
)
def test_microbatches_and_every_axis_work_across_a_break(axes, plan, options):
    check_script(partial(_language_model, **options), axes, plan, "static")


def _holds_logits(setting):
    """They are part of the last loss, and the earlier ones are read after the updates."""
    model = zoo.build("llama", vocab_size=4100, num_hidden_layers=2)
    outputs = []

    def loss_fn(model, batch):
        outputs.append(output := model(**batch, use_cache=False))
        assert output.loss.item() > 0
        return output.loss + output.logits.square().mean() if len(outputs) == 3 else output.loss

    train = setting.prepare(model, sgd(model), zoo.batch("llama"), loss_fn)
    outputs.clear()
    steps = [train(zoo.batch("llama", seed)) for seed in range(2)]
    if setting.axes and world.rank() == 1:  # the last stage
        assert "head_loss" in str(setting.step.program)
    steps.append(train(zoo.batch("llama", 2)))
    return steps, [whole(each.logits) for each in outputs], whole(dict(model.state_dict()))


@slow
@pytest.mark.parametrize(
    ("axes", "plan"),
    [({"dp": 2}, mw.Plan(zero=3, microbatches=2)), ({"pp": 2}, mw.Plan(microbatches=2))],
    ids=short_id,
)
def test_the_head_is_chunked_across_a_break_until_its_logits_are_read(axes, plan):
    check_script(_holds_logits, axes, plan, "static")


@slow
def test_activations_wait_for_backward_in_host_memory():
    plan = mw.Plan(offload=["activations", "weights"], microbatches=2)
    setting = Setting({"dp": 1}, plan, "static")
    torch.testing.assert_close(_language_model(setting), _language_model(Setting()), **TOLERANCE)
    saved = setting.step.program.graph.sinks(Sink.SAVED).values()
    assert any(each.node and each.node.awaited and not each.is_weight for each in saved)


@slow
def test_new_shapes_stop_costing_captures():
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randn(5, length, 4, generator=generator) for length in range(7, 17)]
    with counting_captures() as early:
        history(ALONE, prints, batches[:5])
    with counting_captures() as all_of_them:
        actual = history(ALONE, prints, batches)
    torch.testing.assert_close(actual, history(Setting(), prints, batches), **TOLERANCE)
    assert all_of_them.call_count == early.call_count


def test_dropout_masks_are_those_of_an_eager_step():
    def loss_fn(state, model, x):
        hidden = F.dropout(model[0](x), 0.5)
        hidden.sum().item()
        return F.dropout(model[1](F.dropout(hidden, 0.5)), 0.5)

    expected = history(Setting({"dp": 1}, mode="eager"), loss_fn)
    torch.testing.assert_close(history(ALONE, loss_fn), expected, **TOLERANCE)


def test_a_weight_that_changes_before_backward_is_an_error_as_in_pytorch():
    def loss_fn(state, model, x):
        output = prints(state, model, x)
        with torch.no_grad():
            model[1][1].weight.mul_(2)
        return output

    for setting in (Setting(), ALONE):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            history(setting, loss_fn)


def keeps_a_mapped_tensor(state, model, x):
    state.log.append(output := model(x))
    return torch.vmap(torch.sin)(output)


@pytest.mark.parametrize("loss_fn", [holds_views, hooks_before_the_break, keeps_a_mapped_tensor])
def test_pytorchs_profiler_may_record_shapes(loss_fn):
    model = mlp()
    with torch.profiler.profile(record_shapes=True) as profile:
        actual = history(ALONE, loss_fn, BATCHES[:2], model)
    torch.testing.assert_close(actual, history(Setting(), loss_fn, BATCHES[:2]), **TOLERANCE)
    assert any(event.name == "aten::mm" for event in profile.events())


def test_a_batch_that_requires_grad_gets_its_gradient():
    plain, model, loss_fn = mlp(), mlp(), lambda model, x: model(x).square().mean()
    step = mw.TrainStep(*mw.parallelize(model, sgd(model), mw.Mesh(dp=1)), loss_fn)
    for batch in BATCHES[:3]:  # the last is a segment
        ours, theirs = (batch.clone().requires_grad_() for _ in range(2))
        step.backward(ours)
        loss_fn(plain, theirs).backward()
        torch.testing.assert_close(ours.grad, theirs.grad)
    assert step.program is not None


def test_accumulation_evaluation_and_prediction_with_a_break():
    plain, model = mlp(), mlp()
    loss_fn = lambda model, x: (output := model(x)).square().mean() / output.std().item()
    model[1].register_forward_pre_hook(lambda module, args: args[0].sum().item() and None)
    step = mw.TrainStep(*mw.parallelize(model, sgd(model), mw.Mesh(dp=1)), loss_fn)
    for x in BATCHES[:2]:
        step.backward(x, weight=0.25)
        (0.25 * loss_fn(plain, x)).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters()):
        torch.testing.assert_close(whole(ours.grad), theirs.grad)
    torch.testing.assert_close(step.evaluate(x), loss_fn(plain, x).detach())
    torch.testing.assert_close(whole(step.predict(x)), plain(x).detach())


class Tripling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 3 * x)
    backward = staticmethod(lambda ctx, grad: 3 * grad)


def test_torch_compile_still_works_on_other_code_in_the_process():
    history(ALONE, hooks_before_the_break, BATCHES[:1])

    # As in DDP, the function is applied from a frame that is not compiled.
    tripled = torch.compiler.disable(lambda x: Tripling.apply(x), recursive=False)

    @torch.compile(backend="eager")
    def gradient(x):
        return torch.autograd.grad(tripled(x.sin()).sum(), x)[0]

    x = torch.randn(3, requires_grad=True)
    torch.testing.assert_close(gradient(x), 3 * x.cos())
