"""Ways into and out of a parallelized model, other than calling its root and using the result."""

import copy
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import meshwright as mw
import zoo
from meshwright.comm import world
from oracle import Setting, check_script, loop_step, sgd, short_id, whole
from ranks import run_ranks

BATCHES = list(torch.randn(3, 5, 6, generator=torch.Generator().manual_seed(0)))
X = BATCHES[0]


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(6, 9), nn.Tanh()), nn.Linear(9, 6))


def squared(model, x):
    return (model(x).float() - 1).square().mean()


def _parts(axes):
    model, ids = zoo.build("lora", num_hidden_layers=1), zoo.batch("llama", rows=4)["input_ids"]
    mw.parallelize(model, None, mw.Mesh(**axes), mw.Plan(precision="bf16"), example=[ids])
    inner, seen = model.get_base_model(), []
    inner.model.layers[0].mlp.register_forward_hook(lambda _, args, out: seen.append(out))
    calls = [inner.model, lambda ids: model.generate(input_ids=ids, max_new_tokens=1)]
    for call in calls:
        with pytest.raises(mw.MeshwrightError, match="disagree on the batch"):
            call(ids.roll(world.rank(), 0))
        call(ids)
        assert seen[-1].dtype == torch.bfloat16
        assert len(seen[-1].local()) == 4 // axes.get("dp", 1)


@pytest.mark.parametrize("axes", [{"dp": 2}, {"tp": 2}], ids=short_id)
def test_a_part_gets_the_batch_check_the_split_and_the_precision(axes):
    run_ranks(2, _parts, axes)


