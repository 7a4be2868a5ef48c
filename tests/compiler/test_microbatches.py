"""Microbatches give the whole batch's gradient, or are refused."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import meshwright as mw
import oracle
import zoo
from oracle import check_model, check_script, check_zoo, short_id
from ranks import run_ranks


@pytest.mark.parametrize(
    ("axes", "mode"), [({"dp": 1}, "static"), ({"dp": 2, "pp": 2}, "simulated")], ids=short_id
)
def test_uneven_rows_a_part_with_no_label_and_fewer_rows_than_microbatches(axes, mode):
    batches = [zoo.batch("llama", seed, rows) for seed, rows in enumerate((8, 8, 2))]
    batches[1]["labels"][:3] = -100
    check_zoo("llama", axes, mw.Plan(microbatches=3), mode, batches, num_hidden_layers=1)


def mlp(normalized=False):
    torch.manual_seed(0)
    middle = nn.BatchNorm1d(9) if normalized else nn.Identity()
    return nn.Sequential(nn.Linear(4, 9), middle, nn.Tanh(), nn.Linear(9, 3))


def labelled(*sizes):
    draw = torch.Generator().manual_seed(0)
    return [
        (torch.randn(rows, 4, generator=draw), torch.randint(3, (rows,), generator=draw))
        for rows in sizes
    ]


def summed(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")


def mean(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def class_weighted(model, batch):
    weight = torch.tensor([0.2, 1.0, 3.0])
    return functional.cross_entropy(model(batch[0]), batch[1], weight, label_smoothing=0.1)


def masked_by_hand(model, batch):
    mask = batch[1] > 0
    return (model(batch[0]).square().sum(1) * mask).sum() / mask.sum().clamp(min=1)


def regularized(model, batch):
    return mean(model, batch) + 0.1 * sum(p.square().sum() for p in model.parameters())


def contrastive(model, batch):
    embedded = model(batch[0])
    return functional.cross_entropy(embedded @ embedded.T, torch.arange(len(embedded)))


def root_of_mean(model, batch):
    return model(batch[0]).square().mean().sqrt()


def worst_row(model, batch):
    return model(batch[0]).square().max()


@pytest.mark.parametrize("loss_fn", [summed, mean, class_weighted, masked_by_hand, regularized])
@pytest.mark.parametrize(
    ("axes", "zero"), [({"tp": 2}, 0), ({"dp": 2}, 2), ({"dp": 2, "pp": 2}, 3)], ids=short_id
)
def test_losses_that_add_up_over_rows_are_exact(loss_fn, axes, zero):
    plan = mw.Plan(microbatches=3, zero=zero)
    check_model(mlp, labelled(8, 8, 1), axes, plan, "simulated", loss_fn=loss_fn)


def _refused(build, batch, loss_fn, message):
    model = build()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(mw.MeshwrightError, match=f"{message}.* mixes the samples.*exact=False"):
        oracle.parallel_run(model, [batch], {"dp": 2}, mw.Plan(microbatches=2), loss_fn=loss_fn)
    torch.testing.assert_close(dict(mw.full_state_dict(model)), before, rtol=0, atol=0)


def with_batch_norm():
    return mlp(normalized=True)


def test_a_layer_that_mixes_rows_is_refused():
    run_ranks(2, _refused, with_batch_norm, labelled(8)[0], mean, " in 1")


def tempered():
    model = mlp()
    model.temperature = nn.Parameter(torch.tensor(0.3))
    return model


def both_ways(model, batch):
    """As CLIP's loss, with a weight of its own."""
    left, right = (functional.normalize(model(x)) for x in (batch[0], batch[0].flip(1)))
    logits, pairs = left @ right.T * model.temperature.exp(), torch.arange(len(left))
    return functional.cross_entropy(logits, pairs) + functional.cross_entropy(logits.T, pairs)


def preference(model, batch):
    """As DPO's, on the chosen rows followed by the rejected ones."""
    chosen, rejected = model(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).chunk(2)
    return -functional.logsigmoid(chosen - rejected).mean() + 0.1 * regularized(model, batch)


def standardized(model, batch):
    scores = model(batch[0])
    return functional.cross_entropy((scores - scores.mean(0)) / scores.std(0), batch[1])


def ranked(model, batch):
    return model(batch[0]).sum(1).sort().values.cumsum(0).square().mean()


MIXING = [contrastive, root_of_mean, worst_row, both_ways, preference, standardized, ranked]


@pytest.mark.parametrize("loss_fn", MIXING)
@pytest.mark.parametrize(
    ("axes", "options"),
    [({"dp": 2}, {"zero": 3}), ({"pp": 2}, {"schedule": "zero-bubble"})],
    ids=short_id,
)
def test_losses_that_mix_rows_are_exact(loss_fn, axes, options):
    plan = mw.Plan(microbatches=3, **options)
    check_model(tempered, labelled(8, 8), axes, plan, "simulated", loss_fn=loss_fn)


def balanced_experts():
    options = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    return zoo.build("mixtral", num_hidden_layers=4, **options)


@pytest.mark.parametrize(
    ("schedule", "padded"),
    [("interleaved", True), pytest.param("zero-bubble-v", False, marks=pytest.mark.slow)],
)
def test_a_balancing_loss_is_the_whole_batchs(schedule, padded):
    batches = [zoo.batch("mixtral", padded=padded)]
    plan = mw.Plan(microbatches=3, schedule=schedule)
    check_model(balanced_experts, batches, {"pp": 2}, plan, "simulated")


def _each_part_on_its_own(setting, normalized):
    def by_parts(model, batch):
        parts = zip(*(tensor.split([3, 3, 2]) for tensor in batch))
        return sum(contrastive(model, part) * len(part[0]) / 8 for part in parts)

    model, batches = mlp(normalized), labelled(8, 8)
    loss_fn = contrastive if setting.axes else by_parts
    train = setting.prepare(model, oracle.sgd(model), batches[0], loss_fn)
    return [train(batch) for batch in batches], dict(model.state_dict())


@pytest.mark.parametrize(
    ("axes", "schedule"),
    [
        ({"dp": 2}, "auto"),
        ({"pp": 2}, "1f1b"),
        pytest.param({"pp": 2, "dp": 2}, "zero-bubble", marks=pytest.mark.slow),
    ],
    ids=short_id,
)
def test_exact_false_treats_each_microbatch_as_a_batch(axes, schedule):
    plan = mw.Plan(microbatches=3, exact=False, schedule=schedule)
    check_script(_each_part_on_its_own, axes, plan, "static", args=("pp" in axes,))
