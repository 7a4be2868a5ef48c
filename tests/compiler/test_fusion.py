"""The rewrites for speed are applied, and give one device's numbers."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
import zoo
from compiling import arranged, collectives, compiled
from meshwright.ir.graph import Role
from meshwright.ir.printer import op_label
from oracle import check_model, check_zoo, parallel_run, short_id, simulated_run

PADDING = 2


def tied():
    torch.manual_seed(0)
    embedding, head = nn.Embedding(11, 6, padding_idx=PADDING), nn.Linear(6, 11, bias=False)
    head.weight = embedding.weight
    return nn.Sequential(embedding, nn.Linear(6, 6), nn.Tanh(), head)


def batch(seed):
    ids, labels = torch.randint(11, (2, 5, 4), generator=torch.Generator().manual_seed(seed))
    ids[:, -1], labels[0], labels[1, :2] = PADDING, 3, 3
    return {"ids": ids, "labels": labels}


def loss(model, batch, reduction="mean"):
    logits, labels = model(batch["ids"]).flatten(0, 1), batch["labels"].flatten()
    value = F.cross_entropy(logits, labels, ignore_index=3, reduction=reduction)
    return value @ torch.linspace(-1, 2, len(value)) if value.ndim else value


def loss_that_reads_its_logs_again(model, batch):
    logs = model(batch["ids"]).flatten(0, 1).log_softmax(-1)
    return F.nll_loss(logs, batch["labels"].flatten()) + logs.detach().mul(model[1].bias[0]).mean()


def test_large_temporaries_are_gone():
    program = compiled(tied(), batch(0), {"dp": 2}, mw.Plan(microbatches=2), loss)
    labels = [op_label(node) for node in program.nodes]
    assert labels.count("cross_entropy_backward") == labels.count("add_product") == 2
    assert labels.count("add_embedding_backward") == labels.count("embedding_dense_backward") == 1


@pytest.mark.parametrize(
    ("axes", "plan"),
    [({"dp": 1}, mw.Plan()), ({"dp": 2}, mw.Plan(microbatches=3)), ({"tp": 2}, mw.Plan())],
    ids=short_id,
)
@pytest.mark.parametrize(
    "loss_fn",
    [
        loss,
        partial(loss, reduction="sum"),
        partial(loss, reduction="none"),
        loss_that_reads_its_logs_again,
    ],
    ids=["mean", "sum", "none", "reread"],
)
def test_ignored_labels_and_padding_get_no_gradient(axes, plan, loss_fn):
    batches = [batch(seed) for seed in range(3)]
    check_model(tied, batches, axes, plan, "simulated", loss_fn=loss_fn)


def wide():
    torch.manual_seed(0)
    return nn.Linear(6, 201)


def loss_of_pair(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("mode", ["static", "loop"])
def test_a_byte_target_is_never_taken_for_an_ignored_one(mode):
    pair = torch.linspace(-1, 1, 18).view(3, 6), torch.tensor([156, 3, 200], dtype=torch.uint8)
    check_model(wide, [pair], {"dp": 2}, mode=mode, loss_fn=loss_of_pair)


@pytest.fixture(scope="module")
def program():
    return compiled(zoo.build("llama"), zoo.batch("llama"), {"dp": 2})


def test_grouped_heads_are_not_repeated_and_rotary_halves_are_joined(program):
    attention = [node for node in program.nodes if "attention" in node.name]
    assert len(attention) == 4
    for node in attention:
        query, key = node.operands[1:3] if node.name.endswith("backward") else node.operands[:2]
        assert key.shape[1] < query.shape[1]
    assert "slice_backward" not in {node.name for node in program.nodes}


def test_rotations_norms_and_joined_gradients_take_few_passes(program):
    rotations = 2 * 2 * 2  # of queries and keys, in each layer, forward and backward
    labels = [op_label(node) for node in program.nodes]
    assert labels.count("rotate") == rotations
    assert labels.count("project_out") == 5 <= labels.count("add_elementwise_product") + 1
    assert labels.count("cat_in_place") == 2 * 2


def test_under_autocast_sequences_are_gathered_short():
    plan = mw.Plan(sequence=True, precision="bf16")
    graph = simulated_run(zoo.build("llama"), [zoo.batch("llama")], {"tp": 2}, plan)[1].graphs[0]
    gathers = [n for n in collectives(graph, "all_gather") if n.role is Role.FORWARD]
    assert {node.made[0].dtype for node in gathers} == {torch.bfloat16}


def test_under_autocast_gradients_widen_as_they_are_added():
    def loss(model, x):
        hidden = model[0](x).float()
        return model[1](hidden).sin().sum() + model[2](hidden.t()).sin().sum()

    model, plan = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), mw.Plan(precision="bf16")
    graph = simulated_run(model, [torch.ones(4, 4)], {"dp": 1}, plan, loss_fn=loss)[1].graphs[0]
    assert "add_widened" in map(op_label, graph.nodes)


def test_backward_activates_a_gate_again_instead_of_keeping_it(program):
    activations = [node for node in program.nodes if node.name == "silu"]
    assert [node.role for node in activations] == [Role.FORWARD] * 2 + [Role.BACKWARD] * 2
    for node in activations:
        assert {user.role for user in program.users()[node.made[0]]} == {node.role}


def test_a_train_step_keeps_the_fusions_though_its_numbers_may_change():
    _, step = parallel_run(zoo.build("llama"), [zoo.batch("llama")], {"dp": 1})
    text = str(step.program)
    assert "add_elementwise_product" in text and "slice_backward" not in text


def test_the_last_weight_is_not_gathered_again_for_backward():
    model = nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(3)))
    program = compiled(
        model, torch.ones(4, 6), {"dp": 2}, mw.Plan(zero=3), lambda m, x: m(x).square().sum()
    )
    names = {value: key[1] for key, value in program.inputs.items()}
    gathered = [names[v] for node in collectives(program, "all_gather") for v in node.operands]
    assert gathered == ["0.weight", "1.weight", "2.weight", "1.weight"]


@pytest.mark.slow
def test_an_automatic_split_cuts_inside_a_layer_to_level_the_stages():
    model, batch = zoo.build("llama", num_hidden_layers=3), zoo.batch("llama")
    ((name, _),) = arranged(model, batch, {"pp": 2})[1].stages.points
    assert name.startswith("model.layers.1.")
    for mode in ("simulated", "eager"):
        plan = mw.Plan(recompute=["model.layers.*"])
        check_zoo("llama", {"pp": 2}, plan, mode, num_hidden_layers=3)