def _by_parts(setting, reentrant):
    def loss(model, x):
        hidden = checkpoint(model[0], x.clone().requires_grad_(), use_reentrant=reentrant)
        return model[1](hidden).square().mean()

    model = layers()
    train = setting.prepare(model, sgd(model), None, loss)
    return [train(x) for x in BATCHES], dict(model.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode", ["loop", "eager"])
def test_training_by_calling_the_parts(mode, reentrant):
    check_script(_by_parts, {"dp": 2}, mw.Plan(zero=3), mode, [reentrant])


def _interrupted():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = mw.parallelize(layers(), None, mw.Mesh(dp=2))[0]
    with model[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(X)
    return len(model[0](X).local())


def test_an_interrupted_call_does_not_swallow_the_next():
    assert run_ranks(2, _interrupted) == [3, 2]


def _own_collective(setting):
    uses_collective = bool(setting.axes)

    def loss(model, x):
        output, count = model(x), torch.tensor(len(x))
        if uses_collective:
            dist.all_reduce(count)
        return output.square().sum() / count

    model = layers()
    train = setting.prepare(model, sgd(model), None, loss)
    if uses_collective:
        with pytest.raises(mw.MeshwrightError, match="collective.*drop it"):
            train(X)
        with pytest.raises(mw.MeshwrightError, match="collective.*drop it"):
            dist.all_reduce(model(X).detach())
    uses_collective, history = False, []
    for x in BATCHES:
        history.append(train(x))
        if setting.axes:
            dist.barrier()
    return history, dict(model.state_dict())


@pytest.mark.parametrize("mode", ["loop", "eager"])
def test_a_collective_in_the_loss_is_refused_and_one_between_steps_is_not(mode):
    check_script(_own_collective, {"dp": 2}, None, mode)


def _collective_in_backward(mode):
    class Summed(nn.Linear):
        def forward(self, x):
            (output := super().forward(x)).register_hook(times_the_ranks)
            return output.square().mean()

    def times_the_ranks(grad):
        dist.all_reduce(count := torch.ones(()))
        return grad * count

    model = Summed(6, 2)
    train = Setting({"dp": 2}, mode=mode).prepare(model, sgd(model), None, lambda m, x: m(x))
    with pytest.raises(mw.MeshwrightError, match="collective"):
        train(X)


@pytest.mark.parametrize("mode", ["loop", "eager", "static"])
def test_a_collective_in_backward_is_refused(mode):
    run_ranks(2, _collective_in_backward, mode)


def _frozen_teacher(mode, seed_of_rank_1):
    model = layers()
    torch.manual_seed(seed_of_rank_1 * world.rank())
    teacher = nn.Linear(6, 6).requires_grad_(False)
    torch.manual_seed(0)
    loss = lambda model, x: (model(x) - teacher(x)).square().mean()
    return Setting({"dp": 2}, mode=mode).prepare(model, sgd(model), None, loss)(X)


def _frozen_teachers(mode):
    with pytest.raises(mw.MeshwrightError, match="(other|different) values"):
        _frozen_teacher(mode, 1)
    return _frozen_teacher(mode, 0)


@pytest.mark.parametrize("mode", ["eager", "static"])
def test_a_frozen_teacher_that_differs_between_ranks_is_refused(mode):
    first, second = run_ranks(2, _frozen_teachers, mode)
    torch.testing.assert_close(first, second)


def _unseen_parameters():
    model = mw.parallelize(layers(), None, mw.Mesh(dp=2))[0]
    torch.manual_seed(world.rank())
    head, weight = nn.Linear(6, 2), nn.Parameter(torch.rand(()))
    with pytest.raises(mw.MeshwrightError, match="disagree on the values.*part of the model"):
        head(model(X))
    model.append(head)
    reference = nn.Sequential(*layers(), nn.Linear(6, 2))
    reference.load_state_dict(mw.full_state_dict(model))
    torch.testing.assert_close(model(X).full(), reference(X))

    class Mean(nn.Linear):
        def forward(self, x):
            return super().forward(x).mean()

    model = mw.parallelize(Mean(6, 2), None, mw.Mesh(dp=2))[0]
    with pytest.raises(mw.MeshwrightError, match="disagree on the loss"):
        (model(X) * weight).backward()


def test_unseen_parameters_that_differ_between_ranks_are_refused():
    run_ranks(2, _unseen_parameters)


def _side_doors(setting, use):
    """A hook takes a tensor out of the model, and puts another in."""
    model, kept, shift = layers(), [], torch.full((9,), 0.1, requires_grad=True)
    model[0].register_forward_hook(lambda _, args, output: output + shift)
    model[1].register_forward_pre_hook(lambda _, args: kept.append(args[0]))
    setting.prepare(model, None, None)
    for _ in range(2):
        output = model(X).float()
        use(output, kept.pop()).backward()
    return [p.grad for p in model.parameters() if p.grad is not None], shift.grad


def with_the_output(output, hidden):
    return (output - 1).square().mean() + hidden.T.square().mean()


def alone(output, hidden):
    return torch.stack([hidden, hidden]).mean()


def gathered(output, hidden):
    return (
        output.mean() + (hidden.full() if isinstance(hidden, mw.ShardedTensor) else hidden).mean()
    )


@pytest.mark.parametrize("use", [with_the_output, alone, gathered])
def test_fp16_gradients_are_true_by_every_way_in_and_out(use):
    plan = mw.Plan(precision="fp16", zero=1)
    check_script(_side_doors, {"dp": 2}, plan, "loop", [use], rtol=3e-3, atol=3e-4)


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, tensor: tensor * 2)


def _slope(model, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(squared(model, x), x, create_graph=True)[0].square().sum()


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, x: squared(model, x) + Doubled.apply(model.kept).float().mean() / 9,
        lambda model, x: squared(model, x) + model.kept.mul_(2).float().mean() / 9,
        _slope,
    ],
)
def test_what_fp16_cannot_scale_in_a_loop_works_in_a_train_step(loss):
    def build():
        model = layers()
        model[0].register_forward_hook(lambda _, a, output: setattr(model, "kept", output + 0))
        return model, sgd(model)

    model, optimizer = mw.parallelize(*build(), mw.Mesh(dp=1), mw.Plan(precision="fp16"))
    with pytest.raises(mw.MeshwrightError, match="fp16.*TrainStep"):
        loop_step(model, optimizer, X, loss)
    step = mw.TrainStep(model, optimizer, loss, static=False)
    actual = step(X).item(), step.grad_norm.item()
    assert actual == pytest.approx(loop_step(*build(), X, loss), rel=1e-2)


def _late_optimizer_overflows():
    model = mw.parallelize(layers(), None, mw.Mesh(dp=2), mw.Plan(precision="fp16"))[0]
    before = mw.full_state_dict(model)
    loop_step(model, sgd(model), X, lambda model, x: squared(model, x) * 1e6)
    torch.testing.assert_close(mw.full_state_dict(model), before)


