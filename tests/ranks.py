"""Run a function on real ranks. Worlds stay alive between calls, because starting one is slow."""

import atexit
import contextlib
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import time
import traceback

import torch
import torch.distributed as dist

MAX_PROCESSES = 24
PRELOAD = [
    "torch",
    "torch._dynamo",
    "transformers.modeling_utils",
    "transformers.models.llama.modeling_llama",
    "peft",
    "pytest",
    "meshwright.train.parallelize",
    "meshwright.train.step",
    "transformers.models.auto.modeling_auto",
    "transformers.models.gpt2.modeling_gpt2",
]

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(PRELOAD)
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
        idle.send_signal(signal.SIGSTOP)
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


@atexit.register
def stop_worlds():
    while _worlds:
        _worlds.popitem()[1].stop()


class _World:
    """Plays torchrun's part: hosts the store and gives each rank its environment."""

    def __init__(self, size, shared_memory):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.pipes, self.processes = [], []
        for rank in range(size):
            environment = {
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": size,
                "LOCAL_WORLD_SIZE": size,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": self.store.port,
                "TORCHELASTIC_USE_AGENT_STORE": True,
                "MESHWRIGHT_SHARED_MEMORY": int(shared_memory),
            }
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(theirs, environment))
            process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def alive(self):
        return all(process.is_alive() for process in self.processes)

    def run(self, call, timeout):
        self.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + timeout
        for pipe in self.pipes:
            pipe.send((sys.path, os.getcwd(), call))
        results = {}
        pending = {pipe: rank for rank, pipe in enumerate(self.pipes)}
        while pending:
            ready = multiprocessing.connection.wait(pending, deadline - time.monotonic())
            if not ready:
                self._print_stacks(pending.values())
                raise TimeoutError(f"ranks {sorted(pending.values())} still run after {timeout} s")
            for pipe in ready:
                rank = pending.pop(pipe)
                results[rank] = self._receive(rank)
        return [results[rank] for rank in sorted(results)]

    def _receive(self, rank):
        try:
            trace, payload = self.pipes[rank].recv()
        except (EOFError, OSError):
            self.processes[rank].join(5)
            status = self.processes[rank].exitcode
            raise RankFailure(f"rank {rank} died with status {status}") from None
        if trace is None:
            return pickle.loads(payload)
        failure = RankFailure(f"on rank {rank}:\n{trace}")
        try:
            error = pickle.loads(payload)
        except Exception:
            raise failure from None
        raise error from failure

    def _print_stacks(self, ranks):
        for rank in ranks:
            print(f"--- rank {rank} ---", file=sys.stderr, flush=True)
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.processes[rank].pid, signal.SIGUSR1)
            time.sleep(0.1)

    def send_signal(self, number):
        for process in self.processes:
            if process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    def stop(self):
        # Freeze all first, or the last ones would report the death of the first.
        self.send_signal(signal.SIGSTOP)
        self.send_signal(signal.SIGKILL)
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        self.store = None


def _serve(pipe, environment):
    os.environ.update({name: str(value) for name, value in environment.items()})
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
