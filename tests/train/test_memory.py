"""Measured memory: what ZeRO, recomputation and 1F1B save, and that nothing leaks."""

import functools
import gc
import sys
import warnings
import weakref
from itertools import accumulate
from unittest import mock

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import meshwright as mw
import zoo
from covering import covering
from meshwright.tensor import dispatch, fakes
from oracle import short_id
from ranks import run_ranks


def peak_bytes(work):
    """The most that the CPU allocator holds during `work`, above what it held before."""
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def squared(model, x):
    return model(x).square().mean()


def _peak(axes, plan, rows, width, static=True):
    torch.manual_seed(0)
    block = lambda: nn.Sequential(
        nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    )
    model, x = nn.Sequential(*(block() for _ in range(8))), torch.randn(rows, width)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    mw.parallelize(model, optimizer, mw.Mesh(**axes), plan, example=x, loss_fn=squared)
    step = mw.TrainStep(model, optimizer, static=static)
    step(x)
    return peak_bytes(lambda: step(x))


def test_live_activations_do_not_grow_with_microbatches_under_1f1b():
    def peaks(schedule, count):
        plan = mw.Plan(microbatches=count, schedule=schedule)
        return run_ranks(2, _peak, {"pp": 2}, plan, 256 * count, 16)

    few, many, all_at_once = peaks("1f1b", 4), peaks("1f1b", 12), peaks("gpipe", 12)
    assert all(later < 1.1 * earlier for earlier, later in zip(few, many)), (few, many)
    assert all_at_once[0] > 3 * many[0]


@pytest.mark.parametrize("static", [True, False])
def test_recomputation_keeps_fewer_activations(static):
    kept, recomputed = (
        _peak({"dp": 1}, mw.Plan(recompute=patterns), 2048, 16, static) for patterns in ((), ("*",))
    )
    assert recomputed < 0.45 * kept


@pytest.mark.parametrize("static", [True, False])
def test_zero_3_never_holds_all_weights_or_all_gradients(static):
    weights = 8 * 2 * 4 * 256 * 256 * 4
    for peak in run_ranks(4, _peak, {"dp": 4}, mw.Plan(zero=3), 4, 256, static):
        assert peak < 0.9 * weights


def _growth(static, steps):
    model = zoo.build("gpt2", n_layer=1, resid_pdrop=0.1)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    mw.parallelize(model, optimizer, mw.Mesh(dp=2), mw.Plan(zero=3))
    step = mw.TrainStep(model, optimizer, static=static, clip_norm=1.0)

    def held_after(count):
        for seed in range(count):
            step(zoo.batch("gpt2", seed))
            schedule.step()
        gc.collect()
        objects = gc.get_objects()
        # Not `nbytes`, which raises for a sparse tensor that an earlier test has left on this rank.
        tensors = [each for each in objects if type(each) is torch.Tensor]
        return len(objects), sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    before, after = held_after(10), held_after(steps)
    return after[0] - before[0], after[1] - before[1]


@pytest.mark.parametrize("static", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("steps", [20, pytest.param(500, marks=pytest.mark.slow)])
def test_memory_is_flat(static, steps):
    for objects, tensor_bytes in run_ranks(2, _growth, static, steps, timeout=400):
        assert objects < 20 and tensor_bytes <= 0


def _breaks(model, batch):
    loss = model(**batch).loss
    return loss if loss.item() > 0 else -loss


def _what_outlives_a_job(axes, plan, mode):
    def job():
        model, batch = zoo.build("llama"), zoo.batch("llama")
        optimizer = torch.optim.AdamW(model.parameters())
        mw.parallelize(model, optimizer, mw.Mesh(**axes), plan, example=batch)
        if mode == "loop":
            model(**batch).loss.backward()
        elif mode == "generate":
            model.generate(batch["input_ids"], max_new_tokens=3, use_cache=True)
        else:
            step = mw.TrainStep(model, optimizer, _breaks if mode == "break" else None)
            step(batch), step(batch)
        held = {"model": model, "optimizer": optimizer, **dict(model.named_parameters())}
        return {name: weakref.ref(each) for name, each in held.items()}

    with warnings.catch_warnings(action="ignore"):
        references = job()
    gc.collect(), gc.collect()
    return [name for name, reference in references.items() if reference() is not None]


@pytest.mark.parametrize(
    ("axes", "plan", "mode"),
    covering(
        [
            ({"dp": 2}, mw.Plan(zero=3)),
            ({"tp": 2}, mw.Plan(recompute="model.layers")),
            ({"pp": 2}, mw.Plan(microbatches=2)),
        ],
        ["static", "break", "loop", "generate"],
        slow=2,
    ),
    ids=short_id,
)
def test_a_model_that_is_dropped_is_freed(axes, plan, mode):
    assert run_ranks(2, _what_outlives_a_job, axes, plan, mode) == [[], []]


def _objects_outside_bounded_caches():
    for name in [name for name in sys.modules if name.startswith("meshwright.")]:
        for each in vars(sys.modules[name]).values():
            if type(each) is functools._lru_cache_wrapper and each.cache_info().maxsize:
                each.cache_clear()
    gc.collect()
    return len(gc.get_objects())


def _growth_with_new_shapes():
    """The cache is smaller than one step needs, so entries are evicted in the middle of steps."""

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
        return model, torch.optim.SGD(model.parameters(), lr=0.1)

    (model, optimizer), (plain, plain_optimizer) = build(), build()
    mw.parallelize(model, optimizer, mw.Mesh(dp=2), mw.Plan(zero=3))
    step = mw.TrainStep(model, optimizer, squared, static=False)

    def objects_after(sizes):
        for size in sizes:
            x = torch.randn(size, 5, generator=torch.Generator().manual_seed(size))
            plain_optimizer.zero_grad()
            (expected := squared(plain, x)).backward()
            plain_optimizer.step()
            torch.testing.assert_close(step(x), expected)
        return _objects_outside_bounded_caches()

    few_calls = mock.patch.multiple(dispatch, _MOST_CACHED_CALLS=16, _cached_calls=[])
    with few_calls, mock.patch.object(fakes, "_MOST_KNOWN", 16):
        before = objects_after(range(3, 8))
        return objects_after(range(8, 38)) - before


@pytest.mark.slow
def test_eager_memory_is_flat_while_shapes_keep_changing():
    assert max(run_ranks(2, _growth_with_new_shapes)) < 500
