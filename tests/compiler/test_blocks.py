"""Equal blocks are captured and compiled once. The result must be that of compiling them all."""

import random
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import meshwright as mw
import zoo
from compiling import captured, setup_for
from meshwright.batch import default_loss
from meshwright.compiler import driver
from meshwright.ir.blocks import _is_constant, unfolded
from meshwright.ir.forms import node_form
from meshwright.trace import graph as tracing
from oracle import check_model, check_script, check_zoo, short_id

SLOW = pytest.mark.slow
LAYERS = {"num_hidden_layers": 6}
DEEP = {
    "gemma2": {"num_hidden_layers": 11},  # its layers alternate
    "gpt2": {"n_layer": 6},
    "t5": {"num_layers": 7, "num_decoder_layers": 7},
    "resnet": {"depths": [7, 1]},
}


def deep(name):
    return zoo.build(name, **DEEP.get(name, LAYERS))


def flat(model, batch, loss_fn=default_loss):
    with mock.patch.object(tracing, "find_repeats", return_value=[]):
        return captured(model, batch, loss_fn)


def spelled_out(graph):
    """All that matters of a graph, with each value known by where it is made."""
    # Blocks share the constants that each would have made from the same Python numbers.
    names = {value: _is_constant(key) or key for key, value in graph.inputs.items()}
    lines = []
    for node in graph.nodes:
        names |= {value: (len(lines), index) for index, value in enumerate(node.made)}
        operands = [names[value] for value in node.operands]
        lines.append((node_form(node), node.role, node.stage, node.module, node.position, operands))
    outputs = {key: names[value] for key, value in graph.outputs.items()}
    calls = [call[:3] for call in graph.calls]
    return lines, outputs, graph.narrowed, calls


def by_blocks(model, batch, axes, plan=None, loss_fn=default_loss):
    """Checks it against the flat graph. Returns the share of that one's nodes that passes saw."""
    folded, whole = captured(model, batch, loss_fn), flat(model, batch, loss_fn)
    assert spelled_out(unfolded(folded)) == spelled_out(whole)
    setup = setup_for(model, batch, axes, plan, loss_fn)
    seen, count = [], len(whole.nodes)
    counting = (lambda graph, _: seen.append(len(graph.nodes)), *driver.STEP_PASSES)
    with mock.patch.object(driver, "STEP_PASSES", counting):
        step = driver.compile_step(folded, setup)
    assert spelled_out(step.graph) == spelled_out(driver.compile_step(whole, setup).graph)
    return sum(seen) / count


@pytest.mark.parametrize(
    ("name", "axes", "plan"),
    [
        ("llama", {"dp": 2, "tp": 3}, mw.Plan(zero=3, microbatches=2)),
        pytest.param("gemma2", {"cp": 2}, mw.Plan(recompute="model.layers.*"), marks=SLOW),
        pytest.param("mixtral", {"ep": 2}, None, marks=SLOW),
        pytest.param("t5", {"tp": 2}, None, marks=SLOW),
        pytest.param("resnet", {"dp": 2}, None, marks=SLOW),
        pytest.param("lora", {"dp": 2, "tp": 2}, mw.Plan(zero=1), marks=SLOW),
        pytest.param("gpt2", {"tp": 2}, mw.Plan(zero=2, microbatches=3), marks=SLOW),
        pytest.param("bert", {"dp": 2, "cp": 2}, None, marks=SLOW),
        pytest.param("neox", {"tp": 3}, mw.Plan(recompute="gpt_neox.layers.*.mlp"), marks=SLOW),
        pytest.param("vit", {"dp": 3}, mw.Plan(zero=3), marks=SLOW),
    ],
    ids=short_id,
)
def test_layers_are_compiled_once_and_as_they_would_be_one_by_one(name, axes, plan):
    assert by_blocks(deep(name), zoo.batch(name), axes, plan) < 0.9


class Stack(nn.Module):
    """Equal layers, and a loop over them that may do anything."""

    def __init__(self, loop, depth=8):
        super().__init__()
        torch.manual_seed(0)
        layer = lambda: nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))
        self.first, self.layers = nn.Linear(5, 5), nn.ModuleList(layer() for _ in range(depth))
        self.loop, self.gains = loop, [1.0] * depth

    def forward(self, x):
        return self.loop(self, self.first(x)).square().mean()


def forward(model, x):
    return model(x)


def residual(model, x):
    for layer, gain in zip(model.layers, model.gains):
        x = x + layer(x) * gain
    return x


def shared_input(model, memory):
    x = memory.sin()
    for layer in model.layers:
        x = layer(x) * memory[:, :1] + memory
    return x


def two_streams(model, x):
    older = x.cos()
    for layer in model.layers:
        x, older = layer(x) + older, x.cos()
    return x + older


def running_sum(model, x):
    total = x.sum()
    for layer in model.layers:
        x = layer(x)
        total = total + x.abs().mean()
    return x * total


def constants(model, x):
    for layer in model.layers:
        x = x + layer(x)[:, [1, 0, 2, 4, 3]] * torch.tensor([1.0, 2.0, 0.5, 1.0, 0.1])
    return x


def all_outputs(model, x):
    return torch.stack([x := layer(x) for layer in model.layers])


def one_output(model, x):
    return [x := layer(x) for layer in model.layers][3] + x


def by_depth(model, x):
    for index, layer in enumerate(model.layers):
        x = x + layer(x) / (index + 1)
    return x


