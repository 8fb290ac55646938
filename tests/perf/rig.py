"""A client on one core and the timed server on another."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import httpx
import psutil

from benchmarks.launchers.address import free_port

CLIENT_CORE, SERVER_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
ON_CLIENT_CORE = ["taskset", "-c", str(CLIENT_CORE)]


def resident_mb(process):
    """With all its descendants. 0 if one of them ends meanwhile."""
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(process.pid)
        return sum(each.memory_info().rss for each in (parent, *parent.children(recursive=True))) / 1e6
    return 0


@contextlib.contextmanager
def timed_server(first_ms=100, gap_ms=20, flags=""):
    """Its URL, and a function that gives its own account of what it did."""
    port, script = free_port(), Path(__file__).with_name("timed_server.py")
    arguments = [sys.executable, "-P", script, port, first_ms, gap_ms, *flags.split()]
    with subprocess.Popen(["taskset", "-c", str(SERVER_CORE), *map(str, arguments)], stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            url = f"{'https' if '--pem' in flags else 'http'}://127.0.0.1:{port}"
            yield url, lambda: httpx.get(f"{url}/truth", verify=False, timeout=60, trust_env=False).json()
        finally:
            server.kill()
