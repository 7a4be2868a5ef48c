"""The cost model's figures. Times are in seconds, sizes in bytes, rates per second."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from meshwright import limits
from meshwright.errors import PlanError
from meshwright.layout.reshard import Move

COLLECTIVES = tuple(move.value for move in Move if move.communicates)
Figure = float | Mapping[str, float]
"""One number, or one for each of `COLLECTIVES`."""

_LEAST, _MOST = 1e-100, 1e100
"""Figures beyond these would overflow a prediction."""
_LINKS = ("host_latency", "host_bandwidth", "network_latency", "network_bandwidth")


@dataclass(frozen=True)
class Hardware:
    """Rates are those reached, not peaks."""

    devices: int
    name: str
    device: str
    per_host: int
    memory: int
    flops: float
    half_flops: float
    attention_efficiency: float
    """Fused attention's rate, as a share of that of matrix products."""
    memory_bandwidth: float
    op_latency: float
    host_latency: Figure
    host_bandwidth: Figure
    network_latency: Figure
    network_bandwidth: Figure
    overlap: bool
    """Whether communication goes on while the device computes."""
    paging_bandwidth: float | None = None
    """How fast the system hands out fresh memory for large tensors, where that costs time."""
    op_bandwidth: Mapping[str, float] = field(default_factory=dict)
    """By op name, where it differs from `memory_bandwidth`."""

    def __post_init__(self) -> None:
        for name in ("devices", "per_host", "memory"):
            value = getattr(self, name)
            self._check(name, is_positive(value) and value == int(value), "a whole number above 0")
            object.__setattr__(self, name, int(value))
        for name in ("devices", "per_host"):
            self._check(name, getattr(self, name) <= limits.DEVICES, f"at most {limits.DEVICES:,}")
        for name in ("flops", "half_flops", "attention_efficiency", "memory_bandwidth"):
            self._check(name, is_positive(getattr(self, name)), "a number above 0")
        self._check("op_latency", is_positive(self.op_latency), "a number above 0")
        for name in _LINKS:
            value = getattr(self, name)
            self._check(
                name,
                is_positive(value) or (_is_table(value) and set(value) == set(COLLECTIVES)),
                f"a number above 0, or one for each of {', '.join(COLLECTIVES)}",
            )
        paging = self.paging_bandwidth
        self._check("paging_bandwidth", paging is None or is_positive(paging), "above 0, or null")
        self._check("op_bandwidth", _is_table(self.op_bandwidth), "{op name: a number above 0}")
        self._check("name", isinstance(self.name, str), "text")
        self._check("device", self.device in ("cpu", "cuda"), '"cpu" or "cuda"')
        self._check("overlap", isinstance(self.overlap, bool), "true or false")

    def _check(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise PlanError(f"a cluster's {name} must be {expected}, not {getattr(self, name)!r}")

    def transfer_seconds(self, move: Move, received: float, ranks: int, hosts: int) -> float:
        """A ring over `ranks` on `hosts`, in which each rank takes in `received` bytes."""

        def figure(value: Figure) -> float:
            return value[move.value] if isinstance(value, Mapping) else value

        latency, bandwidth = figure(self.host_latency), figure(self.host_bandwidth)
        hops = (ranks - 1) * latency
        if hosts > 1:  # each of a host's members brings its own way out
            hops += (hosts - 1) * max(0.0, figure(self.network_latency) - latency)
            bandwidth = min(bandwidth, figure(self.network_bandwidth) * max(1, ranks // hosts))
        return hops * (2 if move is Move.ALL_REDUCE else 1) + received / bandwidth


def is_positive(value: Any) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and _LEAST <= value <= _MOST


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) and all(map(is_positive, value.values()))
