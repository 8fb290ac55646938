"""Keeps a server that outlives whoever started it. `lasting.py` is its other half.

Usage: keeper FOLDER FINGERPRINT PROGRAM ARGUMENT...

It returns once the server has been started, detached and in a group of its own. The group holds the folder's lock for
as long as it lives, so a process number that was handed out again is never mistaken for it. The agent takes this
to other machines, so it uses only the standard library of Python 3.9.
"""

import contextlib
import enum
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

STATE_FORMAT = 1
LOCK, STATE, STATUS, LOG = "lock", "state.json", "status", "server.log"

_GRACE_S = 5.0
_CLEANUP_TIMEOUT_S = 60.0
_LOCK_PATIENCE_S = 2.0  # Whoever asks if it lives holds the lock for an instant.
_MOST_LOG_BYTES = 64 * 2**20
_KEPT_LOG_BYTES = 2**20


class Fate(enum.Enum):
    GO_ON = enum.auto()
    END = enum.auto()
    KILL = enum.auto()  # With no grace: another worker may soon want the GPU.


def keep(
    folder: Path,
    fingerprint: str,
    argv: Sequence[str],
    *,
    cleanup: Sequence[str] = (),
    fate: Callable[[], Fate] = lambda: Fate.GO_ON,
) -> None:
    """`cleanup` is a command that removes what the server has outside its group."""
    lock = _take_lock(folder)
    started, tell_started = os.pipe()
    if os.fork():
        os.close(tell_started)
        os.read(started, 1)
        lock.close()
        return
    os.setsid()
    told_to_end: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: told_to_end.append(number))
    (folder / STATUS).unlink(missing_ok=True)
    _write(folder / STATE, json.dumps({"format": STATE_FORMAT, "group": os.getpid(), "fingerprint": fingerprint}))
    if (folder / LOG).exists():
        (folder / LOG).replace(folder / f"previous-{LOG}")
    log = (folder / LOG).open("a+b", buffering=0)
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    try:
        child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, pass_fds=[lock.fileno()])
        os.close(tell_started)
        verdict = Fate.GO_ON
        while child.poll() is None and not told_to_end and (verdict := fate()) is Fate.GO_ON:
            time.sleep(0.1)
            with contextlib.suppress(OSError):  # A full disk must not end the server.
                _trim(log)
        if child.returncode is not None:
            _write(folder / STATUS, str(child.returncode))
        if verdict is not Fate.KILL:
            os.killpg(0, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_GRACE_S)
        if cleanup:
            child.kill()
            subprocess.run(cleanup, stdin=subprocess.DEVNULL, capture_output=True, timeout=_CLEANUP_TIMEOUT_S)
    except OSError as error:
        print(f"{argv[0]}: {error.strerror}", flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)


def _take_lock(folder: Path) -> IO[str]:
    lock, give_up_at = (folder / LOCK).open("a"), time.monotonic() + _LOCK_PATIENCE_S
    while time.monotonic() < give_up_at:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (folder / STATE).unlink(missing_ok=True)
            return lock
        time.sleep(0.02)
    sys.exit("Another server of this target is still running.")


def _write(path: Path, text: str) -> None:
    (draft := path.with_suffix(".new")).write_text(text)
    draft.replace(path)


def _trim(log: IO[bytes]) -> None:
    if (size := os.fstat(log.fileno()).st_size) > _MOST_LOG_BYTES:
        end = os.pread(log.fileno(), _KEPT_LOG_BYTES, size - _KEPT_LOG_BYTES)
        log.truncate(0)
        log.write(end)


if __name__ == "__main__":
    keep(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
