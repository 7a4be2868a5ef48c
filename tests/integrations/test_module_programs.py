"""In an accelerate loop, a model's calls are programs, and the rest of the loop is eager."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import accelerate
import pytest
import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.data import DataLoader

import meshwright as mw
import zoo
from meshwright.comm import world
from meshwright.integrations.one_process import set_global_batches
from meshwright.runtime.program import Program
from oracle import TOLERANCE, held_share, short_id, whole, world_of
from ranks import run_ranks

slow = pytest.mark.slow


def _accelerator(axes, plan=None, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    if axes is None:
        return accelerate.Accelerator(cpu=True)
    return mw.Accelerator(mw.Mesh(**axes) if axes else None, plan, **options)


@contextlib.contextmanager
def _programs():
    """Yields a function that lists the programs that have run."""
    with mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as spy:
        yield lambda: [call.args[0] for call in spy.call_args_list]


def _check(script, axes, plan=None, *args):
    expected = script(None, None, *args)
    for actual in run_ranks(world_of(axes) if axes else 2, script, axes, plan, *args):
        torch.testing.assert_close(actual, expected, **TOLERANCE)


def _takes_a_jacobian(axes, plan):
    torch.manual_seed(0)
    model = _accelerator(axes, plan).prepare(nn.Sequential(nn.Linear(6, 5), nn.Tanh()))
    return whole(torch.autograd.functional.jacobian(model, torch.randn(3, 6), vectorize=True))


def test_batched_gradients_pass_through_a_program():
    _check(_takes_a_jacobian, {"dp": 2})


class Retaining(nn.Linear):
    def forward(self, x):
        x.retain_grad()
        return super().forward(x)


def _retains_an_inputs_gradient(axes, plan):
    torch.manual_seed(0)
    model = _accelerator(axes, plan).prepare(Retaining(3, 2))
    model(x := torch.randn(5, 3, requires_grad=True) * 2).sum().backward()
    return x.grad


def test_an_input_of_a_program_retains_its_gradient():
    _check(_retains_an_inputs_gradient, {"dp": 2})


def _distills(axes, plan):
    accelerator, losses = _accelerator(axes, plan), []
    student, teacher = zoo.build("llama"), zoo.build("qwen2").eval()
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
    student, teacher, optimizer = accelerator.prepare(student, teacher, optimizer)
    with _programs() as programs:
        for seed in range(2):
            batch = zoo.batch("llama", seed) | {"use_cache": False}
            output = student(**batch)
            with torch.no_grad():
                target = teacher(**batch).logits
            losses.append(output.loss.item())
            accelerator.backward(output.loss + F.mse_loss(output.logits, target))
            optimizer.step()
            optimizer.zero_grad()
    if axes:
        forward, of_teacher, backward = programs()[-3:]
        assert forward.backward is backward and of_teacher.backward is None
        assert of_teacher.schedule.microbatches == backward.schedule.microbatches == 2
        assert held_share(teacher) < 0.7
    return losses, whole(dict(student.state_dict()))


@slow
@pytest.mark.parametrize(
    ("axes", "plan"),
    [({"pp": 2}, mw.Plan(microbatches=2)), ({"dp": 2}, mw.Plan(zero=3, microbatches=2))],
    ids=short_id,
)
def test_a_student_and_its_teacher_get_programs_with_microbatches(axes, plan):
    _check(_distills, axes, plan)


class Denoiser(nn.Module):
    """It takes other arguments than the loader's batch has, and branches on a value."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 8)
        block = lambda: nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 8))
        self.blocks, self.head = nn.Sequential(block(), block()), nn.Linear(8, 4)

    def forward(self, noisy, time, *, target):
        hidden = self.embed(noisy) + time[:, None]
        hidden = hidden if hidden.mean() > 0.3 else -hidden
        return F.mse_loss(self.head(self.blocks(hidden)), target)


def _denoises(axes, plan, folder):
    accelerator, losses = _accelerator(axes, plan), []
    torch.manual_seed(0)
    model, data = Denoiser(), [{"image": image} for image in torch.randn(15, 4)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 5))
    if axes:  # a script that resumes does so before its first call
        accelerator.load_state(accelerator.save_state(folder))
    torch.manual_seed(1)
    with _programs() as programs:
        for batch in loader:
            noise, time = torch.randn_like(batch["image"]), torch.rand(5)
            accelerator.backward(loss := model(batch["image"] + noise, time, target=noise))
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    if axes:
        assert held_share(model) < 0.7
        modules = {node.module for each in programs() for node in each.graph.nodes}
        assert any(name.startswith("blocks.") for name in modules)
        assert all(each.schedule.microbatches == 2 for each in programs())
    return losses, whole(dict(model.state_dict()))


@pytest.mark.parametrize("axis", ["tp", pytest.param("pp", marks=slow)])
def test_the_plan_comes_from_the_first_call_and_programs_go_on_after_a_break(axis, tmp_path):
    _check(_denoises, {axis: 2}, mw.Plan(microbatches=2), tmp_path)


