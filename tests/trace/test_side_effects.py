"""What a static step's Python does happens once a step, and planning leaves no trace."""

import itertools
import random
from unittest import mock

import numpy
import pytest
import torch
import torch.nn.functional as F
import torch.nn.utils.prune
from torch import nn

import meshwright as mw
import zoo
from meshwright.comm import world
from meshwright.runtime import programs
from oracle import TOLERANCE, Setting, check_script, sgd, short_id, whole
from ranks import run_ranks
from spying import counting_captures

BATCHES = list(torch.randn(7, 5, 4, generator=torch.Generator().manual_seed(0)))
LAYOUTS = [
    ({"dp": 2}, mw.Plan(zero=3)),
    ({"tp": 2}, mw.Plan()),
    ({"pp": 2}, mw.Plan(microbatches=2)),
]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 3))


def squared(model, x):
    return model(x).square().mean()


def trained(setting, model, loss_fn, after=lambda: None, batches=BATCHES):
    train = setting.prepare(model, sgd(model), batches[0], loss_fn)
    return [(train(batch), whole(after()) or 0) for batch in batches]


def keeping_the_last(setting):
    model, log = mlp(), {}
    model[2].register_forward_hook(lambda _, x, y: log.update(hidden=y.detach(), peak=y.max()))
    return trained(setting, model, squared, lambda: dict(log))


def keeping_all(setting):
    model, log = mlp(), []
    model[2].register_forward_hook(lambda _, x, y: log.append(y.detach().mean(1)))
    return trained(setting, model, squared), log


def keeping_gradients(setting):
    model, log = mlp(), []

    def loss_fn(model, x):
        (output := model(x)).register_hook(lambda grad: log.append(grad.abs().sum()))
        return output.square().mean()

    return trained(setting, model, loss_fn), log


def counting(setting):
    model, counts, ticks = mlp(), {"calls": 0}, itertools.count(1)

    def loss_fn(model, x):
        counts["calls"] += 1
        return squared(model, x) * counts["calls"] / (1 + next(ticks))

    return trained(setting, model, loss_fn), counts, next(ticks)


@pytest.mark.parametrize("script", [keeping_the_last, keeping_all, keeping_gradients, counting])
@pytest.mark.parametrize(("axes", "plan"), LAYOUTS, ids=short_id)
def test_side_effects_happen_once_a_step(script, axes, plan):
    check_script(script, axes, plan, "static")


def test_planning_and_resizing_print_nothing(capsys):
    loss_fn = lambda model, x: print("called") or squared(model, x)
    mw.auto_plan(mlp(), BATCHES[0], devices=2, loss_fn=loss_fn)
    batches = [batch[n:] for n, batch in enumerate(BATCHES[:4])]
    trained(Setting({"dp": 1}, mode="static"), mlp(), loss_fn, batches=batches)
    assert capsys.readouterr().out == "called\n" * 4


def hidden_states(setting):
    model, batch = zoo.build("llama"), zoo.batch("llama")

    def loss_fn(model, batch):
        output = model(**batch, output_hidden_states=True)
        return output.loss + sum(n * h.square().mean() for n, h in enumerate(output.hidden_states))

    history = trained(setting, model, loss_fn, batches=[batch] * 3)
    return history, model(**batch, output_hidden_states=True).hidden_states


def test_hooks_that_transformers_installs_in_forward_are_installed_once():
    check_script(hidden_states, {"tp": 2}, mode="static")


def test_a_step_that_is_always_captured_warns_once_with_the_line():
    calls = itertools.count(1)
    loss_fn = lambda model, x: F.softplus(model(x), beta=1 + next(calls) / 8).mean()
    with pytest.warns(UserWarning, match=r"(?s)captured again.*beta=1 \+ next") as caught:
        trained(Setting({"dp": 1}, mode="static"), mlp(), loss_fn)
    assert len(caught) == 1


@pytest.mark.parametrize("script", [keeping_the_last, keeping_all, keeping_gradients, counting])
def test_logging_and_counting_cost_no_capture(script):
    with counting_captures() as captures:
        script(Setting({"dp": 1}, mode="static"))
    assert captures.call_count == (2 if script is counting else 1)


