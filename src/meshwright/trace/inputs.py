"""The real tensors that a run reads: the batch's, parameters, buffers and any others."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.errors import CaptureError
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import Grid
from meshwright.layout.roles import AxisRole
from meshwright.tensor.checksum import checksum
from meshwright.tensor.marks import aliased_among
from meshwright.tensor.sharded import ShardedTensor
from meshwright.tensor.spec import Spec
from meshwright.trace.encoding import Meta, Ref

Refuse = Callable[[str], NoReturn]
_CHANGES_ARRAY = "it uses a tensor, and changes an array that shares its memory: copy the array"
_SUBCLASS = (
    "it uses a {}, whose class the results of its ops would lose: pass "
    "tensor.as_subclass(torch.Tensor)"
)


class InputTraits(NamedTuple):
    """What a program depends on, beside a tensor's `Meta`."""

    identity: int
    """A parameter's id. Any other tensor may be replaced by a like one."""
    spec: Spec | Grid | None
    """A sharded tensor's. With a batch's layout only the grid, so that the key holds no sizes."""
    is_leaf: bool


class Inputs(dict[Ref, Tensor]):
    def __init__(self, device: torch.device, moved: Collection[int]) -> None:
        """The step sees the tensors whose ids are in `moved` on `device`."""
        self.device, self.moved = device, moved
        self.written: set[Ref] = set()
        self.originals: dict[Ref, Tensor] = {}
        """The values that the step found in tensors which already show its writes."""
        self.is_read = False
        """Whether the Python has seen any of their values, or of what follows from them."""
        self.refusal: str | None = None
        """Why the program would not see what the Python has seen."""
        self._checksums: dict[int, tuple[Tensor, int]] = {}
        self._versions: list[tuple[Tensor, tuple[int, int]]] = []

    def describe(self, tensor: Tensor, device: torch.device | None) -> tuple[Meta, InputTraits]:
        meta, spec = Meta.of(tensor), vars(tensor).get("_spec")
        if device is not None or id(tensor) in self.moved:
            meta = meta._replace(device=device or self.device)
        if is_parameter(tensor):
            return meta, InputTraits(id(tensor), spec, True)
        if spec is None:
            if _torch.passes_its_class_on(type(tensor)):
                raise CaptureError(_SUBCLASS.format(type(tensor).__name__))
            self._versions.append((tensor, _version(tensor)))
            if _torch.may_share_an_array(tensor):
                self.watch_array(tensor)
        elif not spec.operand.is_weight and has_batch_layout(spec.layout, id(tensor) in self.moved):
            spec = spec.layout.grid
        return meta, InputTraits(0, spec, tensor.is_leaf)

    def refuse(self, cause: str) -> NoReturn:
        """For code that no mode surrounds. The run ends in this error even if that is caught."""
        self.refusal = self.refusal or cause
        raise CaptureError(cause)

    def watch_array(self, tensor: Tensor) -> None:
        """From now on, no array may change this tensor."""
        self._check_array(tensor)
        self._checksums[id(tensor)] = tensor, _checksum(tensor)

    def _check_array(self, tensor: Tensor) -> None:
        known = self._checksums.pop(id(tensor), None)
        if known is not None and _checksum(tensor) != known[1]:
            self.refusal = self.refusal or _CHANGES_ARRAY

    def show(self, ref: Ref, values: Tensor) -> None:
        """Put the step's new values into a tensor's memory, until `restore`."""
        if ref not in self.originals:
            with _torch.untraced():
                self.originals[ref] = self[ref].detach().clone()
        self._overwrite(self[ref], values)

    def restore(self) -> None:
        while self.originals:
            ref, values = self.originals.popitem()
            self._overwrite(self[ref], values)

    def _overwrite(self, tensor: Tensor, values: Tensor) -> None:
        self._check_array(tensor)
        with _torch.untraced():
            tensor.data.copy_(values)
        self.watch_array(tensor)

    def has_written_alias(self) -> bool:
        """Whether a write reaches a second input, which the log takes for unrelated."""
        if not self.written:
            return False
        with _torch.untraced():
            return not self.written.isdisjoint(aliased_among(self))

    def check_unchanged(self) -> None:
        """The program reads them only after the Python has ended."""
        for tensor, _ in [*self._checksums.values()]:
            self._check_array(tensor)
        if self.refusal is not None:
            raise CaptureError(self.refusal)
        changed = [tensor for tensor, before in self._versions if _version(tensor) != before]
        # Autograd counts the step's own writes too, where TorchScript makes them.
        own = [self[ref] for ref in self.written]
        if any(not any(_torch.shares_memory(t, each) for each in own) for t in changed):
            raise CaptureError("it uses a tensor that another thread changes, or that is swapped")


def has_batch_layout(layout: Layout, is_in_batch: bool) -> bool:
    """Whether a program takes the tensor by samples. It shards a batch's sequences itself."""
    return (layout.replicated_over(AxisRole.SEQUENCE) if is_in_batch else layout).is_by_samples


def is_parameter(tensor: Tensor) -> bool:
    if isinstance(tensor, ShardedTensor):
        return "_is_param" in vars(tensor) or (tensor.requires_grad and tensor.is_leaf)
    return isinstance(tensor, nn.Parameter)


def is_unchanged(parameter: Any, meta: Meta, traits: InputTraits) -> bool:
    """A quick test for a sharded parameter, whose spec has its shape, dtype and device."""
    return (
        isinstance(parameter, ShardedTensor)
        and parameter._spec is traits.spec
        and parameter.requires_grad is meta.requires_grad
    )


def may_have_hooks(tensor: Tensor) -> bool:
    """A sharded leaf's last hook is always our own."""
    own = isinstance(tensor, ShardedTensor) and tensor.is_leaf
    return _torch.count_gradient_hooks(tensor) > own or _torch.is_referred_to(tensor)


def _version(tensor: Tensor) -> tuple[int, int]:
    return _torch.tensor_identity(tensor), _torch.write_count(tensor)


def _checksum(tensor: Tensor) -> int:
    with _torch.untraced():
        return checksum(tensor, reads_gpu=False)
