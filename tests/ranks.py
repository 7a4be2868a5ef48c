"""Run a function on real ranks. Worlds stay alive between calls, because starting one is slow.

As under a launcher, ranks differ in their hash seeds and in their objects' addresses. Each also has
a temporary folder of its own, as on another host.
"""

import atexit
import contextlib
import faulthandler
import gc
import importlib.util
import multiprocessing
import multiprocessing.connection
import multiprocessing.reduction
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from unittest import mock

MAX_PROCESSES = 24
NURSERIES = 4
YOUNG_OBJECTS = 20_000
"""Between collections. At Python's 700, the collector takes a twelfth of the tests' time."""
PRELOAD = [
    "torch._dynamo",
    "torch._inductor.codecache",  # Fixes Inductor's cache, which ranks share, before TMPDIR is set.
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.gpt2.modeling_gpt2",
    "peft",
    "pytest",
    "meshwright.train.parallelize",
    "meshwright.train.step",
]

_nurseries = []
_worlds = {}  # By (size, shared_memory), the least recently used first.


class RankFailure(Exception):
    """Carries the traceback of a rank, or says that one died."""


def run_ranks(world_size, fn, *args, shared_memory=True, timeout=120, **kwargs):
    """Call a module-level `fn(*args, **kwargs)` on every rank and return the results by rank.

    The first exception is raised again here, with the rank's traceback as its cause.
    """
    call = pickle.dumps((fn, args, kwargs))
    key = world_size, shared_memory
    world = _worlds.pop(key, None)
    # gloo's threads poll even when idle: two dozen waiting ranks would take a fifth of a core.
    for idle in _worlds.values():
        idle.pause()
    if world is not None and not world.alive():
        world.stop()
        world = None
    if world is None:
        while _worlds and world_size + sum(size for size, _ in _worlds) > MAX_PROCESSES:
            _worlds.pop(next(iter(_worlds))).stop()
        world = _World(world_size, shared_memory)
    try:
        results = world.run(call, timeout)
    except BaseException:
        world.stop()
        raise
    _worlds[key] = world
    return results


def import_bitsandbytes():
    """Once for all ranks, and before peft does: its own import may download a kernel.

    With CUDA it would start the driver, which a fork cannot use.
    """
    is_cpu_build = importlib.import_module("torch").version.cuda is None
    if is_cpu_build and importlib.util.find_spec("bitsandbytes"):
        importlib.import_module("meshwright.rules.quantized").bitsandbytes()


def stop_worlds():
    while _worlds:
        _worlds.popitem()[1].stop()


@atexit.register
def _stop_everything():
    stop_worlds()
    for nursery in _nurseries:
        nursery.process.kill()


class _Nursery:
    """A process that has imported the libraries, and forks ranks. Each has its own hash seed."""

    def __init__(self, hash_seed):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_fork_on_request, args=(theirs,))
        with mock.patch.dict(os.environ, PYTHONHASHSEED=str(hash_seed)):
            self.process.start()
        theirs.close()

    def fork(self, environment):
        """A new rank's process id, and a pipe to it."""
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            self.pipe.send(("fork", environment))
            multiprocessing.reduction.send_handle(self.pipe, theirs.fileno(), self.process.pid)
        return self.pipe.recv(), ours

    def exit_status(self, pid, seconds):
        self.pipe.send(("join", (pid, seconds)))
        return self.pipe.recv()