USES_OF_A_NUMBER = {
    "arithmetic": lambda h, a: (a * h + a - h / a) * (a - h),
    "alpha": lambda h, a: torch.add(h, h.sin(), alpha=a),
    "power": lambda h, a: (h.abs() + 1) ** a,
    "base": lambda h, a: a**h,
    "remainder": lambda h, a: h % a + h.fmod(a),
    "clamp": lambda h, a: h.clamp(-a, a) + h.clamp(min=a / 4) + h.clamp_max(a / 8),
    "comparison": lambda h, a: torch.where(h > a - 0.3, h, a),
    "masked_fill": lambda h, a: h.masked_fill(h < 0, a),
    "factories": lambda h, a: h * torch.full_like(h, a) + h.new_full((3,), a) * torch.tensor(a),
    "lerp": lambda h, a: h.lerp(h.cos(), a),
    "leaky_relu": lambda h, a: F.leaky_relu(h, a),
    "temperature": lambda h, a: (h / a).log_softmax(-1),
    "label smoothing": lambda h, a: F.cross_entropy(h, torch.arange(5) % 3, label_smoothing=a),
}


def annealed(setting, use):
    weight = [0.9]

    def anneal():
        weight[0] *= 0.8

    loss_fn = lambda model, x: USES_OF_A_NUMBER[use](model(x), weight[0]).square().mean()
    build = programs.Programs.build
    spy = mock.patch.object(programs.Programs, "build", autospec=True, side_effect=build)
    with spy as built, counting_captures() as captures:
        history = trained(setting, mlp(), loss_fn, anneal)
    if setting.axes is None:
        return history
    assert built.call_count == 2
    assert captures.call_count == (len(BATCHES) if use in ("base", "label smoothing") else 2)
    return history


@pytest.mark.filterwarnings("ignore:the model is captured again")
@pytest.mark.parametrize("use", USES_OF_A_NUMBER)
def test_an_annealed_number_costs_one_more_compilation(use):
    actual = annealed(Setting({"dp": 1}, mode="static"), use)
    torch.testing.assert_close(actual, annealed(Setting(), use), **TOLERANCE)


def test_an_annealed_number_on_two_ranks():
    check_script(annealed, {"dp": 2}, mode="static", args=("arithmetic",))


@pytest.mark.parametrize("read", ["item", "tolist", "numpy"])
def test_a_read_inside_the_users_try_gets_its_value(read):
    def loss_fn(model, x):
        loss = squared(model, x)
        try:
            return loss * float(getattr(loss.detach(), read)())
        except Exception:
            return loss

    with pytest.warns(UserWarning, match="graph break"):
        actual = trained(Setting({"dp": 1}, mode="static"), mlp(), loss_fn)
    torch.testing.assert_close(actual, trained(Setting(), mlp(), loss_fn))


def seeded_in_a_fork(model, loss, log):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return loss * torch.rand(())


def seeded_twice(model, loss, log):
    noise = torch.rand(())
    torch.manual_seed(3)
    return loss * noise * torch.rand(())


def rewound(model, loss, log):
    with torch.random.fork_rng():
        noise = torch.rand(())
    return loss * (noise + torch.randint(5, 6, ()))


def writing_an_array(model, loss, log):
    loss = loss * log["tensor"].sum()
    log["array"] += 1
    return loss


def retaining(model, loss, log):
    log["loss"] = loss
    loss.retain_grad()
    return loss


REFUSED = {"changes an array": writing_an_array}
BREAKING = {
    "between two random ops": seeded_twice,
    "rewinds": rewound,
    "for its .grad": retaining,
    "prints the values": lambda model, loss, log: log.update(text=f"{loss:.3f}") or loss,
    "depends on the values": lambda model, loss, log: loss * torch.tensor([loss.detach()]).sum(),
    "sets requires_grad": lambda model, loss, log: model[0].requires_grad_(False) and loss,
}
FOLLOWED = {
    "seeded in a fork": seeded_in_a_fork,
    "reading the seed": lambda model, loss, log: loss * (1 + torch.initial_seed()),
    "hooking a weight": lambda model, loss, log: model[0].bias.register_hook(torch.neg) and loss,
}


