"""Views, in-place ops and changing numbers do in a static step what they do in plain PyTorch."""

import math
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from oracle import TOLERANCE, Setting, check_script, sgd, whole

BATCHES = list(torch.randn(5, 5, 4, generator=torch.Generator().manual_seed(0)))
STATIC = Setting({"dp": 1}, mode="static")
pytestmark = pytest.mark.filterwarnings(
    "ignore:graph break",
    "ignore:a part of the step runs eagerly",
    "ignore:.*sharding rule",
    "ignore:the model is captured again",
)


def history(setting, loss_fn, model=None, after=lambda state: None):
    torch.manual_seed(0)
    model = model or nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
    state, steps = SimpleNamespace(log=[], pointer=torch.tensor(0), step=0), []
    loss = lambda model, x: loss_fn(state, model, x).square().mean()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5, eps=1e-3)
    train = setting.prepare(model, optimizer, None, loss)
    for state.step, batch in enumerate(BATCHES):
        steps.append((train(batch.clone()), after(state)))
    return steps, whole(state.log), whole(dict(model.state_dict()))


def logging(compute):
    def loss_fn(state, model, x):
        state.log.append(compute(state.step, x))
        return model(x)

    return loss_fn


def slices_by_a_tensor(state, model, x):
    output = model(x := x[: (x[:, 0] > -1).sum()])
    output.sum().item()
    return output * x


def moves_an_index(state, model, x):
    row = x[state.pointer]
    state.pointer += 1
    (output := model(x)).sum().item()
    return output * row


def writes_to_a_detached_alias(state, model, x):
    output = model(x) * 1
    alias = output.detach().add_(model[2].bias)
    output.sum().item()
    return alias + output


def detaches_a_views_base(state, model, x):
    output = model(x) * 1
    view = output[:, :1]
    output.detach_()
    output.sum().item()
    return view + output


def penalizes_a_gradient(state, model, x):
    output = model(leaf := x.detach().requires_grad_())
    output.sum().item()
    return output + torch.autograd.grad(output.sum(), leaf, create_graph=True)[0]


def enables_grad_in_inference(state, model, x):
    with torch.inference_mode(), torch.enable_grad():
        target = model(-x)
    return model(x) - target.clone()


def holds_a_constant_power(state, model, x):
    hidden, ones = model[0](x), model[2].bias ** 0
    hidden.sum().item()
    return hidden * len(ones)


def matches_a_logarithm_for_a_while(state, model, x):
    base = 2.0 + state.step
    return torch.pow(base, model(x)) * (math.log(base) if state.step < 3 else 1.0)


def calls_with_several_numbers(state, model, x):
    for gain in (0.2, 0.3, 0.4):
        model[1].forward = partial(torch.mul, other=gain)
        (x := model(x)).sum().item()
    return x


def written(tensor, write):
    write(tensor)
    return tensor


def holds_views_of_the_batch(needs_grad, state, model, x):
    """No weight comes before the break, so the calls up to it run eagerly."""
    x.requires_grad_(needs_grad)
    column, rows = x[:, 0], x[1:]
    x[x > 0].sum()
    with torch.no_grad():
        column.mul_(2)
        x[-1] = 1
    return model(x) + rows.sum() + column[:, None]


def hooks_the_batch(state, model, x):
    x.requires_grad_().register_hook(lambda grad: state.log.append(grad.clone()))
    (output := model(x)).sum().item()
    return output


def edits_a_copy_of_a_slice(has_break, state, model, x):
    output = model(x)
    state.column = (output * 1)[:, 1:].detach()
    if has_break:
        output.sum().item()
        state.column.contiguous().zero_()
    state.log += [state.column]
    state.log[state.step - 1].reshape(-1).add_(1)
    return output


def turns_on_a_flag_of_attention(state, model, x):
    heads = model(x).bfloat16()[None] * 9
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(state.step > 1)
    try:
        return F.scaled_dot_product_attention(heads, heads / 7, heads).float()
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


