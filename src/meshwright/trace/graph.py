"""A run's log as a graph, with its inputs and outputs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from meshwright import _torch
from meshwright.capture.recorder import Recorder
from meshwright.errors import CaptureError
from meshwright.ir.blocks import UnlikeBlocksError, check_blocks, with_counterparts
from meshwright.ir.garbage import collecting_once
from meshwright.ir.graph import BlockNames, Graph, InputKey, Repeat, Sink, Source, Value
from meshwright.trace.ambient import CleanThread
from meshwright.trace.encoding import Number, Ref
from meshwright.trace.kept import KeptTensors, OutputKey, plan_kept
from meshwright.trace.log import Entry, Event
from meshwright.trace.repeats import LogRepeat, find_repeats
from meshwright.trace.replay import Replay
from meshwright.trace.run import Run
from meshwright.trace.segment import SegmentPlan, plan_segment

_log = logging.getLogger("meshwright")


@dataclass
class Captured:
    graph: Graph
    """Folded, where the log repeats itself."""
    fixed: dict[InputKey, Tensor]
    """The inputs that are the same in every run of this log: parameters and constants."""
    inputs: dict[InputKey, Ref]
    """The others."""
    returned: list[OutputKey]
    kept: KeptTensors
    segment: SegmentPlan | None = None
    """For a run that a graph break has ended, in place of `returned` and `kept`."""


@dataclass
class Capture:
    """Turns the log of `run` into a graph, or a like log with other sizes or scalars."""

    run: Run
    model: nn.Module
    parameters: Mapping[str, Tensor]
    is_planning: bool = False

    @collecting_once()
    def __call__(
        self, entries: Sequence[Entry] | None = None, scalars: Sequence[Number] | None = None
    ) -> Captured:
        entries = entries or self.run.entries
        scalars = self.run.scalars if scalars is None else scalars
        try:
            captured = self.replayed(entries, scalars, find_repeats(entries, scalars))
            check_blocks(captured.graph)
        except UnlikeBlocksError as error:
            _log.debug("every block is captured, since %s", error)
            return self.replayed(entries, scalars, [])
        return captured

    def replayed(
        self,
        entries: Sequence[Entry],
        scalars: Sequence[Number],
        repeats: Sequence[LogRepeat],
        make_replay: Callable[..., Replay] = Replay,
        shape_env: Any = None,
    ) -> Captured:
        mode = _torch.guarded_fake_mode(allow_non_fake_inputs=True, shape_env=shape_env)
        recorder = Recorder(mode, {module: name for name, module in self.model.named_modules()})
        keys = self._input_keys()
        replay = make_replay(entries, scalars, recorder, keys, repeats)
        with CleanThread(self.run.inputs.device) as thread:
            return thread.run(self._capture, replay, keys)

    def _input_keys(self) -> dict[Ref, InputKey]:
        named: dict[int, InputKey] = {}
        for name, buffer in self.model.named_buffers():
            named[id(buffer)] = Source.BUFFER, name
        for index, ref in reversed(list(enumerate(self.run.batch))):  # one may come twice
            named[id(self.run.inputs[ref])] = Source.BATCH, index
        for name, parameter in self.parameters.items():
            named[id(parameter)] = Source.PARAMETER, name
        keys = {ref: named[id(t)] for ref, t in self.run.inputs.items() if id(t) in named}
        others = [ref for ref in self.run.inputs if ref not in keys]
        return keys | {ref: (Source.EXTERNAL, number) for number, ref in enumerate(others)}

    def _capture(self, replay: Replay, keys: dict[Ref, InputKey]) -> Captured:
        recorder, graph = replay.recorder, replay.recorder.graph
        with recorder.recording():
            _, returned, kept_refs, *rest = replay.run()
            for index, ref in enumerate(returned):
                graph.outputs[Sink.RESULT, index] = recorder.value_of(replay.tensors[ref])
            replayed = {ref: key for ref, key in keys.items() if key in graph.inputs}
            kept, segment = KeptTensors(), None
            if not replay.is_segment:
                self._add_gradients(replay, replayed)
            self._add_writes(replay, replayed)
            if replay.is_segment:
                segment = plan_segment(replay, kept_refs, rest[0], replayed, self.buffers)
            elif not self.is_planning:
                others = [ref for ref, key in replayed.items() if key[0] is not Source.PARAMETER]
                kept = plan_kept(replay, kept_refs, others, self.run, self.model)
        replay.prune()
        used = {*graph.users(), *graph.outputs.values()}
        given = graph.inputs
        graph.inputs = {
            (Source.PARAMETER, name): given.get((Source.PARAMETER, name)) or self._unused(weight)
            for name, weight in self.parameters.items()
        }
        graph.inputs |= {k: v for k, v in given.items() if k[0] is Source.BATCH or v in used}
        fixed: dict[InputKey, Tensor] = {
            (Source.PARAMETER, name): weight for name, weight in self.parameters.items()
        }
        fixed |= {(Source.EXTERNAL, key): tensor for key, tensor in recorder.externals.items()}
        inputs = {key: ref for ref, key in keys.items() if key not in fixed}
        written = {key for key in inputs if (Sink.BUFFER, key[1]) in graph.outputs}
        graph.inputs |= {key: given[key] for key in given if key in written}
        graph.repeats = [_folded(repeat, replay, keys, given) for repeat in replay.repeats]
        if segment is not None:  # the skipped blocks' inputs get gradients as their likes do
            sources = with_counterparts(graph, (keys[ref] for ref in segment.sources))
            segment.sources = {ref: key for ref, key in keys.items() if key in sources}
            for links in segment.links.values() if graph.repeats else ():
                linked = with_counterparts(graph, (keys[ref] for ref in links if ref in keys))
                links += [ref for ref, key in keys.items() if key in linked and ref not in links]
            needed = with_counterparts(graph, (keys[ref] for ref in segment.needed))
            segment.needed = {ref for ref, key in keys.items() if key in needed}
            read = with_counterparts(
                graph, (keys[r] for r in segment.read_by_backward & keys.keys())
            )
            segment.read_by_backward |= {ref for ref, key in keys.items() if key in read}
            segment.uncounted = set(with_counterparts(graph, segment.uncounted))
        return Captured(
            graph,
            {key: tensor for key, tensor in fixed.items() if key in graph.inputs},
            {key: ref for key, ref in inputs.items() if key in graph.inputs},
            [(Sink.RESULT, index) for index in range(len(returned))],
            kept,
            segment,
        )

    @property
    def buffers(self) -> set[Ref]:
        """The tensors that the run has made, and that the model now has as buffers."""
        ids = set(map(id, self.model.buffers()))
        return {ref for ref, tensor in self.run.kept.items() if id(tensor) in ids}

    def _unused(self, weight: Tensor) -> Value:
        return Value(tuple(weight.shape), weight.dtype, self.run.inputs.device)

    def _add_gradients(self, replay: Replay, keys: dict[Ref, InputKey]) -> None:
        """Those of parameters. `plan_kept` adds any that other tensors get."""
        grads = {}
        for ref, (source, name) in keys.items():
            real, fake = self.run.inputs[ref], replay.tensors[ref]
            has_changed = fake.requires_grad != real.requires_grad
            may_change = source is Source.BATCH or not (fake.is_leaf and real.is_leaf)
            if has_changed and not (may_change or self.is_planning):
                raise CaptureError(
                    f"it sets requires_grad on {_label(source, name, real)}: do that between steps"
                )
            if not fake.is_leaf or fake.grad is None:
                continue
            if source is Source.PARAMETER:
                grads[name] = replay.recorder.value_of(fake.grad)
            elif real.requires_grad:
                raise CaptureError(
                    f"it uses {_label(source, name, real)} that requires grad but would get none. "
                    "If it is to learn, put it in the model or the optimizer, and read it from "
                    "there; if not, detach it"
                )
        outputs = replay.recorder.graph.outputs
        outputs |= {(Sink.GRADIENT, name): grads[name] for name in self.parameters if name in grads}

    def _add_writes(self, replay: Replay, keys: dict[Ref, InputKey]) -> None:
        graph = replay.recorder.graph
        for ref, (source, name) in keys.items():
            after = replay.recorder.value_of(replay.tensors[ref])
            if after is graph.inputs[source, name]:
                continue
            if source is Source.PARAMETER:
                raise CaptureError(f"it changes the parameter {name} during forward")
            if source is not Source.BATCH:
                graph.outputs[Sink.BUFFER, name] = after
            elif not self.is_planning:
                graph.outputs[Sink.BATCH, name] = after


def _folded(
    repeat: LogRepeat, replay: Replay, keys: dict[Ref, InputKey], given: dict[InputKey, Value]
) -> Repeat:
    """Names the blocks of a repeat, and adds the skipped ones' inputs to the replay's graph."""
    recorder, inputs = replay.recorder, replay.recorder.graph.inputs
    blocks = []
    for index in range(repeat.count):
        entries = [replay.entries[at] for at in repeat.block(index)]
        names = [recorder.name_of(entry.note()) for entry in _in_order_of_return(entries)]
        own = [keys[entry.refs[0]] for entry in entries if entry.key[0] is Event.INPUT]
        blocks.append(BlockNames([name for name in names if name is not None], own))
    unused: set[InputKey] = set()
    for counterparts in zip(*(block.inputs for block in blocks), strict=True):
        if counterparts[0] in inputs or counterparts[-1] in inputs:
            inputs |= {key: given.get(key) or given[counterparts[0]].twin() for key in counterparts}
        else:
            unused.update(counterparts)
    blocks = [b._replace(inputs=[key for key in b.inputs if key not in unused]) for b in blocks]
    last = repeat.block(-1)
    edges = [replay.progress[at] for at in (repeat.start, last.start, last.stop)]
    (begin, first_call), (middle, _), (end, _) = edges
    replay.handovers[repeat].check(range(middle, end))
    return Repeat(begin, middle, end, first_call, blocks)


def _in_order_of_return(entries: Sequence[Entry]) -> list[Entry]:
    """The entries that enter a module."""
    running, returned = [], []
    for entry in entries:
        if entry.key[0] is Event.ENTER:
            running.append(entry)
        elif entry.key[0] is Event.LEAVE:
            returned.append(running.pop())
    return returned


def _label(source: Source, name: Any, tensor: Tensor) -> str:
    if isinstance(name, str):
        return f"the tensor {name}"
    where = " in the batch" if source is Source.BATCH else ""
    return f"a tensor of shape {list(tensor.shape)}{where}"
