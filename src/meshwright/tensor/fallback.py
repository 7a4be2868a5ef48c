"""Ops that run replicated: those with no rule, and those that write to a plain tensor."""

from __future__ import annotations

import contextlib
import inspect
import os
import traceback
import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright._torch import Args, Kwargs, OpOverload
from meshwright.comm import world
from meshwright.errors import InexactError, LayoutError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid
from meshwright.rules.call import Operand, bind, leaves, map_leaves, written_arguments
from meshwright.rules.gathered import sharded_as
from meshwright.rules.native_random import draw_key, reseeded
from meshwright.rules.table import rule_for, traits_of
from meshwright.tensor import aliases, order
from meshwright.tensor.fakes import fake_grouped_mm, run_on_fakes
from meshwright.tensor.sharded import (
    ShardedTensor,
    copy_of,
    overwrite,
    require_member,
    wrap,
)
from meshwright.tensor.spec import Spec
from meshwright.tensor.strides import is_dense

_warned: set[OpOverload] = set()


def warn_gathered(op: OpOverload, size: int) -> None:
    is_check = not (_torch.schema_of(op).returns or written_arguments(op))
    if size and op not in _warned and not is_check:
        _warned.add(op)
        warnings.warn(
            f"{op} has no sharding rule for these arguments, so it runs replicated and "
            f"gathered {size:,} bytes. The result is exact; mw.register_rule can make it cheaper.",
            stacklevel=depth_of_user_code(),
        )


def depth_of_user_code() -> int:
    """The `stacklevel` at which a warning names the nearest line outside Meshwright and torch."""
    libraries = (
        f"{Path(__file__).parents[1]}{os.sep}",
        f"{Path(torch.__file__).parent}{os.sep}",
        contextlib.__file__,
    )
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((depth for depth, file in enumerate(files) if not file.startswith(libraries)), 1)


def common_grid(op: OpOverload, tensors: Sequence[ShardedTensor]) -> Grid:
    """The mesh whose ranks all run an op. Operands on meshes of other ranks are refused."""
    grids = [tensor._spec.layout.grid.parent or tensor._spec.layout.grid for tensor in tensors]
    for grid in grids:
        if set(grid.ranks) != set(grids[0].ranks):
            raise LayoutError(
                f"{op} got tensors on {grids[0]} and on {grid}: bring them to one mesh with "
                "tensor.reshard(placements, mesh)"
            )
    return grids[0]


