"""`GradientWatch`: tells in backward whether the user's code wants a tensor's own gradient."""

from __future__ import annotations

import weakref

from torch import Tensor

from meshwright import _torch


class GradientWatch:
    """It does not keep the tensor alive. Hooks outlive that."""

    def __init__(self, tensor: Tensor) -> None:
        _torch.watch_backward_inputs()
        self.tensor = weakref.ref(tensor)
        self._watched = [(self.tensor, _torch.hook_registry(tensor))]
        if tensor.grad_fn is not None:
            _watches_of(tensor).append(self)

    def is_wanted(self) -> bool:
        """By a hook, by `retain_grad`, or as an input of the running backward pass."""
        hooks = [hook for _, registry in self._watched for hook in registry.values()]
        is_hooked = not all(isinstance(hook, _torch.OwnHook) for hook in hooks)
        return is_hooked or any(t.retains_grad for t in self._alive()) or self.is_backward_input()

    def is_backward_input(self) -> bool:
        return any(map(_torch.is_backward_input, self._alive()))

    def _alive(self) -> list[Tensor]:
        return [tensor for ref, _ in self._watched if (tensor := ref()) is not None]

    @staticmethod
    def extend_to(twin: Tensor) -> None:
        """`twin` is a second Python object for a result of an autograd node."""
        for watch in _watches_of(twin):
            watch.tensor = weakref.ref(twin)
            watch._watched.append((watch.tensor, _torch.hook_registry(twin)))


def _watches_of(tensor: Tensor) -> list[GradientWatch]:
    return _torch.node_metadata(tensor.grad_fn).setdefault((GradientWatch, tensor.output_nr), [])
