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

import psutil

from benchmarks.launchers.lasting import Lasting
from benchmarks.launchers.local import free_port


def wait_for(condition, timeout_s=30):
    give_up_at = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"still waiting after {timeout_s} s"
        time.sleep(0.05)
    return value


def living(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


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
        Lasting(folder).end()


class Tailtuner:
    def __init__(self, home, program=None, database_url=""):
        self.home = Path(home)
        self.program = program or Path(sys.executable).with_name("tailtuner")
        self.env = {"TAILTUNER_HOME": str(home), "DATABASE_URL": database_url, "REDIS_URL": ""}
        self._started = []

    def start(self, line, *arguments, prefix=()):
        process = subprocess.Popen(
            [*prefix, self.program, *shlex.split(line), *map(str, arguments)],
            env=os.environ | self.env,
            cwd=self.home.parent,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._started.append(process)
        return process

    def run(self, line, *arguments, prefix=(), timeout_s=200):
        process = self.start(line, *arguments, prefix=prefix)
        stdout, stderr = process.communicate(timeout=timeout_s)
        assert "Traceback" not in stderr or "end of its log" in stderr
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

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

    def end_all(self):
        for process in self._started:
            if process.poll() is None:
                process.send_signal(signal.SIGINT)
                try:
                    process.communicate(timeout=30)
                except subprocess.TimeoutExpired:
                    process.kill()
        end_lasting_servers(self.home)


def login_link_in(printed):
    return re.search(r"http\S+/login/\S+", printed)[0]