def test_an_optimizer_made_later_skips_an_overflow():
    run_ranks(2, _late_optimizer_overflows)


def _saved(axes, plan, folder, adapts):
    model, batch = zoo.build("llama", num_hidden_layers=1), zoo.batch("llama")
    mw.parallelize(model, None, mw.Mesh(**axes), plan, example=batch)
    if adapts:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    loop_step(model, sgd(model), batch)
    model.save_pretrained(folder, is_main_process=world.rank() == 0)
    return whole(model(**batch).logits)


@pytest.mark.parametrize(
    ("axes", "plan", "adapts"),
    [({"tp": 2}, None, False), ({"pp": 2}, None, False), ({"dp": 2}, mw.Plan(zero=3), True)],
    ids=short_id,
)
def test_save_pretrained(axes, plan, adapts, tmp_path):
    logits = run_ranks(2, _saved, axes, plan, tmp_path, adapts)[0]
    if adapts:
        opened = peft.PeftModel.from_pretrained(zoo.build("llama", num_hidden_layers=1), tmp_path)
    else:
        opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(opened(**zoo.batch("llama")).logits, logits, rtol=1e-4, atol=1e-5)


def _copied_and_moved(setting):
    model = layers()
    train = setting.prepare(model, sgd(model), None, squared)
    history = [train(x) for x in BATCHES[:2]]
    twin, part = copy.deepcopy(model), copy.deepcopy(model[0])
    model.to("cpu:0")
    history += [train(X), loop_step(twin, sgd(twin), BATCHES[1], squared)]
    return history, part(X), dict(model.state_dict()), dict(twin.state_dict())


def _masked(setting):
    model, mask = layers(), (torch.arange(54).view(9, 6) % 3 > 0).float()
    model[0][0].weight.register_hook(lambda grad: grad * mask)
    train = setting.prepare(model, sgd(model), None, squared)
    model[1].weight.register_hook(lambda grad: grad * mask.T)
    model[1].bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad * mask[0]))
    return [train(x) for x in BATCHES], dict(model.state_dict())


@pytest.mark.parametrize("script", [_copied_and_moved, _masked])
@pytest.mark.parametrize(("zero", "mode"), [(3, "loop"), (3, "eager"), (1, "eager")])
def test_copies_moves_and_gradient_hooks_under_zero(script, zero, mode):
    check_script(script, {"dp": 2}, mw.Plan(zero=zero), mode)


def _transformed(setting):
    model = layers()
    setting.prepare(model, None, X)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    call = lambda weights: torch.func.functional_call(model, weights, X).square().mean()
    with forward_ad.dual_level():
        tangent = whole(forward_ad.unpack_dual(model(forward_ad.make_dual(X, BATCHES[1]))).tangent)
    return (
        tangent,
        torch.func.jvp(model, (X,), (BATCHES[1],)),
        torch.func.jvp(call, (weights,), (weights,)),
        torch.func.grad(call)(weights),
        torch.func.vmap(torch.func.grad(lambda row: squared(model, row)))(X),
    )


@pytest.mark.parametrize(
    ("axes", "plan"), [({"dp": 2}, mw.Plan(zero=3)), ({"tp": 2}, None)], ids=short_id
)
def test_forward_mode_and_torch_func(axes, plan):
    check_script(_transformed, axes, plan)


def test_microbatches_in_an_ordinary_loop_warn_once():
    model = layers()
    train = Setting({"dp": 1}, mw.Plan(microbatches=2)).prepare(model, sgd(model), None, squared)
    with pytest.warns(UserWarning, match=r"microbatches=2\) does nothing"):
        train(X)
    with warnings.catch_warnings(action="error"):
        train(X)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_weights_of_a_scripted_module_are_refused_by_name():
    model = nn.Sequential(nn.Linear(6, 6), torch.jit.script(nn.Linear(6, 2)))
    with pytest.raises(mw.MeshwrightError, match=r"1\.\w+ belongs to a TorchScript module"):
        mw.parallelize(model, None, mw.Mesh(dp=1))
