"""What survives `parallelize`: groups, schedulers, hooks, ties, state; and whose weights win."""

import copy
import random

import numpy
import pytest
import torch
from torch import nn

import meshwright as mw
import oracle
from covering import all_slow, covering
from meshwright.comm import world
from oracle import check_script, short_id
from ranks import run_ranks

STATIC = [
    ({"dp": 2, "tp": 2}, mw.Plan(zero=1), "static"),
    ({"dp": 2, "pp": 2}, mw.Plan(zero=3, microbatches=2), "static"),
]
EAGER = [({"dp": 2, "tp": 2}, mw.Plan(zero=3), "loop"), ({"dp": 2, "pp": 2}, None, "eager")]


def network(seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(5, 11), nn.Tanh(), nn.Linear(11, 5), nn.LayerNorm(5)]
    return nn.Sequential(*layers, nn.Linear(5, 11), nn.Tanh(), nn.Linear(11, 3))


def squared(model, x):
    return (model(x) - 1).square().mean()


BATCHES = list(torch.randn(4, 7, 5, generator=torch.Generator().manual_seed(0)))


def _groups_and_schedules(setting):
    model = network()
    first, second, later = (list(part.parameters()) for part in (model[0], model[2:5], model[6]))
    groups = [{"params": first, "lr": 0.3}, {"params": second, "weight_decay": 0.1}]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.3, 0.1], total_steps=9)
    model[6].requires_grad_(False)
    train, history = setting.prepare(model, optimizer, BATCHES[0], squared), []
    for batch in BATCHES[:3]:
        history.append(train(batch))
        scheduler.step()
    model[6].requires_grad_(True)
    optimizer.add_param_group({"params": later})
    return history, train(BATCHES[3]), dict(model.state_dict())


def _freeze_and_thaw(setting):
    model = network()
    model[0].weight.requires_grad = False
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5)
    train, history = setting.prepare(model, optimizer, BATCHES[0], squared), []
    for batch in BATCHES:
        history.append(train(batch))
        model[0].weight.requires_grad = not model[0].weight.requires_grad
        model[6].requires_grad_(len(history) != 2)
    return history, dict(model.state_dict())


def _hooks(setting):
    model, factor, seen = network(), [0.5], []
    model[2].register_forward_hook(lambda _, args, output: output * factor[0])
    model[4].register_forward_pre_hook(lambda _, args: args[0] + 1)
    model[3].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 2,))
    model[0].weight.register_hook(lambda grad: grad * factor[0])
    model[6].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.sum()))
    model[0].bias.note = "kept"
    optimizer = oracle.sgd(model)
    optimizer.register_step_post_hook(lambda *_: seen.append(torch.ones(())))
    train = setting.prepare(model, optimizer, BATCHES[0], squared)
    history = [train(BATCHES[0])]
    factor[0] = 2.0
    history.append(train(BATCHES[1]))
    handle = model[5].register_forward_hook(lambda _, args, output: -output)
    history.append(train(BATCHES[2]))
    handle.remove()
    assert model[0].bias.note == "kept"
    return history, train(BATCHES[3]), seen, dict(model.state_dict())


def _ties_and_earlier_state(setting):
    model = network()
    model[4].weight = model[0].weight
    optimizer = torch.optim.NAdam(model.parameters(), lr=0.01)
    oracle.loop_step(model, optimizer, BATCHES[0], squared)
    names, objects = list(model.state_dict()), list(model.parameters())
    train = setting.prepare(model, optimizer, BATCHES[0], squared)
    assert model[4].weight is model[0].weight and list(model.state_dict()) == names
    assert all(a is b and isinstance(a, nn.Parameter) for a, b in zip(objects, model.parameters()))
    return [train(batch) for batch in BATCHES[1:]], dict(model.state_dict())


def _first_rank_wins(setting):
    seed = world.rank() if setting.axes else 0
    model = network(seed)
    model[2].register_buffer("shift", torch.randn(5))
    model[2].register_forward_hook(lambda module, args, output: output + module.shift)
    train = setting.prepare(model, oracle.sgd(model), BATCHES[0], squared)
    return [train(batch) for batch in BATCHES[:2]], dict(model.state_dict())


