"""Finds Python before a segment that would notice that its backward is one autograd node.

That node has an edge to each input, so autograd visits them all, and in any order. PyTorch visits
only those that a gradient reaches, the last used first. Its own nodes cannot tell the difference.
A hook can, and an `autograd.Function` would be handed zeros, and turn a `.grad` of None into them.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from meshwright import _torch
from meshwright.errors import CaptureError
from meshwright.trace.inputs import Inputs
from meshwright.trace.segment import SegmentPlan, autograd_nodes

_HOOKED = "a parameter has a hook on its gradient"
_MAY_BE_UNUSED = (
    "a tensor from which only some outputs follow comes from an autograd.Function, or from a "
    "parameter that has a hook"
)


def check_upstream(plan: SegmentPlan, inputs: Inputs) -> None:
    if any(map(_has_users_hook, (inputs[ref] for ref in plan.sources))):
        raise CaptureError(_HOOKED)
    if _runs_python(inputs[ref] for ref in plan.sources.keys() - plan.always_reached):
        raise CaptureError(_MAY_BE_UNUSED)


def _has_users_hook(tensor: Tensor) -> bool:
    before, after = _torch.gradient_hooks(tensor)
    homes = (getattr(hook, "__module__", None) or "" for hook in (*before, *after))
    return tensor.is_leaf and not all(home.startswith("meshwright.") for home in homes)


def _runs_python(tensors: Iterable[Tensor]) -> bool:
    """Whether a backward pass from these does, even if they get no gradient."""
    for node in autograd_nodes(tensors):
        if isinstance(node, BackwardCFunction) and not hasattr(node, "passes_none_on"):
            return True
        if hasattr(node, "variable") and _has_users_hook(node.variable):
            return True
    return False
