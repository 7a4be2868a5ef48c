"""Run CPU tensors as a GPU would: with its target's choices, and stand-ins for its kernels.

    with under(H100):
        ...
    run_ranks(2, call_under, H100, function, *args)

Every module in this folder has an `install(library, target)`, which registers its CPU kernels.
Compute the expected values outside, where PyTorch is plain.
"""

import contextlib
import importlib
import pkgutil
from dataclasses import replace

import torch

from meshwright.comm import reshard
from meshwright.rules import table
from meshwright.target import A100, H100, RTX_2080, cpu_as
from meshwright.tensor import aliases

GPUS = [H100, A100, RTX_2080]
# With flash attention in fp32, an error far below bf16's rounding shows.
EXACT_H100, EXACT_A100 = (
    replace(gpu, name=f"{gpu.name}-fp32", flash_dtypes=(torch.float32,)) for gpu in (H100, A100)
)
EXACT_GPUS = [EXACT_H100, EXACT_A100, RTX_2080]


@contextlib.contextmanager
def under(target):
    with cpu_as(target), torch.library._scoped_library("aten", "IMPL") as library:
        for module in pkgutil.iter_modules(__path__):
            importlib.import_module(f"{__name__}.{module.name}").install(library, target)
        _forget_choices()
        try:
            yield
        finally:
            _forget_choices()


def call_under(target, function, *args, **kwargs):
    with under(target):
        return function(*args, **kwargs)


def _forget_choices():
    """These are kept by device, since in the product a device never changes its target."""
    reshard._movers.cache_clear()
    aliases._reducers.cache_clear()
    for remembered in table._caches:
        remembered.clear()
    for op in torch._ops.get_cached_ops():  # the Python dispatcher's, which symbolic sizes use
        op._dispatch_cache.clear()
