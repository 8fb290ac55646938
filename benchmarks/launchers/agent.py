"""Starts, watches and ends servers on the machine where they run. `agent_client.py` is its other half.

Its source is sent with each request, so nothing is installed there; it needs Python 3.9, and only the standard library.
The request is a line of JSON on standard input, which keeps secrets out of every argument list. So is each answer.
"""

import contextlib
import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.launchers.daemon import Action, Daemon, group_lives, start_daemon

_MOST_LOG_BYTES = 64 * 1024
_MOST_FILE_BYTES = 2**20
_LOOK_S = 0.1
_LAST_WAIT_S = 30.0
_STATE = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")

_born_at = time.monotonic()


def main() -> None:
    request = json.loads(sys.stdin.readline())
    _say(hello=socket.gethostname())
    try:
        _say(answer=_ACTIONS[request.pop("do")](**request))
    except (OSError, subprocess.SubprocessError) as error:
        _say(problem=str(error))


def find(program: str, path: "str | None") -> "str | None":
    return shutil.which(expanded(program), path=path and expanded(path))


def run(argv: list[str], env: dict[str, str], timeout_s: float) -> dict[str, Any]:
    try:
        done = subprocess.run(
            list(map(expanded, argv)),
            env=os.environ | {name: expanded(value) for name, value in env.items()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout_s,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return {"status": 1, "output": str(error)}
    return {"status": done.returncode, "output": done.stdout.decode(errors="replace")}


def read(path: str) -> "str | None":
    """None unless it is a plain file that can be read."""
    with contextlib.suppress(OSError, ValueError):
        if (file := Path(expanded(path))).is_file() and file.stat().st_size <= _MOST_FILE_BYTES:
            return file.read_text(encoding="utf-8")
    return None


def fingerprint(slot: str) -> "str | None":
    return _daemon(slot).fingerprint


def clear(slots: dict[str, list[str]]) -> None:
    """Each slot comes with the command that removes what its processes may have left."""
    for slot, cleanup in slots.items():
        _daemon(slot).end_group()
        if cleanup and (done := run(cleanup, {}, 60))["status"]:
            raise OSError(done["output"].strip()[-500:])


def prepare(program: str, path: "str | None", slots: dict[str, list[str]], host: str, port: int) -> dict[str, Any]:
    """Nothing is ended for the sake of a program that is not there."""
    if not find(program, path):
        return {"missing": True}
    clear(slots)
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return {"port": probe.getsockname()[1]}
    except OSError as error:
        return {"taken": (error.strerror or str(error)).partition(" (")[0]}


def launch(slot: str, argv: list[str], env: dict[str, str], cleanup: list[str], persistent_as: str) -> "int | None":
    daemon = _daemon(slot)
    daemon.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.environ.update({name: expanded(value) for name, value in env.items()})
    argv = list(map(expanded, argv))
    if persistent_as:
        start_daemon(daemon.folder, persistent_as, argv, cleanup=cleanup)
        return follow(slot)
    heartbeats = _Heartbeats()
    if heartbeats.read(patience_s=_LAST_WAIT_S) is not Action.CONTINUE:
        raise OSError("The job's lease ran out before the server could start.")
    start_daemon(daemon.folder, "trial", argv, cleanup=cleanup, next_action=heartbeats.read)
    return follow(slot, owns_input=False)


def follow(slot: str, owns_input: bool = True) -> "int | None":
    """Sends the log as it grows. Answers with the exit status, once all of the server is gone."""
    daemon = _daemon(slot)
    group, sent = daemon.group, 0
    with daemon.log_path.open("rb") as log:
        while True:
            status, size = daemon.exit_status if daemon.group == group else -9, os.fstat(log.fileno()).st_size
            if size != sent:
                start = max(sent if sent < size else 0, size - _MOST_LOG_BYTES)
                _say(log=os.pread(log.fileno(), size - start, start).decode("latin-1"))
                sent = size
            if status is not None:
                break
            if select.select([0] if owns_input else [], [], [], _LOOK_S)[0] and not os.read(0, 4096):
                return None
    _say(exit=status)
    give_up_at = time.monotonic() + _LAST_WAIT_S
    while group and group_lives(group) and time.monotonic() < give_up_at:
        time.sleep(0.05)
    return status


class _Heartbeats:
    """Deadlines count from our start, and not from their arrival, so one that was held up on its way adds no time."""

    def __init__(self) -> None:
        self._until_s, self._unread = 0.0, b""

    def read(self, patience_s: float = 0.0) -> Action:
        while select.select([0], [], [], patience_s)[0]:
            if not (data := os.read(0, 4096)):
                return Action.TERMINATE
            *lines, self._unread = (self._unread + data).split(b"\n")
            if lines:
                self._until_s, patience_s = float(lines[-1]), 0.0
        return Action.CONTINUE if time.monotonic() - _born_at < self._until_s else Action.KILL


def expanded(word: str, home: str = "") -> str:
    """With the home folder in place of ~/, also after = or :. No shell is there to do it."""
    return re.sub(r"(?<![^=:])~(?=/)", lambda _: home or str(Path.home()), word)


def _daemon(slot: str) -> Daemon:
    return Daemon(_STATE / "tailtuner" / socket.gethostname() / slot)  # Machines may share a home folder.


def _say(**event: Any) -> None:
    with contextlib.suppress(BrokenPipeError):
        print("\n" + json.dumps(event), flush=True)  # A login script may have left half a line.
        return
    os._exit(0)


_ACTIONS: dict[str, Any] = {
    each.__name__: each for each in (find, run, read, fingerprint, clear, prepare, launch, follow)
}
