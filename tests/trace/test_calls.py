"""Ways to fool the log of torch calls. Each script must give what it gives in plain PyTorch."""

import copy
import dataclasses
import functools
import gc
import inspect
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.trace.rollback import leaving_no_trace
from oracle import TOLERANCE, Setting, check_script, sgd, whole
from spying import counting_captures

BATCHES = list(torch.randn(6, 5, 4, generator=torch.Generator().manual_seed(0)))
COMPLEX = torch.tensor([1 + 2j, 3 - 1j, 0.5j])
CONJUGATE = COMPLEX.conj()
GAINS = [1.0, 1.0, 0.5, 2.0, 0.25, 1.0]
pytestmark = pytest.mark.filterwarnings(
    "ignore:the model is captured again", "ignore:.*sharding rule"
)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


@dataclasses.dataclass
class World:
    """What a loss reads and writes beside the model. `gain` changes between steps."""

    gain: float = 1.0
    calls: int = 0
    log: dict = dataclasses.field(default_factory=dict)

    def count(self):
        self.calls += 1
        return self.calls


def history(setting, name):
    model, world = mlp(), World()
    loss_fn = functools.partial(LOSSES[name], world)
    train = setting.prepare(
        model, sgd(model), BATCHES[0], lambda m, x: loss_fn(m, x).square().mean()
    )
    steps = []
    for world.gain, batch in zip(GAINS, BATCHES):
        steps.append((train(batch.clone()), world.calls, whole(dict(world.log))))
    return steps, whole(dict(model.state_dict()))


def scaled_backward(world, x):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, label, weight):
            ctx.save_for_backward(x, weight)
            mask = x > 0
            ctx.mark_non_differentiable(mask)
            return x * weight, label, mask

        @staticmethod
        def backward(ctx, grad, label, mask):
            _, weight = ctx.saved_tensors
            assert ctx.needs_input_grad == (True, False, False)
            return (grad if world.gain > 0.7 else grad.sin()) * weight * world.count(), None, None

    result, _, mask = Scale.apply(x, "label", torch.tensor(world.gain))
    return result + mask


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.mul_(2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(output)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return grad * 3


class Boxed(torch.autograd.Function):
    boxed_grads_call = True

    @staticmethod
    def forward(ctx, x, shift):
        return x.round() + shift

    @staticmethod
    def backward(ctx, grads):
        return grads[0], 2 * grads[0].sum(0)


def by_keyword(world, model, x):
    if not hasattr(torch.autograd.Function, "boxed_grads_call"):
        pytest.skip("this torch has neither keywords nor boxed gradients")
    return Boxed.apply(shift=model[2].bias, x=model(x))


def counts_nodes(world, model, x):
    hidden = model(x) * 1
    nodes = [each.grad_fn for each in (hidden, hidden, *hidden.chunk(2))]
    return hidden.mul_(2) * len({*nodes, hidden.grad_fn})


def checkpointed(world, model, x, **options):
    """Its second run counts again, and so differs from its first."""
    inner = lambda h: (model[2](h.sin()) * world.count()).tanh()
    return checkpoint(inner, model[0](x), **options)


def with_random_mask(world, model, x, **options):
    inner = lambda h: model[2](h * torch.rand(6)).tanh()
    return checkpoint(inner, model[0](x), **options) * torch.rand(3)


def packed_in_half_precision(world, model, x):
    unpack = lambda saved: saved.float() * world.gain
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, unpack):
        return model(x)


def module_backward_hook(world, model, x):
    scale = lambda module, inputs, outputs: (inputs[0] * world.gain,)
    with model[1].register_full_backward_hook(scale):
        return model(x)


def removed_hook(world, model, x):
    handle = (output := model(x)).register_hook(lambda grad: grad * 3)
    if world.gain < 1:
        handle.remove()
    return output


def gradient_of_the_input(world, model, x):
    x = x.detach().requires_grad_()
    (hidden := model[0](x)).register_hook(lambda grad: grad * world.gain)
    (slope,) = torch.autograd.grad(model[2](hidden.tanh()).sum(), x, create_graph=True)
    return slope


