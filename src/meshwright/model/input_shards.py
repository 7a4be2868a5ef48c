"""A model gets shards in place of its inputs. What it does to those must reach the originals."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from meshwright import _torch
from meshwright.batch import Batch, write_back
from meshwright.errors import MeshwrightError
from meshwright.model.containers import mirroring_containers
from meshwright.tensor.nested import tensors_of
from meshwright.tensor.sharded import ShardedTensor, layout_of, plain, shard_of, users_attributes

_GRAD: Any = Tensor.grad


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
        self._attributes = users_attributes(shard)

    def stand_in(self) -> None:
        """A shard on another device is a copy in plain PyTorch too."""
        original, shard = self._original, self._shard
        can_learn = shard.is_floating_point() or shard.is_complex()
        if can_learn and shard.device == original.device:
            shard.__class__ = _InputShard
            vars(shard).update(_original=original, _first_node=self._node)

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
        self._update_attributes()
        if isinstance(shard, _InputShard):
            shard.hand_over_gradient()
            if shard.is_leaf and shard.requires_grad:
                shard.register_post_accumulate_grad_hook(_InputShard.hand_over_gradient)
        if self._node is not None and not shard.requires_grad and shard.device == original.device:
            original.detach_()
        if shard._memory is not self._memory:
            original.data = plain(shard).to(original.device)
            return
        if (shard.shape, shard.stride()) != self._geometry:  # as after `unsqueeze_`
            if (original.shape, original.stride()) != self._geometry:
                return  # moving it to the device has made a dense copy
            original.as_strided_(shard.shape, shard.stride())
        if shard._memory.writes and shard.grad_fn in (self._node, None):
            write_back(self._originals, self._index, plain(shard))
        elif shard._memory.writes:  # autograd has recorded the write
            with torch.enable_grad():
                write_back(self._originals, self._index, as_output(shard).full())

    def _update_attributes(self) -> None:
        before, after = self._attributes, users_attributes(self._shard)
        for name in before.keys() - after.keys():
            vars(self._original).pop(name, None)
        for name, value in after.items():
            if name not in before or value is not before[name]:
                vars(self._original)[name] = value


class _InputShard(ShardedTensor):
    """Its `.grad` is the original's, until autograd records a write to it."""

    def _stands_in(self) -> bool:
        with _torch.no_function_modes():
            return self.grad_fn is self._first_node and not self.retains_grad

    def _is_linked(self) -> bool:
        """Whether autograd passes its gradient on to the original."""
        return self._first_node is not None and self._stands_in()

    def hand_over_gradient(self) -> None:
        """If forward has made it require grad, it is a leaf of its own."""
        with _torch.untraced():
            if not self.is_leaf or (own := _GRAD.__get__(self)) is None:
                return
            _GRAD.__set__(self, None)
            grad, earlier = self._like_original(own), self._original.grad
            if earlier is None or grad.requires_grad:
                self._original.grad = grad if earlier is None else earlier + grad
            else:
                earlier.add_(grad)

    def _like_original(self, grad: Any) -> Any:
        is_plain = not isinstance(self._original, ShardedTensor)
        return grad.full() if is_plain and isinstance(grad, ShardedTensor) else grad

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        if not self._stands_in():
            return _GRAD.__get__(self)
        self.hand_over_gradient()
        return self._original.grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if not self._stands_in():
            return _GRAD.__set__(self, grad)
        self.hand_over_gradient()
        self._original.grad = self._like_original(grad)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        if not self._is_linked():
            return super().register_hook(hook)  # type: ignore[no-untyped-call]
        stays_sharded = isinstance(self._original, ShardedTensor)
        return self._original.register_hook(hook if stays_sharded else partial(_made_plain, hook))  # type: ignore[no-untyped-call]

    def retain_grad(self) -> None:
        return self._original.retain_grad() if self._is_linked() else super().retain_grad()


def _made_plain(hook: Callable[[Tensor], Tensor | None], grad: Tensor) -> Tensor | None:
    result = hook(grad)
    return result.full() if isinstance(result, ShardedTensor) else result
