"""A keeper's server, as its folder shows it. Only the standard library: this also runs on other machines."""

import contextlib
import fcntl
import json
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.launchers.keeper import LOCK, LOG, STATE, STATUS

_GRACE_S = 7.0
_END_TIMEOUT_S = 20.0


class Kept:
    def __init__(self, folder: Path) -> None:
        self.folder, self.log_path = folder, folder / LOG

    @property
    def fingerprint(self) -> "str | None":
        """What the living server was started as."""
        return self._state().get("fingerprint") if self.lives and not (self.folder / STATUS).exists() else None

    @property
    def exit_status(self) -> "int | None":
        """Negative for a signal; None while it runs."""
        lived = self.lives  # First, since it may write its status and end between the two looks.
        with contextlib.suppress(FileNotFoundError):
            return int((self.folder / STATUS).read_text())
        return None if lived else -signal.SIGKILL

    @property
    def group(self) -> "int | None":
        return self._state().get("group")

    @property
    def lives(self) -> bool:
        try:
            with (self.folder / LOCK).open() as lock:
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
            elif group and waited_s > _GRACE_S:
                _signal(group, signal.SIGKILL)
            time.sleep(0.05)

    def _state(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads((self.folder / STATE).read_text()))
        return {}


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


def _signal(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)