def with_a_habit(setting, cause):
    log = {"array": numpy.ones(1, "float32")}
    log["tensor"] = torch.from_numpy(log["array"])
    habit = (REFUSED | BREAKING | FOLLOWED)[cause]
    history = trained(setting, mlp(), lambda model, x: habit(model, squared(model, x), log))
    return history, torch.rand(2)


@pytest.mark.filterwarnings("ignore:the model is captured again")
@pytest.mark.parametrize("habit", FOLLOWED)
def test_seeds_and_hooks_that_the_step_sets_are_followed(habit):
    actual = with_a_habit(Setting({"dp": 1}, mode="static"), habit)
    torch.testing.assert_close(actual, with_a_habit(Setting(), habit))


@pytest.mark.parametrize("cause", BREAKING)
def test_what_a_capture_would_lose_breaks_the_graph(cause):
    with pytest.warns(UserWarning, match=cause):
        actual = with_a_habit(Setting({"dp": 1}, mode="static"), cause)
    torch.testing.assert_close(actual, with_a_habit(Setting(), cause))


@pytest.mark.parametrize("cause", REFUSED)
def test_what_a_capture_would_lose_is_refused_and_runs_eagerly(cause):
    with pytest.raises(mw.MeshwrightError, match=rf"(?s){cause}.*static=False"):
        with_a_habit(Setting({"dp": 1}, mode="static"), cause)
    expected = with_a_habit(Setting(), cause)
    torch.testing.assert_close(with_a_habit(Setting({"dp": 1}, mode="eager"), cause), expected)


def test_llava_is_captured_though_it_puts_a_tensor_in_a_message():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 2
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
        text_config=transformers.LlamaConfig(**sizes, vocab_size=32, use_cache=False),
        image_token_index=31,
    )
    ids = torch.arange(21).view(3, 7).index_fill(1, torch.arange(1, 5), 31)
    batch = {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(3, 3, 8, 8)}

    def history(setting):
        torch.manual_seed(0)
        model = transformers.LlavaForConditionalGeneration(config)
        steps = trained(setting, model, None, batches=[batch] * 3)
        return torch.tensor([loss_and_norm for loss_and_norm, _ in steps])

    torch.testing.assert_close(history(Setting({"dp": 1}, mode="static")), history(Setting()))


def test_a_generator_made_in_the_step_draws_anew():
    log = {}
    loss_fn = lambda model, x: log.update(drawn=random.Random().random()) or squared(model, x)
    history = trained(Setting({"dp": 1}, mode="static"), mlp(), loss_fn, lambda: log["drawn"])
    assert len({drawn for _, drawn in history}) == len(BATCHES)


def test_a_list_that_is_kept_twice_stays_one():
    log = {}

    def loss_fn(model, x):
        log["a"] = log["b"] = [1]
        return squared(model, x)

    history = trained(
        Setting({"dp": 1}, mode="static"), mlp(), loss_fn, lambda: log["a"] is log["b"]
    )
    assert all(is_one for _, is_one in history)


def test_a_loss_reads_the_last_steps_gradient_norm():
    model, read, norms = mlp(), {}, []

    def loss_fn(model, x):
        read["norm"] = None if step.grad_norm is None else step.grad_norm + 0
        return squared(model, x)

    step = mw.TrainStep(*mw.parallelize(model, sgd(model), mw.Mesh(dp=1)), loss_fn)
    for batch in BATCHES:
        step(batch)
        assert read["norm"] == (norms[-1] if norms else None)
        norms.append(step.grad_norm.item())


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x[:, None])[0]


def reparametrized(setting, how):
    model = mlp()
    if how == "pruned":
        nn.utils.prune.l1_unstructured(model[2], "weight", 0.5)
    elif how == "weight_norm":
        nn.utils.parametrizations.weight_norm(model[2])
    elif how == "spectral_norm":
        nn.utils.parametrizations.spectral_norm(model[2])
    else:
        model[4] = Recurrent(7, 3)
    with counting_captures() as capture:
        history = trained(setting, model, squared)
    assert capture.call_count <= 2
    return history


