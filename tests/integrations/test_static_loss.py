"""A subclass's own loss runs once on each step, static where it can be, with the stock numbers."""

from functools import partial, wraps

import pytest
import torch
from trainer_support import Run, check, outcome, rows
from transformers import Trainer

import meshwright as mw
import zoo
from oracle import whole
from ranks import run_ranks


class Counting(Trainer):
    """Its loss follows its own count of calls, and the trainer's state."""

    calls = 0

    def compute_loss(self, model, inputs, **_):
        self.calls += 1
        output = model(**inputs)
        self.term = output.logits.detach().square().mean()
        weight = self.calls / 4 + self.state.global_step + self.accelerator.sync_gradients
        return self.finish(weight * output.loss, output)

    def finish(self, loss, output):
        return loss

    def log(self, logs, *args):
        super().log(logs | {"term": float(self.term), "calls": self.calls}, *args)


class Reading(Counting):
    def finish(self, loss, output):
        return loss / output.loss.item()


class ReadingLater(Counting):
    def finish(self, loss, output):
        output.logits.register_hook(lambda grad: grad * self.calls)
        return loss + output.logits[output.logits > 0].mean() if self.calls > 2 else loss


class Surgeon(Counting):
    def training_step(self, model, inputs, *_):
        loss, weights = self.compute_loss(model.train(), inputs), list(model.parameters())
        for weight, grad in zip(weights, torch.autograd.grad(loss / 3, weights, allow_unused=True)):
            weight.grad = grad
        return loss.detach()


class Penalizing(Counting):
    def training_step(self, model, inputs, *_):
        kept = []
        with model.model.norm.register_forward_hook(lambda *args: kept.append(args[2])):
            loss = self.compute_loss(model.train(), inputs) + kept[0].sin().mean()
        self.accelerator.backward(loss)
        return loss.detach()


class Amplifying(Counting):
    """Its hook must see the gradient of the loss that backward gets."""

    def finish(self, loss, output):
        if self.calls > 2:
            output.logits.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        return loss

    def training_step(self, model, inputs, *_):
        loss = self.compute_loss(model.train(), inputs)
        self.accelerator.backward(10 * loss)
        return loss.detach()


class HookedLater(Counting):
    def log(self, *args):
        def halve(weight):
            weight.grad.mul_(0.5)

        self.model.lm_head.weight.register_post_accumulate_grad_hook(halve)
        super().log(*args)


class ClampingLater(Counting):
    def finish(self, loss, output):
        if self.calls == 3:
            self.model.model.embed_tokens.weight.data.clamp_(max=0.05)
        return loss


class Skipping(Counting):
    """It reads the gradients of earlier batches, and once drops them."""

    def finish(self, loss, output):
        earlier = self.model.model.norm.weight.grad
        loss = loss if earlier is None else loss * (1 + earlier.norm())
        if self.calls == 4:
            self.model.zero_grad()
        return loss


class Reusing(Trainer):
    """It trains on each batch three times, and keeps the first logits in it."""

    def _prepare_inputs(self, inputs):
        if self.state.global_step % 3 == 0:
            self.rollout = super()._prepare_inputs(inputs)
        return self.rollout

    def compute_loss(self, model, inputs, **_):
        logits = model(inputs["input_ids"]).logits
        return (logits - inputs.setdefault("old", logits.detach())).exp().mean()


def _trained(run, cls):
    model = zoo.build("llama", num_hidden_layers=1)
    trainer = run.trainer(cls)(model, run.args(), train_dataset=rows(16))
    trainer.train()
    return outcome(trainer)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        pytest.param(Counting, {"gradient_accumulation_steps": 2}, marks=pytest.mark.slow),
        pytest.param(Reading, {"breaks": True}, marks=pytest.mark.slow),
        (ReadingLater, {"breaks": True, "eager": True, "gradient_checkpointing": True}),
        pytest.param(ClampingLater, {"eager": True}, marks=pytest.mark.slow),
        pytest.param(Surgeon, {}, marks=pytest.mark.slow),
        pytest.param(Penalizing, {}, marks=pytest.mark.slow),
        pytest.param(Amplifying, {"eager": True}, marks=pytest.mark.slow),
        pytest.param(
            HookedLater,
            {"breaks": True, "eager": True, "gradient_accumulation_steps": 2},
            marks=pytest.mark.slow,
        ),
        (Skipping, {"gradient_accumulation_steps": 2}),
        (Reusing, {}),
    ],
)
def test_a_subclass_gets_its_own_numbers(cls, options, tmp_path):
    check(partial(_trained, cls=cls), tmp_path, {"dp": 2}, mw.Plan(zero=3), **options)


