"""What tailtuner itself is doing to a server, whose metrics cannot tell that from real traffic or a real outage."""

from urllib.parse import urlsplit

from django.db.models import Max, Q

from console.jobs.models import ACTIVE_STATES, State
from console.monitoring.models import Monitor, Status
from console.rollouts.models import Rollout, Step
from console.runs.models import Run
from console.studies.models import Study


def was_loaded(status: Status, url: str, *, since_s: float) -> bool:
    """The status remembers which runs could still matter, so that finished ones are never searched."""
    memory, target_id = status.remembered, status.monitor.target_id
    if memory.newest_run is None:
        memory.newest_run = Run.objects.aggregate(newest=Max("pk"))["newest"] or 0

    def is_ours(target: int | None, at: object) -> bool:
        return target == target_id or bool(url and at and _server(str(at)) == _server(url))

    could_matter = Q(state__in=ACTIVE_STATES) | Q(pk__gt=memory.newest_run) | Q(pk__in=memory.runs)
    columns = ("pk", "target", "target_snapshot__url", "state", "started_at", "ended_at", "what_if")
    runs = list(Run.objects.filter(could_matter).order_by().values_list(*columns))
    loading = {
        pk: started_at
        for pk, target, at, state, started_at, ended_at, what_if in runs
        if is_ours(target, at)
        and not what_if
        and (state in ACTIVE_STATES or (ended_at and ended_at.timestamp() >= since_s))
    }
    memory.runs, memory.newest_run = list(loading), max([memory.newest_run, *(run[0] for run in runs)])
    studies = Study.objects.filter(state=State.RUNNING).order_by().values_list("target", "target_snapshot__url")
    return any(loading.values()) or any(is_ours(*study) for study in studies)


def restarter_of(monitor: Monitor) -> Rollout | Study | None:
    """The job that may have the server down on purpose. If it cannot bring it back, it ends, and that pages."""
    running = {"target": monitor.target_id, "state": State.RUNNING}
    first_start = [] if monitor.server_url else [Step.BEFORE]
    rollouts = Rollout.objects.filter(**running, step__in=[Step.APPLYING, Step.ROLLING_BACK, *first_start])
    studies = Study.objects.filter(**running).only("target_snapshot")
    return rollouts.only("pk").first() or next((each for each in studies if each.spec.may_restart), None)


def _server(url: str) -> str:
    return urlsplit(url).netloc.replace("localhost", "127.0.0.1")