def fake_results(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """What the op returns for the full tensors, as fake tensors."""

    def fake(tensor: Tensor) -> Tensor:
        geometry = tensor.shape, tensor.stride(), 0, tensor.dtype, tensor.device
        return _torch.make_fake(_fake_mode(), *geometry, base=None)

    with _torch.outside_tracing(), _torch.quiet_fakes(), _fake_mode():
        fake_args, fake_kwargs = map_leaves(Tensor, fake, args, kwargs)
        try:
            if op is torch.ops.aten._grouped_mm.default:  # only the shards need be aligned
                return fake_grouped_mm(**bind(op, fake_args, fake_kwargs))
            return run_on_fakes(_fake_mode(), op, fake_args, fake_kwargs)
        except RuntimeError as error:
            if op.namespace == "aten" or isinstance(error, _torch.NEEDS_VALUES):
                raise
            raise LayoutError(
                f"cannot work out the shapes that {op} returns. An op with a sharding rule also "
                f"needs torch.library.register_fake. The attempt gave: {error}"
            ) from error


@cache
def _fake_mode() -> _torch.FakeTensorMode:
    mode = _torch.FakeTensorMode()
    mode.cache_enabled = False  # PyTorch's cache has no bound, and dispatch has its own
    return mode


def run_replicated(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """All-gather the operands, run the op on every rank, and shard what it makes or changes."""
    tensors = list(leaves(ShardedTensor, args, kwargs))
    grid, arguments = common_grid(op, tensors), bind(op, args, kwargs)
    written = list(leaves(Tensor, [arguments[name] for name in written_arguments(op)], {}))
    if traits_of(op).depends_on_strides and not is_dense(tensors[0]):
        raise InexactError(
            f"{op} on a slice of a sharded tensor: clone it, and count any offset from there"
        )
    writes_plain = any(not isinstance(tensor, ShardedTensor) for tensor in written)
    full_tensors = {id(tensor): tensor for tensor in tensors}
    full_tensors = {
        key: copy_of(t, Layout.replicated(grid, t.shape))._local for key, t in full_tensors.items()
    }
    # Gathering is no surprise for an op whose purpose is to read the values.
    if not traits_of(op).waits_for_values and not (writes_plain and rule_for(op)):
        warn_gathered(op, sum(t.nbytes for t in tensors if not t._spec.layout.is_replicated))
    is_on_grid = world.rank() in grid
    with _same_randomness(op, arguments.get("generator"), grid, tensors[0].device):
        if is_on_grid:
            plain_args, plain_kwargs = map_leaves(
                ShardedTensor, lambda t: full_tensors[id(t)], args, kwargs
            )
            with _torch.honouring_lazy_flags():
                returned = op(*plain_args, **plain_kwargs)
        else:
            returned = _run_off_mesh(op, args, kwargs, grid, writes_plain)
    for tensor in written:
        if isinstance(tensor, ShardedTensor):
            if is_on_grid and full_tensors[id(tensor)].shape != tensor.shape:
                raise InexactError(f"{op} would resize a sharded tensor: give it the final shape")
            overwrite(tensor, full_tensors[id(tensor)], Layout.replicated(grid, tensor.shape))
    originals = {id(full_tensors.get(id(tensor), tensor)): tensor for tensor in written}
    is_weight = all(tensor._spec.operand.is_weight for tensor in tensors)

    def wrap_one(result: object) -> object:
        if isinstance(result, ShardedTensor) or not isinstance(result, Tensor):
            return result
        if id(result) in originals:
            return originals[id(result)]
        if result.layout != torch.strided:
            raise InexactError(f"{op} makes a sparse tensor, which cannot be sharded")
        if result.is_conj() or result.is_neg():
            with _torch.honouring_lazy_flags():
                result = result.clone()
        operand = Operand(Layout.replicated(grid, result.shape), result.dtype, is_weight)
        spec = Spec(operand, result.device, result.stride(), int(result.storage_offset()))
        full = wrap(result if is_on_grid else spec.empty_local(), spec)
        layout = sharded_as(operand.layout, [t._spec.operand for t in tensors], grid.names)
        return full if op.is_view or layout.is_replicated else copy_of(full, layout)

    def wrap_all(results: object) -> object:
        if isinstance(results, list | tuple):
            return type(results)(map(wrap_all, results))
        return wrap_one(results)

    wrapped = wrap_all(returned)
    if op.is_view:
        wrapped = aliases.tied_to_base(wrapped, op, args, kwargs)
    return wrapped


def _run_off_mesh(
    op: OpOverload, args: Args, kwargs: Kwargs, grid: Grid, writes_plain: bool
) -> Any:
    """A rank off the mesh follows along with shapes alone, where those are enough."""
    with contextlib.suppress(*_torch.NEEDS_VALUES):
        returned = fake_results(op, args, kwargs)
        if not writes_plain and not isinstance(returned, bool | int | float):
            is_in_place = written_arguments(op) == ("self",) and returned is not None
            return args[0] if is_in_place else returned
    return require_member(grid, str(op))


def agreed_key(key: Tensor, grid: Grid, tag: int) -> Tensor:
    """The first rank's random key, so that replicas stay equal even if ranks are seeded apart."""
    grid = grid.parent or grid
    if world.rank() in grid and len(grid.ranks) > 1:
        order.require(grid, tag, "a random op")
        world.group(grid.ranks).broadcast(key, 0).wait()
    return key


@contextlib.contextmanager
def _same_randomness(
    op: OpOverload, generator: torch.Generator | None, grid: Grid, device: torch.device
) -> Iterator[None]:
    """Take one key from the generator, like every other random op, and seed with it."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    key = int(agreed_key(draw_key(generator), grid, order.running_tag()))
    with reseeded(device, key, generator):
        yield
