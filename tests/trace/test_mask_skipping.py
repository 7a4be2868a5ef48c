"""transformers obeys an attention module's `is_causal` wherever it can do without a mask."""

from functools import partial

import pytest
import torch
from transformers.models.llama import modeling_llama

import meshwright as mw
import zoo
from oracle import TOLERANCE, Setting, sgd


def history(setting, name, is_causal, is_teacher=False):
    flagged = zoo.build(name)
    for module in flagged.modules():
        if hasattr(module, "is_causal"):
            module.is_causal = is_causal
    model = zoo.build(name) if is_teacher else flagged
    flagged.requires_grad_(not is_teacher)

    def loss_fn(model, batch):
        loss = model(**batch).loss
        return loss * flagged(**batch).loss if is_teacher else loss

    ids = zoo.batch(name)["input_ids"]
    ones, padded = torch.ones_like(ids), torch.ones_like(ids).tril(1)
    train = setting.prepare(model, sgd(model), None, loss_fn)
    options = {"use_cache": False} if name == "llama" else {}
    batches = [{"attention_mask": ones}, {"attention_mask": padded}, {}]
    return [train({"input_ids": ids, "labels": ids, **options, **more}) for more in batches]


@pytest.mark.parametrize(
    "case", [("llama", False), ("bert", True), ("llama", False, True)], ids=str
)
def test_flags_that_disagree_with_the_mask(case):
    expected = history(Setting(), *case)
    assert expected[0] != history(Setting(), case[0], not case[1], *case[2:])[0]
    actual = history(Setting({"dp": 1}, mode="static"), *case)
    torch.testing.assert_close(actual, expected, **TOLERANCE)


def _window_if_unmasked(module, args, kwargs):
    if kwargs["attention_mask"] is None:
        length = kwargs["hidden_states"].shape[1]
        return args, {**kwargs, "attention_mask": torch.eye(length, dtype=torch.bool)[None, None]}
    return None


def test_a_hook_sees_no_mask_where_one_device_has_none():
    def losses(setting):
        model, ids = zoo.build("llama"), zoo.batch("llama")["input_ids"]
        attention = model.model.layers[0].self_attn
        attention.register_forward_pre_hook(_window_if_unmasked, with_kwargs=True)
        train = setting.prepare(model, sgd(model), None)
        return train({"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)})

    actual = losses(Setting({"dp": 1}, mode="static"))
    torch.testing.assert_close(actual, losses(Setting()), **TOLERANCE)


@pytest.mark.parametrize("name", ["llama", "bert", "lora", "gemma2", "mixtral"])
def test_stock_layers_get_one_program_with_and_without_padding(name):
    model, ids = zoo.build(name), zoo.batch(name)["input_ids"]
    plan = mw.Plan(zero=3, recompute=["*.layers.*"] if name == "llama" else [])
    step = mw.TrainStep(*mw.parallelize(model, sgd(model), mw.Mesh(dp=1), plan))
    programs = []
    for mask in (torch.ones_like(ids), torch.ones_like(ids).tril(1)):
        step({"input_ids": ids, "labels": ids, "attention_mask": mask})
        programs.append(step.program)
    assert programs[0] is programs[1]


def _with_a_prefix(stock, **arguments):
    return stock(**arguments, or_mask_function=lambda batch, head, query, key: key < 3)


def _never_causal(stock, *args, **kwargs):
    return stock(*args, **{**kwargs, "is_causal": False})


@pytest.mark.parametrize(
    ("place", "name", "patch", "attention"),
    [
        (modeling_llama, "create_causal_mask", _with_a_prefix, "eager"),
        (torch.nn.functional, "scaled_dot_product_attention", _never_causal, "sdpa"),
    ],
)
def test_shifted_positions_are_not_taken_for_packed(place, name, patch, attention, monkeypatch):
    monkeypatch.setattr(place, name, partial(patch, getattr(place, name)))

    def losses(setting):
        model, ids = zoo.build("llama"), zoo.batch("llama")["input_ids"]
        model.set_attn_implementation(attention)
        positions = torch.arange(2, 2 + ids.shape[1]).expand_as(ids).clone()
        train = setting.prepare(model, sgd(model), None)
        batch = {"input_ids": ids, "labels": ids, "position_ids": positions}
        return train({**batch, "use_cache": False})

    actual = losses(Setting({"dp": 1}, mode="static"))
    torch.testing.assert_close(actual, losses(Setting()), **TOLERANCE)
