"""The space that is searched: meshes, and for each the settings of a plan."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

from meshwright.layout.mesh import Grid, Mesh
from meshwright.layout.roles import ROLES
from meshwright.plan.plan import Plan
from meshwright.schedule.builders import stage_ranks

SCHEDULES = ("1f1b", "zero-bubble", "interleaved", "zero-bubble-v")
"""GPipe is left out: it is never quicker than 1F1B, and holds more."""
_WIDEST_TENSOR_AXIS = 16
_MICROBATCHES_AT_MOST = 256


@dataclass(frozen=True)
class Choice:
    dp: int = 1
    pp: int = 1
    tp: int = 1
    zero: int = 0
    sequence: bool = False
    microbatches: int = 1
    schedule: str = "1f1b"
    recompute: tuple[str, ...] = ()
    levels_memory: bool = False
    """Whether stages and shares are cut to fill the devices equally, instead of to equal time."""
    replica: int = 1
    cp: int = 1
    ep: int = 1

    @property
    def data_ranks(self) -> int:
        return self.replica * self.dp * self.ep

    @property
    def storing_ranks(self) -> int:
        return self.dp * self.ep * self.cp

    @property
    def ranks(self) -> int:
        return self.data_ranks * self.cp * self.pp * self.tp

    @property
    def mesh(self) -> Mesh:
        axes: dict[str, Any] = {name: getattr(self, name) for name in ROLES}
        return Mesh(**({name: size for name, size in axes.items() if size > 1} or {"dp": 1}))  # type: ignore[arg-type]

    @property
    def grid(self) -> Grid:
        return Grid.of(self.mesh, self.ranks)

    @property
    def stage_ranks(self) -> tuple[int, ...]:
        return stage_ranks(self.schedule, self.pp) if self.pp > 1 else (0,)

    @property
    def stages(self) -> int:
        return len(self.stage_ranks)

    @property
    def splits_backward(self) -> bool:
        return self.pp > 1 and self.schedule.startswith("zero-bubble")

    def plan(self, precision: str | None, split: Any = "auto", shares: Any = ()) -> Plan:
        return Plan(
            zero=self.zero,
            sequence=self.sequence,
            split=split,
            microbatches=self.microbatches,
            schedule=self.schedule if self.pp > 1 else "auto",
            recompute=self.recompute,
            precision=precision,
            shares=dict(shares),
        )

    def describe(self) -> tuple[str, str]:
        """The mesh as `--mesh` spells it, and the settings that are not the default."""
        settings = [
            f"ZeRO-{self.zero}" * bool(self.zero),
            "sequence" * self.sequence,
            f"{self.microbatches} microbatches" * (self.microbatches > 1),
            self.schedule * (self.pp > 1),
            "cut by memory" * self.levels_memory,
            f"recompute {' '.join(self.recompute)}" * bool(self.recompute),
        ]
        mesh = ",".join(f"{name}={size}" for name, size in self.mesh.axes.items())
        return mesh, ", ".join(filter(None, settings)) or "plain"

    def __str__(self) -> str:
        return ": ".join(self.describe())

    def rows(self, batch: int) -> float:
        """Of the largest microbatch on the busiest rank."""
        return math.ceil(math.ceil(batch / self.data_ranks) / self.microbatches) / self.cp


@dataclass
class Space:
    rows: int
    parts: int
    """The most stages that the model gives."""
    per_host: int
    recomputes: list[tuple[str, ...]]
    fixed: Mapping[str, Any]
    """Settings of `Choice` that the user has made."""
    experts: int = 1
    """How many a layer of the model has."""
    has_unequal_devices: bool = False

    def __post_init__(self) -> None:
        assert set(self.fixed) <= {each.name for each in fields(Choice)}

    def _options(self, name: str, free: Any) -> Any:
        return [self.fixed[name]] if name in self.fixed else free

    def _counts(self, choice: Choice) -> list[int]:
        return microbatch_counts(math.ceil(self.rows / choice.data_ranks))

    def meshes(self, devices: int) -> Iterator[Choice]:
        for tp, pp in product(divisors(devices), repeat=2):
            is_narrow = tp <= max(_WIDEST_TENSOR_AXIS, self.per_host)
            if is_narrow and pp <= self.parts and devices % (tp * pp) == 0:
                yield Choice(data_ranks := devices // (tp * pp), pp, tp)
                near = math.gcd(data_ranks, self.per_host // tp or 1)
                if 1 < near < data_ranks:  # hybrid ZeRO: weights are gathered inside a host
                    yield Choice(near, pp, tp, replica=data_ranks // near)
                if self.rows < data_ranks:  # the rows alone would leave ranks idle
                    yield Choice(dp := math.gcd(self.rows, data_ranks), pp, tp, cp=data_ranks // dp)
                # Experts are dealt out inside a host, or over as many ranks as take equal shares.
                for ep in {math.gcd(each, self.experts) for each in (near, data_ranks)} - {1}:
                    yield Choice(data_ranks // ep, pp, tp, ep=ep)

    def quick(self, devices: int) -> Iterator[Choice]:
        """All choices that give up no speed for memory; `leaner` leads on to the others."""
        for mesh in self.meshes(devices):
            counts = self._counts(mesh) if mesh.pp > 1 else [1]
            levels = (1,) if mesh.replica > 1 else (0, 1) if mesh.storing_ranks > 1 else (0,)
            for zero, sequence, microbatches, schedule, recompute in product(
                self._options("zero", levels),
                self._options("sequence", (False, True)) if mesh.tp > 1 else (False,),
                self._options("microbatches", counts),
                self._options("schedule", SCHEDULES) if mesh.pp > 1 else SCHEDULES[:1],
                self._options("recompute", [()]),
            ):
                choice = replace(mesh, zero=zero, sequence=sequence, microbatches=microbatches)
                choice = replace(choice, schedule=schedule, recompute=recompute)
                if choice.stages <= self.parts:
                    yield choice

    def finer(self, choice: Choice) -> list[Choice]:
        """The next count of microbatches, if any. A pipeline has all counts from the start."""
        is_open = choice.pp == 1 and "microbatches" not in self.fixed
        counts = [count for count in self._counts(choice) if count > choice.microbatches]
        return [replace(choice, microbatches=count) for count in counts[:is_open]]

    def leaner(self, choice: Choice) -> Iterator[Choice]:
        """The next steps for a choice that does not fit. Each trades time for memory."""
        yield from self.finer(choice)
        if "zero" not in self.fixed and choice.storing_ranks > 1 and choice.zero in (1, 2):
            # With one microbatch, levels 1 and 2 are the same program.
            yield replace(choice, zero=choice.zero + 1 if choice.microbatches > 1 else 3)
        if "recompute" not in self.fixed:
            later = self.recomputes[self.recomputes.index(choice.recompute) + 1 :]
            yield from (replace(choice, recompute=patterns) for patterns in later)

    def leanest(self, devices: int) -> Iterator[Choice]:
        """For each mesh, the choices that give up everything for memory."""
        for mesh in self.meshes(devices):
            settings = {
                "zero": 3 if mesh.storing_ranks > 1 else 0,
                "sequence": mesh.tp > 1,
                "microbatches": self._counts(mesh)[-1],
                "recompute": self.recomputes[-1],
                "levels_memory": mesh.pp > 1 or self.has_unequal_devices,
            }
            choice = replace(mesh, **{**settings, **self.fixed})
            if choice.stages <= self.parts:
                yield choice


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def microbatch_counts(rows: int) -> list[int]:
    """For microbatches of 1, 2, 4, ... rows, and for 1, 2, 4, ... microbatches."""
    powers = [2**exponent for exponent in range(rows.bit_length())]
    sizes = {*powers, *(math.ceil(rows / count) for count in powers)}
    counts = {min(_MICROBATCHES_AT_MOST, math.ceil(rows / size)) for size in sizes}
    return sorted(counts)
