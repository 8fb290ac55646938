"""Runs a command, and ends its whole process group when it exits or the pipe from the parent closes.

The parent starts this as the leader of a new group. Its standard output carries the command's exit status, and its
standard error the command's log. vLLM's EngineCore outlives its API process, so the last step is always SIGKILL.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys

_GRACE_S = 5.0


def main() -> None:
    told_to_end: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: told_to_end.append(number))
    try:
        child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=sys.stderr)
    except OSError as error:
        sys.exit(f"{sys.argv[1]}: {error.strerror}")
    try:
        while child.poll() is None and not told_to_end and not select.select([sys.stdin], [], [], 0.1)[0]:
            pass
        if child.returncode is not None:
            print(child.returncode, flush=True)
        os.killpg(0, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_S)
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
