"""What a capture records, and what the verifier refuses."""

import dataclasses

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import meshwright as mw
import zoo
from compiling import captured, compiled, listing
from meshwright.capture import recorder
from meshwright.capture.graph_key import graph_of, key_of
from meshwright.ir.graph import Builtin, Role, Sink
from meshwright.ir.verifier import verify_graph
from meshwright.layout.layout import Layout

X = torch.ones(5, 3)


def total(model, batch):
    return model(batch).sum()


def test_backward_nodes_belong_to_the_module_that_they_differentiate():
    graph = captured(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), X, total)
    backward = [(node.module, node.name) for node in graph.nodes if node.role is Role.BACKWARD]
    assert ("1", "tanh_backward") in backward
    assert [module for module, name in backward if name == "mm"] == ["2", "2", "0"]


def test_a_write_through_a_view_becomes_functional():
    def loss(model, x):
        (y := x.clone())[:, 0].mul_(2)
        return model(y).sum()

    lines = listing(captured(nn.Linear(3, 4, bias=False), X, loss), {})
    assert_expected_inline(
        "\n".join(line for line in lines if line[0] == "F"),
        """\
F  %0 = select(batch0)
F  %1 = mul(%0)
F  %2 = select_scatter(batch0, %1)
F  %3 = t(weight)
F  %4 = mm(%2, %3)
F  %5 = sum(%4)""",
    )


def test_changed_buffers_and_trained_parameters_are_outputs():
    model = nn.BatchNorm1d(3)
    model.bias.requires_grad_(False)
    graph = captured(model, X, total)
    assert set(graph.sinks(Sink.BUFFER)) == {name for name, _ in model.named_buffers()}
    assert set(graph.sinks(Sink.GRADIENT)) == {"weight"}
    assert model.num_batches_tracked == 0


def test_an_outline_holds_the_whole_graph_but_for_its_numbers():
    def graph_key(gain):
        return key_of(captured(nn.Linear(3, 4), X, lambda m, x: total(m, x) * gain))

    one, other = graph_key(2.0), graph_key(3.0)
    assert one.text == other.text and one.numbers != other.numbers
    assert key_of(graph_of(one, X.device)) == one


@pytest.mark.parametrize("field", ["role", "module", "stage"])
def test_the_verifier_refuses_an_unset_field(field):
    graph = captured(nn.Linear(3, 4), X, total)
    verify_graph(graph, "capture")
    setattr(graph.nodes[1], field, None)
    with pytest.raises(mw.MeshwrightError, match=f"after a pass, the node .* has no {field}"):
        verify_graph(graph, "a pass")


def test_the_verifier_looks_inside_nested_graphs():
    graph = captured(nn.Linear(3, 4), X, total)
    inner = graph.nodes[0]
    region = inner.serving(Builtin.REGION, inner.operands, inner.made, body=[inner], kernel=list)
    graph.nodes[0] = region
    verify_graph(graph, "nesting")
    inner.role = None
    with pytest.raises(mw.MeshwrightError, match="has no role"):
        verify_graph(graph, "nesting")


def test_the_verifier_refuses_a_use_before_its_value():
    graph = captured(nn.Linear(3, 4), X, total)
    graph.nodes.reverse()
    with pytest.raises(mw.MeshwrightError, match="before it exists"):
        verify_graph(graph, "a pass")


@pytest.mark.parametrize("op", ["reshard", "accumulate", "start", "send", "receive", "wait"])
def test_the_verifier_refuses_a_builtin_whose_layouts_do_not_fit(op):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    plan = mw.Plan(split={"1": mw.SplitPoint.BEGINNING}, microbatches=2, zero=1)
    loss = lambda model, x: (model(x) * torch.arange(5)[:, None]).sum()
    program = compiled(model, X, {"pp": 2, "dp": 2}, plan, loss, pipeline_rank=1)
    node = next(node for node in program.nodes if node.name == op)
    if op == "wait":
        node.rewire([*program.inputs.values()][:1])
    else:
        other = Layout.replicated(node.step.source.grid, (9,))
        node.steps = (dataclasses.replace(node.step, source=other, target=other),)
    with pytest.raises(mw.MeshwrightError, match="wrong operands or layouts"):
        verify_graph(program, "a pass")


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "resnet"])
def test_remembered_results_give_the_graph_of_the_fake_mode(name, monkeypatch):
    remembered = key_of(captured(zoo.build(name), zoo.batch(name)))
    monkeypatch.setattr(recorder, "run_on_fakes", lambda _, op, args, kwargs: op(*args, **kwargs))
    assert key_of(captured(zoo.build(name), zoo.batch(name))) == remembered
