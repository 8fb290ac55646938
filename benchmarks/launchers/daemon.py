"""A server that outlives whoever started it. Any later process finds it again through its folder.

Usage: daemon FOLDER FINGERPRINT PROGRAM ARGUMENT...

That returns once the server has been started, detached and in a group of its own. The group holds the folder's lock
for as long as it lives, so a process number that was handed out again is never mistaken for it. The agent takes this
file to other machines, so it uses only the standard library of Python 3.9.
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
from typing import IO, Any

_LOCK, _STATE, _STATUS, _LOG = "lock", "state.json", "status", "server.log"
_STATE_FORMAT = 1
_GRACE_S = 5.0
_CLEANUP_TIMEOUT_S = 60.0
_LOCK_PATIENCE_S = 2.0  # Whoever asks if it lives holds the lock for an instant.
_MOST_LOG_BYTES = 64 * 2**20
_KEPT_LOG_BYTES = 2**20
_KILL_AFTER_S = 7.0
_END_TIMEOUT_S = 20.0


class Action(enum.Enum):
    CONTINUE = enum.auto()
    TERMINATE = enum.auto()
    KILL = enum.auto()  # With no grace: another worker may soon want the GPU.


class Daemon:
    def __init__(self, folder: Path) -> None:
        self.folder, self.log_path = folder, folder / _LOG

    @property
    def fingerprint(self) -> "str | None":
        """What the living server was started as."""
        return self._state().get("fingerprint") if self.lives and not (self.folder / _STATUS).exists() else None

    @property
    def exit_status(self) -> "int | None":
        """Negative for a signal; None while it runs."""
        lived = self.lives  # First, since it may write its status and end between the two looks.
        with contextlib.suppress(FileNotFoundError):
            return int((self.folder / _STATUS).read_text())
        return None if lived else -signal.SIGKILL

    @property
    def group(self) -> "int | None":
        return self._state().get("group")

    @property
    def lives(self) -> bool:
        try:
            with (self.folder / _LOCK).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def end_group(self, before_each_step: Callable[[], None] = lambda: None) -> None:
        """Returns once the whole group is gone, so that its port and GPU memory are free."""
        group, began_at = None, time.monotonic()
        while self.lives or (group and group_lives(group)):
            before_each_step()
            if (waited_s := time.monotonic() - began_at) > _END_TIMEOUT_S:
                raise TimeoutError(f"The server would not end. Look at its process group ({group}) on that machine.")
            if group is None and (group := self.group):
                _signal(group, signal.SIGTERM)
                _signal(group, signal.SIGCONT)  # A frozen server could not act on it.
            elif group and waited_s > _KILL_AFTER_S:
                _signal(group, signal.SIGKILL)
            time.sleep(0.05)

    def _state(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads((self.folder / _STATE).read_text()))
        return {}


def start_daemon(
    folder: Path,
    fingerprint: str,
    argv: Sequence[str],
    *,
    cleanup: Sequence[str] = (),
    next_action: Callable[[], Action] = lambda: Action.CONTINUE,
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
    (folder / _STATUS).unlink(missing_ok=True)
    _write(folder / _STATE, json.dumps({"format": _STATE_FORMAT, "group": os.getpid(), "fingerprint": fingerprint}))
    if (folder / _LOG).exists():
        (folder / _LOG).replace(folder / f"previous-{_LOG}")
    log = (folder / _LOG).open("a+b", buffering=0)
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    try:
        child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, pass_fds=[lock.fileno()])
        os.close(tell_started)
        action = Action.CONTINUE
        while child.poll() is None and not told_to_end and (action := next_action()) is Action.CONTINUE:
            time.sleep(0.1)
            with contextlib.suppress(OSError):  # A full disk must not end the server.
                _trim(log)
        if child.returncode is not None:
            _write(folder / _STATUS, str(child.returncode))
        if action is not Action.KILL:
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


def group_lives(group: int) -> bool:
    """Zombies do not count: they hold nothing, and in a container nobody may reap them."""
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    if not Path("/proc/self/stat").exists():
        return True
    for pid in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with contextlib.suppress(OSError):
            if os.getpgid(int(pid)) == group and b") Z " not in Path(f"/proc/{pid}/stat").read_bytes():
                return True
    return False


def _take_lock(folder: Path) -> IO[str]:
    lock, give_up_at = (folder / _LOCK).open("a"), time.monotonic() + _LOCK_PATIENCE_S
    while time.monotonic() < give_up_at:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (folder / _STATE).unlink(missing_ok=True)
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


def _signal(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)


if __name__ == "__main__":
    start_daemon(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
