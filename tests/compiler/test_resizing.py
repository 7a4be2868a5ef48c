"""Batches of ever new shapes are served by a few programs, and get one device's numbers."""

import copy
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

import meshwright as mw
import zoo
from meshwright.runtime import resizing
from meshwright.target import CPU, cpu_as
from oracle import Setting, assert_same, parallel_run, plain_run, short_id, world_of
from ranks import run_ranks
from spying import counting_captures

LENGTHS = [9, 12, 7, 20, 11, 6, 23, 14, 10, 17, 8, 30, 13, 2, 21, 18]


def captures_in(name, batches, axes, plan):
    with counting_captures() as capture:
        result, _ = parallel_run(zoo.build(name), batches, axes, plan)
    return result, capture.call_count


def check(name, batches, axes, plan=None):
    expected = plain_run(zoo.build(name), batches)
    results = run_ranks(world_of(axes), captures_in, name, batches, axes, plan)
    for actual, _ in results:
        assert_same(actual, expected)
    return max(captures for _, captures in results)


@pytest.mark.parametrize(
    ("name", "axes", "plan", "most_captures"),
    [
        ("llama", {"dp": 2}, mw.Plan(zero=3), 8),
        pytest.param("gpt2", {"tp": 3}, mw.Plan(), 8, marks=pytest.mark.slow),
        pytest.param("bert", {"pp": 2}, mw.Plan(microbatches=2), 8, marks=pytest.mark.slow),
        pytest.param("llama", {"tp": 2}, mw.Plan(sequence=True), 12, marks=pytest.mark.slow),
    ],
    ids=short_id,
)
def test_new_lengths_need_no_capture(name, axes, plan, most_captures):
    batches = [zoo.batch(name, seed, length=length) for seed, length in enumerate(LENGTHS)]
    assert check(name, batches, axes, plan) <= most_captures


def from_a_loader(batches):
    sizes = [len(batch["input_ids"]) for batch in batches]
    samples = [dict(zip(batch, row)) for batch in batches for row in zip(*batch.values())]
    loader = torch.utils.data.DataLoader(samples, batch_size=sizes[0])
    sharded = list(mw.shard_loader(loader, mw.Mesh(dp=2)))
    assert len(sharded[0]["input_ids"].local()) < sizes[0]
    return captures_in("llama", sharded, {"dp": 2}, mw.Plan(microbatches=2))


@pytest.mark.slow
def test_a_loaders_batches_are_resized_too():
    batches = [zoo.batch("llama", seed, length=length) for seed, length in enumerate(LENGTHS[:12])]
    expected = plain_run(zoo.build("llama"), batches)
    for actual, captures in run_ranks(2, from_a_loader, batches):
        assert_same(actual, expected)
        assert captures <= 8


