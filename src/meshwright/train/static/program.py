"""`Program`: one rank's compiled step, and how tensors get into it and out of it."""

from __future__ import annotations

import copy
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.capture.ir import Builtin, Graph, Node, Sink, Source, Value
from meshwright.capture.printer import format_graph
from meshwright.capture.verifier import verify_graph
from meshwright.comm import world
from meshwright.comm.reshard import reshard_local
from meshwright.compiler.codegen.generate import generate
from meshwright.compiler.codegen.inductor import compile_regions, gather_compute
from meshwright.compiler.codegen.lower import Instruction, Lowering
from meshwright.compiler.driver import Setup, partition_step, program_for
from meshwright.compiler.dynamic_shapes.interpolate import Interpolation, SizePoint
from meshwright.compiler.dynamic_shapes.resize import Resizable
from meshwright.layout.layout import Layout
from meshwright.layout.mesh import PIPELINE_AXIS
from meshwright.plan.parallelized import Parallel
from meshwright.rules.call import Operand
from meshwright.tensor.memory import Unfilled
from meshwright.tensor.sharded import ShardedTensor, shard_of
from meshwright.tensor.spec import Spec
from meshwright.train.update import Update


class Program:
    """Print it to see each op with its role, module, layout and bytes moved."""

    def __init__(
        self,
        graph: Graph,
        parameters: Mapping[str, Any],
        setup: Setup,
        state: Parallel,
        update: Update | None,
    ) -> None:
        self._parameters, self._state, self._update = parameters, state, update
        self._rank, mesh = world.rank(), state.grid
        here = (
            mesh.coordinate(self._rank)[mesh.names.index(PIPELINE_AXIS)]
            if PIPELINE_AXIS in mesh.names
            else 0
        )
        self.family = 0
        """Names the programs that it was resized from, if any. All ranks' must be the same."""
        step = partition_step(graph, setup)
        self.schedule = step.schedule
        self.graph = program_for(step, here, update.phases() if update else [])
        self._trained = {
            self._parameters[name]: self._parameters[name]._spec.relaid(
                step.output_layout((Sink.GRADIENT, name))
            )
            for name in step.graph.sinks(Sink.GRADIENT)
        }
        self._outputs = {
            key: Spec(Operand(step.output_layout(key), value.dtype), value.device)
            for key, value in step.graph.outputs.items()
            if key[0] is not Sink.GRADIENT
        }
        self._input_layouts: MutableMapping[Any, Layout] = {
            key: value.placed.moved(mesh) for key, value in step.graph.inputs.items()
        }
        regions = gather_compute(self.graph) if setup.inductor else []
        self._lowering = Lowering(self.graph, self._rank, mesh.stage(here).coordinate(self._rank))
        compile_regions(self.graph, regions, self._lowering)
        verify_graph(self.graph, "regions")
        inputs, outputs = list(self.graph.inputs.values()), list(self.graph.outputs.values())
        self._function = generate(inputs, self.graph.nodes, outputs, self.lower)

    def __str__(self) -> str:
        note = "Resized to the last batch from the shapes below.\n" if self.family else ""
        return note + format_graph(self.graph, self._rank)

    __repr__ = __str__

    def resizer(
        self, samples: Sequence[Program], interpolation: Interpolation
    ) -> Callable[[SizePoint], Program]:
        """`samples` are this program, and then the same step for other sizes."""
        graphs = [sample.graph for sample in samples]
        resizable = Resizable(graphs, interpolation, self._lowering, self.lower)
        batch = [key for key in self._input_layouts if key[0] is Source.BATCH]
        inputs = interpolation.fit([{key: s._input_layouts[key] for key in batch} for s in samples])
        outputs = interpolation.fit(
            [{key: spec.operand for key, spec in s._outputs.items()} for s in samples]
        )

        def resize(sizes: SizePoint) -> Program:
            resized = copy.copy(self)
            resized._function = resizable.at(sizes)
            resized._input_layouts = ChainMap(inputs(sizes), self._input_layouts)
            resized._outputs = {
                key: Spec(operand, self._outputs[key].device)
                for key, operand in outputs(sizes).items()
            }
            return resized

        return resize

    def lower(self, node: Node) -> Instruction:
        if node.op is not Builtin.UPDATE:
            return self._lowering.lower(node)
        phase, names = node.detail
        if phase != "set_gradients":
            return Instruction(self._outside(getattr(self._update, phase)), [], {})
        # The update scales gradients in place, so each needs memory of its own.
        memories = [self._lowering.memories[value][0] for value in node.operands]
        sharers = Counter(memories)
        owned = [
            self._lowering.holds_alone(value) and sharers[memory] == 1
            for value, memory in zip(node.operands, memories, strict=True)
        ]
        places = [id(self._parameters[name]) for name in names]

        def set_gradients(shards: list[Tensor]) -> None:
            given = {
                place: shard.contiguous()
                if alone
                else shard.clone(memory_format=torch.contiguous_format)
                for place, shard, alone in zip(places, shards, owned, strict=True)
            }
            self._outside(self._set_gradients)(given)

        return Instruction(set_gradients, node.args, {})

    def _outside(self, function: Any) -> Any:
        """The optimizer is the user's code: it runs with PyTorch's usual dispatch."""

        def run(*args: Any) -> None:
            with _torch.with_autograd_keys():
                function(*args)

        return run

    def _set_gradients(self, shards: dict[int, Tensor]) -> None:
        for parameter, spec in self._trained.items():
            shard = shards.get(id(parameter))
            parameter.grad = ShardedTensor(spec.empty_local() if shard is None else shard, spec)
        assert self._update is not None
        self._update.run_hooks()

    def __call__(
        self, tensors: Mapping[tuple[Source, Any], Tensor], function: Any = None
    ) -> dict[tuple[Sink, Any], Tensor]:
        """`function` is the same program, generated with other instructions."""
        function = function or self._function
        device = self._state.device
        for parameter in self._parameters.values():
            if isinstance(watcher := parameter._memory.watcher, Unfilled):
                watcher.peek(parameter)
        if self._update is not None:
            self._update.begin(list(self._parameters.values()))
        inputs = [self._input(key, value, tensors[key]) for key, value in self.graph.inputs.items()]
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            with _torch.below_autograd():
                made = dict(zip(self.graph.outputs, function(inputs), strict=True))
            # Every output is taken before a buffer changes: one may be that buffer's old value.
            outputs = {key: self._output(key, made.get(key)) for key in self._outputs}
            for (sink, name), tensor in outputs.items():
                if sink is Sink.BUFFER:
                    source = Source.BUFFER if isinstance(name, str) else Source.EXTERNAL
                    tensors[source, name].copy_(tensor)
        return outputs

    def _input(self, key: tuple[Source, Any], value: Value, tensor: Any) -> Tensor:
        if key[0] is Source.PARAMETER:
            return tensor._local
        if key[0] is Source.BUFFER and not isinstance(tensor, ShardedTensor):
            return tensor.contiguous()
        shard = shard_of(tensor, self._input_layouts[key])
        # Compiled regions count on the strides that they first saw.
        return shard.to(value.device, value.dtype, non_blocking=True).contiguous()

    def _output(self, key: tuple[Sink, Any], shard: Tensor | None) -> Tensor:
        spec = self._outputs[key]
        layout = spec.layout
        if shard is None:
            shard = spec.empty_local()
        elif not self._lowering.holds_alone(self.graph.outputs[key]):
            shard = shard.clone()
        if key[0] is Sink.RESULT and layout.shape:
            return ShardedTensor(spec.conforming(shard), spec)
        return reshard_local(shard, layout, Layout.replicated(self._state.grid, layout.shape))
