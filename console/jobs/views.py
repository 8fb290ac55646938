from typing import Any

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from console.jobs import services
from console.jobs.models import Job, State
from console.jobs.workers import live_workers


@require_POST
def stop(request: HttpRequest, stream: str) -> HttpResponse:
    job = services.find_job(stream)
    if job is None:
        raise Http404
    services.request_stop(job, pause="pause" in request.POST)
    return redirect(job)


def job_context(job: Job) -> dict[str, Any]:
    is_waiting = job.state == State.QUEUED
    return {
        "job": job,
        "waiting_for": services.lease_holder(job) if is_waiting else None,
        "has_no_worker": is_waiting and not job.inline and not live_workers(job.queue),
    }
