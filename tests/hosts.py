"""Two hosts on this machine: network namespaces joined by a virtual cable and nothing else."""

import contextlib
import os
import shutil
import subprocess

import pytest

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # Reserved for documentation, so never a real host's.


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextlib.contextmanager
def two_hosts():
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("needs root and the ip command")
    names = [f"meshwright-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
            far_end = ["peer", "name", "cable", "netns", names[1]]
            ip("-n", names[0], "link", "add", "name", "cable", "type", "veth", *far_end)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot create network namespaces: {error.stderr.decode().strip()}")
        for name, address in zip(names, ADDRESSES):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for interface in ("lo", "cable"):
                ip("-n", name, "link", "set", interface, "up")
        yield names
