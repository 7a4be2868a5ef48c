"""NCCL calls in an order that cannot deadlock, and streams that do not race.

`measure` checks both for every job. The first tests show that those checks can fail.
"""

import itertools
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from gpu_jobs import Job, measure, most, run_logged, train, watching_operators
from gpu_logs import FUSED_ATTENTION, find_deadlock, find_race, read_log

import meshwright as mw
from meshwright.comm import world
from meshwright.comm.loopback import serve_store
from meshwright.plan.plan import SCHEDULES
from oracle import short_id
from ranks import stop_worlds

TINY = {"vocab_size": 101, "hidden_size": 48, "intermediate_size": 44, "num_attention_heads": 6}
TINY |= {"num_key_value_heads": 3, "tie_word_embeddings": True}
MATMUL_WORDS = (*FUSED_ATTENTION.values(), "flash_bwd", "cutlass")
LARGE_LAYERS = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LARGE_MESHES = [({"pp": 4, "dp": 2}, 1), ({"tp": 2, "dp": 2, "pp": 2}, 3)]


def tiny(mode, mesh, layers=4, **plan):
    config = TINY | {"num_hidden_layers": layers}
    return Job(mode, mesh, plan, config=config, rows=9, length=7, built_on="cpu")


def misbehave(how):
    me, tensor = world.rank(), torch.zeros(8, device=world.local_device())
    both = world.group((0, 1))
    other = both.fork("a test")
    both.connect(tensor.device), other.connect(tensor.device)
    if how == "both send first":
        world.exchange([(1 - me, tensor)], [])
        world.exchange([], [(1 - me, tensor.clone())])
    elif how == "two communicators in two orders":
        for group in (both, other) if me else (other, both):
            group.all_reduce(tensor).wait()
    elif how == "different sizes":
        both.all_reduce(tensor[me:]).wait()
    else:
        with watching_operators():
            work = both.all_reduce(tensor)
            tensor + 1
            work.wait()


@pytest.mark.parametrize(
    ("how", "found"),
    [
        ("both send first", "wait for each other"),
        ("two communicators in two orders", "wait for each other"),
        ("different sizes", "do not match"),
    ],
)
def test_a_deadlock_is_found(how, found):
    with pytest.raises(AssertionError, match=found):
        run_logged(2, misbehave, how)


def test_a_missing_wait_is_found():
    for rank in run_logged(2, misbehave, "reads too early"):
        assert "all_reduce" in find_race(rank.log)


@pytest.mark.parametrize(
    "job",
    [
        tiny("static", {"pp": 2}, 2, microbatches=4, schedule="1f1b"),
        tiny("static", {"dp": 2, "pp": 2}, 2, microbatches=2, schedule="zero-bubble-v", zero=3),
        tiny("eager", {"pp": 2, "tp": 2}, 2),
        *(
            pytest.param(job, marks=pytest.mark.slow)
            for job in (
                tiny("static", {"pp": 2}, 2, microbatches=3, schedule="zero-bubble"),
                tiny("static", {"replica": 2, "cp": 2}, 1, zero=3),
                tiny("static", {"dp": 2, "tp": 2}, 1, precision="fp16", zero=2, sequence=True),
                tiny("loop", {"dp": 2, "tp": 2}, 1, zero=3, sequence=True),
            )
        ),
        *(
            pytest.param(
                tiny("static", mesh, 8, microbatches=4, schedule=name, zero=zero, sequence=True),
                marks=pytest.mark.slow,
            )
            for name, (mesh, zero) in zip(SCHEDULES[1:], itertools.cycle(LARGE_MESHES))
        ),
    ],
    ids=lambda job: f"{job.mode},{short_id(job.mesh)},{short_id(job.plan)}",
)
def test_one_thread_calls_nccl_in_one_order_without_stalling(job):
    for rank in measure(job):
        assert rank.step.of("nccl")
        assert len(rank.log.nccl_threads) == 1
        assert all(made["keeps_order"] for made in rank.log.of("communicator"))
        assert len({call["comm"] for call in rank.log.of("nccl")}) <= 1 + len(job.mesh)
    assert most(job, "syncs") <= 2