def _weights_changed_between_steps(setting):
    model = network()
    train, history = setting.prepare(model, oracle.sgd(model), BATCHES[0], squared), []
    average = copy.deepcopy(model).requires_grad_(False)
    for batch in BATCHES[:3]:
        history.append(train(batch))
        with torch.no_grad():
            model[0].weight.clamp_(-0.2, 0.2)
            model[2].weight[1] = 0
            model[4].bias.data = model[4].bias.data * 0.5
            for mean, parameter in zip(average.parameters(), model.parameters()):
                mean.lerp_(parameter, 0.5)
            history.append((squared(model, batch).item(), squared(average, batch).item()))
    return history, dict(model.state_dict()), dict(average.state_dict())


SCRIPTS = [_groups_and_schedules, _freeze_and_thaw, _hooks, _ties_and_earlier_state]
SCRIPTS += [_first_rank_wins, _weights_changed_between_steps]


@pytest.mark.parametrize(
    ("script", "axes", "plan", "mode"),
    [
        *covering(SCRIPTS, STATIC, slow=1),
        *covering(SCRIPTS[::2], EAGER[::-1], slow=1),
        *all_slow(SCRIPTS[1::2], EAGER),
    ],
    ids=short_id,
)
@pytest.mark.filterwarnings("ignore:static=False")
def test_scripts_match_plain_pytorch(script, axes, plan, mode):
    check_script(script, axes, plan, mode)


class Drawing(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, x):
        return self.network(x + torch.randn(x.shape)) * random.random() + numpy.random.rand()


def _seeded_apart(setting):
    model = Drawing()
    train = setting.prepare(model, oracle.sgd(model), BATCHES[0], squared)
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(world.rank() if setting.axes else 0)
    return [train(batch) for batch in BATCHES[:2]], dict(model.state_dict())


@pytest.mark.parametrize("mode", ["loop", "eager"])
def test_the_first_ranks_generators_win(mode):
    check_script(_seeded_apart, {"dp": 2, "tp": 2}, None, mode)


def _outside_parameter(setting, static):
    model, temperature = network(), nn.Parameter(torch.tensor([0.5, 1.0, 2.0]))
    optimizer = torch.optim.SGD([*model.parameters(), temperature], lr=0.1)
    loss_fn = lambda model, x: (model(x) * temperature).square().mean()
    if setting.axes:
        mw.parallelize(model, optimizer, mw.Mesh(dp=2))
        step = mw.TrainStep(model, optimizer, loss_fn, static=static)
    for batch in BATCHES[:2]:
        if setting.axes:
            step(batch)
        else:
            optimizer.zero_grad()
            loss_fn(model, batch).backward()
            optimizer.step()
    return temperature, dict(model.state_dict())


@pytest.mark.parametrize("static", [False, True])
def test_a_parameter_outside_the_model_trains(static):
    check_script(_outside_parameter, {"dp": 2}, args=(static,))


def _disagree(what, mode, message):
    mine = world.rank()
    model = network()
    if what == "model":
        model[6] = nn.Linear(11, 3 + mine)
    elif what == "module":
        model[1] = nn.LeakyReLU(0.1 * mine)
    elif what == "attribute":
        model[1].projection = torch.full((3,), float(mine))
    decay = 0.1 * mine * (what == "optimizer")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=decay)
    plan = mw.Plan(zero=mine if what == "plan" else 0)
    batch = {"values": BATCHES[mine], "shape": BATCHES[0][mine:]}.get(what, BATCHES[0])
    with pytest.raises(mw.MeshwrightError, match=message):
        train = oracle.Setting({"dp": 2}, plan, mode).prepare(model, optimizer, batch, squared)
        train(BATCHES[0])
        model.train(what != "mode" or mine == 0)
        optimizer.param_groups[0]["lr"] += mine * (what == "rate")
        train(batch)


@pytest.mark.parametrize(
    ("what", "mode", "message"),
    [
        ("model", "loop", r"model's 6.weight: rank 0 has .*\[3, 11\].*rank 1 has .*\[4, 11\]"),
        ("module", "loop", r"module 1: .*negative_slope=0.0.*negative_slope=0.1"),
        ("attribute", "loop", r"1.projection.*no buffer"),
        ("optimizer", "loop", "weight_decay.*rank 0 has 0.0, but rank 1 has 0.1"),
        ("plan", "loop", "plan's zero: rank 0 has 0, but rank 1 has 1"),
        *(("values", mode, "the batch.*shard_loader") for mode in ("static", "eager", "loop")),
        ("shape", "static", r"the batch.*\[7, 5\].*\[6, 5\]"),
        ("mode", "loop", "training mode"),
        ("rate", "static", "learning rates"),
    ],
)
def test_ranks_that_disagree_are_all_told_what_differs(what, mode, message):
    run_ranks(2, _disagree, what, mode, message)
