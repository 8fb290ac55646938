"""What runs, studies, simulations, rollouts and connection tests have in common."""

from typing import Annotated, Any, Literal

from django.http import HttpRequest
from ninja import FilterLookup, FilterSchema, Path, Query
from pydantic import Field

from benchmarks.errors import BadInput
from console.api.limits import MOST_EVENTS
from console.api.routing import Subject
from console.api.schemas import JobState, Json, Moment, Number, Out, Page, Paging
from console.jobs import services
from console.jobs.events import events_after
from console.jobs.models import Job
from console.jobs.views import job_context, job_or_404
from console.jobs.workers import live_workers

router = Subject("Jobs")

Stream = Annotated[str, Path(pattern=r"^[a-z]{1,20}-[0-9]{1,15}$", description="Such as run-12 or study-3.")]


class JobOut(Out):
    job: str = Field(description="Its name under /jobs/.")
    state: JobState
    error: str | None
    target: str
    page: str = Field(description="Its path in the console.")
    created_by: str
    created_at: str
    started_at: str | None
    ended_at: str | None


class Event(Out):
    sequence: int
    kind: str
    data: Json


class News(Out):
    events: list[Event]
    more: bool = Field(description="Ask again at once.")
    ended: bool = Field(description="The job is over, and these are its last events.")
    waiting_for: str | None = Field(description="The job that has its target.")
    lacks_worker: bool


class JobFilter(FilterSchema):
    state: JobState | None = None
    target: Annotated[str | None, FilterLookup("__name")] = Field(None, description="A stored target's name.")
    created_by: str | None = None
    since: Annotated[Moment | None, FilterLookup("created_at__gte")] = None
    until: Annotated[Moment | None, FilterLookup("created_at__lt")] = None


def job_json(job: Job) -> Json:
    times = {name: getattr(job, name) for name in ("created_at", "started_at", "ended_at")}
    return {
        "job": job.stream,
        "state": job.state,
        "error": job.error or None,
        "target": job.spec.label,
        "page": job.get_absolute_url(),
        "created_by": job.created_by,
    } | {name: moment and moment.isoformat() for name, moment in times.items()}


@router.get("/jobs/{job}", response=JobOut)
def get_job(request: HttpRequest, job: Stream) -> Json:
    """Read any job's state.
    A connection test also has `server`, `meter` and `findings`.
    """
    found = job_or_404(job)
    names = ("server", "meter", "findings") if found.kind == "check" else ()
    return job_json(found) | {name: getattr(found, name) for name in names}


@router.get("/jobs/{job}/events", response=News)
def list_events(request: HttpRequest, job: Stream, after: Number = 0) -> Json:
    """Follow a job.
    Give the last sequence number that you saw, and you lose no event, even across a restart.
    """
    found = job_or_404(job)  # Read first: if it had ended by then, no event can come after these.
    events, context = events_after(found.stream, after, limit=MOST_EVENTS), job_context(found)
    return {
        "events": events,
        "more": len(events) == MOST_EVENTS,
        "ended": not found.is_active and len(events) < MOST_EVENTS,
        "waiting_for": context["waiting_for"] and str(context["waiting_for"]),
        "lacks_worker": context["has_no_worker"],
    }


@router.post("/jobs/{job}/{action}", response={202: JobOut})
def stop_job(request: HttpRequest, job: Stream, action: Literal["stop", "pause"]) -> Any:
    """Stop a job, or pause a study.
    It keeps what it has measured, and a rollout rolls back.
    """
    found = job_or_404(job)
    if action == "pause" and not found.can_pause:
        raise BadInput(f"{found} cannot pause. Stop it instead.", field="action")
    services.request_stop(found, pause=action == "pause")
    return job_json(job_or_404(job))


@router.get("/workers", response=Page[Out])
def list_workers(request: HttpRequest, paging: Query[Paging]) -> Json:
    """List the workers that are alive."""
    names = ("name", "host", "queues", "free_slots")
    return paging.page(list(live_workers()), lambda worker: {name: getattr(worker, name) for name in names})
