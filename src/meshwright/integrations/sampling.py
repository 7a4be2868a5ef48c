"""`generate` picks tokens from whole logits, and so draws what it would draw in one process."""

from __future__ import annotations

from types import MethodType
from typing import Any

from torch import nn

from meshwright.tensor.sharded import ShardedTensor, plain


def sample_as_one_process(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(type(module), "can_generate") and hasattr(type(module), "generate"):
            vars(module).setdefault("generate", MethodType(_generate, module))


def _generate(model: Any, *args: Any, **options: Any) -> Any:
    with model.register_forward_hook(_with_whole_logits):
        return type(model).generate(model, *args, **options)


def _with_whole_logits(model: nn.Module, args: Any, output: Any) -> None:
    if isinstance(getattr(output, "logits", None), ShardedTensor):
        output.logits = plain(output.logits)