def chunked_steps(counts):
    """For each number of tokens, whether its program is resized, and whether it chunks."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(4099, 4), nn.Linear(4, 4099, bias=False))
    loss_fn = lambda model, ids: nn.functional.cross_entropy(model(ids), ids.flip(0))
    model, found = copy.deepcopy(plain), []
    optimizer, plan = torch.optim.SGD(model.parameters(), 0.1), mw.Plan(tensor={"1": mw.Colwise()})
    mw.parallelize(model, optimizer, mw.Mesh(tp=2), plan)
    step, reference = (
        mw.TrainStep(model, optimizer, loss_fn),
        torch.optim.SGD(plain.parameters(), 0.1),
    )
    with (
        mock.patch("meshwright.compiler.rewrites.head._FEWEST_TOKENS", 8),
        cpu_as(replace(CPU, head_chunk_elements=1)),
    ):
        for count in counts:
            ids = torch.randint(4099, (count,))
            reference.zero_grad()
            (expected := loss_fn(plain, ids)).backward()
            reference.step()
            torch.testing.assert_close(step(ids), expected)
            found.append(("Resized" in str(step.program), "head_loss" in str(step.program)))
    torch.testing.assert_close(dict(mw.full_state_dict(model)), plain.state_dict())
    return found


def test_on_tp_the_head_is_chunked_at_the_sizes_where_that_pays_though_it_is_resized():
    counts = [100, 110, 120, 90, 20, 200, 24]
    for found in run_ranks(2, chunked_steps, counts):
        assert found[2:] == [(True, count >= 48) for count in counts[2:]]


@pytest.mark.slow
def test_an_encoders_and_a_decoders_lengths_change_apart():
    batches = [zoo.batch("t5", seed, length=length) for seed, length in enumerate(LENGTHS)]
    for seed, (batch, length) in enumerate(zip(batches, reversed(LENGTHS), strict=True)):
        batch["labels"] = zoo.batch("t5", seed, length=length)["labels"]
    assert check("t5", batches, {"tp": 2}) < len(LENGTHS)


@pytest.mark.slow
def test_rows_change_too():
    sizes = [6, 8, 10, 12, 14, 7, 9, 4, 1, 16, 11, 2, 13, 3]
    batches = [zoo.batch("vit", seed, rows=rows) for seed, rows in enumerate(sizes)]
    assert check("vit", batches, {"dp": 2}) < len(sizes)


USES_OF_LENGTH = {
    "branch": lambda h, n: h.tanh() if n > 15 else h.sigmoid(),
    "one odd length": lambda h, n: h * 3 if n == 17 else h,
    "parity": lambda h, n: -h if n % 2 else h,
    "window": lambda h, n: h[:, -16:],
    "half": lambda h, n: h[:, : n // 2],
    "stride": lambda h, n: h[:, ::3],
    "padded to a multiple": lambda h, n: nn.functional.pad(h, (0, 0, 0, -n % 8), value=1.0),
    "clamped number": lambda h, n: h * min(n, 15),
    "number": lambda h, n: h * n / 10,
    "root": lambda h, n: h / math.sqrt(n),
    "made an int": lambda h, n: h * (1 + int(n) // 16),
    "tensor of it": lambda h, n: h * torch.tensor(n).clamp(max=15),
    "loop": lambda h, n: torch.stack([h[:, at] * at for at in range(0, n, 16)]),
    "square": lambda h, n: (h @ h.mT).tril().flatten(1).mean(1),
    "chunks": lambda h, n: h.split(16, dim=1)[-1],
    "pooled": lambda h, n: nn.functional.avg_pool1d(h.mT, 2, ceil_mode=True),
    "ignored class": lambda h, n: nn.functional.cross_entropy(
        h.flatten(2).mT.flatten(0, 1), torch.arange(15).clamp(max=n), ignore_index=n
    ),
    "variance": lambda h, n: h.var(dim=(0, 1)),
}
NEVER_RESIZED = {"half", "square", "pooled", "variance"}
"""Each length gets a program of its own."""
SELDOM_RESIZED = {"padded to a multiple"}
QUICK_USES = {"branch", "one odd length", "root"}


def using_length(use):
    def loss_fn(model, x):
        return USES_OF_LENGTH[use](model(x), x.shape[1]).square().mean()

    return loss_fn


def train_on_lengths(setting, use, dropout=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(dropout), nn.Tanh(), nn.Linear(6, 5))
    batches = [torch.randn(3, length, 4) for length in LENGTHS]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train = setting.prepare(model, optimizer, batches[0], using_length(use))
    resized, at = [], resizing.ProgramFamily.at

    def noting(family, point):
        resized.append(program := at(family, point))
        return program

    with mock.patch.object(resizing.ProgramFamily, "at", noting):
        return [train(batch) for batch in batches], sum(each is not None for each in resized)


@pytest.mark.parametrize(
    "use",
    [
        use if use in QUICK_USES else pytest.param(use, marks=pytest.mark.slow)
        for use in USES_OF_LENGTH
    ],
)
def test_whatever_a_model_does_with_a_length_is_followed(use):
    expected, _ = train_on_lengths(Setting(), use)
    for actual, resized in run_ranks(2, train_on_lengths, Setting({"dp": 2}, mode="static"), use):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        if use not in SELDOM_RESIZED:
            assert resized == 0 if use in NEVER_RESIZED else resized >= len(LENGTHS) // 4


@pytest.mark.slow
def test_resized_programs_draw_the_masks_of_eager_mode():
    eager, static = (
        run_ranks(2, train_on_lengths, Setting({"tp": 2}, mode=mode), "number", 0.3)
        for mode in ("eager", "static")
    )
    for (actual, resized), (expected, _) in zip(static, eager, strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        assert resized >= len(LENGTHS) // 2


def predict_three_lengths(model):
    mw.parallelize(model, None, mw.Mesh(dp=1))
    step = mw.TrainStep(model, None)
    for length in LENGTHS[:3]:
        assert step.predict(torch.randn(3, length, 4)).shape == (3, length, 6)
    return str(step.program)


def test_the_model_sees_plain_sizes_though_its_program_is_resized():
    lengths = []
    model = nn.Linear(4, 6)
    model.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    assert "Resized" in predict_three_lengths(model)
    assert list(map(repr, lengths)) == list(map(str, LENGTHS[:3]))


@pytest.mark.parametrize("fault", [KeyError, RuntimeError])
def test_a_fault_in_resizing_is_not_hidden(fault):
    broken = mock.patch.object(resizing.Interpolation, "fit", side_effect=fault("planted"))
    with broken, pytest.raises(fault, match="planted"):
        predict_three_lengths(nn.Linear(4, 6))


def test_predictions_have_each_batchs_shape_and_old_sizes_are_forgotten(monkeypatch):
    monkeypatch.setattr(resizing, "_KEPT_SIZES", 4)
    plain, model = nn.Linear(4, 6), nn.Linear(4, 6)
    model.load_state_dict(plain.state_dict())
    mw.parallelize(model, None, mw.Mesh(dp=1))
    step, used = mw.TrainStep(model, None), {}
    for length in LENGTHS:
        x = torch.randn(3, length, 4)
        torch.testing.assert_close(step.predict(x).full(), plain(x))
        used[length] = step.program
    for length, is_kept in [(18, True), (20, False)]:
        step.predict(torch.randn(3, length, 4))
        assert "Resized" in str(step.program)
        assert (step.program is used[length]) == is_kept


class Counting(nn.Linear):
    def __init__(self, stores):
        super().__init__(4, 6)
        self.stores, self.blocks = stores, 0

    def forward(self, x):
        if self.stores:
            self.blocks = x.shape[1] // 64
        return super().forward(x), None if self.stores else x.shape[1] // 64


@pytest.mark.parametrize("stores", [False, True])
def test_numbers_that_leave_the_model_follow_the_length(stores):
    mw.parallelize(model := Counting(stores), None, mw.Mesh(dp=1))
    step = mw.TrainStep(model, None)
    for length in [9, 12, 20, 21, 22, 200]:
        _, returned = step.predict(torch.randn(3, length, 4))
        assert (model.blocks if stores else returned) == length // 64


def test_inexact_microbatches_branch_on_their_own_rows():
    def loss_fn(model, x):
        h = model(x)
        return (h @ h.T).logsumexp(1).mean() * (2.0 if x.shape[0] > 15 else 3.0)

    model, plain = nn.Linear(4, 6), nn.Linear(4, 6)
    model.load_state_dict(plain.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    mw.parallelize(model, optimizer, mw.Mesh(dp=1), mw.Plan(microbatches=2, exact=False))
    step = mw.TrainStep(model, optimizer, loss_fn)
    for x in (torch.randn(rows, 4) for rows in (18, 20, 22, 24, 40)):
        step.predict(x)
        torch.testing.assert_close(step(x), sum(loss_fn(plain, half) for half in x.chunk(2)) / 2)


def train_on_changing_rows(case):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 6), nn.BatchNorm1d(6) if case == "batch norm" else nn.Tanh()]
    plain, mesh = nn.Sequential(*layers), mw.Mesh(dp=2)
    loss_fn, model = lambda model, x: model(x).exp().mean(), copy.deepcopy(plain)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    mw.parallelize(model, optimizer, mesh)
    step = mw.TrainStep(model, optimizer, loss_fn)
    for x in (torch.randn(rows, 4) for rows in (6, 8, 10, 12, 7, 14)):
        sizes = [1, len(x) - 1] if case == "unevenly sharded" else None
        given = x if case == "batch norm" else mw.shard(x, mesh, [mw.Shard(0, sizes)])
        torch.testing.assert_close(step(given), loss_fn(plain, x))
    return "Resized" in str(step.program)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("batch norm", marks=pytest.mark.slow),
        "unevenly sharded",
        "sharded as by a loader",
    ],
)
def test_changing_rows_are_right_whether_or_not_they_can_be_resized(case):
    assert run_ranks(2, train_on_changing_rows, case) == [case == "sharded as by a loader"] * 2