def _outside_gradient(run):
    factor = torch.ones((), requires_grad=True)

    class Weighting(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss * factor

    model = zoo.build("llama", num_hidden_layers=1)
    run.trainer(Weighting)(model, run.args(), train_dataset=rows(8)).train()
    return whole(factor.grad)


@pytest.mark.slow
def test_in_fp16_a_tensor_outside_the_optimizer_gets_an_unscaled_gradient(tmp_path):
    plan, tolerance = mw.Plan(precision="fp16"), {"rtol": 2e-3, "atol": 0}
    check(_outside_gradient, tmp_path, {"dp": 2}, plan, breaks=True, tolerance=tolerance)


def _normalized(loss, model):
    weight = model.model.norm.weight
    (slope,) = torch.autograd.grad(loss, weight, retain_graph=True, allow_unused=True)
    return loss if slope is None else loss / slope.norm()


def _extending_the_result(cls):
    class Outer(cls):
        def compute_loss(self, model, *args, **options):
            return _normalized(super().compute_loss(model, *args, **options), model)

    return Outer


def _patched(run, place):
    cls = run.trainer(Trainer)
    cls = _extending_the_result(cls) if place == "subclass" else cls
    model = zoo.build("llama", num_hidden_layers=1)
    trainer = cls(model, run.args(), train_dataset=rows(8))
    compute_loss, backward = trainer.compute_loss, trainer.accelerator.backward
    if place == "compute_loss":
        trainer.compute_loss = lambda *args, **kw: _normalized(compute_loss(*args, **kw), model)
    if place == "backward":
        trainer.accelerator.backward = lambda loss: backward(_normalized(loss, model))

    if place == "context":  # the hook is gone before backward
        trainer.compute_loss_context_manager = lambda: model.lm_head.weight.register_hook(torch.neg)

    @wraps(Trainer.training_step)
    def training_step(self, model, inputs, *_):
        loss = self.compute_loss(model.train(), inputs)
        loss.backward(inputs=[model.model.norm.weight])
        return loss.detach()

    with pytest.MonkeyPatch.context() as patches:
        if place == "training_step":
            patches.setattr(Trainer, "training_step", training_step)
        trainer.train()
    return outcome(trainer)


@pytest.mark.parametrize(
    "place",
    [
        "subclass",
        *(
            pytest.param(place, marks=pytest.mark.slow)
            for place in ("compute_loss", "backward", "training_step", "context")
        ),
    ],
)
def test_code_that_gets_the_loss_gets_its_autograd_graph(place, tmp_path):
    check(partial(_patched, place=place), tmp_path, {"dp": 2}, eager=place == "context")


def _with_a_hooked_criterion(run):
    model, seen = zoo.build("llama", num_hidden_layers=1), []
    spread = torch.nn.Parameter(torch.zeros(()))
    spread.register_post_accumulate_grad_hook(lambda weight: seen.append(whole(weight.grad)))

    class Weighing(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss * (-spread).exp() + spread

    optimizers = torch.optim.SGD([*model.parameters(), spread], lr=0.1), None
    args = run.args(gradient_accumulation_steps=2)
    run.trainer(Weighing)(model, args, train_dataset=rows(16), optimizers=optimizers).train()
    return seen


@pytest.mark.slow
def test_a_hook_on_a_parameter_outside_the_model_sees_the_accumulated_gradient(tmp_path):
    assert len(check(_with_a_hooked_criterion, tmp_path, {"dp": 2}, breaks=True)) == 4


class WalkingLater(Counting):
    def finish(self, loss, output):
        self.nodes = loss.grad_fn.next_functions if self.calls == 3 else None
        return loss


def _too_late(folder):
    def trainer(**options):
        model = zoo.build("llama", num_hidden_layers=1)
        cls = mw.trainer(WalkingLater, mw.Mesh(dp=2), **options)
        return cls(model, Run(folder, {"dp": 2}).args(), train_dataset=rows(16))

    with pytest.raises(mw.MeshwrightError, match=r"(?s)next_functions.*static=False"):
        trainer().train()
    assert trainer(static=False).train().global_step == 4


@pytest.mark.slow
def test_a_late_step_that_would_have_to_run_twice_is_refused(tmp_path):
    run_ranks(2, _too_late, tmp_path)
