"""Changes to the containers of a sharded batch reach the caller's."""

from collections import UserDict
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import meshwright as mw
from meshwright.model.containers import mirroring_containers
from meshwright.tensor.nested import map_tensors


@dataclass
class Sample:
    ids: torch.Tensor
    labels: torch.Tensor


def test_added_replaced_and_removed_items_reach_the_originals():
    a, b, c, new = (torch.zeros(2) for _ in range(4))
    sample, views = Sample(a, b), [b, c]
    batch = ({"sample": sample, "views": views, "spare": a},)
    (copied,) = whole = map_tensors(batch, torch.clone)
    with pytest.raises(KeyError), mirroring_containers(batch, whole):
        copied["sample"].labels = copied["sample"].cache = new
        copied["views"].reverse()
        copied["views"].append(new)
        copied["moved"] = copied.pop("views")
        del copied["spare"]
        raise KeyError
    assert list(batch[0]) == ["sample", "moved"]
    actual = [*batch[0].values(), sample.ids, sample.labels, sample.cache, *views]
    assert list(map(id, actual)) == list(map(id, [sample, views, a, new, new, c, b, new]))


def test_a_new_order_of_keys_reaches_the_original():
    cache = {"a": torch.zeros(2), "b": torch.zeros(2)}
    copied = map_tensors(cache, torch.clone)
    with mirroring_containers(cache, copied):
        copied["a"] = copied.pop("a")
    assert list(cache) == ["b", "a"]


class Stacking(torch.nn.Linear):
    def forward(self, pushed, read):
        pushed, read = (getattr(each, "items", each) for each in (pushed, read))
        pushed.append(super().forward(pushed[-1]))
        return read[-1]


def test_a_change_to_a_container_with_two_routes_is_refused_and_the_advice_works():
    model, x = Stacking(3, 3), torch.randn(2, 3)
    expected = torch.nn.Linear.forward(model, x).detach()
    model, _ = mw.parallelize(model, torch.optim.SGD(model.parameters()), mw.Mesh(dp=1))
    with pytest.raises(mw.MeshwrightError, match="SimpleNamespace"):
        model(stack := [x], stack)
    hook = model.register_forward_pre_hook(lambda *_: stack.append(x))
    with hook, pytest.raises(mw.MeshwrightError, match="SimpleNamespace"):
        model(stack := [x], [x])
    held = SimpleNamespace(items=[x])
    torch.testing.assert_close(model(held, held).full(), expected)


@pytest.mark.parametrize("base", [dict, UserDict])
def test_the_attributes_of_a_mapping_reach_the_original(base):
    x = torch.zeros(2)
    batch = type("Encoding", (base,), {})(x=x, y=x + 1)
    batch.spare = batch.loss = 0
    copied = map_tensors(batch, torch.clone)
    with mirroring_containers(batch, copied):
        copied.loss = 1
        del copied.spare, copied["y"]
    assert (batch.loss, hasattr(batch, "spare"), list(batch)) == (1, False, ["x"])
    assert batch["x"] is x


def test_shards_keep_the_identity_and_the_attributes_of_their_tensors():
    class Asking(torch.nn.Linear):
        def forward(self, query, key):
            return query is key, query.scale

    model, x = Asking(3, 3), torch.randn(2, 3)
    x.scale = 2
    model, _ = mw.parallelize(model, torch.optim.SGD(model.parameters()), mw.Mesh(dp=1))
    assert [model(x, x), model(x, x + 0)] == [(True, 2), (False, 2)]
