"""A list of optimizers, such as Muon with AdamW, seen as one."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from meshwright.errors import MeshwrightError

Optimizers = Optimizer | Sequence[Optimizer] | None
"""What the public functions take."""


class _States(ChainMap[Any, Any]):
    def __getitem__(self, parameter: Any) -> Any:
        """Each is a defaultdict, which would make up an entry for another's parameter."""
        return next((states for states in self.maps if parameter in states), {})[parameter]


class JointOptimizer:
    """Has what the library reads of an optimizer. Its members stay the user's own."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = list(members)
        owners: dict[int, int] = {}
        for number, member in enumerate(members):
            if not isinstance(member, Optimizer):
                raise MeshwrightError(
                    f"item {number} of the list of optimizers is a {type(member).__name__}"
                )
            for parameter in (p for group in member.param_groups for p in group["params"]):
                if (owner := owners.setdefault(id(parameter), number)) != number:
                    raise MeshwrightError(
                        f"optimizers {owner} and {number} both hold a parameter of shape "
                        f"{list(parameter.shape)}: give each parameter to one of them"
                    )

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> ChainMap[Any, Any]:
        return _States(*(member.state for member in self.members))

    def step(self) -> None:
        for member in self.members:
            member.step()


def joined(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return given
    if not given:
        raise MeshwrightError("the list of optimizers is empty: pass None for no optimizer")
    joint = JointOptimizer(given)
    return joint if len(given) > 1 else given[0]


def members_of(optimizer: Any) -> list[Any]:
    if isinstance(optimizer, JointOptimizer):
        return optimizer.members
    return [] if optimizer is None else [optimizer]
