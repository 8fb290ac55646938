"""The agent on this machine, which needs neither sshd nor Docker."""

import shlex
import sys

import pytest

from benchmarks.errors import ServerFailed
from benchmarks.launchers.address import steady_address
from benchmarks.launchers.base import Placement
from tests.support.hosts import LIVE_TOKEN, never, remote_host


def test_a_persistent_servers_live_token_is_hidden_in_its_log(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    text = shlex.join([sys.executable, "-c", "import os; exit('It is ' + os.environ['TAILTUNER_LIVE_TOKEN'])"])
    host = remote_host(text, live_token=LIVE_TOKEN, placement=Placement(steady_address(), tmp_path, "persistent"))
    try:
        with pytest.raises(ServerFailed, match=r"It is \*\*\*"):
            host.serve({}, never)
    finally:
        host.stop()
