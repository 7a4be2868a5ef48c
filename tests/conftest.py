"""Shared by all tests. Being here also puts this folder, with `ranks.py`, on the import path."""

import gc
import importlib.util
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made
os.environ.setdefault("MESHWRIGHT_CACHE", "")  # a test must compile, whatever ran before it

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


def pytest_addoption(parser):
    parser.addoption("--budget", action="store_true", help="fail if the run takes too much CPU")


def pytest_configure(config):
    if not config.option.budget and importlib.util.find_spec("psutil") is None:
        return  # `make test-gpu` does without it
    import budget

    config.pluginmanager.register(budget.Meter())
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(budget.Ledger(config.option.budget))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries' objects last for the whole run, so the collector need never scan them."""
    gc.disable()
    try:
        ranks.import_bitsandbytes()
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(ranks.YOUNG_OBJECTS)
        gc.enable()


def pytest_sessionfinish():
    ranks.stop_worlds()
