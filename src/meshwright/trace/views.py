"""Makes a logged view again, of the real tensor that has since taken its base's place."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.tensor.nested import tensors_of
from meshwright.trace.ambient import Ambient, applied
from meshwright.trace.encoding import Number, Ref, refs_in
from meshwright.trace.log import Entry, first_meta, maker_of


def base_of(entries: Sequence[Entry], ref: Ref) -> Ref:
    """The operand whose memory a view, or a detached tensor, was made to share."""
    entry = entries[maker_of(entries, ref)]
    base = entry.outcome.made[ref.index - entry.count].base
    assert base is not None
    return entry.operands[base]


def remade_view(
    entries: Sequence[Entry], ref: Ref, known: Mapping[Ref, Tensor], scalars: Sequence[Number]
) -> Tensor:
    """`known` has its base. Of other operands a call reads the shape, or values that are logged."""
    entry, base = entries[maker_of(entries, ref)], base_of(entries, ref)
    operands = {}
    for operand in entry.operands:
        meta = first_meta(entries, operand)
        blank = torch.zeros((), dtype=meta.dtype, device=meta.device).expand(meta.shape)
        operands[operand] = known[operand] if operand is base else blank
    args, kwargs = entry.arguments(operands, scalars)
    answers = [answer for _, answer in entry.key[4:]]
    answering = _Answering(answers) if answers else contextlib.nullcontext()
    with applied(Ambient(*entry.key[3])), answering:
        result = entry.key[0](*args, **kwargs)
    return dict(zip(refs_in(entry.result), tensors_of(result), strict=True))[ref]


class _Answering(_torch.DispatchMode):
    """Gives a call such as `x[:lengths.max()]` the values that it has read before."""

    def __init__(self, answers: list[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._answers = answers

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return self._answers.pop(0) if op is _torch.READ_SCALAR else op(*args, **(kwargs or {}))