SHARED = torch.ones(2).share_memory_()
HABITS = {
    "views of the batch across a break": partial(holds_views_of_the_batch, False),
    "the same with gradients": partial(holds_views_of_the_batch, True),
    "a hook on the batch before a break": hooks_the_batch,
    "a kept slice with gaps": partial(edits_a_copy_of_a_slice, False),
    "the same across a break": partial(edits_a_copy_of_a_slice, True),
    "an operand as out": logging(lambda step, x: torch.maximum(y := x * 1, -x, out=y)),
    "a flag of attention": turns_on_a_flag_of_attention,
    "shared memory": logging(lambda step, x: [t.is_shared() for t in (SHARED[1:], SHARED + 1, x)]),
    "a slice up to a tensor": slices_by_a_tensor,
    "an index that moves": moves_an_index,
    "a detached alias that is written": writes_to_a_detached_alias,
    "a base that is detached": detaches_a_views_base,
    "a gradient penalty": penalizes_a_gradient,
    "grad mode in inference": enables_grad_in_inference,
    "an unused power": holds_a_constant_power,
    "a changing base": matches_a_logarithm_for_a_while,
    "a kept slice": logging(lambda step, x: x[: (x[:, 0] > 0).sum()]),
    "a kept row": logging(lambda step, x: x[x[:, 0].argmax()][1:]),
    "a comparison in place": logging(lambda step, x: x.clone().gt_(0) + x.clone().lt_(1)),
    "a wider out": logging(lambda step, x: torch.sum(x.bfloat16(), 0, out=torch.empty(4))),
    "unsafe chunks": logging(lambda step, x: written(x * 1, lambda t: t.unsafe_chunk(2)[0].neg_())),
    "statistics": logging(
        lambda step, x: written(
            torch.ones(4), lambda mean: torch.batch_norm_update_stats(x, mean, torch.ones(4), 0.1)
        )
    ),
    "disjoint rows": logging(lambda step, x: written(x * 1, lambda t: t[:2].add_(t[2:4]))),
    "disjoint columns": logging(lambda step, x: written(x * 1, lambda t: t[:, :2].add_(t[:, 2:]))),
    "a fill with an own element": logging(
        lambda step, x: written(x * 1, lambda t: t.fill_(t[1, 1]))
    ),
    "a cube": logging(lambda step, x: x.bfloat16().abs() ** (step - 1.0 if step > 2 else step / 7)),
    "a negative zero": logging(lambda step, x: 1 / torch.full_like(x, -(1 - step / 4))),
    "two numbers before one backward": calls_with_several_numbers,
    "lerp to the end": logging(lambda step, x: (x + 1e9).lerp(x, min(0.3 * step + 0.1, 1.0))),
    "a wrapped number": logging(lambda step, x: torch.tensor(199, dtype=torch.uint8) < 100 * step),
    "a NumPy bool": logging(lambda step, x: (x > 0) * numpy.bool_(step % 2) + (x > 1)),
    "a huge number": logging(lambda step, x: x * (2 ** (60 + step) - 1)),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_static_step_does_what_pytorch_does(habit):
    actual, expected = history(STATIC, HABITS[habit]), history(Setting(), HABITS[habit])
    torch.testing.assert_close(actual, expected, **TOLERANCE)


@pytest.mark.parametrize(
    "habit", ["disjoint rows", "disjoint columns", "a comparison in place", "an operand as out"]
)
@pytest.mark.filterwarnings("error:graph break", "error:a part of the step runs eagerly")
def test_writes_that_do_not_overlap_stay_in_the_program(habit):
    history(setting := Setting({"dp": 1}, mode="static"), HABITS[habit])
    assert setting.step.program.backward is None


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_out_of_another_shape_is_refused():
    reshapes = lambda step, x: torch.neg(x[:2, :2], out=(x * 1)[1])
    with pytest.raises(mw.MeshwrightError, match="give it the final shape"):
        history(STATIC, logging(reshapes))


def across_breaks(setting):
    return [history(setting, each) for each in (slices_by_a_tensor, moves_an_index)]


@pytest.mark.slow
def test_views_that_depend_on_values_on_two_ranks():
    check_script(across_breaks, {"dp": 2}, mode="static")


def test_an_alias_of_the_batch_gets_its_gradient_on_every_step():
    def loss_fn(state, model, x):
        state.leaf = x.detach().requires_grad_()
        return model(state.leaf)

    after = lambda state: whole(state.leaf.grad)
    actual, expected = (history(each, loss_fn, after=after) for each in (STATIC, Setting()))
    torch.testing.assert_close(actual, expected, **TOLERANCE)


ERRORS = {
    "can't be cast": logging(lambda step, x: x.long().mul_(0.5)),
    "single memory location": logging(lambda step, x: (t := x * 1)[1:].copy_(t[:-1])),
    "written-to tensor": logging(lambda step, x: (t := x * 1).index_put_((torch.arange(5),), t)),
    "without overflow": logging(lambda step, x: x.half().masked_fill(x > 0, -(10.0 ** (step + 2)))),
    "negative integer powers": logging(lambda step, x: x.long() ** (3 - step)),
    "negative slope": lambda state, model, x: F.leaky_relu_(model(x), 0.25 - 0.1 * state.step),
    "bernoulli|p_in": logging(lambda step, x: torch.bernoulli(x.abs() + 1)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_pytorchs_errors_are_raised(message):
    for setting in (Setting(), STATIC):
        with pytest.raises(RuntimeError, match=f"(?i){message}"):
            history(setting, ERRORS[message])


class Swapping(nn.Linear):
    def __init__(self, pass_on):
        super().__init__(4, 4)
        self.pass_on = pass_on

    def forward(self, inputs):
        x, left, right = inputs
        return x + super().forward(x).tanh(), self.pass_on(right), self.pass_on(left)


@pytest.mark.parametrize("pass_on", [torch.clone, lambda x: x * 1, lambda x: x + 1])
def test_layers_that_swap_two_tensors_are_all_counted(pass_on):
    """These leave no op in the graph, none after the passes, and none in backward."""

    def loss_fn(state, model, x):
        bias = model[0].bias
        output, left, right = model((x, x * bias, x.cos() * bias))
        return output + left + 3 * right

    def trained(setting):
        torch.manual_seed(0)
        return history(setting, loss_fn, nn.Sequential(*(Swapping(pass_on) for _ in range(8))))

    torch.testing.assert_close(trained(STATIC), trained(Setting()), **TOLERANCE)


def test_a_write_to_the_base_of_the_batch_is_seen_or_refused():
    def losses(mode, steps):
        torch.manual_seed(0)
        model, data = nn.Linear(4, 4), torch.cat(BATCHES)
        loss_fn = lambda model, x: model(x if data.mul_(0.5).ndim else None).square().mean()
        train = Setting(mode and {"dp": 1}, mode=mode).prepare(model, sgd(model), None, loss_fn)
        return [train(batch) for batch in data.split(5)[:steps]]

    torch.testing.assert_close(losses("static", 2), losses(None, 2), **TOLERANCE)
    with pytest.raises(mw.MeshwrightError, match="pass a clone of the batch"):
        losses("eager", 1)


@pytest.mark.parametrize("how", ["left", "read", "plain", "flat"])
def test_accumulation_adds_to_the_gradient_that_is_there(how):
    plain, model = nn.Linear(4, 4), nn.Linear(4, 4)
    model.load_state_dict(plain.state_dict())
    loss_fn = lambda model, x: model(x).square().mean()
    step = mw.TrainStep(*mw.parallelize(model, sgd(model), mw.Mesh(dp=1)), loss_fn)
    step.backward(BATCHES[0])
    if how == "plain":
        model.bias.grad = whole(model.bias.grad)
    if how == "flat":
        flat = torch.cat([model.bias.grad, model.weight.grad.flatten()])
        model.bias.grad, model.weight.grad = flat[:4], flat[4:].view(4, 4)
    held = model.bias.grad
    assert how != "read" or held.norm() > 0
    step.backward(BATCHES[1])
    (loss_fn(plain, BATCHES[0]) + loss_fn(plain, BATCHES[1])).backward()
    torch.testing.assert_close(whole(held), plain.bias.grad)
    step.update()
    sgd(plain).step()
    torch.testing.assert_close(whole(model.bias), plain.bias.detach())


@pytest.mark.parametrize("has_break", [False, True])
def test_kept_windows_still_overlap(has_break):
    def keeps_windows(state, model, x):
        state.log.append(((output := model(x)).detach().sum(1) * 1).unfold(0, 3, 1))
        return output * (output.sum().item() if has_break else 1)

    def writes_to_one(state):
        state.log[-1][0].fill_(9)

    actual = history(STATIC, keeps_windows, after=writes_to_one)
    expected = history(Setting(), keeps_windows, after=writes_to_one)
    torch.testing.assert_close(actual, expected, **TOLERANCE)
