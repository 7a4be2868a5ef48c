"""Data loaders that give every rank the whole batch, and an example batch to plan from."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from meshwright.errors import LayoutError
from meshwright.tensor.nested import tensors_of
from meshwright.train.loader.noise import Noise

_KEPT = "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context "
_KEPT += "generator prefetch_factor persistent_workers in_order"


def whole_batches(loader: DataLoader[Any], row_ranks: int) -> DataLoader[Any]:
    """Each batch is `row_ranks` of the loader's, and is the same on every rank."""
    batches: Any = loader.batch_sampler
    sampler = getattr(batches, "sampler", loader.sampler)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        raise LayoutError("the mesh splits each batch itself: drop the DistributedSampler")
    options = {name: getattr(loader, name) for name in _KEPT.split()}
    if isinstance(start := loader.worker_init_fn, partial) and "rank" in start.keywords:
        options["worker_init_fn"] = partial(start, rank=0)  # Trainer seeds each rank's apart
    if batches is None and row_ranks > 1:
        raise LayoutError(
            "with batch_size=None the loader's batches cannot be joined: make each a global batch, "
            "and pass dataloader_config=DataLoaderConfiguration(split_batches=True)"
        )
    if batches is None:
        is_stream = isinstance(loader.dataset, IterableDataset)
        options |= {"batch_size": None, "sampler": None if is_stream else loader.sampler}
    elif isinstance(loader.dataset, IterableDataset):
        options |= {"batch_size": batches.batch_size * row_ranks, "drop_last": batches.drop_last}
    elif type(batches) is BatchSampler:
        size = batches.batch_size * row_ranks
        options["batch_sampler"] = BatchSampler(sampler, size, batches.drop_last)
    else:
        options["batch_sampler"] = _JoinedBatches(batches, row_ranks) if row_ranks > 1 else batches
    return DataLoader(loader.dataset, **options)


class _JoinedBatches:
    def __init__(self, batches: Any, count: int) -> None:
        self.batches, self.count = batches, count

    def __len__(self) -> int:
        return (len(self.batches) + self.count - 1) // self.count

    def __iter__(self) -> Iterator[list[Any]]:
        batches = iter(self.batches)
        while indices := list(chain.from_iterable(islice(batches, self.count))):
            yield indices

    def set_epoch(self, epoch: int) -> None:
        for sampler in (self.batches, getattr(self.batches, "sampler", None)):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)


def example_batch(loader: Any) -> Any:
    """The first rows, collated, without moving any generator or stream. None if there are none."""
    dataset, collate = loader.dataset, loader.collate_fn
    size = getattr(loader.batch_sampler, "batch_size", None) or 2
    with Noise(dataset).seeded(dataset) as seed:
        seed("example")
        try:
            collate = collate if inspect.isroutine(collate) else copy.deepcopy(collate)
            dataset = copy.deepcopy(dataset) if isinstance(dataset, IterableDataset) else dataset
        except TypeError:  # it holds a running generator or an open file
            return None
        if isinstance(dataset, IterableDataset):
            rows = list(islice(dataset, size))
        else:
            rows = [dataset[index] for index in range(min(size, len(dataset)))]
        batch = collate(rows[0] if loader.batch_sampler is None else rows) if rows else None
    if isinstance(batch, Mapping):
        batch = {key: value for key, value in batch.items() if isinstance(value, Tensor)}
    return batch if tensors_of(batch) else None
