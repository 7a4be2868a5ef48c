"""A hand-written accelerate loop on a mesh equals the same loop in one process."""

import os

import accelerate
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw
from oracle import TOLERANCE, short_id, whole, world_of
from ranks import run_ranks


def _setup(axes, plan=None, by_sampler=False, **options):
    """A global batch has four rows. With no `axes`, the stock class."""
    AcceleratorState._reset_state(reset_partial_state=True)
    options["gradient_accumulation_steps"] = 2
    if axes is None:
        accelerator = accelerate.Accelerator(cpu=True, **options)
    else:
        accelerator = mw.Accelerator(mw.Mesh(**axes) if axes else None, plan, **options)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 9), nn.Linear(9, 2))
    data = TensorDataset(torch.randn(19, 3), torch.randint(2, (19,)))
    rows = 4 // (axes or {}).get("dp", 1)
    batches = [list(range(19))[start : start + rows] for start in range(0, 19, rows)]
    order = {"batch_sampler": batches} if by_sampler else {"batch_size": rows, "shuffle": True}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    torch.manual_seed(int(os.environ.get("RANK", 0)))  # the first rank's order must win
    prepared = accelerator.prepare(model, optimizer, DataLoader(data, **order))
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8))
    return accelerator, *prepared, scheduler


def _epoch(accelerator, model, optimizer, loader, scheduler):
    seen = []
    for x, y in loader:
        with accelerator.accumulate(model):
            logits = model(x)
            accelerator.backward(loss := nn.functional.cross_entropy(logits, y))
            if accelerator.sync_gradients:
                seen.append(accelerator.clip_grad_norm_(model.parameters(), 0.2))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        gathered = accelerator.gather_for_metrics((logits.detach(), y))
        assert all(type(tensor) is torch.Tensor for tensor in gathered)
        seen += [*gathered, accelerator.gather_for_metrics(y.tolist())]
        seen += [accelerator.reduce(loss.detach(), "sum"), scheduler.get_last_lr()]
    return whole([seen, dict(accelerator.get_state_dict(model))])


def _loop(*setting, **options):
    return _epoch(*_setup(*setting, **options))


@pytest.mark.parametrize(
    ("axes", "plan", "by_sampler"),
    [
        ({"dp": 2}, mw.Plan(), True),
        ({"dp": 2}, mw.Plan(zero=3), False),
        ({"tp": 2}, None, False),
        ({"pp": 2}, None, False),
    ],
    ids=short_id,
)
def test_the_loop_equals_one_process(axes, plan, by_sampler):
    expected = _loop(None, None, by_sampler)
    for actual in run_ranks(world_of(axes), _loop, axes, plan, by_sampler):
        torch.testing.assert_close(actual, expected, **TOLERANCE)


def test_mixed_precision_is_accelerates():
    expected, rounding = _loop(None, mixed_precision="bf16"), torch.finfo(torch.bfloat16).eps
    for actual in run_ranks(2, _loop, {"dp": 2}, mixed_precision="bf16"):
        torch.testing.assert_close(actual, expected, rtol=rounding, atol=rounding)


def _calling_a_part(*setting):
    _, model, *_ = _setup(*setting, mixed_precision="bf16")
    return whole(model[0](torch.linspace(-1, 1, 15).view(5, 3)))


def test_a_submodule_that_is_called_directly_gets_no_autocast():
    expected = _calling_a_part(None)
    assert expected.dtype == torch.float32
    for actual in run_ranks(2, _calling_a_part, {"dp": 2}, mw.Plan(zero=3)):
        torch.testing.assert_close(actual, expected, **TOLERANCE)


def _overflowing():
    accelerator, model, optimizer, loader, scheduler = _setup({"dp": 2}, mw.Plan(precision="fp16"))
    skipped = []
    for factor, (x, _) in zip([1e9, 1e-2], loader):
        before = mw.full_state_dict(model)["0.weight"]
        accelerator.backward(model(x).sum() * factor)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        is_same = before.equal(mw.full_state_dict(model)["0.weight"])
        skipped.append((optimizer.step_was_skipped, is_same, *scheduler.get_last_lr()))
    return skipped


def test_an_fp16_overflow_skips_the_optimizer_and_the_scheduler():
    assert run_ranks(2, _overflowing) == [[(True, True, 0.5), (False, False, 0.4)]] * 2


class Routed(nn.Module):
    """It leaves one loss on itself, and another in its batch."""

    def __init__(self):
        super().__init__()
        self.router, self.body = nn.Linear(4, 3), nn.Linear(3, 3)

    def forward(self, batch):
        hidden = self.router(batch.pop("x"))
        self.balance, batch["size"] = hidden.float().square().mean(), hidden.float().abs().mean()
        return self.body(hidden)


def _with_side_losses(plan=None):
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(0)
    model, seen = Routed(), []
    if plan is not None:
        model = mw.Accelerator(mw.Mesh(dp=2), plan).prepare(model)
    for _ in range(3):
        batch = {"x": torch.randn(5, 4)}
        loss = model(batch).float().square().mean() + model.balance + batch.pop("size")
        (loss / 8).backward()  # fp16 would overflow at the first loss scale
        seen.append((whole(model.router.weight.grad) * 8, len(batch)))
    return seen


