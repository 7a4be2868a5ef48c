"""One real step of all ranks, as a trace in the Chrome format that ui.perfetto.dev opens."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from meshwright.autoplan.cost.stopwatch import Lap, timed
from meshwright.capture.ir import Builtin, Node
from meshwright.capture.printer import bytes_moved, op_label
from meshwright.comm import world
from meshwright.compiler.codegen.generate import generate
from meshwright.errors import MeshwrightError
from meshwright.plan.parallelized import Parallel
from meshwright.train.static.recording import Call


def run_traced(path: str | os.PathLike[str], state: Parallel, call: Call) -> Any:
    """Run the program with a stopwatch on each node. The mesh's first rank writes the file."""
    program = call.program
    group, graph, laps = world.group(state.grid.ranks), program.graph, list[Lap]()

    def write(text: Callable[[], str], mode: str) -> None:
        problem = ""
        if group.index == 0:
            try:
                with Path(path).open(mode, encoding="utf-8") as file:
                    file.write(text())
            except OSError as error:
                problem = f"cannot write the trace {path}: {error.strerror}"
        if problem := group.all_gather_json(problem)[0]:
            raise MeshwrightError(problem)

    inputs, outputs = list(graph.inputs.values()), list(graph.outputs.values())
    function = generate(inputs, graph.nodes, outputs, timed(program.lower, state.device, laps))
    write(str, "a")  # A bad path must show before the step changes the model.
    origin = time.perf_counter()  # The ranks have just met, which aligns their clocks.
    result = call.run(function)
    ranks = group.all_gather_json(list(_events(laps, origin, state)))
    events = [event for own in ranks for event in own]
    write(lambda: json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), "w")
    return result


def _events(laps: list[Lap], origin: float, state: Parallel) -> Iterator[dict[str, Any]]:
    """Three nested rows: the role with its stage and microbatch, the module, and the op."""
    rank = world.rank()
    place = zip(state.grid.names, state.grid.coordinate(rank), strict=True)
    name = f"rank {rank} ({', '.join(f'{axis} {index}' for axis, index in place)})"
    yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": name}}

    def span(name: str, category: str, first: Lap, last: Lap, **args: Any) -> dict[str, Any]:
        start, end = (round((at - origin) * 1e6) for at in (first.start, last.end))
        where = {"pid": rank + 1, "tid": rank + 1, "ts": start, "dur": end - start}
        return {"ph": "X", "name": name, "cat": category, **where, "args": args}

    for phase, members in groupby(zip(_phases(laps), laps, strict=True), lambda pair: pair[0]):
        block = [lap for _, lap in members]
        yield span(phase, "role", block[0], block[-1])
        for module, same in groupby(block, lambda lap: lap.node.module):
            inside = list(same)
            yield span(module or "(root)", "module", inside[0], inside[-1])
            for lap in inside:
                role = lap.node.role.value if lap.node.role else ""
                facts = {"role": role, "module": module, "bytes moved": bytes_moved(lap.node, rank)}
                yield span(_label(lap.node), "op", lap, lap, **facts)


def _phases(laps: list[Lap]) -> Iterator[str]:
    """Communication and work on weights belong to the microbatch that they interrupt."""
    phase = "forward"
    for node, _, _ in laps:
        computes = node.op in (Builtin.REGION, Builtin.FUSED) or not isinstance(node.op, Builtin)
        if node.op is Builtin.UPDATE:
            phase = "optimize"
        elif node.role and node.microbatch is not None and computes:
            phase = f"{node.role.value} stage {node.stage} microbatch {node.microbatch}"
        yield phase


def _label(node: Node) -> str:
    started = node.operands[0].node if node.op is Builtin.WAIT else None
    return f"wait for {op_label(started)}" if started else op_label(node)