def test_the_planner_waits_for_the_first_call_too():
    accelerator = _accelerator({})
    accelerator.parallelizer.has_mesh = False  # as with several processes
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    plain, x = copy.deepcopy(model), torch.randn(5, 4)
    model, _ = accelerator.prepare(model, DataLoader(torch.randn(6, 7), 2))
    with pytest.warns(UserWarning, match="the planner chose"):
        torch.testing.assert_close(whole(model(x)), plain(x))
    accelerator.end_training()


def _interrupts(module, args):
    raise KeyboardInterrupt


def _gathers(module, args, output):
    module.seen.append(output.full())


def test_calls_that_no_program_can_follow_leave_nothing_behind():
    accelerator, x = _accelerator({"dp": 1}), torch.randn(5, 4)
    plain = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
    model = accelerator.prepare(copy.deepcopy(plain))
    with model[1].register_forward_pre_hook(_interrupts), pytest.raises(KeyboardInterrupt):
        model(x)
    with pytest.raises(RuntimeError):
        model(x[:, :3])
    assert type(torch.ones(1) + 1) is torch.Tensor
    model.eval()[0].seen = []
    with model[0].register_forward_hook(_gathers), pytest.warns(UserWarning, match="full"):
        torch.testing.assert_close(whole(model(x)), plain(x))
    torch.testing.assert_close(model[0].seen, [plain[0](x)])
    accelerator.end_training()


@pytest.mark.parametrize("static", [pytest.param(False, marks=slow), True])
def test_inner_outputs_get_their_gradients(static):
    def gradients(model):
        output = model(**zoo.batch("llama"), output_hidden_states=True)
        output.hidden_states[1].retain_grad()
        output.logits.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        output.loss.backward()
        return whole([output.hidden_states[1].grad, model.lm_head.weight.grad])

    accelerator = _accelerator({"dp": 1}, static=static)
    with _programs() as programs:
        actual = gradients(accelerator.prepare(zoo.build("llama")))
    torch.testing.assert_close(actual, gradients(zoo.build("llama")), **TOLERANCE)
    assert bool(programs()) == static
    accelerator.end_training()


BATCHES = list(torch.randn(3, 5, 4, generator=torch.Generator().manual_seed(0)))


class Twins(nn.Module):
    """Two networks. `forward(self, x)` says what a call does with them."""

    def __init__(self, forward):
        super().__init__()
        torch.manual_seed(0)
        network = lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.first, self.second, self.function = network(), network(), forward

    def forward(self, x):
        return self.function(self, x)


def _updates_in_turn(axes, plan):
    """The first network's weights change before the second's backward, as an actor's do."""
    accelerator, model = _accelerator(axes, plan), Twins(lambda m, x: (m.first(x), m.second(x)))
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in model.children()]
    model, *optimizers = accelerator.prepare(model, *optimizers)
    for x in BATCHES[:2]:
        for output, optimizer in zip(model(x), optimizers, strict=True):
            accelerator.backward(output.square().mean())
            optimizer.step()
            optimizer.zero_grad()
    return whole(dict(model.state_dict()))


@slow
def test_a_weight_that_backward_does_not_need_may_change_before_it():
    _check(_updates_in_turn, {"dp": 2}, mw.Plan(zero=3))


def _slope(model, x):
    output = model.second(model.first(x.requires_grad_()))
    return torch.autograd.grad(output.sum(), x, create_graph=True)[0]


def _read_by_one_rank(model, x):
    scale = model.first(x).mean()
    if not isinstance(model.first[0].weight, mw.ShardedTensor) or world.rank() == 0:
        scale.item()
    return model.second(x) * scale


def _chain(model, x):
    return model.second(model.first(x))


def _gradients(axes, plan, forward):
    accelerator = _accelerator(axes, plan)
    model = accelerator.prepare(Twins(forward))
    for x in BATCHES:
        accelerator.backward(model(x.clone()).square().mean())
    return whole([weight.grad for weight in model.parameters()])


@slow
@pytest.mark.parametrize("forward", [_slope, _read_by_one_rank])
def test_the_ranks_stay_in_step_through_an_eager_replay(forward):
    _check(_gradients, {"dp": 2}, mw.Plan(zero=3), forward)


def test_a_call_that_offloads_is_still_a_program():
    with _programs() as programs:
        actual = _gradients({"dp": 1}, mw.Plan(offload=["activations"]), _chain)
    set_global_batches(False)
    torch.testing.assert_close(actual, _gradients(None, None, _chain))
    assert len(programs()) == 2 * len(BATCHES)


def test_a_loss_that_is_kept_after_backward_holds_no_inputs():
    accelerator, scale = _accelerator({"dp": 1}), torch.ones(4)
    held, watch = [scale], weakref.ref(scale)
    model = accelerator.prepare(Twins(lambda m, x: (_chain(m, x) * held.pop()).sum()))
    del scale
    accelerator.backward(loss := model(BATCHES[0]))
    gc.collect()
    assert watch() is None
    with pytest.raises(RuntimeError, match="through the graph a second time"):
        loss.backward()
    accelerator.end_training()
