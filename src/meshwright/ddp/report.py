"""Whether the same parameters take part in every step."""

import logging
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class GraphReport:
    """`changed_at` counts synchronized backward passes from 0. `unused` is about the latest one."""

    static: bool
    unused: list[str]
    changed_at: int | None
    steps: int

    def __str__(self) -> str:
        verdict = "was static" if self.static else f"first changed at step {self.changed_at}"
        names = ", ".join(self.unused[:8]) + (", ..." if len(self.unused) > 8 else "")
        unused = f"no rank used {names}" if names else "every parameter was used"
        return f"the graph {verdict} over {self.steps} synchronized steps; in the last, {unused}"


class GraphHistory:
    """Fed only with facts that all ranks share, so that reading it needs no communication."""

    def __init__(self) -> None:
        self.steps = 0
        self._unused: list[str] = []
        self._changed_at: int | None = None

    def record(self, unused: list[str], changed: bool) -> None:
        if changed and self._changed_at is None:
            self._changed_at = self.steps
        self._unused = unused
        self.steps += 1

    def report(self) -> GraphReport:
        static = self._changed_at is None
        return GraphReport(static, list(self._unused), self._changed_at, self.steps)

    def log(self) -> None:
        if not self.steps:
            return
        logger = logging.getLogger("meshwright")
        if logger.hasHandlers():
            logger.info("DataParallel: %s", self.report())
        else:  # Python's last-resort handler would drop it.
            print(f"meshwright: DataParallel: {self.report()}", file=sys.stderr)