def backward_inside(world, model, x):
    """An attack on the input, whose gradients in the weights stay."""
    noise = torch.zeros_like(x, requires_grad=True)
    model(x + noise).sum().backward()
    return model(x + world.gain * noise.grad.sign())


def view_comes_to_require_grad(world, model, x):
    row = (table := torch.zeros(2, 5, 3))[0]
    table[1].copy_(model(x))
    assert row.requires_grad and table.requires_grad and not table.is_leaf
    return table.unsqueeze_(0) * table.ndim


def autocast_now_and_then(world, model, x):
    with torch.autocast("cpu", torch.bfloat16, enabled=world.gain < 1):
        return model[0](x).float()


def default_dtype(world, model, x):
    torch.set_default_dtype(torch.float64 if world.gain < 1 else torch.float32)
    size = torch.ones(()).element_size()
    thirds = (torch.arange(3) + 2**25) / 3 % 1  # all 0 in fp32
    torch.set_default_dtype(torch.float32)
    return model(x) * size + thirds.float()


def resolved_conjugate(world, model, x):
    conjugate = torch.view_as_complex(model[0](x).view(5, 3, 2)).conj()
    return model(x) + conjugate.resolve_conj().imag + (conjugate * 1).imag * conjugate.imag


def factory_with_out(world, model, x):
    hidden = model(x)
    return hidden + torch.eye(5, 3, out=torch.empty_like(hidden)) * world.gain


def grad_mode(world, model, x):
    with torch.set_grad_enabled(world.gain >= 1):
        hidden = model[0](x)
    with torch.inference_mode():
        other = model(x)
    return model[2](hidden) + other.clone()


