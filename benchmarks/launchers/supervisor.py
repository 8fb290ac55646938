"""A child process that cannot outlive us, however we end.

A supervisor runs the command as the leader of a new group, and ends that group when the command exits, the pipe from
the parent closes, or its deadline runs out. Its standard output carries the command's exit status, and its standard
error the command's log. vLLM's EngineCore outlives its API process, so the last step is always SIGKILL.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import IO

from benchmarks.deadlines import current_deadline, read_deadline
from benchmarks.launchers.daemon import group_lives
from benchmarks.processes import python_module

_END_TIMEOUT_S = 10.0
_GRACE_S = 5.0


class Supervised:
    def __init__(self, argv: Sequence[str], *, env: Mapping[str, str], log: IO[bytes] | None = None) -> None:
        self._status: int | None = None
        self._ended = False
        deadline = current_deadline()
        self._supervisor = subprocess.Popen(
            [*python_module(__name__), str(deadline.until), *argv],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=env,
            start_new_session=True,
        )
        self.group = self._supervisor.pid
        assert self._supervisor.stdin
        deadline.send_to(self._supervisor.stdin)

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
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.group, signal.SIGCONT)  # A frozen one could not end in order.
        give_up_at = time.monotonic() + _END_TIMEOUT_S
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(_END_TIMEOUT_S)
        while group_lives(self.group):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.group, signal.SIGKILL)
            if time.monotonic() > give_up_at:
                break
            time.sleep(0.05)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(_GRACE_S)
        self._status = self.exit_status
        assert self._supervisor.stdout
        self._supervisor.stdout.close()


def main() -> None:
    told_to_end: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: told_to_end.append(number))
    until: float | None = float(sys.argv[1])
    if time.monotonic() > float(sys.argv[1]):
        sys.exit("The job's lease ran out before this could start.")
    try:
        child = subprocess.Popen(sys.argv[2:], stdin=subprocess.DEVNULL, stdout=sys.stderr)
    except OSError as error:
        sys.exit(f"{sys.argv[2]}: {error.strerror}")
    try:
        while child.poll() is None and not told_to_end and until is not None:
            if select.select([sys.stdin], [], [], 0.1)[0]:
                until = read_deadline(sys.stdin.fileno())
            elif time.monotonic() > until:
                return  # With no grace: another worker may soon want the GPU.
        if child.returncode is not None:
            print(child.returncode, flush=True)
        os.killpg(0, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_S)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
