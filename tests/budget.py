"""Keeps the default run quick: adds up each file's CPU time, and fails a run far over its budget.

Time is the CPU's, of a test's process and all below it, so that other load does not count. It is
scaled by how quickly this host does a fixed piece of work, so that a slow host does not either.
"""

import contextlib
import time
import timeit
from collections import Counter

import psutil
import pytest

BUDGET = 950
"""In seconds of the host below. With more, `.ci/run` takes over 15 minutes on two cores."""
SLACK = 1.25
YARDSTICK_SECONDS = 0.0076
"""On an AMD EPYC (Zen 5) with pyenv's Python 3.11 it is 0.009. The optimized build that CI takes
speeds up this work more than the suite, by about a sixth, which would count against the suite."""


def cpu_seconds():
    me, total = psutil.Process(), 0.0
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])  # With the children that have ended.
    return total


def yardstick():
    work = lambda: sorted({str(number): number for number in range(50_000)})
    return min(timeit.repeat(work, timer=time.thread_time, repeat=3, number=1))


class Meter:
    """In each process that runs tests. The last report of a file carries the file's time."""

    def __init__(self):
        self.counted, self.is_last = 0.0, False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item, nextitem):
        self.is_last = nextitem is None or nextitem.path != item.path

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call):
        report = yield
        if call.when == "teardown" and self.is_last:
            before, self.counted = self.counted, cpu_seconds()
            report.cpu_seconds, report.yardstick = self.counted - before, yardstick()
        return report


class Ledger:
    """In the process that reports."""

    def __init__(self, has_budget):
        self.has_budget, self.seconds, self.yardsticks = has_budget, Counter(), []

    def pytest_runtest_logreport(self, report):
        if hasattr(report, "cpu_seconds"):
            self.seconds[report.nodeid.partition("::")[0]] += report.cpu_seconds
            self.yardsticks.append(report.yardstick)

    def scaled_total(self):
        return self.seconds.total() * YARDSTICK_SECONDS / min(self.yardsticks)  # load adds noise

    def is_over(self):
        return self.has_budget and bool(self.seconds) and self.scaled_total() > SLACK * BUDGET

    def pytest_sessionfinish(self, session):
        if self.is_over() and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter, config):
        if not self.seconds:
            return
        terminalreporter.section("CPU seconds")
        for name, seconds in self.seconds.most_common(None if config.option.verbose > 0 else 10):
            terminalreporter.line(f"{seconds:6.0f}  {name}")
        terminalreporter.line(f"{self.seconds.total():6.0f}  in all, with imports")
        if self.has_budget:
            terminalreporter.line(f"{self.scaled_total():6.0f}  of {BUDGET}, for this host's speed")
        if self.is_over():
            advice = "The suite is over its budget: see docs/testing.md."
            terminalreporter.line(advice, red=True)
