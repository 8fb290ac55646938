"""Runs a command, and ends its process group when it exits, the pipe from the parent closes, or its leash runs out.

The parent starts this as the leader of a new group. Its standard output carries the command's exit status, and its
standard error the command's log. vLLM's EngineCore outlives its API process, so the last step is always SIGKILL.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time

from benchmarks.leash import read_deadline

_GRACE_S = 5.0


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
