"""Sizes and times for people to read."""

from collections.abc import Mapping, Sequence

from meshwright.autoplan.cost.hardware import Hardware


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:.3g} TiB" if size < 999.5 else f"{size:,.0f} TiB"


def time_text(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms" if seconds >= 1e-5 else "0 ms"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"


def memory_text(cluster: Hardware) -> str:
    sizes = cluster.memories or [cluster.memory]
    return " to ".join(dict.fromkeys(map(size_text, (min(sizes), max(sizes)))))


def shares_text(shares: Mapping[str, Sequence[float]]) -> str:
    return "; ".join(f"{axis} {' '.join(f'{s:g}' for s in own)}" for axis, own in shares.items())
