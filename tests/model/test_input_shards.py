"""What a model does to the shards of its inputs, it does to the caller's tensors."""

import pytest
import torch

import meshwright as mw
from oracle import check_script, sgd, whole


class Perturbing(torch.nn.Linear):
    def forward(self, marked, attacked, shifted):
        attacked.data.add_(1)
        shifted += self.bias
        return super().forward(marked.requires_grad_() * attacked + shifted).square().sum()


def _changes_inputs_with_gradients(setting):
    torch.manual_seed(0)
    model, seen = Perturbing(3, 3), []
    marked, attacked = torch.randn(5, 3), torch.randn(5, 3, requires_grad=True)
    setting.prepare(model, sgd(model), None)
    for _ in range(2):
        loss = model(marked, attacked, shifted := torch.randn(5, 3))
        ((loss + shifted.square().sum()) / 1000).backward()  # fp16 would overflow
        grads = whole([marked.grad, attacked.grad, model.bias.grad])
        seen.append([whole([attacked, shifted]), [1000 * grad for grad in grads]])
    return seen


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-5), ("fp16", 2e-2)])
def test_gradients_and_differentiated_writes_reach_the_callers_tensors(precision, tolerance):
    plan = mw.Plan(precision=precision)
    check_script(_changes_inputs_with_gradients, {"dp": 2}, plan, rtol=tolerance, atol=tolerance)


class Handling(torch.nn.Linear):
    def forward(self, x, habit):
        habit(x)
        return super().forward(x).square().sum()


def marks(x):
    x.requires_grad_()


def clears_its_gradient(x):
    x.requires_grad = True
    x.grad = None


def steps_along_its_gradient(x):
    if x.requires_grad_().grad is not None:
        x.data = x.data - 0.01 * x.grad


def descends_and_restores_the_flag(x):
    optimizer = torch.optim.SGD([x.requires_grad_()], lr=0.1)
    x.square().sum().backward()
    optimizer.step()
    x.requires_grad_(False)


LEAVES = [
    torch.Tensor.t_,
    descends_and_restores_the_flag,
    lambda x: x.unsqueeze_(1),
    clears_its_gradient,
    steps_along_its_gradient,
]
ACTIVATIONS = [
    lambda x: x.register_hook(torch.neg),
    lambda x: x.retain_grad(),
    lambda x: x.detach_(),
]


def _handles_inputs(setting):
    torch.manual_seed(0)
    model, seen = Handling(3, 2), []
    setting.prepare(model, sgd(model), None)
    for habit in LEAVES:
        x = torch.randn(3, 3)
        for _ in range(3):
            model(x, habit).backward()
            seen.append(whole([x, x.grad]))
    (model(x := torch.randn(5, 3), marks) + 2 * model(x, marks)).backward()
    seen.append(x.grad)
    for habit in ACTIVATIONS:
        x = (leaf := torch.randn(3, 3, requires_grad=True)) * 2
        (model(x, habit) + x.sum()).backward()
        seen.append(whole([leaf.grad, x.grad if x.retains_grad else None]))
    return seen


def test_autograd_takes_an_input_and_its_shard_for_one_tensor():
    check_script(_handles_inputs, {"dp": 2})


class Counting(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.register_buffer("state", torch.ones(5, 3))

    def forward(self, x, state):
        state.add_(1)
        return super().forward(x * self.state.clone()).sum()


def _passes_its_own_buffer(setting):
    torch.manual_seed(0)
    model, x = Counting(), torch.randn(5, 3)
    setting.prepare(model, sgd(model), None)
    first = model(x, model.state)
    model.state = model.state * 2
    return first, model(x, model.state.detach()[:, :2]), model.state


def test_a_buffer_that_is_also_an_input_shows_a_write_at_once():
    check_script(_passes_its_own_buffer, {"dp": 2})


class Mask(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


class Asking(torch.nn.Linear):
    def forward(self, x, mask):
        x.calls = getattr(x, "calls", 0) + 1
        vars(x).pop("once", None)
        return super().forward(x * (mask if isinstance(mask, Mask) else 1) * x._weight).sum()


def _passes_marked_inputs(setting):
    torch.manual_seed(0)
    model, x = Asking(3, 2), torch.randn(5, 3)
    setting.prepare(model, sgd(model), None)
    x._weight = x.once = 2.0
    return [model(x, torch.rand(5, 3).as_subclass(Mask)) for _ in range(2)], vars(x)


def test_an_input_keeps_its_class_and_its_attributes():
    check_script(_passes_marked_inputs, {"dp": 2})
