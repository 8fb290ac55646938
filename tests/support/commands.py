"""Runs the real `tailtuner` command in a home of its own."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil

from benchmarks.launchers.address import free_port
from benchmarks.launchers.local import LocalDaemon
from tests.support.forking import run_forked

PROGRAM = Path(sys.executable).with_name("tailtuner")


def wait_for(condition, timeout_s=30):
    """A condition that is slow to tell is asked less often, so as to leave the CPU to what it waits for."""
    give_up_at = time.monotonic() + timeout_s
    while True:
        asked_at = time.monotonic()
        if value := condition():
            return value
        assert asked_at < give_up_at, f"still waiting after {timeout_s} s"
        time.sleep(min(0.05 + 4 * (time.monotonic() - asked_at), 1))


def living(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def read_until(process, words):
    """Reads its standard error up to the line that has them."""
    while words not in (line := process.stderr.readline()):
        assert line, f"it ended without saying {words!r}"


def answers(url):
    """Whether a console is ready there."""
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/healthz", trust_env=False, verify=False).is_success


def descendants_once(process, word):
    """All its descendants, as soon as one has `word` in its command line."""

    def found():
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(process.pid).children(recursive=True)
            return any(word in child.cmdline() for child in children) and children

    return wait_for(found)


def end_lasting_servers(home):
    """Those that rollouts left serving."""
    for folder in Path(home).glob("servers/*"):
        LocalDaemon(folder).end()


class Tailtuner:
    """`start` runs the program itself. So does `run`, unless it `forks` and has no `prefix` or other program."""

    forks = False  # conftest.py turns it on. `make perf` must time a cold start, as users have it.

    def __init__(self, home, program=PROGRAM, database_url=""):
        self.home, self.program = Path(home), program
        self.env = {"TAILTUNER_HOME": str(home), "DATABASE_URL": database_url, "REDIS_URL": ""}
        self._started = []

    def start(self, line, *arguments, prefix=()):
        process = subprocess.Popen(
            [*prefix, *self._argv(line, arguments)],
            env=os.environ | self.env,
            cwd=self.home.parent,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._started.append(process)
        return process

    def run(self, line, *arguments, prefix=(), timeout_s=200):
        if not self.forks or prefix or self.program != PROGRAM:
            process = self.start(line, *arguments, prefix=prefix)
            outputs = process.communicate(timeout=timeout_s)
            result = subprocess.CompletedProcess(process.args, process.returncode, *outputs)
        else:
            argv = self._argv(line, arguments)
            result = run_forked(argv, env=os.environ | self.env, cwd=self.home.parent, timeout_s=timeout_s)
        assert "Traceback" not in result.stderr or "end of its log" in result.stderr
        return result

    def json(self, line, *arguments, statuses=(0,), **options):
        result = self.run(line, *arguments, "--json", **options)
        assert result.returncode in statuses, result.stderr + result.stdout
        return json.loads(result.stdout)

    def up(self):
        """The process, the console's URL, and what it printed."""
        port = free_port()
        process, printed = self.start(f"up --port {port}"), ""
        while "Ctrl-C" not in printed:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            printed += line
        return process, f"http://127.0.0.1:{port}", printed

    def web(self):
        """The process and URL of a console with no worker or beat, which starts in a third of the time."""
        port = free_port()
        process, url = self.start(f"web --port {port}"), f"http://127.0.0.1:{port}"
        assert self.run("user add admin --role admin --no-password").returncode == 0
        wait_for(lambda: answers(url), timeout_s=60)
        return process, url

    def login_link(self, url, user=""):
        return self.run(f"login-link {user} --console {url}").stdout.strip()

    def end_all(self):
        for process in self._started:
            if process.poll() is None:
                process.send_signal(signal.SIGINT)
                try:
                    process.communicate(timeout=30)
                except subprocess.TimeoutExpired:
                    process.kill()
        end_lasting_servers(self.home)

    def _argv(self, line, arguments):
        return [str(self.program), *shlex.split(line), *map(str, arguments)]


def login_link_in(printed):
    return re.search(r"http\S+/login/\S+", printed)[0]
