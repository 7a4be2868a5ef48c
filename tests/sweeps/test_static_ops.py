"""PyTorch's own samples of operators and modules in a static step, whole and after a graph break.

One step takes all samples of an operator, so its log must tell them apart.
"""

import copy
import itertools
import random
import warnings
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import meshwright as mw
from oracle import whole
from ranks import run_ranks
from sweeps.test_op_db import RANDOM, UNINITIALIZED, operators

pytestmark = pytest.mark.slow

SAMPLES, BATCH = 3, 50
REFUSED = {"as_strided", "resize_", "resize_as_", "to_sparse", "tensor_split"}
REFUSED |= {"nn.functional.linear_cross_entropy", "LinearCrossEntropyLoss"}
"""Some of their samples are, for reasons that the docs list."""
FAILING = {"addbmm", "MultiLabelMarginLoss"}
"""For one sample each, PyTorch's meta kernel and its real one disagree on a shape."""
RANDOM_MODULES = ("RReLU", "FractionalMaxPool", "Transformer")


class Caller(nn.Module):
    """Its weight takes part in each argument that has a gradient, so no call can run early."""

    def __init__(self, module=None):
        super().__init__()
        self.gain = nn.Parameter(torch.ones((), dtype=torch.float64))
        self.module = module or nn.Identity()

    def forward(self, function, inputs):
        scaled = lambda t: t * self.gain.to(t.dtype) if t.requires_grad else t.clone()
        args, kwargs = inputs = tree_map_only(torch.Tensor, scaled, inputs)
        results, loss = tree_leaves((function or self.module)(*args, **kwargs)), self.gain * 1
        for result in _tensors(results):
            if result.requires_grad:
                weights = torch.linspace(-1, 2, result.numel(), dtype=torch.float64)
                loss = loss + (result.to(torch.cdouble) * weights.view(result.shape)).sum().real
        return loss, results + tree_leaves(inputs)  # some operators write to theirs


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if torch.is_tensor(leaf)]


def _copied(inputs):
    copy = lambda t: t.detach().clone().requires_grad_(t.requires_grad)
    return tree_map_only(torch.Tensor, copy, inputs)


def _observed(model, loss, results, inputs):
    gradients = [each.grad for each in (*_tensors(inputs), *model.parameters())]
    return tree_leaves(whole([loss, results, gradients, [*model.buffers()]]))


def _outcomes(reference, calls, has_break, is_random):
    model, current = copy.deepcopy(reference), {}

    def loss_fn(model, batch):
        if has_break:
            (model.gain * 1).item()
        tensors = iter(batch)
        inputs = tree_map_only(torch.Tensor, lambda _: next(tensors), current["inputs"])
        loss, current["results"] = model(current["function"], inputs)
        return loss

    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    mw.parallelize(model, optimizer, mw.Mesh(dp=2))
    step = mw.TrainStep(model, optimizer, loss_fn)
    for function, inputs in calls:
        reference.zero_grad()
        try:
            loss, results = reference(function, plain := _copied(inputs))
            loss.backward()
        except Exception:  # the sample needs its original strides, or has no derivative
            continue
        expected = _observed(reference, loss, results, plain)
        current.update(function=function, inputs=_copied(inputs))
        try:
            loss = step.backward(_tensors(current["inputs"]))
        except mw.MeshwrightError:
            yield "refused"
            continue
        except Exception as error:
            yield f"failed: {type(error).__name__} {str(error)[:150]}"
            continue
        actual = _observed(model, loss, current["results"], current["inputs"])
        model.zero_grad(set_to_none=False)  # a NaN would get into the weights
        step.update()
        yield _compared(actual, expected, is_random or inputs[1].get("dropout_p"))


def _compared(actual, expected, only_shapes):
    if only_shapes:
        actual, expected = tree_map_only(torch.Tensor, lambda t: [*t.shape], (actual, expected))
    try:
        for result, value in zip(actual, expected, strict=True):
            if isinstance(value, torch.Tensor | float | complex):
                torch.testing.assert_close(result, value, equal_nan=True)
            else:
                assert result == value, (result, value)
    except (AssertionError, TypeError, ValueError) as error:
        return f"wrong: {str(error)[:300]}"
    return "equal"


def _chosen(samples, name):
    torch.manual_seed(0)
    random.seed(0)
    samples = list(itertools.islice(samples(), 40))
    return random.Random(name).sample(samples, min(SAMPLES, len(samples)))


def _operator_outcomes(op, has_break):
    supported = op.supported_dtypes("cpu")
    preferred = (torch.float64, torch.float32, torch.int64, *sorted(supported, key=str))
    dtype = next(dtype for dtype in preferred if dtype in supported)
    grad = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    grad, calls = grad and (dtype.is_floating_point or dtype.is_complex), []
    samples = _chosen(lambda: op.sample_inputs("cpu", dtype, grad), f"{op.full_name} {has_break}")
    for function, sample in zip([op, op.inplace_variant or op, op], samples):
        inputs = (sample.input, *sample.args), sample.kwargs
        if all(tensor.layout == torch.strided for tensor in _tensors(inputs)):
            # Numbers that keep changing become inputs of the program.
            has_floats = float in map(type, tree_leaves(inputs))
            for factor in (1, 0.5, 0.75) if has_floats else (1,):
                calls.append((function, tree_map_only(float, lambda x, k=factor: k * x, inputs)))
    is_random = op.name in RANDOM.split() or op.name.startswith(UNINITIALIZED)
    return _outcomes(Caller(), calls, has_break, is_random)


def _module_outcomes(info, has_break):
    name = info.module_cls.__name__
    options = {"device": "cpu", "dtype": torch.float64, "requires_grad": True, "training": True}
    for sample in _chosen(lambda: info.module_inputs_func(info, **options), f"{name} {has_break}"):
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs).double()
        if info.is_lazy:
            module(*given.args, **given.kwargs)
        calls = [(None, (given.args, given.kwargs))] * 2
        yield from _outcomes(Caller(module), calls, has_break, name.startswith(RANDOM_MODULES))


def _subjects():
    from torch.testing._internal.common_modules import module_db

    found = [(op.name, _operator_outcomes, op) for op in operators()]
    return found + [(info.module_cls.__name__, _module_outcomes, info) for info in module_db]


def count_subjects():
    return len(_subjects())


def sweep(start, has_break):
    warnings.simplefilter("ignore")
    subjects = _subjects()[start : start + BATCH]
    # Importing PyTorch's test helpers locks the backends' flags.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        return [(name, found) for name, run, each in subjects for found in run(each, has_break)]


@pytest.mark.parametrize("has_break", [False, True])
def test_no_sample_gives_a_wrong_value(has_break):
    outcomes = Counter()
    for start in range(0, run_ranks(2, count_subjects)[0], BATCH):
        first, second = map(Counter, run_ranks(2, sweep, start, has_break, timeout=600))
        outcomes += first | second
    equal = sum(count for (_, outcome), count in outcomes.items() if outcome == "equal")
    print(f"\n{equal} of {outcomes.total()} samples are equal")
    known = {(name, "refused") for name in REFUSED} | {(name, "failed") for name in FAILING}
    others = [(name, *outcome.split(":", 1)) for name, outcome in outcomes if outcome != "equal"]
    faults = [each for each in others if each[:2] not in known]
    assert not faults, "\n".join(map(str, faults))
    assert equal > 2500