def train_with_even_routing(job):
    """No kernel has counted the tokens for each rank, so the one read of them gets an answer."""
    share, read = job.rows * job.length // 2, torch.Tensor.tolist
    # For each of four experts and for none; then from each rank, for this one's.
    coming = [share // 2] * 2 + ([0] if world.rank() else [])
    counts = [share // 2] * 4 + [0] + coming * 2
    answer = lambda t: counts if t.is_cuda and t.shape == (len(counts),) else read(t.cpu())
    with mock.patch.object(torch.Tensor, "tolist", answer):
        train(job)


def test_tokens_travel_to_their_experts_in_one_order():
    config = {"num_hidden_layers": 1, "vocab_size": 101}
    job = Job(mesh={"ep": 2}, model="mixtral", config=config, length=16)
    for rank in run_logged(2, train_with_even_routing, job):
        rows = [call for call in rank.log.part("step").of("nccl", "send") if call["bytes"] > 512]
        assert len(rows) == 4  # there and back, in forward and in backward
        assert len(rank.log.nccl_threads) == 1
        assert find_race(rank.log.part("watched")) is None


def test_tokens_travel_under_matmuls():
    job = Job(mesh={"ep": 2}, model="mixtral", config={"num_hidden_layers": 1, "vocab_size": 101})
    for rank in run_logged(2, train_with_even_routing, job):
        # Of forward's two chunks, the second goes and the first comes back under the other's.
        assert exposed(matmuls_under_calls(rank.log.part("step"), "recv")) == "x..x.."
        assert find_race(rank.log.part("watched")) is None


def hand_out_weights():
    """Rank 0 sends to every other rank, and the last stage does."""
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(world.world_size())))
    loss_fn = lambda model, batch: model(batch).sum()
    mw.parallelize(model, None, mw.Mesh(pp=-1), example=torch.ones(2, 3), loss_fn=loss_fn)
    mw.TrainStep(model, None).evaluate(torch.ones(2, 3))


def test_threads_and_communicators_do_not_grow_with_the_world():
    stop_worlds()
    found = [run_logged(size, hand_out_weights) for size in (2, 4)]
    assert len({rank.threads for ranks in found for rank in ranks}) == 1
    assert {len(rank.log.of("communicator")) for ranks in found for rank in ranks} == {1}


def data_parallel_steps():
    model = mw.DataParallel(torch.nn.Linear(3, 3).cuda(world.rank()))
    for _ in range(3):
        with watching_operators():
            model(torch.ones(2, 3, device=world.rank())).sum().backward()


def test_data_parallel_calls_nccl_from_one_thread():
    for rank in run_logged(2, data_parallel_steps):
        assert len(rank.log.nccl_threads) == 1
        assert find_race(rank.log) is None


def is_matmul(line):
    is_fused = line["kind"] == "kernel" and any(word in line["name"] for word in MATMUL_WORDS)
    return is_fused or line["kind"] == "product"


def matmuls_under_calls(step, name=None):
    """For each NCCL call of 64 KiB or more, the matmuls that are queued before it is waited for."""
    (compute,) = {line["stream"] for line in step.of("product")}
    recorded, under, matmuls = {}, {}, 0
    for at, line in enumerate(step):
        matmuls += is_matmul(line)
        if line["kind"] == "nccl":
            assert line["stream"] != compute
            call = at
        elif line["name"] == "record" and line["stream"] != compute:
            recorded[line["event"]] = call, matmuls
        elif line["name"] == "wait" and line["stream"] == compute:
            awaited, before = recorded[line["event"]]
            under.setdefault(awaited, matmuls - before)
    large = [at for at in sorted(under) if step[at]["bytes"] >= 64 << 10]
    return [under[at] for at in large if name in (None, step[at]["name"])]


def exposed(counts):
    return "".join("." if count else "x" for count in counts)


