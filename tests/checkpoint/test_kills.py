"""Neither a kill during a save nor a full disk costs the last good checkpoint."""

import contextlib
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from checkpoint_support import by_rows, scatter
from torch import nn

import meshwright as mw
from meshwright.comm import world
from meshwright.tensor.sharded import full_of
from ranks import RankFailure, run_ranks

WIDTH, LAYERS = 256, 8


def at_step(step):
    """A run in which every stored number is the step's, so that a mixture shows."""
    model = scatter(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))), 0, by_rows)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.full_like(parameter, step)
        nn.init.constant_(parameter, step)
    return model, optimizer, step


def saved_step(folder):
    model, optimizer, _ = at_step(-1)
    step = mw.load(folder, model, optimizer)
    for parameter in model.parameters():
        for tensor in (parameter, optimizer.state[parameter]["momentum_buffer"]):
            assert (full_of(tensor) == step).all()
    return step


def save_step(folder, step, background=False):
    if handle := mw.save(folder, *at_step(step), background=background):
        handle.wait()


def save_until_killed(folder, first, victim, moment, background):
    """Saves follow one another, and the kill falls at `moment`, counted in their durations."""
    model, optimizer, _ = at_step(first)
    tensors = [*model.parameters(), *(s["momentum_buffer"] for s in optimizer.state.values())]
    for step in itertools.count(first):
        began = time.monotonic()
        for tensor in tensors:
            tensor._local.fill_(step)
        if handle := mw.save(folder / "checkpoint", model, optimizer, step, background=background):
            handle.wait()
        if world.rank() == victim:
            (folder / "draft").write_text(str(step))
            (folder / "draft").replace(folder / "confirmed")
        if world.rank() == victim and step == first + 1:
            delay = moment * (time.monotonic() - began)
            threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()


@pytest.mark.parametrize("kills", [3, pytest.param(50, marks=pytest.mark.slow)])
def test_kills_at_random_moments(kills, tmp_path):
    rng, folder, interrupted = random.Random(kills), tmp_path / "checkpoint", 0
    for kill in range(kills):
        settings = 1000 * kill, rng.randrange(2), rng.uniform(0, 2), kill % 3 == 2
        with pytest.raises((RankFailure, mw.MeshwrightError), match="died|killed|ended"):
            run_ranks(2, save_until_killed, tmp_path, *settings)
        assert saved_step(folder) - int((tmp_path / "confirmed").read_text()) in (0, 1)
        interrupted += len(list(folder.iterdir())) > 5
    print(f"{interrupted} of {kills} kills left the files of a save under way")
    assert interrupted >= kills // 4
    save_step(folder, 0)
    assert len(list(folder.iterdir())) == 3


class Died(BaseException):
    """Passes by all handlers of errors, as a kill does."""


def test_a_stop_before_each_call_that_changes_the_disk(tmp_path):
    save_step(tmp_path / "first", 1)
    outcomes = []
    for allowed in itertools.count():
        folder = shutil.copytree(tmp_path / "first", tmp_path / f"stopped-{allowed}")
        calls = itertools.count()

        def counted(function, calls=calls, allowed=allowed):
            def call(*args, **kwargs):
                if next(calls) >= allowed:
                    raise Died
                return function(*args, **kwargs)

            return call

        patches = {name: counted(getattr(os, name)) for name in ("fsync", "replace", "unlink")}
        with contextlib.suppress(Died), mock.patch.multiple(os, **patches):
            save_step(folder, 2)
            break
        outcomes.append(saved_step(folder))
    assert outcomes == sorted(outcomes) and set(outcomes) == {1, 2}


def save_with_a_limit(folder, background):
    save_step(folder, 1)
    world.group((0, 1)).barrier()
    before, limits = sorted(folder.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    model, optimizer, step = at_step(2)
    world.group((0, 1)).barrier()
    if world.rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(mw.MeshwrightError, match="rank00001.* could not be written.*rank 1"):
            mw.save(folder, model, optimizer, step, background=background)
            mw.save(folder / "next", model, optimizer)  # Reports what nobody waited for.
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(folder.iterdir()) == before
    assert saved_step(folder) == 1
    save_step(folder, 3, background)
    assert saved_step(folder) == 3


@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
def test_a_write_that_fails_on_one_rank(background, shared_memory, tmp_path):
    run_ranks(2, save_with_a_limit, tmp_path, background, shared_memory=shared_memory)


UNWAITED = """
import atexit, multiprocessing, resource, sys
atexit.register(print, "an earlier handler ran")
import torch, meshwright as mw

def save():
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    mw.save("saved", torch.nn.Linear(300, 300), None, background=True)

child = multiprocessing.get_context("fork").Process(target=save)
child.start()
child.join()
log = open("log", "w")
log.write(f"the child's status was {child.exitcode}")
save()
sys.exit(0)
"""


@pytest.mark.slow
def test_a_failed_save_that_nobody_waits_for_fails_the_process(tmp_path):
    command = [sys.executable, "-c", UNWAITED]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert result.stderr.count("a background save failed") == 2
    assert result.stdout == "an earlier handler ran\n"
    assert (tmp_path / "log").read_text() == "the child's status was 1"


def fill_the_disk(disk):
    """The disk holds one checkpoint and a half."""
    run_ranks(2, save_step, disk, 1)
    for background in (False, True):
        with pytest.raises(mw.MeshwrightError, match="No space left on device"):
            run_ranks(2, save_step, disk, 2, background)
        assert saved_step(disk) == 1
        assert len(list(disk.iterdir())) == 5


@pytest.mark.slow
def test_a_full_disk(tmp_path):
    size = LAYERS * WIDTH * WIDTH * 4 * 3
    mount = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    mounted = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("cannot mount a small file system in a namespace of its own")
    code = "import sys, pathlib, test_kills; test_kills.fill_the_disk(pathlib.Path(sys.argv[1]))"
    here = Path(__file__).parent
    environment = os.environ | {"PYTHONPATH": f"{here}{os.pathsep}{here.parent}"}
    command = [*mounted, sys.executable, "-c", code, tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=180)