def function_mode(world, model, x):
    class Scaling(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result * world.gain if function is torch.tanh else result

    with Scaling(), torch.device("cpu"):
        return model(x) + torch.ones(3)


def dispatch_mode(world, model, x):
    class Scaling(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            return result * world.gain if op is torch.ops.aten.cos.default else result

    with Scaling():
        x = x.cos()
    return model(x)


def scripted_sum(x, y, gain: float):
    return (x * gain).tanh() + y.sum()


def scripted(world, model, x):
    if "function" not in vars(world):
        world.function = torch.jit.CompilationUnit(inspect.getsource(scripted_sum)).scripted_sum
    return world.function(model(x), model[0].bias, world.gain)


GAIN_IN_BACKWARD = [1.0]
doubled = torch.library.custom_op(
    "calls::doubled", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
)
doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda ctx, grad: grad * GAIN_IN_BACKWARD[0])


def custom_op(world, model, x):
    GAIN_IN_BACKWARD[0] = world.gain
    return doubled(model(x))


def wrapped_function(world, model, x):
    scale = torch.overrides.wrap_torch_function(lambda h: (h,))(lambda h: h * world.gain)
    return scale(model(x))


def weakly_cached(world, model, x):
    """The entry goes with its tensor, so it must not be found on the next step."""
    cache = vars(world).setdefault("cache", torch.utils.weak.WeakIdKeyDictionary())
    hidden = model(x)
    return hidden * cache.setdefault(hidden, world.gain)


def marked(world, model, x):
    hidden = model(x)
    hidden.gain = getattr(hidden, "gain", world.gain)
    return hidden * hidden.gain


def kept_views(world, model, x):
    """They go on sharing their memory with each other, and with a weight."""
    if not world.log:
        world.log["mean"] = model(x).detach().mean(0)
        world.log["part"], world.log["bias"] = world.log["mean"][1:], model[2].bias.detach()[:2]
    if world.count() % 2:
        return model(x) + world.log["mean"].mul_(0.5).clone()
    return model(x)[:, :2] + world.log["part"] + world.log["bias"]


def kept_now_and_then(world, model, x):
    output = model(x)
    if world.gain != 1:
        world.log[world.gain] = output.detach().t()
    return output


def read_after_a_write(world, model, x):
    counter = world.log.setdefault("counter", torch.zeros(2))
    counter[1:] += 1
    x[0] = world.gain
    return model(x) * counter.sum().item() * float(x.numpy()[0, 1])


def own_generator(world, model, x):
    generator = vars(world).setdefault("generator", torch.Generator().manual_seed(1))
    first = torch.rand(3, generator=generator)
    second = torch.empty(3).normal_(generator=generator)
    fresh = torch.Generator().manual_seed(world.count())
    third = torch.empty(3).uniform_(generator=fresh)
    return model(x) * first + second * torch.rand(3, generator=generator) + third


def like_types(world, model, x):
    """1, 1.0 and True are equal in Python."""
    one = [1, 1.0, True][world.count() % 3]
    return model(x)[one if one is True else 1] * torch.full((), one).element_size()


def scalars_that_part(world, model, x):
    """They have changed together, and then do not."""
    other = world.gain if world.count() < 5 else 0.75
    return model(x) * world.gain + other * model(x).cos() + (1 - world.gain)


def exponent_of_zero(world, model, x):
    return model(x).relu() ** [2.0, 3.0, 4.0, 0.0, 2.5, 1.0][world.count() - 1]


def transposed_in_memory(world, model, x):
    """`contiguous` copies such a tensor, so the write does not reach it."""
    table = world.log.setdefault("table", torch.ones(3, 5).t())
    return model(x) * table.contiguous().mul_(2) + table


def keeps_aliases(world, model, x):
    if "cache" not in vars(world):
        world.cache = torch.zeros(2, 200, 200)
        world.keys, world.row = world.cache[0], torch.zeros(3).expand(5, 3)
    world.keys[0, :4] += x[0]
    return model(x)


def reads_aliases(world, model, x):
    if world.count() % 2:
        return keeps_aliases(world, model, x)
    return model(x + world.cache[0, 0, :4]) + world.row


def sums_losses(world, model, x):
    result = model(x)
    world.total = vars(world).get("total", 0) + result.sum()
    world.log["total"] = world.total.detach()
    return result


def scales_gradients_at_the_end(world, model, x):
    hidden, engine = model[0](x), torch.autograd.Variable._execution_engine
    scale = lambda: model[0].weight.grad.mul_(world.gain)
    hidden.register_hook(lambda grad: engine.queue_callback(scale))
    return model[2](hidden)


def falls_back_to_reshape(world, model, x):
    try:
        return model(x).t().view(-1)
    except RuntimeError:
        return model(x).t().reshape(-1) * 2


LOSSES = {
    "kept aliases": reads_aliases,
    "a sum of losses with their history": sums_losses,
    "a final callback": scales_gradients_at_the_end,
    "a view that fails": falls_back_to_reshape,
    "negative zero": lambda world, model, x: (
        model(x) + torch.atan2(x[0, :3].abs() * (0.0, -0.0)[world.count() % 2], -torch.ones(3))
    ),
    "a conjugate": lambda world, model, x: model(x) + (COMPLEX, CONJUGATE)[world.count() % 2].imag,
    "autograd function": lambda world, model, x: scaled_backward(world, model(x)),
    "in-place function": lambda world, model, x: Doubling.apply(model(x)),
    "a fair coin": lambda world, model, x: model(x) * torch.empty(3).bernoulli_(0.5),
    "function by keyword": by_keyword,
    "as a plain tensor": lambda world, model, x: model(x).as_subclass(torch.Tensor),
    "checkpoint": functools.partial(checkpointed, use_reentrant=False),
    "reentrant checkpoint": functools.partial(checkpointed, use_reentrant=True),
    "random checkpoint": functools.partial(with_random_mask, use_reentrant=False),
    "random reentrant checkpoint": functools.partial(with_random_mask, use_reentrant=True),
    "function in a checkpoint": lambda world, model, x: checkpoint(
        lambda x: scaled_backward(world, model(x)).sin(), x, use_reentrant=False
    ),
    "torchscript": scripted,
    "vmap": lambda world, model, x: torch.vmap(lambda row: row.sin() * world.gain)(model(x)),
    "func.grad": lambda world, model, x: torch.func.grad(lambda h: h.sin().sum() * world.gain)(
        model(x)
    ),
    "list of indices": lambda world, model, x: model(x)[[world.count() % 5, 0]],
    "array of indices": lambda world, model, x: model(x)[numpy.array([world.count() % 5, 0])],
    "tensor as a size": lambda world, model, x: model(x)[: (x[:, 0] > 0).sum() + 1],
    "one-hot of the batch": lambda world, model, x: (
        model(x)[:, :1] * F.one_hot((x[:, 0] > 0).long())
    ),
    "deep copy": lambda world, model, x: model(x) + copy.deepcopy(model(x).detach()).mul_(2),
    "set by a number": lambda world, model, x: model(x).index_fill(
        0, torch.tensor([1]), world.gain
    ),
    **{
        function.__name__.replace("_", " "): function
        for function in (
            *(packed_in_half_precision, module_backward_hook, removed_hook, gradient_of_the_input),
            *(backward_inside, view_comes_to_require_grad, autocast_now_and_then, default_dtype),
            *(grad_mode, function_mode, dispatch_mode, custom_op, wrapped_function, weakly_cached),
            *(marked, kept_views, kept_now_and_then, read_after_a_write, own_generator, like_types),
            *(scalars_that_part, exponent_of_zero, transposed_in_memory, resolved_conjugate),
            *(factory_with_out, counts_nodes),
        )
    },
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_static_step_does_what_pytorch_does(name):
    actual = history(Setting({"dp": 1}, mode="static"), name)
    torch.testing.assert_close(actual, history(Setting(), name), **TOLERANCE)


def test_integers_are_compared_with_a_changing_float_in_the_default_dtype():
    world, counts = World(), []

    def loss_fn(model, x):
        below = torch.arange(9) < world.count() + 1e-9
        return model(x).square().mean(), {"below": below.sum()}

    step = static_step(mlp(), loss_fn)
    try:
        for dtype in [torch.float32] * 3 + [torch.float64] * 3:
            torch.set_default_dtype(dtype)
            step(BATCHES[0])
            counts.append(step.metrics["below"].item())
    finally:
        torch.set_default_dtype(torch.float32)
    assert counts == [1, 2, 3, 5, 6, 7]


@pytest.mark.parametrize("name", ["autograd function", "checkpoint", "kept views"])
def test_on_two_ranks(name):
    check_script(history, {"tp": 2}, mode="static", args=(name,))


@pytest.mark.parametrize(
    "name", ["checkpoint", "custom op", "module backward hook", "torchscript", "factory with out"]
)
def test_changing_scalars_in_such_code_cost_one_more_capture(name):
    with counting_captures() as captures:
        history(Setting({"dp": 1}, mode="static"), name)
    assert captures.call_count == 2


def static_step(model, loss_fn):
    return mw.TrainStep(*mw.parallelize(model, sgd(model), mw.Mesh(dp=1)), loss_fn)


def test_the_python_gets_the_users_own_objects():
    class Batch(dict):
        def __init__(self, **items):
            super().__init__(**items)
            self.__dict__ = self

    model, seen = mlp(), []

    def loss_fn(model, batch):
        seen.append((batch, batch.x, model[0].weight, torch.compiler.is_compiling()))
        return model(batch.pop("x")).mean()

    step = static_step(model, loss_fn)
    for x in BATCHES[:3]:
        step(batch := Batch(x=x, anything=object()))
        assert all(a is b for a, b in zip(seen.pop(), (batch, x, model[0].weight, False)))
        assert "x" not in batch


def test_a_parameter_keeps_its_class_as_a_marker():
    class Gate(nn.Parameter):
        penalty = 0.5

    def script(setting):
        model = mlp()
        model[0].weight = Gate(model[0].weight.detach())
        gates = lambda: [each for each in model.parameters() if isinstance(each, Gate)]
        loss_fn = lambda model, x: model(x).mean() + sum(g.penalty * g.abs().sum() for g in gates())
        train = setting.prepare(model, torch.optim.Adam(model.parameters()), None, loss_fn)
        return [train(x) for x in BATCHES[:2]]

    for mode in ("static", "eager"):
        actual = script(Setting({"dp": 1}, mode=mode))
        torch.testing.assert_close(actual, script(Setting()), **TOLERANCE)


def test_anomaly_detection_finds_a_nan_in_backward():
    model = mlp()
    step = static_step(model, lambda model, x: (model(x) * x[:, :1]).square().sqrt().mean())
    step(BATCHES[0])
    raises = pytest.raises(RuntimeError, match="returned nan")
    with pytest.warns(UserWarning), torch.autograd.detect_anomaly(), raises:
        step(0 * BATCHES[0])
    assert model[0].weight.isfinite().all()


def patched_softmax(model, x):
    original, F.softmax = F.softmax, lambda *args, **kwargs: 2 * original(*args, **kwargs)
    try:
        return F.softmax(model(x), -1).square().mean()
    finally:
        F.softmax = original


def stale_array(model, x):
    array = (counter := torch.zeros(2)).numpy()
    counter += 1
    return model(x).mean() * float(array[0])


def keeps_a_leaf(model, x):
    model.shift = torch.zeros(4, requires_grad=True)
    return model(x + model.shift).mean()


def uses_tangents(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent.mean()


def hooks_two_gradients(model, x):
    first, second = model(x), model(-x)
    torch.autograd.graph.register_multi_grad_hook((first, second), lambda grads: None)
    return (first * second).mean()


BREAKING = {
    "for its .grad": keeps_a_leaf,
    "forward-mode": uses_tangents,
    "an offset": lambda model, x: model(x[0] + BATCHES[1].as_strided((4,), (1,), 0)).mean(),
    "sparse": lambda model, x: model(torch.sparse.mm(SPARSE, x)).mean(),
    "calls full": lambda model, x: (
        model(x).mean() + getattr(model[0].bias, "full", model[0].bias.clone)().sum()
    ),
}
REFUSED = {
    "has been replaced": patched_softmax,
    "register_multi_grad_hook": hooks_two_gradients,
    "writes to a tensor whose memory": lambda model, x: (
        torch.from_numpy(numpy.zeros(3, dtype="f")).add_(model(x)[0]).mean()
    ),
    "holds as an array": stale_array,
    "next_functions of an autograd node": lambda model, x: model(x).grad_fn.next_functions,
    "makes a parameter": lambda model, x: (
        setattr(model, "new", nn.Parameter(torch.ones(()))) or model(x).mean() * model.new
    ),
}
SPARSE = torch.eye(5).to_sparse()


@pytest.mark.parametrize("cause", BREAKING)
def test_what_the_log_cannot_hold_breaks_the_graph(cause):
    def trained(setting):
        train = setting.prepare(model := mlp(), sgd(model), None, BREAKING[cause])
        return [train(x) for x in BATCHES]

    with pytest.warns(UserWarning, match=cause):
        actual = trained(Setting({"dp": 1}, mode="static"))
    torch.testing.assert_close(actual, trained(Setting()), **TOLERANCE)


@pytest.mark.parametrize("cause", REFUSED)
def test_what_the_log_cannot_hold_is_refused(cause):
    with pytest.raises(mw.MeshwrightError, match=f"(?s){cause}.*static=False"):
        static_step(mlp(), REFUSED[cause])(BATCHES[0])


def test_torchscript_that_has_been_optimized_is_right_or_refused():
    function = torch.jit.CompilationUnit(inspect.getsource(scripted_sum)).scripted_sum
    loss_fn = lambda model, x: (function(model(x), model[0].bias, 2.0) + model(x)).mean()
    plain, model = mlp(), mlp()
    for _ in range(4):
        plain.zero_grad()
        loss_fn(plain, BATCHES[0]).backward()
    try:
        static_step(model, loss_fn).backward(BATCHES[0])
    except mw.MeshwrightError as error:
        assert "backward cannot be seen" in str(error)
    else:
        torch.testing.assert_close(whole(model[0].bias.grad), plain[0].bias.grad)


def test_after_a_failed_step_tables_have_values_and_activations_say_that_they_have_none():
    log = {}

    def loss_fn(model, x):
        log["table"], log["hidden"] = torch.arange(3) * 2, model(x)
        raise KeyError("planted")

    with pytest.raises(KeyError, match="planted"):
        static_step(mlp(), loss_fn)(BATCHES[0])
    assert log["table"].tolist() == [0, 2, 4]
    with pytest.raises(mw.MeshwrightError, match="has no values"):
        log["hidden"] + 1


def test_a_buffer_that_a_refused_step_has_filled_stays_filled():
    model, calls = mlp(), []
    model.register_buffer("mean", torch.zeros(4))

    def loss_fn(model, x):
        if not calls:
            calls.append(model.mean.copy_(x.mean(0)))
        return model(x - model.mean).grad_fn.next_functions

    with pytest.raises(mw.MeshwrightError, match="static=False"):
        static_step(model, loss_fn)(BATCHES[0])
    torch.testing.assert_close(whole(model.mean), BATCHES[0].mean(0))


def test_a_copied_generator_state_from_inside_the_last_step_is_refused():
    states = [torch.get_rng_state()]

    def loss_fn(model, x):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(states[-1])
            noise = torch.randn(4)
            states.append(torch.get_rng_state().clone())
        return model(x + noise).mean()

    step = static_step(mlp(), loss_fn)
    step(BATCHES[0])
    with pytest.raises(mw.MeshwrightError, match="had not run yet"):
        step(BATCHES[0])


def test_a_hook_on_a_parameters_autograd_node_breaks_the_graph():
    model = mlp()
    step = static_step(model, lambda model, x: model(x).mean())
    node = torch.autograd.graph.get_gradient_edge(model[0].bias).node
    step(BATCHES[0])
    node.register_prehook(lambda grads: (grads[0] * 0,))
    with pytest.warns(UserWarning, match="AccumulateGrad"):
        step.backward(BATCHES[0])
    assert not whole(model[0].bias.grad).any() and whole(model[2].bias.grad).all()


@pytest.mark.parametrize("write", [False, True])
def test_differentiating_into_an_earlier_step_is_refused(write):
    kept = [torch.zeros(3)]

    def loss_fn(model, x):
        result = model(x) * 2
        result[0].add_(kept[-1]) if write else (result := result + kept[-1].sin())
        kept.append(result[0] * 2)
        return result.mean()

    step = static_step(mlp(), loss_fn)
    step(BATCHES[0])
    with pytest.raises(mw.MeshwrightError, match="lies outside this backward pass"):
        step(BATCHES[0])


def test_a_prediction_keeps_objects_that_are_no_containers():
    class Policy(nn.Linear):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1.0, validate_args=False), {"a"}

    model = Policy(4, 3)
    expected = model(BATCHES[0])[0].mean.detach()
    normal, tags = static_step(model, lambda m, x: m(x)[0].mean.sum()).predict(BATCHES[0])
    torch.testing.assert_close(whole(normal.mean), expected)
    assert tags == {"a"}


def test_predictions_that_view_each_other_still_do():
    class Pooling(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return hidden.T[1], hidden, hidden

    column, hidden, again = static_step(Pooling(4, 3), None).predict(BATCHES[0])
    assert again is hidden and column.all()
    hidden.zero_()
    assert not column.any()


def test_a_backward_inside_an_evaluation_adds_to_the_gradients():
    def loss_fn(model, x):
        with torch.enable_grad():
            model(x).sum().backward()
        return model(x).mean()

    plain, model = mlp(), mlp()
    step = static_step(model, loss_fn)
    for batch in BATCHES[:2]:
        loss_fn(plain, batch)
        step.evaluate(batch)
    torch.testing.assert_close(whole(model[0].bias.grad), plain[0].bias.grad)


def test_planning_takes_nothing_from_iterators_and_changes_no_key():
    model, turns, keys = mlp(), [iter(range(1, 9))], {0: None}
    count, model[0].weight.uses = iter(range(1, 9)).__next__, []

    def forward():
        model[0].weight.uses.append(next(turns[0]) + count())
        keys[keys.popitem()[0] + 1] = None

    with leaving_no_trace([forward]):
        forward()
    forward()
    assert (model[0].weight.uses, keys) == ([2], {1: None})


def test_a_step_holds_on_to_no_batch():
    step = static_step(mlp(), lambda model, x: model(x).mean())
    gc.disable()
    try:
        for x in BATCHES[:3]:
            step(x := x.clone())
            batch = weakref.ref(x)
            del x
        assert batch() is None
    finally:
        gc.enable()


def test_a_prediction_keeps_its_attributes():
    def annotate(module, args, output):
        output.lengths, output.total = [1, 2], output.sum()

    model = mlp()
    model.register_forward_hook(annotate)
    step = static_step(model, lambda model, x: model(x).mean())
    for x in BATCHES[:2]:
        output = step.predict(x)
        assert output.lengths == [1, 2]
        torch.testing.assert_close(whole(output.total), whole(output).sum())
