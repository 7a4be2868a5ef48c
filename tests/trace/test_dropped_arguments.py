"""A function mode must get all of a call's arguments, though PyTorch drops a few."""

import ast
import inspect

import pytest
import torch
import torch.nn.functional as F

import meshwright as mw
from meshwright._torch import DROPPED_ARGUMENTS
from oracle import TOLERANCE, Setting, sgd

X, WEIGHTS = torch.rand(2, 5, 3, generator=torch.Generator().manual_seed(0))


def weighted_l1(model, x):
    return F.l1_loss(model(x), x, weight=WEIGHTS)


def chained_into_a_buffer(model, x):
    torch.chain_matmul(x, x.T, x, out=(product := torch.zeros(5, 3)))
    return (model(x) * product).mean()


@pytest.mark.filterwarnings("ignore:torch.chain_matmul")
@pytest.mark.parametrize("loss_fn", [weighted_l1, chained_into_a_buffer])
def test_a_static_step_uses_them(loss_fn):
    def history(setting):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 3)
        train = setting.prepare(model, sgd(model), None, loss_fn)
        return [train(X) for _ in range(3)]

    expected = history(Setting())
    torch.testing.assert_close(history(Setting({"dp": 1}, mode="static")), expected, **TOLERANCE)


def test_an_fp16_loop_uses_them():
    model = torch.nn.Linear(3, 3)
    expected = weighted_l1(model, X).item()
    mw.parallelize(model, None, mw.Mesh(dp=1), mw.Plan(precision="fp16"))
    torch.testing.assert_close(weighted_l1(model, X).item(), expected, rtol=3e-3, atol=0)


def _dropped_in(module):
    for function in ast.walk(ast.parse(inspect.getsource(module))):
        if not isinstance(function, ast.FunctionDef):
            continue
        for call in ast.walk(function):
            if isinstance(call, ast.Call) and ast.unparse(call.func) == "handle_torch_function":
                given = [*call.args[2:], *call.keywords]
                names = {getattr(node, "id", None) for each in given for node in ast.walk(each)}
                optional = function.args.args[::-1][: len(function.args.defaults)]
                wanted = [each.arg for each in optional + function.args.kwonlyargs]
                yield from ((function.name, name) for name in wanted if name not in names)


def test_this_torch_drops_no_others():
    found = {
        pair for module in (F, torch.functional, torch._tensor) for pair in _dropped_in(module)
    }
    mended = {(function.__name__, name) for function, name in DROPPED_ARGUMENTS.items()}
    # `__dlpack__` passes its own on in a dict.
    assert {pair for pair in found if pair[0] != "__dlpack__"} <= mended
