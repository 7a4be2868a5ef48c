"""`Program`: one rank's compiled step, and how tensors get into it and out of it."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.comm import world
from meshwright.comm.buckets import release_buckets
from meshwright.comm.reshard import reshard_local
from meshwright.compiler.codegen.generate import generate_program
from meshwright.compiler.driver import CompiledStep
from meshwright.compiler.dynamic_shapes.interpolate import Interpolation, SizePoint
from meshwright.compiler.dynamic_shapes.resize import Resizable
from meshwright.compiler.spmd.repeated import tally_of
from meshwright.ir.graph import Role, Sink, Source, Value
from meshwright.ir.printer import format_graph
from meshwright.layout.layout import Layout
from meshwright.model.repeated_work import count_program
from meshwright.plan.parallelized import Parallel
from meshwright.rules.call import Operand
from meshwright.rules.kernels import to_device
from meshwright.tensor.host_copies import host_shard
from meshwright.tensor.memory import Unfilled
from meshwright.tensor.offload import stored_shard
from meshwright.tensor.sharded import ShardedTensor, shard_of
from meshwright.tensor.spec import Spec

_DENSE = torch.contiguous_format


class Program:
    """Print it to see each op with its role, module, layout and bytes moved."""

    def __init__(
        self, step: CompiledStep, parameters: Mapping[str, Any], state: Parallel, updates: list[str]
    ) -> None:
        """`updates` name the phases of the optimizer step, and are only for printing."""
        self.parameters, self._state, self._updates = parameters, state, updates
        self.backward: Program | None = None
        """Across a graph break, this program is the forward, and that one takes the gradients."""
        if step.half is None and step.graph.sources(Source.TANGENT):
            self.backward = Program(replace(step, half=Role.BACKWARD), parameters, state, [])
            step = replace(step, half=Role.FORWARD)
        self.family = 0
        """Identifies the `ProgramFamily` that it was resized from, or 0. The ranks must agree."""
        self.schedule, self.margins = step.timing.schedule, step.graph.margins
        self.size = len(step.graph.nodes)
        """The number of nodes in the graph of all ranks."""
        self.graph, self.lowering = step.lowered(world.rank())
        self._gradients = {
            name: parameters[name]._spec.fresh(step.output_layout((Sink.GRADIENT, name)))
            for sink, name in step.outputs
            if sink is Sink.GRADIENT
        }
        self._outputs = {
            key: Spec(Operand(step.output_layout(key), value.dtype), value.device)
            for key, value in step.outputs.items()
            if key[0] is not Sink.GRADIENT
        }
        self._input_layouts: MutableMapping[Any, Layout] = {
            key: step.input_layout(key) for key in step.graph.inputs
        }
        self._tally = tally_of(step.graph)
        self._is_training_step = step.half is None and self.has_gradients
        self._fetches_weights = "weights" in step.setup.offloaded
        self._to_copy = [key for key in self.lowering.shared_outputs() if key[0] is not Sink.SAVED]
        self._buckets = set(self.lowering.buckets.values())
        self._function: Callable[[list[Tensor]], list[Tensor]] | None = None

    def generate(self) -> None:
        """Write the Python that runs it. A program that only serves interpolation needs none."""
        self._function = generate_program(self.graph, self.lowering.lower)
        if self.backward is not None:
            self.backward.generate()

    def __str__(self) -> str:
        note = "Resized to the last batch from the shapes below.\n" if self.family else ""
        text = note + format_graph(self.graph, world.rank(), self._updates)
        return f"{text}\n\nAfter the graph break:\n{self.backward}" if self.backward else text

    __repr__ = __str__

    @property
    def has_gradients(self) -> bool:
        return bool(self._gradients)

    def resizer(
        self, samples: Sequence[Program], interpolation: Interpolation
    ) -> Callable[[SizePoint], Program]:
        """`samples` are this program, and then the same step for other sizes."""
        graphs = [sample.graph for sample in samples]
        resizable = Resizable(graphs, interpolation, self.lowering)
        sized = [key for key in self._input_layouts if key[0] is not Source.PARAMETER]
        inputs = interpolation.fit([{key: s._input_layouts[key] for key in sized} for s in samples])
        outputs = interpolation.fit(
            [{key: spec.operand for key, spec in s._outputs.items()} for s in samples]
        )
        halves = [sample.backward for sample in samples if sample.backward]
        resize_backward = self.backward and self.backward.resizer(halves, interpolation)

        def resize(sizes: SizePoint) -> Program:
            resized = copy.copy(self)
            resized.backward = resize_backward(sizes) if resize_backward else None
            resized._function = resizable.at(sizes)
            resized._input_layouts = ChainMap(inputs(sizes), self._input_layouts)
            resized._outputs = {
                key: Spec(operand, self._outputs[key].device)
                for key, operand in outputs(sizes).items()
            }
            return resized

        return resize

    def __call__(
        self, tensors: Mapping[tuple[Source, Any], Tensor], function: Any = None
    ) -> dict[tuple[Sink, Any], Tensor]:
        """Run and set each `.grad`. `function` is a variant to run instead, as for profiling."""
        outputs = self.run(tensors, function)
        for name in self._gradients:
            self.parameters[name].grad = outputs.pop((Sink.GRADIENT, name))
        write_buffers(tensors, outputs)
        return outputs

    def run(
        self,
        tensors: Mapping[tuple[Source, Any], Tensor],
        function: Any = None,
        saved: list[Tensor] | None = None,
    ) -> dict[tuple[Sink, Any], Tensor]:
        """Returns the outputs and gradients, and changes no tensor.

        `saved` is what the forward program has left. It is emptied, so that each can be freed.
        """
        function = function or self._function
        assert function is not None
        device = self._state.device
        release_buckets(but=self._buckets)
        count_program(self._tally, self._state, self._is_training_step)
        for parameter in self.parameters.values():
            if isinstance(watcher := parameter._memory.watcher, Unfilled):
                watcher.peek(parameter)
        given = self.graph.inputs.items()
        inputs = [self._input(k, value, tensors) for k, value in given if k[0] is not Source.SAVED]
        if saved:
            inputs += saved
            saved.clear()
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            with _torch.below_autograd():
                made = dict(zip(self.graph.outputs, function(inputs), strict=True))
            made |= {key: made[key].clone(memory_format=_DENSE) for key in self._to_copy}
            outputs = {key: shard for key, shard in made.items() if key[0] is Sink.SAVED}
            for name, spec in self._gradients.items():
                shard = made.pop((Sink.GRADIENT, name), None)
                shard = spec.empty_local() if shard is None else spec.conforming(shard)
                outputs[Sink.GRADIENT, name] = ShardedTensor(shard, spec)
            return outputs | {key: self._output(key, made.get(key)) for key in self._outputs}

    def _input(self, key: tuple[Source, Any], value: Value, tensors: Mapping[Any, Any]) -> Tensor:
        tensor = tensors[key[1] if key[0] is Source.HOST else key]
        if key[0] is Source.PARAMETER:
            return stored_shard(tensor) if self._fetches_weights else tensor._local
        if tensor.is_conj() or tensor.is_neg():  # kernels that run below autograd ignore the flags
            tensor = tensor.resolve_conj().resolve_neg()
        if key[0] is Source.BUFFER and not isinstance(tensor, ShardedTensor):
            return tensor.contiguous()
        take_shard = host_shard if key[0] is Source.HOST else shard_of
        shard = take_shard(tensor, self._input_layouts[key])
        # Compiled regions count on the strides that they first saw.
        return to_device(shard, value.device).to(value.dtype).contiguous()

    def _output(self, key: tuple[Sink, Any], shard: Tensor | None) -> Tensor:
        spec = self._outputs[key]
        layout, shard = spec.layout, spec.empty_local() if shard is None else shard
        if key[0] in (Sink.RESULT, Sink.INPUT_GRADIENT) and layout.shape:
            return ShardedTensor(spec.conforming(shard), spec)
        return reshard_local(shard, layout, Layout.replicated(self._state.grid, layout.shape))


@torch.no_grad()
def write_buffers(
    tensors: Mapping[tuple[Source, Any], Tensor], outputs: Mapping[tuple[Sink, Any], Tensor]
) -> None:
    """Only once all outputs are taken: one may be a buffer's old value."""
    for (sink, name), values in outputs.items():
        if sink is Sink.BUFFER:
            source = Source.BUFFER if isinstance(name, str) else Source.EXTERNAL
            tensors[source, name].copy_(values)
