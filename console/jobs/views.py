from typing import Any

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from console.jobs import services
from console.jobs.models import Job, State


@require_POST
def stop(request: HttpRequest, stream: str) -> HttpResponse:
    job = services.find_job(stream)
    if job is None:
        raise Http404
    services.request_stop(job, pause="pause" in request.POST)
    return redirect(job)


def job_context(job: Job) -> dict[str, Any]:
    return {"job": job, "waiting_for": services.lease_holder(job) if job.state == State.QUEUED else None}
