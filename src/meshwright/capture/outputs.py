"""A captured graph's outputs: results, gradients, changed tensors, and tensors that Python kept."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import _torch
from meshwright.capture.aliasing import Alias
from meshwright.capture.ir import Sink, Source
from meshwright.capture.recorder import Recorder
from meshwright.capture.state.effects import Effects
from meshwright.capture.state.journal import Journal
from meshwright.capture.state.places import CUT_OFF
from meshwright.errors import CaptureError
from meshwright.tensor.nested import tensors_of

Key = tuple[Sink, Any]
Tensors = Mapping[tuple[Source, Any], Tensor]

_LARGEST_PLAIN = 1 << 16
"""A kept tensor of more elements stays sharded, as it would be in eager mode."""


def collect_outputs(
    recorder: Recorder, journal: Journal, tensors: Tensors, stand_ins: Tensors, result: Any
) -> None:
    graph = recorder.graph
    for index, tensor in enumerate(tensors_of(result)):
        graph.outputs[Sink.RESULT, index] = recorder.value_of(tensor)
    if not recorder.fake_mode:
        return  # such a graph is only planned from
    given = {**tensors, **{(Source.EXTERNAL, n): t for n, t in enumerate(recorder.externals)}}
    for (source, name), tensor in given.items():
        before, after = graph.inputs[source, name], recorder.value_of(tensor)
        if after is not before:
            _check_write(recorder, journal, given, (source, name))
            graph.outputs[Sink.BUFFER, name] = after
        if source is Source.PARAMETER and (grad := stand_ins[source, name].grad) is not None:
            graph.outputs[Sink.GRADIENT, name] = recorder.value_of(grad)
    for array in journal.changed_arrays():
        span = range(array.ctypes.data, array.ctypes.data + array.nbytes)
        if any(type(each) is Tensor and each.data_ptr() in span for each in recorder.externals):
            raise CaptureError("it changes an array whose memory a tensor shares")
    if not all(map(journal.draws_undisturbed, recorder.generators)):
        raise CaptureError("it draws from a generator, and then sets or reads its state")


def collect_batch_writes(recorder: Recorder, batch: list[Tensor]) -> None:
    for index, tensor in enumerate(batch):
        before, after = recorder.graph.inputs[Source.BATCH, index], recorder.value_of(tensor)
        if after.shape != before.shape:
            raise CaptureError("it changes the shape of a tensor of the batch in place")
        if after is not before:
            recorder.graph.outputs[Sink.BATCH, index] = after


def _check_write(recorder: Recorder, journal: Journal, given: Tensors, key: Any) -> None:
    """The program writes a tensor's new values when it ends, so nothing may see them sooner."""
    (source, name), tensor = key, given[key]
    label = name if source is not Source.EXTERNAL else f"a tensor of shape {list(tensor.shape)}"
    if source is Source.PARAMETER:
        raise CaptureError(f"it changes the parameter {name} during forward")
    if source is Source.EXTERNAL and name in recorder.constants:
        raise CaptureError("it writes to an array through a tensor")
    if recorder.value_of(tensor).shape != recorder.graph.inputs[key].shape:
        raise CaptureError(f"it changes the shape of {label} in place")
    if journal.reads_values:
        raise CaptureError(f"it changes {label}, and reads the values in a tensor")
    with _torch.outside_tracing():
        memory = _torch.storage_identity(getattr(tensor, "_local", tensor))
        for other, each in given.items():
            is_dense = each.layout == torch.strided and not each.is_meta
            shard = getattr(each, "_local", each)
            if other != key and is_dense and _torch.storage_identity(shard) == memory:
                raise CaptureError(f"it changes {label}, whose memory another tensor shares")


def collect_kept(
    recorder: Recorder, effects: Effects, model: nn.Module
) -> list[tuple[Key, Tensor]]:
    graph, kept = recorder.graph, list[tuple[Key, Tensor]]()
    buffers = set(map(id, model.buffers()))
    for tensor in effects.find_kept():
        if tensor.retains_grad:
            raise CaptureError("it keeps a tensor for its .grad: keep that from a register_hook")
        value, root = recorder.value_of(tensor), _root(recorder.alias_of(tensor))
        is_large = value in recorder.derived and value.numel > _LARGEST_PLAIN
        sink = Sink.RESULT if is_large and id(tensor) not in buffers else Sink.KEPT
        graph.outputs[key := (sink, len(graph.sinks(sink)))] = value
        kept.append((key, tensor))
        if root in recorder.lasting:
            vars(tensor)[CUT_OFF] = "memory"
        elif tensor.requires_grad:
            vars(tensor)[CUT_OFF] = "graph"
    effects.prepare_replay([tensor for _, tensor in kept])
    return kept


def _root(alias: Alias) -> Alias:
    return alias if alias.parent is None else _root(alias.parent)


def empty_out(kept: list[Tensor]) -> None:
    """Turn fakes into tensors without values, for the program to fill. The newest come first."""
    for tensor in kept:
        if _torch.is_referred_to(tensor):
            gc.collect()
        if _torch.is_referred_to(tensor):
            raise CaptureError("it keeps a tensor to which autograd still refers: detach it")
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        vars(empty)[CUT_OFF] = vars(tensor).get(CUT_OFF)
        _torch.become(tensor, empty)
        del empty
