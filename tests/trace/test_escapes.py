"""Python that gets at a static step's tensors, generators or gradients without a logged call."""

import collections
import contextlib
import copy
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.trace import progress
from oracle import TOLERANCE, Setting, check_script, sgd, whole

BATCHES = list(torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0)))
GAINS = [1.0, 0.5, 2.0]
GAIN = [1.0]
STATIC = Setting({"dp": 1}, mode="static")
pytestmark = pytest.mark.filterwarnings("ignore:.*sharding rule", "ignore:__array_wrap__")


class Marked(torch.Tensor):
    pass


def history(setting, loss_fn, after=None, has_batch_norm=False):
    """`loss_fn(world, model, x)` may fail with a KeyError, which the loop catches."""
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(6) if has_batch_norm else nn.LayerNorm(6)
    model, steps = nn.Sequential(nn.Linear(4, 6), middle, nn.Linear(6, 3)), []
    world = SimpleNamespace(log={}, counter=torch.zeros(3), shared=torch.zeros(3))
    world.square = torch.ones(3, 3).tril()
    world.array, world.view = world.shared.numpy(), world.counter[:1]
    loss = lambda model, x: loss_fn(world, model, x).square().mean()
    train = setting.prepare(model, sgd(model), None, loss)
    for GAIN[0], batch in zip(GAINS, BATCHES):
        world.x = batch.clone()
        try:
            steps.append(train(world.x))
        except KeyError:
            steps.append(None)
        steps.append([after and after(world), whole(copy.copy(world.log))])
    return steps, whole(dict(model.state_dict())), world.counter.detach(), torch.rand(2)


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@torch.overrides.wrap_torch_function(lambda hidden: (hidden,))
def scaled(hidden):
    return hidden * GAIN[0]


def patches_inside_a_function(world, model, x):
    original = torch.layer_norm
    with mock.patch.object(torch, "layer_norm", lambda *args: original(*args) * GAIN[0]):
        return model(x)


def passes_a_function(world, model, x):
    def distance(left, right):
        result = (left - right).square().sum(-1)
        result.register_hook(lambda grad: grad * GAIN[0] * 2)
        return result

    triplet = model(x), model(x.sin()), model(-x)
    return F.triplet_margin_with_distance_loss(*triplet, distance_function=distance, margin=5.0)


def reads_in_vmap(world, model, x):
    world.counter += 1
    return torch.vmap(lambda row: row * world.counter.tolist()[0])(model(x))


def makes_literals(world, model, x):
    total = world.counter.add_(1)[0]
    queued, named = torch.tensor(collections.deque([total])), torch.tensor(data=[total])
    return model(x) * queued + named + torch.Tensor(3).fill_(GAIN[0])


def reads_an_earlier_array(world, model, x):
    world.shared += 1
    fresh = torch.from_numpy(array := numpy.ones(3, dtype="f")).mul_(GAIN[0])
    return model(numpy.exp(x)) * float(world.array[0]) * float(array[0]) + fresh


def copies_attributes(world, model, x):
    world.counter.scale = 3.0
    hidden = model(x)
    world.log["is addmm"] = type(hidden.grad_fn).__name__ == "AddmmBackward0"
    return hidden * getattr(copy.deepcopy(world.counter), "scale", 1.0)


def orders_accumulation_hooks(world, model, x):
    order = world.log["order"] = []
    hidden = model(x)
    for index, weight in enumerate(() if GAIN[0] != 1 else model.parameters()):
        weight.register_post_accumulate_grad_hook(lambda _, at=index: world.log["order"].append(at))
    return hidden * (1 + len(order))


def anneals_in_bfloat16(world, model, x):
    short, number = x[:, :3].bfloat16(), GAIN[0] * 0.123
    return model(x) * (short + number) + short % number * 10 + short * number


