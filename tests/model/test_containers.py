"""Changes to the containers of a sharded batch reach the caller's."""

from dataclasses import dataclass

import pytest
import torch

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
