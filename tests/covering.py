"""Covering sets: every value of every factor is tried, in far fewer cases than their grid has."""

import pytest


def covering(*factors, slow=0):
    """Cases for `parametrize`, as many as the longest factor has values.

    A value that is a tuple stands for several arguments. `slow` adds that many more such sets,
    each with other combinations, for `make test-slow`.
    """
    longest, cases = max(factors, key=len), {}
    for turn in range(1 + slow):
        for at in range(len(longest)):
            key = tuple(at if each is longest else (at + turn) % len(each) for each in factors)
            values = [each[index] for each, index in zip(factors, key)]
            arguments = [a for v in values for a in (v if isinstance(v, tuple) else [v])]
            cases.setdefault(key, pytest.param(*arguments, marks=[pytest.mark.slow] * bool(turn)))
    return list(cases.values())


def all_slow(*factors):
    """Two covering sets, both for `make test-slow`."""
    cases = covering(*factors, slow=1)
    return [pytest.param(*case.values, marks=pytest.mark.slow) for case in cases]