def _nurseries_for(size):
    """By rank. Imports are slow, so a large world uses each again, but not for neighbours."""
    while len(_nurseries) < min(size, NURSERIES):
        _nurseries.append(_Nursery(hash_seed=len(_nurseries) + 1))
    return [_nurseries[(rank + rank // NURSERIES) % NURSERIES] for rank in range(size)]


def _fork_on_request(pipe):
    gc.disable()
    for name in PRELOAD:
        with contextlib.suppress(ModuleNotFoundError):  # `make test-gpu` does without peft
            importlib.import_module(name)
    import_bitsandbytes()
    gc.freeze()  # Or every full collection in every rank would scan, and so copy, the libraries.
    gc.set_threshold(YOUNG_OBJECTS)
    gc.enable()
    context, ranks = multiprocessing.get_context("fork"), {}
    with contextlib.suppress(EOFError):
        while True:
            match pipe.recv():
                case "fork", environment:
                    handle = multiprocessing.reduction.recv_handle(pipe)
                    with multiprocessing.connection.Connection(handle) as theirs:
                        rank = context.Process(target=_serve, args=(theirs, pipe, environment))
                        rank.start()
                    ranks[rank.pid] = rank
                    pipe.send(rank.pid)
                case "join", (pid, seconds):
                    ranks[pid].join(seconds)
                    pipe.send(ranks[pid].exitcode)
                    if seconds is None:  # The last request for this rank.
                        ranks.pop(pid).close()


class _Rank:
    def __init__(self, nursery, environment):
        self.nursery = nursery
        self.folder = tempfile.TemporaryDirectory(prefix="rank-", ignore_cleanup_errors=True)
        self.pid, self.pipe = nursery.fork({**environment, "TMPDIR": self.folder.name})

    def exit_status(self, seconds=0):
        """None if it still runs after that long."""
        return self.nursery.exit_status(self.pid, seconds)

    def send_signal(self, number):
        if self.exit_status() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def close(self):
        self.exit_status(None)
        self.pipe.close()
        self.folder.cleanup()


class _World:
    """Plays torchrun's part: hosts the store and gives each rank its environment."""

    def __init__(self, size, shared_memory):
        from meshwright.comm.loopback import serve_store

        os.environ.setdefault("OMP_NUM_THREADS", "1")
        self.store = serve_store()
        environment = {
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": self.store.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "MESHWRIGHT_SHARED_MEMORY": int(shared_memory),
        }
        self.ranks = [
            _Rank(nursery, {**environment, "RANK": rank, "LOCAL_RANK": rank})
            for rank, nursery in enumerate(_nurseries_for(size))
        ]
        self.is_paused = False

    def alive(self):
        return all(rank.exit_status() is None for rank in self.ranks)

    def pause(self):
        if not self.is_paused:
            self._send_signal(signal.SIGSTOP)
        self.is_paused = True

    def run(self, call, timeout):
        if self.is_paused:
            self._send_signal(signal.SIGCONT)
        self.is_paused = False
        deadline = time.monotonic() + timeout
        for rank in self.ranks:
            rank.pipe.send((sys.path, os.getcwd(), call))
        results = {}
        pending = {rank.pipe: number for number, rank in enumerate(self.ranks)}
        while pending:
            ready = multiprocessing.connection.wait(pending, deadline - time.monotonic())
            if not ready:
                self._print_stacks(pending.values())
                raise TimeoutError(f"ranks {sorted(pending.values())} still run after {timeout} s")
            for pipe in ready:
                number = pending.pop(pipe)
                results[number] = self._receive(number)
        return [results[number] for number in sorted(results)]

    def _receive(self, number):
        try:
            trace, payload = self.ranks[number].pipe.recv()
        except (EOFError, OSError):
            status = self.ranks[number].exit_status(5)
            raise RankFailure(f"rank {number} died with status {status}") from None
        if trace is None:
            return pickle.loads(payload)
        failure = RankFailure(f"on rank {number}:\n{trace}")
        try:
            error = pickle.loads(payload)
        except Exception:
            raise failure from None
        raise error from failure

    def _print_stacks(self, numbers):
        for number in numbers:
            print(f"--- rank {number} ---", file=sys.stderr, flush=True)
            self.ranks[number].send_signal(signal.SIGUSR1)
            time.sleep(0.1)

    def _send_signal(self, number):
        for rank in self.ranks:
            rank.send_signal(number)

    def stop(self):
        self.pause()  # Or the last ranks would report the death of the first.
        self._send_signal(signal.SIGKILL)
        for rank in self.ranks:
            rank.close()
        self.store = None


def _serve(pipe, nurserys_pipe, environment):
    import torch

    nurserys_pipe.close()
    os.environ.update({name: str(value) for name, value in environment.items()})
    tempfile.tempdir = None
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    torch.set_num_threads(1)
    while True:
        try:
            sys.path[:], folder, call = pipe.recv()
        except EOFError:
            return
        os.chdir(folder)
        reply = _answer(call)
        sys.stdout.flush()
        sys.stderr.flush()
        pipe.send(reply)


def _answer(call):
    try:
        from meshwright.comm import world

        world.rank()  # Starting takes every rank, and `fn` may communicate on only some.
        fn, args, kwargs = pickle.loads(call)
        # Plain pickle copies tensors; multiprocessing's would move them into shared memory.
        return None, pickle.dumps(fn(*args, **kwargs))
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            return trace, pickle.dumps(
                error if isinstance(error, Exception) else RankFailure(trace)
            )
        except Exception:
            return trace, b""