def test_losses_that_a_model_does_not_return_get_their_gradients_in_fp16():
    for actual in run_ranks(2, _with_side_losses, mw.Plan(precision="fp16")):
        torch.testing.assert_close(actual, _with_side_losses(), rtol=0, atol=3e-3)


def _resumed(folder):
    first = _setup({"dp": 2}, mw.Plan(zero=3))
    _epoch(*first)
    first[0].save_state(folder)
    unbroken = _epoch(*first)
    second = _setup({"tp": 2})
    second[0].load_state(folder)
    return _epoch(*second), unbroken


def test_saved_state_loads_on_another_mesh(tmp_path):
    for resumed, unbroken in run_ranks(2, _resumed, tmp_path):
        torch.testing.assert_close(resumed, unbroken, **TOLERANCE)


def _ranks():
    accelerator, *_ = _setup({"dp": 2})
    before = accelerator.check_trigger()
    if not accelerator.is_main_process:
        accelerator.set_trigger()
    return accelerator.is_main_process, before, accelerator.check_trigger()


def test_one_rank_is_the_main_one_and_any_may_pull_the_trigger():
    assert run_ranks(2, _ranks) == [(True, False, True), (False, False, True)]


def _free_functions():
    accelerator, model, _, loader, _ = _setup({"dp": 2})
    x, y = next(iter(loader))
    utils, own = accelerate.utils, [accelerator.is_main_process]
    assert utils.gather_object(y.tolist()) == y.tolist()
    assert utils.gather(model(x).detach()).equal(whole(model(x)))
    assert all(utils.reduce(x, how).equal(x) for how in ("sum", "mean"))
    assert utils.broadcast_object_list(list(own)) == [True]
    once = accelerator.is_last_process, accelerator.on_main_process(lambda: True)()
    accelerator.end_training()
    assert utils.gather_object(own) == [True, False]
    return once


def test_accelerates_functions_give_each_row_once_and_still_broadcast():
    assert run_ranks(2, _free_functions) == [(False, True), (True, None)]


def _hooked(folder):
    accelerator, model, *_ = _setup({"dp": 2}, mw.Plan(zero=3))
    before = mw.full_state_dict(model)

    def save(models, weights, folder):
        torch.testing.assert_close(weights, [before], rtol=0, atol=0)
        if accelerator.is_main_process:
            torch.save(models[0].state_dict(), f"{folder}/own.pt")

    def load(models, folder):
        doubled = {key: 2 * value for key, value in torch.load(f"{folder}/own.pt").items()}
        models.pop().load_state_dict(doubled)

    accelerator.register_load_state_pre_hook(load)
    with accelerator.register_save_state_pre_hook(save):
        accelerator.save_state(folder)
    accelerator.load_state(folder)
    torch.testing.assert_close(mw.full_state_dict(model), {k: 2 * v for k, v in before.items()})
    accelerator.register_save_state_pre_hook(lambda _, weights, __: weights[0].update(before))
    with pytest.raises(mw.MeshwrightError, match="has replaced weights"):
        accelerator.save_state(folder)


def test_hooks_get_the_models_and_their_weights(tmp_path):
    run_ranks(2, _hooked, tmp_path)


def _own_learning_rate():
    accelerator, model, optimizer, loader, _ = _setup({"dp": 2})
    optimizer.param_groups[0]["lr"] += accelerator.is_main_process
    accelerator.backward(model(next(iter(loader))[0]).sum())
    with pytest.raises(mw.MeshwrightError, match="disagree on the learning rates"):
        optimizer.step()


def test_a_learning_rate_that_one_rank_has_changed_is_refused():
    run_ranks(2, _own_learning_rate)


def _schedules():
    accelerator, model, *_ = _setup({"dp": 2})
    optimizer, loader = torch.optim.SGD(model.parameters()), DataLoader(range(22), 2)
    lengths = 3 * len(loader), 2 * -(-len(loader) // 2), 3 * len(loader) // 2
    for length in lengths:
        for scheduler in (
            transformers.get_scheduler("linear", optimizer, 0, length),
            torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, length),
        ):
            with pytest.raises(mw.MeshwrightError, match=f"{length} steps may come from len"):
                accelerator.prepare(loader, scheduler)
    prepared = accelerator.prepare(loader)
    accelerator.prepare(transformers.get_scheduler("linear", optimizer, 0, 11 * len(prepared)))


def test_a_schedule_as_long_as_the_unprepared_loader_is_refused():
    run_ranks(2, _schedules)


def _planned():
    accelerator, model, _, loader, _ = _setup({})
    assert loader.total_batch_size == 8
    assert mw.Accelerator().prepare(DataLoader(range(4), 3)).total_batch_size == 6
    accelerator.end_training()
    with pytest.raises(mw.MeshwrightError, match=r"mw.Accelerator\(mesh, plan\)"):
        accelerate.Accelerator().prepare(model)


def test_with_no_mesh_every_process_adds_to_the_batch():
    run_ranks(2, _planned)
