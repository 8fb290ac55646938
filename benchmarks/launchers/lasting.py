"""A server process that outlives us. Any later process finds it again through its folder."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.errors import ServerFailed, Stopped
from benchmarks.launchers.keeper import LOCK, LOG, STATE, STATUS
from benchmarks.launchers.supervised import group_lives
from benchmarks.leash import current_leash
from benchmarks.processes import python_module

_GRACE_S = 7.0
_END_TIMEOUT_S = 20.0


class Lasting:
    def __init__(self, folder: Path) -> None:
        self._folder, self.log_path = folder, folder / LOG

    @property
    def fingerprint(self) -> str | None:
        """What the living server was started as."""
        return self._state().get("fingerprint") if self._lives() and not (self._folder / STATUS).exists() else None

    @property
    def exit_status(self) -> int | None:
        """Negative for a signal; None while it runs."""
        with contextlib.suppress(FileNotFoundError):
            return int((self._folder / STATUS).read_text())
        return None if self._lives() else -signal.SIGKILL

    def start(self, argv: Sequence[str], *, env: Mapping[str, str], fingerprint: str) -> None:
        _require_lease()
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        keeper = subprocess.run(
            [*python_module("benchmarks.launchers.keeper"), str(self._folder), fingerprint, *argv],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=env,
            start_new_session=True,
        )
        if keeper.returncode:
            raise ServerFailed(f"The server could not be started. {keeper.stderr.decode(errors='replace')[-500:]}")

    def end(self) -> None:
        """Returns once the whole group is gone, so that its port and GPU memory are free."""
        group, began_at = 0, time.monotonic()
        while self._lives() or (group and group_lives(group)):
            _require_lease()
            if (waited_s := time.monotonic() - began_at) > _END_TIMEOUT_S:
                raise ServerFailed(f"The server would not end. Look at its process group ({group}) on that machine.")
            if not group and (group := self._state().get("group", 0)):
                _signal(group, signal.SIGTERM)
            elif group and waited_s > _GRACE_S:
                _signal(group, signal.SIGKILL)
            time.sleep(0.05)

    def _state(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError):
            return dict(json.loads((self._folder / STATE).read_text()))
        return {}

    def _lives(self) -> bool:
        try:
            with (self._folder / LOCK).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False


def _require_lease() -> None:
    if current_leash().has_run_out:  # The server may be a successor's by now.
        raise Stopped


def _signal(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)
