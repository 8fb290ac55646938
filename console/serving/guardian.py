"""Without a fleet, nobody may be left to bring a target back when the process that restarts it is killed."""

import os
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings

from benchmarks.leash import current_leash
from benchmarks.processes import python_module
from console.jobs.models import Job

_UNLESS_TOLD = 'read -r _ || { sleep "$1"; shift; exec "$@"; }'


@contextmanager
def guarded(job: Job, *, pause_s: int = 0) -> Iterator[None]:
    """If we die or lose our lease inside the block, a detached process waits `pause_s`, and restores the target."""
    if settings.HAS_SHARED_BROKER and not job.inline:
        yield
        return
    restore = [*python_module("console.cli"), "target", "restore", "--", job.spec.name]
    with settings.LOG_FILE.open("ab") as log:
        guardian = subprocess.Popen(
            ["/bin/sh", "-c", _UNLESS_TOLD, "sh", str(pause_s), *restore],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | {"TAILTUNER_HOME": str(settings.HOME)},
            start_new_session=True,
        )
    try:
        yield
    finally:
        if current_leash().has_run_out:  # As after a freeze. We may no longer put the target back ourselves.
            assert guardian.stdin
            guardian.stdin.close()
            threading.Thread(target=guardian.wait, daemon=True).start()
        else:
            guardian.communicate(b"\n")
