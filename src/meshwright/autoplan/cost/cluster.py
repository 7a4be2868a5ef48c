"""`Cluster`: the hardware to plan for. Times are in seconds, sizes in bytes, rates per second."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from meshwright import limits
from meshwright.autoplan.cost.stored import check_keys, read_object
from meshwright.errors import PlanError
from meshwright.layout.reshard import Move

FORMAT, VERSION = "meshwright-cluster", 1
COLLECTIVES = tuple(move.value for move in Move if move.communicates)
Figure = float | Mapping[str, float]
"""One number, or one for each of `COLLECTIVES`."""

_USABLE = 0.9
"""The share of memory that tensors get: the rest goes to the runtime and to fragmentation."""
_LEAST, _MOST = 1e-100, 1e100
"""Figures beyond these would overflow a prediction."""
_LINKS = ("host_latency", "host_bandwidth", "network_latency", "network_bandwidth")


def _gpu(fp32: float, half: float, memory: float, link: float, network: float) -> dict[str, Any]:
    """A data sheet's peaks, each times the share that real kernels are taken to reach."""
    return {
        "device": "cuda",
        "per_host": 8,
        "memory": int(_USABLE * 80 * 2**30),
        "flops": 0.8 * fp32,
        "half_flops": 0.7 * half,
        "attention_efficiency": 0.5,
        "memory_bandwidth": 0.8 * memory,
        "op_latency": 4e-6,
        "host_latency": 3e-6,
        "host_bandwidth": 0.75 * link,
        "network_latency": 8e-6,
        "network_bandwidth": 0.85 * network,
        "overlap": True,
    }


PRESETS: dict[str, dict[str, Any]] = {
    "h100": _gpu(67e12, 989e12, 3.35e12, 450e9, 50e9),
    "a100": _gpu(19.5e12, 312e12, 2.039e12, 300e9, 25e9),
    # One core of a Xeon a rank, as `calibrate` measured it, and 10 Gb/s between hosts.
    "cpu": {
        "device": "cpu",
        "flops": 90e9,
        "half_flops": 25e9,
        "attention_efficiency": 0.5,
        "memory_bandwidth": 15e9,
        "paging_bandwidth": 2e9,
        "op_latency": 6e-6,
        "host_latency": 60e-6,
        "host_bandwidth": 4e9,
        "network_latency": 400e-6,
        "network_bandwidth": 1e9,
        "overlap": False,
    },
}


@dataclass(frozen=True)
class Cluster:
    """Make one with `preset`, `load` or `calibrate`. Rates are those reached, not peaks."""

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
            self._check(name, _is_positive(value) and value == int(value), "a whole number above 0")
            object.__setattr__(self, name, int(value))
        for name in ("devices", "per_host"):
            self._check(name, getattr(self, name) <= limits.DEVICES, f"at most {limits.DEVICES:,}")
        for name in ("flops", "half_flops", "attention_efficiency", "memory_bandwidth"):
            self._check(name, _is_positive(getattr(self, name)), "a number above 0")
        self._check("op_latency", _is_positive(self.op_latency), "a number above 0")
        for name in _LINKS:
            value = getattr(self, name)
            self._check(
                name,
                _is_positive(value) or (_is_table(value) and set(value) == set(COLLECTIVES)),
                f"a number above 0, or one for each of {', '.join(COLLECTIVES)}",
            )
        paging = self.paging_bandwidth
        self._check("paging_bandwidth", paging is None or _is_positive(paging), "above 0, or null")
        self._check("op_bandwidth", _is_table(self.op_bandwidth), "{op name: a number above 0}")
        self._check("name", isinstance(self.name, str), "text")
        self._check("device", self.device in ("cpu", "cuda"), '"cpu" or "cuda"')
        self._check("overlap", isinstance(self.overlap, bool), "true or false")

    def _check(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise PlanError(f"a cluster's {name} must be {expected}, not {getattr(self, name)!r}")

    @staticmethod
    def preset(name: str, /, devices: int, **changes: Any) -> Cluster:
        """`name` is "h100", "a100", or "cpu" for ranks that share this host's memory."""
        if not isinstance(name, str) or name not in PRESETS:
            raise PlanError(f"unknown hardware {name!r}; the presets are {', '.join(PRESETS)}")
        check_keys(changes, _FIELDS, "the cluster")
        fields = {"name": name, **PRESETS[name], **changes}
        if name == "cpu":
            sharing = fields.setdefault("per_host", devices)
            fields.setdefault("memory", _host_memory() // sharing if _is_positive(sharing) else 1)
        return Cluster(devices, **fields)

    @staticmethod
    def load(path: str | os.PathLike[str], devices: int) -> Cluster:
        """From a file that gives every figure, or a `base` preset and what differs from it."""
        fields = read_object(path, FORMAT, VERSION)
        check_keys(fields, ["base", *_FIELDS], path)
        fields.setdefault("name", Path(path).stem)
        try:
            if "base" in fields:
                return Cluster.preset(fields.pop("base"), devices, **fields)
            optional = ("paging_bandwidth", "op_bandwidth")
            if missing := [name for name in _FIELDS if name not in (*fields, *optional)]:
                raise PlanError(f'it needs {", ".join(missing)}, or a "base" such as "h100"')
            return Cluster(devices, **fields)
        except PlanError as error:
            raise PlanError(f"{path}: {error}") from error

    @staticmethod
    def calibrate(devices: int | None = None) -> Cluster:
        """Measure the running ranks for a few seconds. All call this, and get the same value."""
        from meshwright.autoplan.calibration import calibrate

        return calibrate(devices)

    def to_json(self) -> str:
        """What `load` reads. The number of devices is not part of it."""
        fields = {name: getattr(self, name) for name in _FIELDS}
        return json.dumps({"format": FORMAT, "version": VERSION, **fields}, indent=2, default=dict)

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


_FIELDS = [each.name for each in dataclasses.fields(Cluster)][1:]


def local_cluster(devices: int) -> Cluster:
    """The preset nearest to this host's devices. It measures nothing, so all ranks agree."""
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE") or 0)
    if not torch.cuda.is_available():
        return Cluster.preset("cpu", devices, per_host=sharing if sharing > 1 else devices)
    found = torch.cuda.get_device_properties(0)
    return Cluster.preset(
        "h100" if found.major >= 9 else "a100",
        devices,
        per_host=torch.cuda.device_count(),
        memory=int(_USABLE * found.total_memory),
    )


def _host_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        try:
            total = min(total, int(Path("/sys/fs/cgroup", name).read_text()))
        except (OSError, ValueError):
            continue
    return int(_USABLE * total)


def _is_positive(value: Any) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and _LEAST <= value <= _MOST


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) and all(map(_is_positive, value.values()))
