"""Ranks that run the same ops in different orders, as a loop over a `set` makes them.

Collectives pair up by their order, so such ranks would add one tensor to another. While a `Watch`
is on, each tensor has a tag that stands for how it was computed, and the ranks vote before each
collective. They gather the weights that any of them wants, and put off reducing a scalar. Anything
else must be the same on all ranks, or is refused.
"""

from __future__ import annotations

import operator
import weakref
import zlib
from collections import defaultdict
from enum import IntEnum
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.comm import world
from meshwright.errors import CommunicationError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid
from meshwright.layout.reshard import plan_reshard
from meshwright.rules.call import bind, leaves, written_arguments
from meshwright.tensor import dispatch, sharded

ADVICE = (
    "If the model or the loss loops over a set, loop over sorted(...) instead, or give all ranks "
    "the same PYTHONHASHSEED"
)
_MODULUS = 2**61 - 1
_SAMPLED = 1 << 16
_COPIES = ("detach", "alias", "clone")
_COMBINED: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "maximum": max,
    "minimum": min,
}
"""Their tags combine as their values do, so that the order of the terms does not show."""
_JOINS, _REDUCTIONS = ("stack", "cat"), ("sum", "mean", "amax", "amin", "prod", "logsumexp")

watch: Watch | None = None
gatherers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""By tag, whatever can `serve(index, is_wanted)` a bucket of weights."""
arrivals: dict[tuple[int, ...], int] = defaultdict(int)
"""By a mesh's ranks, a digest of the order in which its weights got their gradients."""


class Need(IntEnum):
    WEIGHTS = 0
    OPTIONAL = 1
    REQUIRED = 2


def tag_for(name: object) -> int:
    return zlib.crc32(repr(name).encode())


def tag_of(tensor: Tensor) -> int:
    return getattr(tensor, "_tag", 1)


def set_watch(new: Watch | None) -> None:
    global watch
    if new is not watch:
        old, watch = watch, new
        handler: Any = classmethod(_tagging if new else dispatch.dispatch)
        sharded.ShardedTensor.__torch_dispatch__ = handler  # type: ignore[method-assign]
        for gatherer in old.served if old and old.differs else ():
            gatherer.release()  # the ranks have kept different buckets


def watch_over(grid: Grid) -> Watch | None:
    return watch if watch and watch.ranks == set((grid.parent or grid).ranks) else None


def before_move(tensor: Tensor, source: Layout, target: Layout) -> None:
    if watch_over(source.grid) and any(s.move.communicates for s in plan_reshard(source, target)):
        require(source.grid, tag_of(tensor), f"a tensor of shape {list(source.shape)}, {source}")


def require(grid: Grid, tag: int, what: str) -> None:
    """Return once all ranks are here."""
    if (found := watch_over(grid)) and not found.vote(Need.REQUIRED, tag):
        set_watch(None)
        raise CommunicationError(
            f"the ranks run their ops in different orders, or on different values: rank "
            f"{world.rank()} has come to {what}, and another rank to something else, so they "
            f"cannot communicate. {ADVICE}"
        )


def running() -> int:
    return watch.running if watch else 0


def may_reduce_result(grid: Grid) -> bool:
    found = watch_over(grid)
    return found is None or found.vote(Need.OPTIONAL, found.running)


class Watch:
    def __init__(self, grid: Grid) -> None:
        self.ranks, self.group = set(grid.ranks), world.group(grid.ranks)
        self.differs = False
        self.running = 0
        """The tag of the running op's result."""
        self.history = 0
        """A digest of the ops on weights, in order."""
        self.served: weakref.WeakSet[Any] = weakref.WeakSet()

    def vote(self, need: Need, tag: int, index: int = 0) -> bool:
        """Whether this rank gets what it needs. It serves the others until that is decided."""
        own = [int(need), tag, index]
        while True:
            votes = self.group.all_gather_ints([*own, self.history])
            self.differs |= any(vote != votes[0] for vote in votes)
            wanted = sorted({(vote[1], vote[2]) for vote in votes if vote[0] == Need.WEIGHTS})
            for owner, bucket in wanted:
                self.served.add(gatherers[owner])
                gatherers[owner].serve(bucket, own == [Need.WEIGHTS, owner, bucket])
            if need is Need.WEIGHTS or all(vote[:3] == own for vote in votes):
                return True
            is_stuck = all(vote[0] == Need.REQUIRED for vote in votes)
            if is_stuck or (need is Need.OPTIONAL and not wanted):
                return False