def one_differs(model, x):
    for index, layer in enumerate(model.layers):
        x = x + layer(x).roll(2 if index == 4 else 1, -1)
    return x


def skips_back(model, x):
    outputs = [x, x.cos()]
    for layer in model.layers:
        outputs.append(layer(outputs[-1]) + outputs[-2].sin())
    return outputs[-1]


def writes_back(model, x):
    notes = [torch.ones(5)]
    for layer in model.layers:
        notes[-1].mul_(2)
        x, _ = layer(x + notes[-1]), notes.append(notes[-1] + 1)
    return x + notes[1]


def penalty(model, x):
    return residual(model, x) + model.layers[3][0].weight.sum()


def hooked(model, x):
    for index, layer in enumerate(model.layers):
        (x := x + layer(x)).register_hook(lambda grad, index=index: grad * (1 + index / 10))
    return x


FOLDED = [residual, shared_input, two_streams, running_sum, constants]
OTHERS = [all_outputs, one_output, by_depth, one_differs, skips_back, writes_back, penalty, hooked]
BATCHES = [torch.randn(5, 5, generator=torch.Generator().manual_seed(seed)) for seed in range(2)]


@pytest.mark.parametrize("loop", FOLDED + OTHERS)
def test_whatever_a_loop_does_with_its_layers(loop):
    build, plan = partial(Stack, loop), mw.Plan(zero=1, microbatches=2)
    check_model(build, BATCHES, {"dp": 2, "tp": 2}, plan, "simulated", loss_fn=forward)
    assert loop in OTHERS or captured(build(), BATCHES[0], forward).repeats


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=SLOW) for n in range(1, 25))])
def test_random_plans_for_a_deep_stack(seed):
    draw = random.Random(seed)
    depth, loop = draw.randint(5, 16), draw.choice(FOLDED)
    axes = {name: draw.choice([1, 2, 2, 3]) for name in draw.sample(["dp", "tp", "pp"], 2)}
    recomputed = [f"layers.{index}" for index in range(depth) if draw.random() < 0.8]
    plan = mw.Plan(
        zero=draw.randrange(4),
        microbatches=draw.randint(1, 2),
        recompute=draw.choice([[], ["layers.*"], recomputed]),
        schedule=draw.choice(["1f1b", "zero-bubble-v"]) if depth > 8 else "1f1b",
    )
    by_blocks(Stack(loop, depth), BATCHES[0], axes, plan, forward)
    check_model(partial(Stack, loop, depth), BATCHES, axes, plan, "simulated", loss_fn=forward)


def test_a_pass_that_joins_all_blocks_has_them_all_compiled():
    """Such a node would get only the terms of the blocks that are there."""

    def add_at_once(graph, setup):
        means = [node.made[0] for node in graph.nodes if node.name == "mean"]
        result = graph.outputs[key := next(iter(graph.outputs))]
        stacked = result.twin(shape=(len(means),))
        last = max(graph.nodes, key=lambda node: node.position)
        graph.nodes.append(last.serving(torch.ops.aten.stack.default, [means], [stacked]))
        graph.outputs[key] = stacked

    model = Stack(running_sum)
    setup = setup_for(model, BATCHES[0], loss_fn=forward)
    with mock.patch.object(driver, "STEP_PASSES", (add_at_once, *driver.STEP_PASSES)):
        step = driver.compile_step(captured(model, BATCHES[0], forward), setup)
    assert next(iter(step.graph.outputs.values())).shape == (len(model.layers) + 1,)


def changing_gains(setting):
    """Gains that change together are one input. Then one of them goes its own way."""
    model = Stack(residual)
    step = setting.prepare(model, torch.optim.SGD(model.parameters(), 0.1), BATCHES[0], forward)
    history = []
    for index in range(7):
        model.gains = [0.9**index] * len(model.layers)
        model.gains[3] *= 0.5 if index in (4, 5) else 1
        history.append(step(BATCHES[index % 2]))
    return history, model.state_dict()


def noisy(model, x):
    for layer, offset in zip(model.layers, model.offsets):
        x = x + layer(x) * torch.rand(5) + offset
        offset.add_(1)
    return x


def changing_shapes_and_state(setting):
    """Each layer draws, and reads and writes a tensor from outside the model."""
    model = Stack(noisy)
    model.offsets = [torch.full((5,), index / 10) for index in range(len(model.layers))]
    step = setting.prepare(model, torch.optim.SGD(model.parameters(), 0.01), BATCHES[0], forward)
    draw = torch.Generator().manual_seed(0)
    history = [step(torch.randn(size, 5, generator=draw)) for size in (8, 10, 12, 14, 16, 8)]
    return history, model.offsets, model.state_dict()


@pytest.mark.parametrize("script", [changing_gains, changing_shapes_and_state])
def test_steps_on_ranks(script):
    check_script(script, {"dp": 2}, mode="static")


@pytest.mark.parametrize(
    ("name", "axes"), [("resnet", {"dp": 2}), pytest.param("llama", {"tp": 2}, marks=SLOW)]
)
def test_deep_models_train_as_on_one_device(name, axes):
    check_zoo(name, axes, **DEEP.get(name, LAYERS))


def test_each_stage_folds_its_own_layers():
    build, plan = partial(Stack, residual, 14), mw.Plan(microbatches=2, split="layers")
    check_model(build, BATCHES, {"pp": 2}, plan, loss_fn=forward)
