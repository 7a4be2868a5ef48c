"""A model gets shards in place of its inputs. What it does to those must reach the originals."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from meshwright import _torch
from meshwright.batch import Batch, write_back
from meshwright.errors import MeshwrightError
from meshwright.model.containers import mirroring_containers
from meshwright.tensor.nested import tensors_of
from meshwright.tensor.sharded import ShardedTensor, layout_of, plain, relayout, shard_of
from meshwright.trace.tracer import running_tracer


@contextlib.contextmanager
def writing_back(
    batch: Batch, sharded: Batch, as_output: Callable[[Tensor], Any] = lambda tensor: tensor
) -> Iterator[None]:
    """On exit, do to `batch` whatever forward has done to its `sharded` copy.

    Values through which a gradient may come back pass through `as_output`.
    """
    originals = tensors_of(batch)
    pairs = {  # a tensor may come twice
        id(shard): _InputPair(originals, index, shard)
        for index, shard in enumerate(tensors_of(sharded))
        if shard is not originals[index] and isinstance(shard, ShardedTensor)
    }
    for pair in pairs.values():
        pair.stand_in()
    with mirroring_containers(batch, sharded):
        yield
    for pair in pairs.values():
        pair.check_original()
    for pair in pairs.values():
        pair.update_original(as_output)


class _InputPair:
    """An input and its shard, as they were before forward."""

    def __init__(self, originals: list[Tensor], index: int, shard: ShardedTensor) -> None:
        self._originals, self._index = originals, index
        self._original, self._shard = originals[index], shard
        self._writes = _torch.write_count(self._original)
        self._memory, self._node = shard._memory, shard.grad_fn
        self._geometry = shard.shape, shard.stride()

    def stand_in(self) -> None:
        """A shard on another device is a copy in plain PyTorch too."""
        original, shard = self._original, self._shard
        can_learn = shard.is_floating_point() or shard.is_complex()
        if can_learn and shard.device == original.device:
            shard.__class__ = _InputShard
            vars(shard).update(_original=original, _link=self._node)

    def check_original(self) -> None:
        """On this rank alone, since only its loader may have written to that memory."""
        original, shard = self._original, self._shard
        if type(original) is not Tensor or _torch.write_count(original) == self._writes:
            return
        own = shard_of(original, layout_of(shard)).to(shard.device)
        if not (shard._memory.writes or own.isclose(shard._local, 0, 0, equal_nan=True).all()):
            raise MeshwrightError(
                "the step has changed the batch through another tensor on its memory, which an "
                "eager step's shards do not share: pass a clone of the batch"
            )

    def update_original(self, as_output: Callable[[Tensor], Any]) -> None:
        original, shard = self._original, self._shard
        node = vars(shard).get("_link", self._node)
        if node is not None and not shard.requires_grad and shard.device == original.device:
            original.detach_()
        if shard._memory is not self._memory:
            original.data = plain(shard).to(original.device)
            return
        if (shard.shape, shard.stride()) != self._geometry:  # as after `unsqueeze_`
            if (original.shape, original.stride()) != self._geometry:
                return  # moving it to the device has made a dense copy
            original.as_strided_(shard.shape, shard.stride())
        if shard._memory.writes and shard.grad_fn in (node, None):
            write_back(self._originals, self._index, plain(shard))
        elif shard._memory.writes:  # autograd has recorded the write
            with torch.enable_grad():
                write_back(self._originals, self._index, as_output(shard).full())


class _InputShard(ShardedTensor):
    """Autograd takes it for a result of the original, whose gradient is the one that is meant."""

    _original: Tensor
    _link: _torch.AutogradNode | None
    """Its node, until a write is recorded."""

    def _stands_in(self) -> bool:
        with _torch.no_function_modes():
            return self.grad_fn is self._link and not self.retains_grad

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        return self._original.grad if self._stands_in() else Tensor.grad.__get__(self)  # type: ignore[union-attr]

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if not self._stands_in():
            Tensor.grad.__set__(self, grad)  # type: ignore[union-attr]
        elif isinstance(grad, ShardedTensor) and not isinstance(self._original, ShardedTensor):
            self._original.grad = grad.full()
        else:
            self._original.grad = grad

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        if self._stands_in():
            return self._original.register_hook(hook)  # type: ignore[no-untyped-call]
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    def retain_grad(self) -> None:
        return self._original.retain_grad() if self._stands_in() else super().retain_grad()

    @property  # type: ignore[override]
    def requires_grad(self) -> bool:
        return Tensor.requires_grad.__get__(self)  # type: ignore[attr-defined]

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)

    def requires_grad_(self, mode: bool = True) -> Tensor:  # type: ignore[override]
        if mode == self.requires_grad:
            return self
        tracer = running_tracer()
        is_logged = tracer and not tracer.break_here("it sets requires_grad on an input")
        if is_logged or not self._stands_in() or torch.is_inference_mode_enabled():
            return super().requires_grad_(mode)
        self._original.requires_grad_(mode)
        if mode:
            with torch.enable_grad(), _torch.keeping_write_counts([self]):
                _Link.apply(self, relayout(self._original, layout_of(self)))
        else:
            self.detach_()
        self._link = self.grad_fn
        return self


class _Link(torch.autograd.Function):
    """In place, and with the values unchanged, makes the gradient of `tensor` go to `source`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, source: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:  # type: ignore[override]
        return None, grad
