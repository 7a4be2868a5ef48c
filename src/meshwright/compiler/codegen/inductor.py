"""`compile=True`: Inductor on the compute between collectives.

The program is divided into regions, a layer's forward or backward at most. Equal regions share one
compiled function, so the time to compile does not grow with the number of identical layers.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright import _torch
from meshwright.compiler.codegen.generate import generate
from meshwright.compiler.codegen.lower import Lowering
from meshwright.compiler.codegen.transfers import Transfers
from meshwright.compiler.setup import Setup
from meshwright.errors import MeshwrightError
from meshwright.ir.forms import node_form, wiring
from meshwright.ir.graph import Builtin, Graph, Node, Value
from meshwright.rules.call import hashable, map_leaves

_FEWEST_OPS = 4
_LAYER = re.compile(r"(^|.*?\.)\d+(?=\.|$)")
_compiled: dict[Hashable, Callable[..., Any]] = {}


def check_compiler(device: torch.device) -> None:
    compiler = os.environ.get("CXX", "g++" if os.uname().sysname == "Linux" else "clang++")
    if device.type == "cpu" and shutil.which(compiler) is None:
        raise MeshwrightError(
            f"compile=True needs a C++ compiler, but {compiler!r} was not found: install one "
            "(apt install g++), name yours in CXX, or leave compile=False"
        )


def _is_compute(node: Node) -> bool:
    if node.is_constant:
        return False
    if isinstance(node.op, Builtin) or node.has_dispatched_tokens:
        return node.op is Builtin.RESHARD
    is_known = node.op.namespace in ("aten", "meshwright") and not node.traits.waits_for_values
    return bool(node.made) and not node.draws and is_known and not _floors_a_quotient(node)


def _floors_a_quotient(node: Node) -> bool:
    """Inductor rounds the quotient first, so that its 0.5 // 0.1 is 5 and not 4."""
    is_floor_divide = _torch.op_name(node.op) == "floor_divide"
    floors = is_floor_divide or node.kwargs.get("rounding_mode") == "floor"
    return floors and node.made[0].dtype.is_floating_point


def gather_compute(graph: Graph, setup: Setup) -> list[list[Node]]:
    """Reorder the graph into runs of compute, and return those. Other nodes keep their order."""
    regions: list[list[Node]] = [[]]
    nodes: list[Node] = []
    postponed: list[Node] = []
    missing: set[Value] = set()
    place, has_urgent = None, False
    # Put off until its region ends, such a start would have nothing left to run under.
    transfers = Transfers(graph, setup).of if setup.overlaps else {}
    urgent = {start for start, t in transfers.items() if t.is_urgent and start.operands[0].shape}
    has_gpu = any(value.device.type != "cpu" for value in graph.inputs.values())
    for node in graph.nodes:
        # A GPU program's few CPU ops stay uncompiled, so that it needs no C++ compiler.
        is_aside = has_gpu and all(value.device.type == "cpu" for value in node.made)
        if is_aside or not _is_compute(node):
            postponed.append(node)
            missing.update(node.made)
            has_urgent = has_urgent or node in urgent
            continue
        layer = _LAYER.match(node.module or "")
        here = layer and layer.group(), node.role, node.stage, node.microbatch
        is_elsewhere = here != place and not node.is_view
        if has_urgent or is_elsewhere or not missing.isdisjoint(node.operands):
            nodes += postponed
            postponed, missing, place, has_urgent = [], set(), here, False
            regions.append([])
        regions[-1].append(node)
        nodes.append(node)
    graph.nodes = nodes + postponed
    return [nodes for nodes in regions if sum(not node.is_view for node in nodes) >= _FEWEST_OPS]


def compile_regions(graph: Graph, regions: list[list[Node]], lowering: Lowering) -> None:
    """Replace each region by one node, which compiles itself when it first runs."""
    users, outputs = graph.users(), set(graph.outputs.values())
    replaced: dict[Node, Node | None] = {}
    for body in regions:
        inside, made = set(body), [value for node in body for value in node.made]
        given = list(
            dict.fromkeys(v for node in body for v in node.operands if v.node not in inside)
        )
        needed = [v for v in made if v in outputs or not inside.issuperset(users.get(v, ()))]
        makers = [value.node for value in needed]
        region = body[0].serving(Builtin.REGION, [given], needed, body=body)
        region.kernel = _CompiledRegion(given, body, needed, lowering)
        for value, maker in zip(needed, makers, strict=True):
            value.node = maker
        replaced |= dict.fromkeys(body) | {body[0]: region}
    graph.nodes = [kept for node in graph.nodes if (kept := replaced.get(node, node))]


@dataclass
class _Variant:
    function: Callable[..., Any]
    to_copy: list[int] | None = None


class _CompiledRegion:
    """Inductor's code holds the strides that it was compiled for, and misreads any others.

    A kernel outside the region may choose its result's strides by the batch's values, as tiled
    attention does. So each call looks up the variant for the strides that it really has.
    """

    def __init__(
        self, given: list[Value], body: list[Node], needed: list[Value], lowering: Lowering
    ) -> None:
        self.given, self.body, self.needed, self.lowering = given, body, needed, lowering
        self.variants: dict[Hashable, _Variant] = {}

    def __call__(self, tensors: list[Tensor]) -> Any:
        strides = tuple(map(Tensor.stride, tensors))
        if (variant := self.variants.get(strides)) is None:
            variant = self.variants[strides] = _Variant(self._compile(tensors))
        results = list(variant.function(*tensors))
        if variant.to_copy is None:
            variant.to_copy = self._shared_by_surprise(tensors, results)
        for index in variant.to_copy:
            results[index] = results[index].clone()
        return results

    def _compile(self, tensors: list[Tensor]) -> Callable[..., Any]:
        key = self._structure(), tuple((t.shape, t.stride(), t.dtype, t.device) for t in tensors)
        if key not in _compiled:
            lower = partial(self.lowering.lower, in_place=False)
            plain = generate(self.given, self.body, self.needed, lower)
            with _torch.with_autograd_keys():
                _compiled[key] = _torch.inductor(lambda *args: plain(list(args)), tensors)
        return _compiled[key]

    def _shared_by_surprise(self, tensors: list[Tensor], results: list[Tensor]) -> list[int]:
        """Inductor may return `x` for `x + zeros`, and later nodes would overwrite one of them."""
        expected: dict[int, set[Value]] = {}
        for value, tensor in zip(self.given, tensors, strict=True):
            storage = _torch.storage_identity(tensor)
            expected.setdefault(storage, set()).update(self.lowering.buffers(value))
        found = []
        for index, (value, tensor) in enumerate(zip(self.needed, results, strict=True)):
            memories = self.lowering.buffers(value)
            if expected.setdefault(_torch.storage_identity(tensor), memories).isdisjoint(memories):
                found.append(index)
        return found

    def _structure(self) -> Hashable:
        """A key that is equal for regions with the same kernels, as in identical layers."""
        found = [wiring(self.given, self.body, self.needed)]
        for node in self.body:
            function, args, kwargs, _ = self.lowering.lower(node, in_place=False)
            if isinstance(function, _torch.OpOverload):
                found.append((function, hashable(*map_leaves(Value, type, args, kwargs))))
            else:  # a closure over the indices that this rank holds in this microbatch
                found.append((node_form(node), node.microbatch, self.lowering.coordinate))
        return tuple(found)
