"""A detached process that undoes a trial if we die or freeze. A Deployment's pods would not end with us."""

import contextlib
import select
import subprocess
import sys
import time

import msgspec

from benchmarks.errors import TailtunerError
from benchmarks.launchers.kubernetes.cluster import Cluster
from benchmarks.launchers.kubernetes.marks import end_trial
from benchmarks.launchers.settings import Kubernetes
from benchmarks.leash import current_leash, read_deadline
from benchmarks.processes import environment_without_secrets, python_module

_PATIENCE_S = 3600.0  # For a cluster that cannot be reached.


class Restorer:
    def __init__(self, cluster: Cluster, holder: str) -> None:
        leash = current_leash()
        self._process = subprocess.Popen(
            [*python_module(__name__), str(leash.until)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment_without_secrets(),
            start_new_session=True,
        )
        assert self._process.stdin
        self._process.stdin.write(msgspec.json.encode((cluster.settings, cluster.kubeconfig, holder)) + b"\n")
        self._process.stdin.flush()
        leash.hold(self._process.stdin)

    def take_over(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()
        self.take_over()


def main() -> None:
    with open(0, "rb", buffering=0, closefd=False) as unbuffered:  # Deadlines follow the line.
        settings, kubeconfig, holder = msgspec.json.decode(unbuffered.readline(), type=tuple[Kubernetes, str, str])
    until: float | None = float(sys.argv[1])
    while until is not None:
        if select.select([0], [], [], 0.2)[0]:
            until = read_deadline(0)
        elif time.monotonic() > until:
            break
    with contextlib.suppress(TailtunerError):  # The annotation stays, for the next job.
        end_trial(Cluster(settings, kubeconfig), holder, patience_s=_PATIENCE_S)


if __name__ == "__main__":
    main()
