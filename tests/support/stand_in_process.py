"""What stands in for a container: a plain process with a log."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path


def run_as_container(argv, env, log):
    path = f"{Path(sys.executable).parent}:{os.defpath}"
    with log.open("wb") as output:
        return subprocess.Popen(
            argv,
            env={"PATH": path, "PYTHONUNBUFFERED": "1"} | env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def kill(process):
    if process and process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
