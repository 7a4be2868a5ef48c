"""What a call returns, found by running it alone on fake tensors. Like layers ask only once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshwright import _torch
from meshwright.capture.conditions import Condition
from meshwright.capture.recorder import Recorder, UnansweredError, may_draw
from meshwright.errors import CaptureError, InexactError
from meshwright.ir.graph import Source
from meshwright.trace.ambient import Ambient, applied
from meshwright.trace.encoding import Meta, Number, Ref, encode, ref_at
from meshwright.trace.history import with_lost_history
from meshwright.trace.log import Key, NewTensor, Outcome, arguments_of

SETS_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


def infer(
    key: Key, operands: dict[Ref, Meta], scalars: Sequence[Number], mode: Any
) -> Outcome | Condition:
    """A condition if the call reads a value beyond the answers that end its key."""
    try:
        try:
            return _infer(key, operands, scalars, mode, is_unfused=False)
        except InexactError:  # fused attention cannot draw our dropout masks
            return _infer(key, operands, scalars, mode, is_unfused=True)
    except UnansweredError as error:
        return error.condition
    except ValueError as error:
        if str(error).startswith("Cannot view a tensor"):  # as a real tensor's view does
            raise RuntimeError(str(error)) from None
        raise


def _infer(
    key: Key, operands: dict[Ref, Meta], scalars: Sequence[Number], mode: Any, is_unfused: bool
) -> Outcome:
    recorder, is_leaf = Recorder(mode), key[0] in SETS_REQUIRES_GRAD
    with mode:
        fakes = [fake_of(meta) if is_leaf else inner_fake(meta) for meta in operands.values()]
    before = [recorder.add_input(Source.BATCH, at, fake, False) for at, fake in enumerate(fakes)]
    args, kwargs = arguments_of(key, dict(zip(operands, fakes)), scalars)
    with recorder.recording():
        with as_logged(key, recorder, is_unfused):
            result = key[0](*args, **kwargs)
        written = [at for at, fake in enumerate(fakes) if recorder.value_of(fake) is not before[at]]
    nodes = recorder.graph.nodes
    return describe(result, fakes)._replace(
        written=tuple(written),
        draws=any(map(may_draw, nodes)),
        is_unfused=is_unfused,
        is_computable=not any(node.draws or node.is_impure for node in nodes),
    )


@contextlib.contextmanager
def as_logged(key: Key, recorder: Recorder, is_unfused: bool) -> Iterator[None]:
    """Inside, a call runs under the settings that it had, and reads the values that it read."""
    recorder.answers = [answer for _, answer in key[4:]]
    kernel = sdpa_kernel(SDPBackend.MATH) if is_unfused else contextlib.nullcontext()
    with applied(Ambient(*key[3])), kernel:
        yield


def describe(result: Any, operands: Sequence[Tensor]) -> Outcome:
    tensors = list(operands)

    def number(tensor: Any) -> Ref:
        if not isinstance(tensor, Tensor):
            raise CaptureError(f"a call to PyTorch in it returns a {type(tensor).__name__}")
        if not any(tensor is known for known in tensors):
            tensors.append(tensor)
        return next(ref_at(at) for at, known in enumerate(tensors) if known is tensor)

    def made(tensor: Tensor) -> NewTensor:
        meta = Meta.of(tensor)
        shared = (at for at, each in enumerate(operands) if _torch.shares_memory(tensor, each))
        return NewTensor(meta, next(shared, None), _torch.is_view(tensor))

    encoded = encode(result, number)
    new = tuple(map(made, tensors[len(operands) :]))
    return Outcome(encoded, new, tuple(map(Meta.of, operands)))


def fake_of(meta: Meta) -> Tensor:
    """A leaf. Call it under a fake mode."""
    fake = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=meta.device)
    return fake.requires_grad_(meta.requires_grad)


def inner_fake(meta: Meta) -> Tensor:
    """No leaf, so that it may be written to."""
    if not meta.requires_grad:
        return fake_of(meta)
    return with_lost_history(lambda: fake_of(meta._replace(requires_grad=False)))