def _tagging(kind: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """`ShardedTensor.__torch_dispatch__` under a watch."""
    found, kwargs = watch, kwargs or {}
    assert found is not None
    name = _torch.op_name(op).removesuffix("_")
    tag, outer = _result_tag(op, name, args, kwargs), found.running
    if any(tensor._spec.operand.is_weight for tensor in leaves(kind, args, kwargs)):
        found.history = hash((found.history, tag))
    if op is torch.ops.aten.add.Tensor and _adds_zero_to_terms(*args):
        op, args, kwargs = torch.ops.aten.clone.default, args[:1], {}
    found.running = tag
    try:
        result = dispatch.dispatch(kind, op, types, args, kwargs)
    finally:
        found.running = outer
    for index, tensor in enumerate(leaves(kind, [result], {})):
        if not isinstance(tensor, nn.Parameter):
            tensor._tag, tensor._joined = (hash((tag, index)) if index else tag), None
            if name in _JOINS:
                dim = bind(op, args, kwargs)["dim"] % tensor.ndim
                tensor._joined = dim, sum(map(tag_of, args[0]))
    return result


def _adds_zero_to_terms(tensor: Any, other: Any) -> bool:
    """Python's `sum` starts so, and adding a number would need the terms reduced."""
    is_zero = isinstance(other, int | float) and other == 0
    return is_zero and tensor.is_floating_point() and tensor._spec.layout.is_partial


def _result_tag(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> int:
    if name in _COPIES:
        return tag_of(args[0])
    tags = [_argument_tag(value) for value in (*args, *kwargs.values())]
    if not _torch.in_backward():  # there, plain operands may be a rank's own workspaces
        # A first operand may be uninitialized memory, unless the op reads all of it.
        reads_first = torch.Tag.pointwise in op.tags and not written_arguments(op)
        for index, value in enumerate(args):
            if type(value) is Tensor and not hasattr(value, "_tag") and (index or reads_first):
                tags[index] = _fingerprint(value)
    if name in _COMBINED and len(tags) == 2:
        return reduce(_COMBINED[name], tags) % _MODULUS
    if name in _REDUCTIONS and (joined := getattr(args[0], "_joined", None)):
        dims = bind(op, args, kwargs).get("dim")
        dims = [dims] if isinstance(dims, int) else dims
        if not dims or joined[0] in [dim % args[0].ndim for dim in dims]:
            tags[0] = joined[1]
    return hash((tag_for(name), *tags))


def _argument_tag(value: Any) -> int:
    if isinstance(value, Tensor):
        return tag_of(value)
    if isinstance(value, list | tuple):
        return hash(tuple(map(_argument_tag, value)))
    return tag_for(value) if isinstance(value, int | float | str) else 1


def _fingerprint(plain: Tensor) -> int:
    """Only its values tell one plain tensor from another. Their rounding must not show."""
    if plain.is_meta or plain.layout != torch.strided or _torch.in_forward_mode():
        return 1
    flat = plain.detach().reshape(-1)
    flat = flat[:: len(flat) // _SAMPLED | 1].cpu()
    sizes = (flat.abs() if flat.is_complex() else flat).double().nan_to_num(1, 2, 3)
    sizes = (sizes.abs() + sizes.clamp(min=0)).log1p()  # a mask's huge values hide no others
    return tag_for(
        f"{float(sizes @ (torch.arange(len(flat), device='cpu') % 97 + 1).double()):.4g}"
    )


def align_backward(roots: list[Any]) -> None:
    """Have autograd run the nodes under `roots` in the same order on all ranks.

    It takes the ready node with the highest number, which follows the order of forward. Number
    them instead by the weights that they lead to, which are the same on every rank.
    """
    below: dict[Any, list[Any]] = {}
    waiting = list(roots)
    while waiting:
        if (node := waiting.pop()) not in below:
            below[node] = [child for child, _ in node.next_functions if child is not None]
            waiting += below[node]
    ends = {node: tag_of(node.variable) for node in below if hasattr(node, "variable")}
    bits = {tag: 1 << place for place, tag in enumerate(sorted(set(ends.values())))}
    reached = {node: bits[tag] for node, tag in ends.items()}
    nodes = sorted(below.keys() - ends.keys(), key=_torch.autograd_number)
    numbers = [_torch.autograd_number(node) for node in nodes]
    for node in nodes:
        reached[node] = reduce(operator.or_, (reached.get(child, 0) for child in below[node]), 0)
    for node, number in zip(sorted(nodes, key=reached.__getitem__), numbers, strict=True):
        _torch.set_autograd_number(node, number)