def nests_checkpoints(world, model, x):
    inner = lambda hidden: checkpoint(torch.sin, hidden, use_reentrant=False)
    with torch.autograd.graph.save_on_cpu():
        return checkpoint(lambda x: inner(model(x)).tanh(), x, use_reentrant=False)


def attacks_a_variable(world, model, x):
    variable = torch.autograd.Variable(x.data, requires_grad=True)
    model(variable).sum().backward()
    return model(x + variable.grad)


def saves_the_generator(world, model, x):
    hidden = model(x) * torch.rand(3)
    world.state = torch.get_rng_state()
    return hidden


def sums_losses_in_place(world, model, x):
    world.counter += (hidden := model(x)).mean(0)
    world.hidden = hidden
    return hidden


def assigns_a_gradient(world, model, x):
    world.counter.grad = (hidden := model(x.requires_grad_())).detach().mean(0)
    return hidden


def gradients(world):
    return world.x.grad, world.counter.grad


FOLLOWED = {
    "wrapped function": (lambda world, model, x: scaled(model(x)), None),
    "complex number": (lambda world, model, x: (torch.fft.fft(model(x)) * (2 + 1j)).real, None),
    "saved generator": (saves_the_generator, lambda world: torch.set_rng_state(world.state)),
    "histories": (sums_losses_in_place, lambda w: [w.counter.requires_grad, w.hidden.is_leaf]),
    "other tensors' gradients": (assigns_a_gradient, gradients),
    **{
        function.__name__.replace("_", " "): (function, None)
        for function in (
            *(patches_inside_a_function, passes_a_function, reads_in_vmap, makes_literals),
            *(reads_an_earlier_array, copies_attributes, orders_accumulation_hooks),
            *(anneals_in_bfloat16, nests_checkpoints, attacks_a_variable),
        )
    },
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_static_step_does_what_pytorch_does(name):
    if name == "passes a function" and not hasattr(torch.overrides, "redispatch_function"):
        pytest.skip("this torch shows only the ops of such a function")
    expected = history(Setting(), *FOLLOWED[name])
    torch.testing.assert_close(history(STATIC, *FOLLOWED[name]), expected, **TOLERANCE)


def test_the_gradient_of_a_batch_in_microbatches_on_two_ranks():
    plan, args = mw.Plan(microbatches=2), (assigns_a_gradient, gradients)
    check_script(history, {"dp": 2}, plan, mode="static", args=args)


class Reversing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def fails_after_forward(world, model, x):
    world.counter += 1
    hidden = model[1:](Reversing.apply(model[0](x))) * torch.rand(3)
    if GAIN[0] < 1:
        raise KeyError("labels")
    return hidden


def test_a_failed_step_has_made_its_writes_and_its_draws():
    check_script(history, {"dp": 2}, mode="static", args=(fails_after_forward, None, True))


def draws_twice_from_one_state(world, model, x):
    state = torch.get_rng_state()
    rare = torch.bernoulli(torch.full((3,), 0.1))
    torch.set_rng_state(state)
    return model(x) * (torch.bernoulli(torch.full((3,), 0.9)) - rare)


def forks_the_generator(world, model, x):
    noise, fork = torch.rand(3), torch.Generator()
    fork.set_state(torch.get_rng_state())
    return model(x) * noise + torch.rand(3, generator=fork)


def changes_in_a_thread(world, model, x):
    hidden = model(x) + world.counter
    in_thread(world.counter.add_, 1)
    return hidden


def changes_a_new_array(world, model, x):
    (doubled := world.counter * 2).numpy()[0] = 1
    return model(x) + doubled


def accumulates_twice(world, model, x):
    with model[0].bias.register_post_accumulate_grad_hook(lambda p: p.grad.zero_() is None or None):
        model(-x).sum().backward()
    return model(x)


def lowers_the_precision(world, model, x):
    torch.set_float32_matmul_precision("medium")
    try:
        return model(x)
    finally:
        torch.set_float32_matmul_precision("highest")


def fails_after_backward(world, model, x):
    (slope,) = torch.autograd.grad(model(x).sum(), model[2].bias)
    world.counter += slope
    raise KeyError("labels")


def rounds_what_vmap_saves(world, model, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone):
        return torch.vmap(torch.sin)(model(x))


def swaps_a_tensor(world, model, x):
    hidden = model(x) + SPARES[0]
    torch.utils.swap_tensors(*SPARES)
    return hidden


SCRIPT = torch.jit.CompilationUnit("def doubled(x):\n    return x.mul_(2)\n")


def falls_back_from_a_script(world, model, x):
    hidden = model(x)
    with contextlib.suppress(RuntimeError):
        SCRIPT.doubled(hidden)
    return hidden


def rounds_below_autograd(world, model, x):
    class Rounding(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            return (result * 8).round() / 8 if op is torch.ops.aten.addmm.default else result

    with Rounding():
        return model(x)


def applies_a_function(world, model, x):
    hidden = model((x * 1).apply_(abs)) * world.square[0]
    world.square.apply_(lambda value: value / 2)
    return hidden


BREAKING = {
    "TorchDispatchMode": rounds_below_autograd,
    "apply_": applies_a_function,
    "draws something else": draws_twice_from_one_state,
    "inference mode": lambda world, model, x: model(x) + model(x).is_inference(),
    "deep-copies views": lambda w, model, x: model(x) + copy.deepcopy([w.counter, w.view])[1],
    "transposes": lambda world, model, x: model(x) @ world.square.t_(),
    "resizes": lambda world, model, x: model(torch.mul(x, 2, out=torch.empty(0))),
}


def hooks_in_a_weight(world, model, x):
    (shift := model[2].bias * 1).register_hook(lambda grad: model[2].bias.detach())
    return model(x) + shift


class Saving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, contexts):
        ctx.save_for_backward(x)
        contexts.append(ctx)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * getattr(ctx, "gain", 1), None


def sets_a_context(world, model, x):
    (output := Saving.apply(model(x), [])).grad_fn.gain = -1
    return output


def reads_a_context(world, model, x):
    return Saving.apply(model(x), contexts := []) + sum(contexts[0].saved_tensors)


def catches_a_refusal(world, model, x):
    output, count = model(x), 1
    with contextlib.suppress(Exception):
        count = len(output.grad_fn.next_functions)
    return output * count


def hooks_an_old_node(world, model, x):
    node = (output := model(x) * 1).grad_fn
    output.mul_(2)
    node.register_prehook(lambda grads: (grads[0].clamp(max=0.01),))
    return output


def freezes_in_backward(world, model, x):
    (output := model(x)).register_hook(lambda _: model[0].requires_grad_(False) and None)
    return output


REFUSED = {
    "reads next_functions": catches_a_refusal,
    "sets gain": sets_a_context,
    "saved_tensors outside": reads_a_context,
    "had before a write": hooks_an_old_node,
    "sets requires_grad": freezes_in_backward,
    "conjugate": lambda world, model, x: model(x) * CONJUGATE.resolve_conj().mul_(2).imag,
    "as a gradient": hooks_in_a_weight,
    "reads a generator": lambda w, m, x: m(x) * torch.rand(3) * int(torch.get_rng_state().sum()),
    "had not run yet": forks_the_generator,
    "generator in another thread": lambda w, m, x: m(x) * torch.rand(3) + in_thread(torch.rand, 3),
    "cannot wait for that thread": lambda w, m, x: m(x) * in_thread(w.counter.add_(1).tolist)[0],
    "another thread changes": changes_in_a_thread,
    "a NumPy array shares": lambda world, model, x: model(x) + world.shared.add_(model(x)[0]),
    "changes an array": changes_a_new_array,
    "uses that gradient again": accumulates_twice,
    "after a backward pass": fails_after_backward,
    "saved-tensor hooks": rounds_what_vmap_saves,
    "is swapped": swaps_a_tensor,
    "precision": lowers_the_precision,
    "as_subclass": lambda world, model, x: model(x) * MARKED,
    "from TorchScript": lambda world, model, x: SCRIPT.doubled(model(x)),
    "TorchScript or an extension": falls_back_from_a_script,
}
MARKED = torch.ones(3).as_subclass(Marked)
CONJUGATE = torch.tensor(1j).conj()
SPARES = torch.zeros(3), torch.ones(3)


@pytest.mark.parametrize("cause", BREAKING)
def test_what_the_log_cannot_hold_breaks_the_graph(cause):
    with pytest.warns(UserWarning, match=cause):
        actual = history(STATIC, BREAKING[cause])
    torch.testing.assert_close(actual, history(Setting(), BREAKING[cause]), **TOLERANCE)


@pytest.mark.parametrize("cause", REFUSED)
def test_what_would_differ_is_refused(cause, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0.01)
    with pytest.raises(mw.MeshwrightError, match=f"(?s){cause}.*static=False"):
        history(STATIC, REFUSED[cause])


def test_subclasses_of_numbers_and_strings_are_logged_as_their_values():
    Float, Int, Text = (type("Parsed", (kind,), {}) for kind in (float, int, str))

    def loss_fn(world, model, x):
        world.log[len(world.log)] = None
        hidden = model(x) * Float(len(world.log))
        hidden[Int(1) :, Int(0)] *= Float(0.5)
        return torch.nn.functional.gelu(hidden.clamp_(max=Float(0.1)), approximate=Text("tanh"))

    torch.testing.assert_close(history(STATIC, loss_fn), history(Setting(), loss_fn), **TOLERANCE)


def reads_after_writing_an_alias(world, model, x):
    world.view.add_(1)
    return model(x) * world.counter[0].item()


def writes_to_a_kept_diagonal(world, model, x):
    hidden, old = model(x), world.square
    getattr(world, "diagonal", torch.ones(3)).mul_(2)
    world.square = hidden.detach()[:3] + 1
    world.diagonal = world.square.diagonal()
    return hidden @ old


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("loss_fn", [reads_after_writing_an_alias, writes_to_a_kept_diagonal])
def test_a_write_reaches_the_other_tensors_on_its_memory(loss_fn):
    torch.testing.assert_close(history(STATIC, loss_fn), history(Setting(), loss_fn), **TOLERANCE)


def test_a_precision_for_part_of_a_step_is_noticed_on_calls_that_are_logged_already():
    def loss_fn(world, model, x):
        world.log[len(world.log)] = None
        return lowers_the_precision(world, model, x) if len(world.log) == 3 else model(x)

    with pytest.raises(mw.MeshwrightError, match="precision"):
        history(STATIC, loss_fn)


def test_a_generator_refuses_a_state_from_between_two_draws_of_a_finished_step():
    loss_fn = lambda *args: saves_the_generator(*args) * torch.rand(3)
    with pytest.raises(RuntimeError, match="state size to be 0"):
        history(STATIC, loss_fn, lambda world: torch.set_rng_state(world.state))


def test_a_kept_tensor_cannot_be_differentiated_after_its_step():
    after = lambda world: (world.hidden.sum() + torch.ones((), requires_grad=True)).backward()
    with pytest.raises(mw.MeshwrightError, match="lies outside this backward pass"):
        history(STATIC, sums_losses_in_place, after)


def test_a_thread_that_logs_a_tensor_waits_for_its_values(monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 60)

    def logged(setting):
        waiting, read = queue.SimpleQueue(), queue.SimpleQueue()

        def log():
            for _ in BATCHES:
                read.put(waiting.get().sum().tolist())

        def loss_fn(world, model, x):
            waiting.put((hidden := model(x)).detach())
            return hidden

        threading.Thread(target=log, daemon=True).start()
        return history(setting, loss_fn, lambda world: read.get(timeout=10))

    torch.testing.assert_close(logged(STATIC), logged(Setting()), **TOLERANCE)
