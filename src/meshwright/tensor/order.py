"""Handling ranks that run the same ops in different orders, as after a loop over a `set`.

Collectives pair up by their order, so such ranks would add one tensor to another. While an
`OrderCheck` is active, each tensor has a *tag*, a digest of how it was computed, and the ranks vote
before each collective. If the votes differ, all join in any rank's ZeRO all-gather, and a scalar's
all-reduce is put off. Any other collective must be the same on all ranks, or is refused.
"""

from __future__ import annotations

import operator
import weakref
import zlib
from collections import defaultdict
from enum import IntEnum
from functools import reduce
from typing import Protocol

from torch import Tensor

from meshwright import _torch
from meshwright._torch import AutogradNode
from meshwright.comm import world
from meshwright.errors import CommunicationError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid
from meshwright.layout.reshard import plan_reshard

ADVICE = (
    "If the model or the loss loops over a set, loop over sorted(...) instead, or give all ranks "
    "the same PYTHONHASHSEED"
)
SAME_VALUE = (
    "A plain tensor or a number must be the same on every rank. If it comes from a random draw, a "
    "clock, a file or a service, seed all ranks alike, or compute it on one rank and broadcast it"
)

active: OrderCheck | None = None
gatherers: weakref.WeakValueDictionary[int, WeightGatherer] = weakref.WeakValueDictionary()
"""The objects that all-gather each ZeRO model's buckets of weights, by their tags."""
arrivals: dict[tuple[int, ...], int] = defaultdict(int)
"""By a mesh's ranks, a digest of the order in which its weights got their gradients."""


class WeightGatherer(Protocol):
    """What a vote needs of ZeRO's `Gatherer`."""

    def serve(self, index: int, is_wanted: bool) -> None: ...

    def release(self) -> None: ...


class Need(IntEnum):
    """Why a rank asks for a collective."""

    WEIGHTS = 0
    """To all-gather a bucket of weights. The other ranks join in, wherever they are."""
    OPTIONAL = 1
    """To reduce a scalar, which can wait."""
    REQUIRED = 2


def tag_for(name: object) -> int:
    return zlib.crc32(repr(name).encode())


def tag_of(tensor: Tensor) -> int:
    return getattr(tensor, "_tag", 1)


def set_check(new: OrderCheck | None) -> None:
    global active
    old, active = active, new
    if old and old is not new and old.differs:
        for gatherer in old.served:
            gatherer.release()  # the ranks have kept different buckets


def check_over(grid: Grid) -> OrderCheck | None:
    """The active check, if it is over the ranks of `grid`."""
    return active if active and active.ranks == set((grid.parent or grid).ranks) else None


def before_reshard(tensor: Tensor, source: Layout, target: Layout) -> None:
    """If this reshard communicates, make sure that all ranks are resharding the same tensor."""
    if check_over(source.grid) and any(s.move.communicates for s in plan_reshard(source, target)):
        require(source.grid, tag_of(tensor), f"a tensor of shape {list(source.shape)}, {source}")


def require(grid: Grid, tag: int, what: str) -> None:
    """Wait until all ranks have come to the collective with this tag, or raise if they cannot."""
    if (found := check_over(grid)) and not found.vote(Need.REQUIRED, tag):
        set_check(None)
        if len({digest for (digest,) in found.group.all_gather_ints([found.ops])}) == 1:
            raise CommunicationError(
                f"the ranks have run the same ops on different values to compute {what}. "
                f"{SAME_VALUE}"
            )
        raise CommunicationError(
            f"the ranks run their ops in different orders: rank {world.rank()} has come to {what}, "
            f"and another rank to something else, so they cannot communicate. {ADVICE}"
        )


def running_tag() -> int:
    """The tag of the running op's result."""
    return active.running if active else 0


def may_reduce_result(grid: Grid) -> bool:
    """Whether all ranks are at the same scalar. If not, it stays a partial sum for now."""
    found = check_over(grid)
    return found is None or found.vote(Need.OPTIONAL, found.running)


class OrderCheck:
    """The votes of a mesh's ranks during one eager forward or backward pass."""

    def __init__(self, grid: Grid) -> None:
        self.ranks, self.group = set(grid.ranks), world.group(grid.ranks)
        self.differs = False
        """Whether the ranks have ever voted differently."""
        self.running = 0
        """The tag of the running op's result."""
        self.history = 0
        """A digest of the ops on weights, in order."""
        self.ops = 0
        """A digest of all ops and their parameters, in order, without any values."""
        self.served: weakref.WeakSet[WeightGatherer] = weakref.WeakSet()

    def vote(self, need: Need, tag: int, index: int = 0) -> bool:
        """Return whether the collective may run. Until that is known, gather weights for others."""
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


def align_backward(roots: list[AutogradNode]) -> None:
    """Have autograd run the nodes under `roots` in the same order on all ranks.

    It takes the ready node with the highest number, which follows the order of forward. Number
    them instead by the weights that they lead to, which are the same on every rank.
    """
    children: dict[AutogradNode, list[AutogradNode]] = {}
    waiting = list(roots)
    while waiting:
        if (node := waiting.pop()) not in children:
            children[node] = [child for child, _ in node.next_functions if child is not None]
            children[node] += getattr(node, "runs_before", ())  # an order that no edge shows
            waiting += children[node]
    leaves = {node: tag_of(node.variable) for node in children if hasattr(node, "variable")}
    bits = {tag: 1 << index for index, tag in enumerate(sorted(set(leaves.values())))}
    reached = {node: bits[tag] for node, tag in leaves.items()}
    nodes = sorted(children.keys() - leaves.keys(), key=_torch.autograd_number)
    numbers = [_torch.autograd_number(node) for node in nodes]
    for node in nodes:
        reached[node] = reduce(operator.or_, (reached.get(child, 0) for child in children[node]), 0)
    for node, number in zip(sorted(nodes, key=reached.__getitem__), numbers, strict=True):
        _torch.set_autograd_number(node, number)
