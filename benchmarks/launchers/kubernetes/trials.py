"""What we write on a Deployment, so that anyone can tell our changes from its owners', and undo a trial."""

import contextlib
import json
import select
import subprocess
import sys
import time
from collections.abc import Callable

import msgspec

from benchmarks.deadlines import current_deadline, read_deadline
from benchmarks.errors import CannotMeasure, TailtunerError
from benchmarks.launchers.kubernetes.cluster import Cluster, ClusterAway, Object, Outdated, annotations_of
from benchmarks.launchers.kubernetes.container import as_patch, changed, chosen_container, fingerprint
from benchmarks.launchers.settings import Kubernetes
from benchmarks.processes import environment_without_secrets, python_module

TRIAL, APPLIED = "tailtuner/trial", "tailtuner/applied"

_TRIAL_FORMAT = 1
_RETRY_S = 0.5
_RESTORER_PATIENCE_S = 3600.0  # For a cluster that cannot be reached.


def trial_on(deployment: Object, container: Object) -> Object | None:
    """None also when someone has changed the container since: then theirs is the last word."""
    if not (text := annotations_of(deployment).get(TRIAL)):
        return None
    try:
        if (trial := json.loads(text))["format"] == _TRIAL_FORMAT:
            return dict(trial) if trial["result"] == fingerprint(container) else None
    except (ValueError, KeyError, TypeError):
        pass
    raise CannotMeasure(f"The annotation {TRIAL} cannot be read. Check the Deployment's arguments, and remove it.")


def without_trial(deployment: Object, container: Object) -> Object:
    trial = trial_on(deployment, container)
    return changed(container, trial["undo"]) if trial else container


def edit(cluster: Cluster, plan: Callable[[Object], Object | None], *, patience_s: float) -> Object:
    """Sends the patch that `plan` makes of the Deployment as it is, and returns the Deployment after it."""
    give_up_at = time.monotonic() + patience_s
    before: Object = {}
    patched: Object = {}
    while True:
        try:
            deployment = cluster.deployment()
            if not patched:
                if not (patch := plan(deployment)):
                    return deployment
                before = deployment
                patched = deployment = cluster.patch(before, patch)
            cluster.hand_back(before, patched, deployment)
            return patched
        except (Outdated, ClusterAway) as error:
            if time.monotonic() > give_up_at:
                changing = CannotMeasure("The Deployment keeps changing. Try again later.")
                raise error if isinstance(error, ClusterAway) else changing from None
            time.sleep(_RETRY_S if isinstance(error, ClusterAway) else 0.05)


def end_trial(cluster: Cluster, holder: str, *, patience_s: float) -> None:
    """A successor's trial is left alone."""

    def plan(deployment: Object) -> Object | None:
        trial = trial_on(deployment, chosen_container(deployment, cluster.settings.container))
        if TRIAL not in annotations_of(deployment) or (trial and trial["holder"] != holder):
            return None
        return {"metadata": {"annotations": {TRIAL: None}}} | (as_patch(trial["undo"]) if trial else {})

    edit(cluster, plan, patience_s=patience_s)


class Restorer:
    """A detached process that undoes a trial if we die or freeze. A Deployment's pods would not end with us."""

    def __init__(self, cluster: Cluster, holder: str) -> None:
        self._holder, deadline = holder, current_deadline()
        self._process = subprocess.Popen(
            [*python_module(__name__), str(deadline.until)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment_without_secrets(),
            start_new_session=True,
        )
        assert self._process.stdin
        self._process.stdin.write(msgspec.json.encode((cluster.settings, cluster.kubeconfig, holder)) + b"\n")
        self._process.stdin.flush()
        deadline.send_to(self._process.stdin)

    def annotation(self, *, undo: Object, result: Object) -> str:
        return json.dumps(
            {"format": _TRIAL_FORMAT, "holder": self._holder, "undo": undo, "result": fingerprint(result)}
        )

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
        end_trial(Cluster(settings, kubeconfig), holder, patience_s=_RESTORER_PATIENCE_S)


if __name__ == "__main__":
    main()