@pytest.mark.parametrize("how", ["pruned", "weight_norm", "spectral_norm", "recurrent"])
def test_modules_that_rebuild_their_weights_are_not_captured_on_every_step(how):
    check_script(reparametrized, {"dp": 2}, mode="static", args=(how,))


def adapted_experts(setting):
    import peft

    names = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=names)
    config.init_lora_weights = False
    model = peft.get_peft_model(zoo.build("mixtral"), config)
    with counting_captures() as capture:
        history = trained(setting, model, None, batches=[zoo.batch("mixtral", n) for n in range(4)])
    assert capture.call_count <= 2
    return history


@pytest.mark.parametrize("axes", [{"dp": 2}, {"tp": 2}], ids=short_id)
def test_lora_on_experts(axes):
    check_script(adapted_experts, axes, mode="static")


def writing_to_the_batch(setting):
    model, x = mlp(), BATCHES[0].clone()
    model[0].register_forward_pre_hook(lambda _, args: args[0].mul_(0.5))
    return trained(setting, model, squared, batches=[x] * 3), x


@pytest.mark.parametrize("mode", ["static", "eager", "loop"])
def test_a_write_to_the_batch_reaches_the_caller(mode):
    check_script(writing_to_the_batch, {"dp": 2}, mode=mode)


def writing_to_one_name(setting, other):
    x = torch.ones(5, 4)
    loss_fn = lambda model, batch: squared(model, batch[0].mul_(2) + batch[1])
    return trained(setting, mlp(), loss_fn, batches=[[x, other(x)]]), x


def test_a_write_to_one_of_two_names_for_a_tensor_reaches_both_or_is_refused():
    static, eager = (Setting({"dp": 1}, mode=mode) for mode in ("static", "eager"))
    expected = writing_to_one_name(Setting(), lambda x: x)
    torch.testing.assert_close(writing_to_one_name(static, lambda x: x), expected)
    for setting, other in [(static, torch.detach), (eager, lambda x: x)]:
        with pytest.raises(mw.MeshwrightError, match="clone it first"):
            writing_to_one_name(setting, other)


def weighted_apart():
    weights = torch.full((3,), 1.0 + world.rank())
    loss_fn = lambda model, x: (model(x) * weights).sum()
    with pytest.raises(mw.MeshwrightError, match="with other values from outside the model"):
        trained(Setting({"dp": 2}, mode="static"), mlp(), loss_fn)


def test_a_tensor_from_outside_that_differs_between_ranks_is_refused():
    run_ranks(2, weighted_apart)


def drifting_apart(holder):
    model = mlp()
    model.register_buffer("gain", torch.ones(3))
    teacher = nn.Parameter(torch.ones(3), requires_grad=False)
    tensor = {"buffer": model.gain, "teacher": teacher, "closure": torch.ones(3)}[holder]
    loss_fn = lambda model, x: (model(x) * tensor).sum()
    train = Setting({"dp": 2}, mode="static").prepare(model, sgd(model), None, loss_fn)
    train(BATCHES[0]), train(BATCHES[1])
    if world.rank() == 1:
        tensor[1] += 0.01
    cause = "the buffer gain" if holder == "buffer" else "other values from outside the model"
    with pytest.raises(mw.MeshwrightError, match=cause):
        train(BATCHES[2])


@pytest.mark.parametrize("holder", ["buffer", "teacher", "closure"])
def test_a_tensor_that_one_rank_changes_on_a_later_step_is_refused(holder):
    run_ranks(2, drifting_apart, holder)


def powers(setting):
    exponents, log = iter([3.0, 2.0, 0.5, -0.5, 1.5]), []

    def loss_fn(model, x):
        log.append(torch.tensor([-torch.inf, -0.0, 4.0]) ** next(exponents))
        return squared(model, x)

    trained(setting, mlp(), loss_fn, batches=BATCHES[:1] * 5)
    return log


def test_a_changing_exponent_takes_roots_as_a_fixed_one_does():
    actual = powers(Setting({"dp": 1}, mode="static"))
    torch.testing.assert_close(actual, powers(Setting()), equal_nan=True)
