"""A command's job: whose it is, and running it in this process with its events on standard error."""

from typing import Any

from benchmarks.errors import BadInput, CannotMeasure
from console.accounts.roles import current_actor
from console.cli.display import displaying, on_interrupt
from console.cli.terminal import terminal
from console.jobs.claims import process_is_ending
from console.jobs.models import Job, State
from console.jobs.services import execute_inline
from console.runs.models import Run


def job_owner() -> dict[str, Any]:
    return {"created_by": current_actor().name, "inline": terminal().is_local}


def follow(job: Job) -> None:
    """Returns once the job has completed or was stopped; raises its error if it failed."""
    with on_interrupt(process_is_ending.set), displaying(title_of(job), length_s(job)) as display:
        execute_inline(job, display.show)
    raise_failure(job)


def title_of(job: Job) -> str:
    return f"{job} on {job.spec.label}"


def length_s(job: Job) -> float | None:
    return job.load.duration_s and job.load.last_due_s if isinstance(job, Run) else None


def raise_failure(job: Job) -> None:
    if job.state in (State.FAILED, State.ERRORED):
        raise BadInput(job.error) if job.error_is_bad_input else CannotMeasure(job.error)
