"""Shared by all tests. Being here also puts this folder, with `ranks.py`, on the import path."""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made

import pytest

import ranks
from hosts import two_hosts


@pytest.fixture(params=[True, False], ids=["shared-memory", "gloo"])
def shared_memory(request):
    """Runs a test on both transports: pass it on to `run_ranks`."""
    return request.param


@pytest.fixture
def hosts():
    with two_hosts() as names:
        yield names


def pytest_sessionfinish():
    ranks.stop_worlds()
