"""What the log holds of a job."""

from console.accounts.actors import Actor
from console.audit.recording import record
from console.jobs.models import Job


def record_job(action: str, job: Job) -> None:
    if job.kind == "share":  # A part of a run, which has its own entries.
        return
    spec = job.spec
    target = {"target": spec.name, "url": spec.url, "command": spec.command and str(spec.command)}
    target |= {"launcher": str(spec.launcher)} if spec.launcher else {}
    record(action, job, after=target if action == "started" else None)


def job_actor(job: Job) -> Actor:
    return Actor(job.created_by or "tailtuner", str(job))
