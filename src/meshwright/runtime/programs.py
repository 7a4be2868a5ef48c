"""Compiling recordings on first need, through a bounded cache."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from meshwright import _torch
from meshwright.capture.graph_key import graph_of
from meshwright.compiler.codegen.inductor import check_compiler
from meshwright.compiler.driver import compile_step
from meshwright.errors import MeshwrightError
from meshwright.ir.blocks import unfolded
from meshwright.ir.garbage import collecting_once
from meshwright.ir.graph import Graph, InputKey, Source
from meshwright.layout.layout import Layout
from meshwright.layout.storage import update_layout
from meshwright.model.update import Update
from meshwright.placement.arrange import step_setup
from meshwright.placement.split import Splitter
from meshwright.plan.parallelized import Parallel
from meshwright.plan.patterns import OP_KINDS
from meshwright.runtime.call import StepCall
from meshwright.runtime.program import Program
from meshwright.runtime.recording import Compiled
from meshwright.runtime.request import Task
from meshwright.tensor.sharded import ShardedTensor, layout_of
from meshwright.trace.inputs import has_batch_layout

CACHED_PROGRAMS = 128
_CACHED_NODES = 200_000
"""A node takes about 2 KB, so this bounds the cache for large models."""


class Programs:
    def __init__(self, model: nn.Module, state: Parallel, update: Update, inductor: bool) -> None:
        self.model, self.state, self.update, self.inductor = model, state, update, inductor
        self.cache: dict[Any, Compiled] = {}
        self._clock = itertools.count(1)
        if update.is_shared:
            _refuse_overlapping_weights(model)
        if inductor:
            check_compiler(state.device)

    def is_full(self) -> bool:
        programs = (each.program for each in self.cache.values())
        nodes = sum(len(program.graph.nodes) for program in programs if program)
        return len(self.cache) >= CACHED_PROGRAMS or (len(self.cache) > 3 and nodes > _CACHED_NODES)

    def touch(self, compiled: Compiled) -> None:
        compiled.last_use = next(self._clock)

    def compile(
        self, call: StepCall, task: Task, dynamic_scalars: frozenset[int] = frozenset()
    ) -> None:
        """Give the call's recording its program."""
        key, numbers = _key(call, task), call.recording.graph_key.numbers
        compiled = self.cache.get(key)
        if compiled is None:
            program = self.build(call, task, dynamic_scalars)
            if self.is_full():
                self.cache.pop(min(self.cache, key=lambda k: self.cache[k].last_use)).program = None
            compiled = self.cache[key] = Compiled(program, numbers, dynamic_scalars)
        pairs = enumerate(zip(numbers, compiled.numbers, strict=True))
        dynamic_scalars |= compiled.dynamic_scalars | {
            index for index, (a, b) in pairs if repr(a) != repr(b)
        }
        if dynamic_scalars != compiled.dynamic_scalars:
            compiled.program, compiled.dynamic_scalars = (
                self.build(call, task, dynamic_scalars),
                dynamic_scalars,
            )
        call.recording.compiled = compiled
        self.touch(compiled)

    @collecting_once()
    def build(
        self, call: StepCall, task: Task, dynamic_scalars: frozenset[int], is_sample: bool = False
    ) -> Program:
        """With `is_sample`, the program is interpolated to other sizes, so is not tuned to any."""
        model, state = self.model, self.state
        given, batching = call.tensors, call.recording.batching
        graph = graph_of(call.recording.graph_key, state.device, dynamic_scalars)
        segment = call.recording.segment
        is_first_step = task.trains and not (segment or self.cache)  # later ones may skip a module
        if is_first_step and state.stages.points:
            Splitter(model, unfolded(graph)).running(state.stages.points)
        parameters = {
            name: given[Source.PARAMETER, name] for name in graph.sources(Source.PARAMETER)
        }
        sharded = {key: t for key, t in given.items() if isinstance(t, ShardedTensor)}
        setup = replace(
            step_setup(model, state.grid, state.plan, state.stages, {}, ()),
            layouts={key: _layout(graph, key, tensor) for key, tensor in sharded.items()},
            sample_tensors=batching.sample_tensors,
            microbatches=batching.microbatches,
            is_unrolled=batching.is_in_parts,
            is_exact=batching.is_exact,
            shards_update=self.update.is_shared,
            overlaps=self.update.overlaps,
            accumulates=task is Task.BACKWARD,
            frozen_inputs=frozenset(key for key, t in sharded.items() if t._spec.operand.is_weight),
            is_resized=is_sample,
            inductor=self.inductor and not is_sample,
        )
        if segment is not None:  # autograd adds its gradients to `.grad`, as it does eager ones
            recomputed = setup.recomputed.union(itertools.product(segment.recomputed, OP_KINDS))
            setup = replace(
                setup, is_segment=True, accumulates=True, shards_update=False, recomputed=recomputed
            )
        phases = self.update.phases() if task is Task.TRAIN and segment is None else []
        updates = [phase.__name__ for phase in phases]
        program = Program(compile_step(graph, setup, uses_cache=True), parameters, state, updates)
        if not is_sample:
            program.generate()
        return program


def _refuse_overlapping_weights(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        stored = vars(weight)["_spec"].layout if getattr(weight, "_overlaps", False) else None
        if stored and update_layout(stored, weight.itemsize) is not stored:
            raise MeshwrightError(
                f"{name} shares memory with another tensor, and the ranks of a static step "
                "would each update only some of it: use TrainStep(static=False)"
            )


def _layout(graph: Graph, key: InputKey, tensor: ShardedTensor) -> Layout:
    """An input's layout at the graph's sizes, which may not be those of the batch at hand."""
    if key[0] is Source.PARAMETER:
        return tensor._spec.layout
    layout = layout_of(tensor)
    if not tensor._spec.operand.is_weight and has_batch_layout(layout, key[0] is Source.BATCH):
        return Layout.by_samples(layout.grid, graph.inputs[key].shape)
    return layout


def _key(call: StepCall, task: Task) -> Any:
    """All that a program depends on, but for the recording's numbers."""
    graph_key, given = call.recording.graph_key, call.tensors
    objects = [
        _torch.generator_identity(each) if isinstance(each, torch.Generator) else id(each)
        for each in graph_key.objects
    ]
    weights = [id(tensor) for key, tensor in given.items() if key[0] is Source.PARAMETER]
    specs = [(key, t._spec) for key, t in given.items() if isinstance(t, ShardedTensor)]
    recomputed = call.recording.segment and call.recording.segment.recomputed
    settings = task, call.recording.batching, recomputed, torch.get_default_dtype()
    return graph_key.text, *settings, *objects, *weights, *specs
