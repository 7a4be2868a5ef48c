"""transformers obeys an attention module's `is_causal` wherever it can do without a mask."""

import pytest
import torch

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
