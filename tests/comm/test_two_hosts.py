"""Two hosts of two ranks each: network namespaces joined by a virtual cable and nothing else."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hosts import ADDRESSES

pytestmark = pytest.mark.slow

SCRIPT = str(Path(__file__).with_name("scenarios.py"))


def launch(hosts, scenario, folder):
    """Returns both launchers' statuses, all output, and when the last rank's launcher ended."""
    log, launchers = folder / "output.txt", []
    with log.open("a") as output:
        try:
            for name, address in zip(hosts, ADDRESSES):
                command = ["ip", "netns", "exec", name, sys.executable]
                command += ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
                command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={ADDRESSES[0]}:29400"]
                command += [f"--rdzv-conf=is_host={int(name == hosts[0])}", "--rdzv-id=test"]
                command += [f"--local-addr={address}", SCRIPT, scenario]
                environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable"}
                launchers.append(
                    subprocess.Popen(command, env=environment, stdout=output, stderr=output)
                )
            statuses = [launcher.wait(120) for launcher in launchers]
        finally:
            for launcher in launchers:
                launcher.terminate()
                launcher.wait()
            print(log.read_text())
    return statuses, log.read_text(), time.time()


def test_shared_memory_inside_a_host_and_gloo_between_hosts(hosts, tmp_path):
    statuses, text, _ = launch(hosts, "on_two_hosts", tmp_path)
    assert statuses == [0, 0]
    assert text.count("segments {'inside': 3, 'across': 0}") == 4


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [("raises", "ValueError: the first cause"), ("whole_host_killed", "meshwright: rank 2 died")],
)
def test_a_fault_on_one_host_ends_the_other(hosts, tmp_path, scenario, cause):
    statuses, text, ended_at = launch(hosts, scenario, tmp_path)
    assert statuses == [1, 1] and text.count(cause) == 1
    assert ended_at - float(re.search(r"fault at (\d+\.\d{1,3})", text)[1]) < 10