@pytest.mark.parametrize(
    ("mesh", "plan", "pattern"),
    [
        # No matmul comes before the first layer's weights, nor after that layer's gradients.
        ({"dp": 2}, {"zero": 3}, r"x{1,2}\.{5,}x{1,2}"),
        # After the embedding's sum, each of forward's has a hidden chunk; backward's all are.
        # The norms' gradients come last.
        ({"tp": 2}, {}, r"x(\.+x){4}\.{5}x"),
        # The first chunk of a gather is exposed too.
        ({"tp": 2}, {"sequence": True}, r"x(x\.\.+x){4}x\.\.[.x]\.{8}x"),
        ({"cp": 2}, {}, r"\.{12,}x{0,2}"),
    ],
    ids=["zero", "tp", "sequence", "cp"],
)
def test_each_collective_has_compute_to_run_under(mesh, plan, pattern):
    config = {"num_hidden_layers": 2} | (LARGE_LAYERS if "tp" in mesh else {})
    for rank in measure(Job(mesh=mesh, plan=plan, config=config, rows=4)):
        assert re.fullmatch(pattern, found := exposed(matmuls_under_calls(rank.step))), found


LEAVING = """
import os, sys, time, torch
from meshwright.comm import world

if os.fork():
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = "0"
tensor = torch.ones(3, device=world.local_device())
group = world.group((0, 1))
group.all_reduce(tensor).wait()
group.fork("a test").all_reduce(tensor).wait()
if sys.argv[1] == "early" and world.rank() == 0:
    group.all_reduce(tensor).wait()
    time.sleep(60)  # as on a GPU that waits for rank 1
if sys.argv[1] == "stalls":
    time.sleep(3)  # a pause of all ranks is no stall
    group.all_reduce(tensor).wait()
    print("paused", flush=True)
    if world.rank() == 0:
        group.all_reduce(tensor).wait()
    time.sleep(60)  # rank 0 as in a read of the sum, and rank 1 as in a loader that hangs
"""


def leave(how, folder, timeout=600):
    store = serve_store()
    settings = {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "NULLGPU_LOG": folder}
    settings |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port}
    settings |= {"TORCHELASTIC_USE_AGENT_STORE": True, "MESHWRIGHT_TIMEOUT": timeout}
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    command = [sys.executable, "-c", LEAVING, how]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    return ended, [read_log(folder / f"rank{rank}.jsonl") for rank in range(2)]


@pytest.mark.slow
def test_communicators_are_destroyed_at_exit_in_silence(tmp_path):
    ended, logs = leave("together", tmp_path)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert find_deadlock(logs) is None
    for log in logs:
        assert [line["name"] for line in log.of("communicator")] == ["init"] * 2 + ["destroy"] * 2


def test_a_rank_that_leaves_a_gpu_waiting_is_named(tmp_path):
    ended, _ = leave("early", tmp_path)
    assert ended.returncode == 1
    assert "rank 1 exited early: rank 0 waited in all_reduce" in ended.stderr


@pytest.mark.slow
def test_a_rank_that_keeps_a_gpu_waiting_is_named(tmp_path):
    ended, _ = leave("stalls", tmp_path, timeout=2)
    assert (ended.returncode, ended.stdout.count("paused")) == (1, 2)
    assert "meshwright: rank 1 stalled: no progress for 2 s" in ended.stderr
    assert "rank 0 waited in all_reduce among ranks 0, 1 (operation 4)" in ended.stderr


def sum_on_one_gpu():
    tensor = torch.ones(3, device=world.local_device("cuda:0"))
    for purpose in ("a test", "another"):
        world.everyone().fork(purpose).all_reduce(tensor).wait()


def test_ranks_that_share_a_gpu_are_told_once():
    first, second = run_logged(2, sum_on_one_gpu)
    (warning,) = [text for text in first.warnings + second.warnings if "host memory" in text]
    assert "ranks 0, 1 share one GPU" in warning
    assert first.log.of("copy", "d2h") and not first.log.of("nccl")
