from typing import Any

import msgspec
from django.db.models import Q
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from console.core.pages import BY_AGE, Ordering
from console.core.search import Shown
from console.jobs import services
from console.jobs.models import ACTIVE_STATES, Job, State
from console.jobs.target_spec import TargetSpec
from console.jobs.workers import live_workers

_TARGET = Shown(lambda spec: msgspec.convert(spec, TargetSpec).label, "target_snapshot")
JOB_SEARCH = (
    Shown(lambda spec: (msgspec.convert(spec, TargetSpec).label, spec.get("url")), "target_snapshot"),
    Shown(lambda is_simulated: is_simulated and "simulated", "simulated"),
    *("state", "created_at", "created_by"),
)
JOB_SORTS: dict[str, Ordering] = {**BY_AGE, "target": _TARGET}
JOB_STATES = {
    "active": Q(state__in=ACTIVE_STATES),
    "completed": Q(state=State.COMPLETED),
    "stopped or paused": Q(state__in=(State.STOPPED, State.PAUSED)),
    "failed": Q(state__in=(State.FAILED, State.ERRORED)),
}


@require_POST
def stop(request: HttpRequest, stream: str) -> HttpResponse:
    services.request_stop(job := job_or_404(stream), pause="pause" in request.POST)
    return redirect(job)


def job_or_404(stream: str) -> Job:
    if not (job := services.find_job(stream)):
        raise Http404
    return job


def job_context(job: Job) -> dict[str, Any]:
    is_waiting = job.state == State.QUEUED
    has_no_worker = is_waiting and not job.inline and not live_workers(job.queue)
    holder = services.lease_holder(job) if is_waiting else None
    return {"job": job, "waiting_for": holder, "has_no_worker": has_no_worker}
