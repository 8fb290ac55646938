"""A child process that cannot outlive us, however we end."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import IO

from benchmarks.launchers.kept import group_lives
from benchmarks.leash import current_leash
from benchmarks.processes import python_module

_END_TIMEOUT_S = 10.0


class Supervised:
    def __init__(self, argv: Sequence[str], *, env: Mapping[str, str], log: IO[bytes] | None = None) -> None:
        self._status: int | None = None
        self._ended = False
        leash = current_leash()
        self._supervisor = subprocess.Popen(
            [*python_module("benchmarks.launchers.supervisor"), str(leash.until), *argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=env,
            start_new_session=True,
        )
        self.group = self._supervisor.pid
        assert self._supervisor.stdin
        leash.hold(self._supervisor.stdin)

    @property
    def exit_status(self) -> int | None:
        """The command's own status, negative for a signal; None while it runs."""
        if self._status is None and self._supervisor.poll() is not None:
            assert self._supervisor.stdout
            self._status = int(self._supervisor.stdout.read() or self._supervisor.returncode)
        return self._status

    def ask_to_end(self) -> None:
        assert self._supervisor.stdin
        with contextlib.suppress(OSError):
            self._supervisor.stdin.close()

    def end(self) -> None:
        """Returns once the whole group is gone, so that its port and GPU memory are free."""
        if self._ended:
            return
        self._ended = True
        self.ask_to_end()
        give_up_at = time.monotonic() + _END_TIMEOUT_S
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(_END_TIMEOUT_S)
        while group_lives(self.group):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.group, signal.SIGKILL)
            if time.monotonic() > give_up_at:
                break
            time.sleep(0.05)
        self._supervisor.wait()
        self._status = self.exit_status
        assert self._supervisor.stdout
        self._supervisor.stdout.close()
