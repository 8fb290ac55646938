from typing import Any

from django.http import HttpRequest
from pydantic import Field

from console.accounts.roles import current_actor
from console.api.errors import found
from console.api.idempotency import Key, started_once
from console.api.jobs import JobFilter, JobOut, job_json
from console.api.routing import Resource, Subject
from console.api.schemas import In, Json, Number, Source, Verdict, job_body
from console.studies import services
from console.studies.models import Study
from console.studies.requests import StudyRequest, SweepRequest
from console.studies.summaries import study_json, sweep_result

router = Subject("Studies")

TuneIn: Any = job_body("TuneIn", StudyRequest)
SweepIn: Any = job_body("SweepIn", SweepRequest)


class ResumeIn(In):
    budget_s: float | None = Field(
        default=None, description="Time to add to its budget. With it, a completed study goes on too."
    )


class StudySummary(JobOut):
    study: int
    source: Source
    strategy: str
    verdict: Verdict | None


class StudyOut(StudySummary):
    """As `tailtuner tune --json` prints it. A sweep also has `points` and `knee`."""

    restarts: int
    live_changes: int
    ran_out_of_time: bool
    trials: list[Json]
    baseline: Json | None
    best: Json | None
    proved: Json | None = Field(description="The trial with the highest load at which the winner's verdict was met.")
    capacity: Json | None = Field(description="The winner's estimated capacity, with its interval.")
    quality: Json | None = Field(description="The verdict on the winner's answers, where they were compared.")


class StudyFilter(JobFilter):
    verdict: Verdict | None = None


@router.post("/studies", response={202: StudyOut})
def start_study(request: HttpRequest, body: TuneIn, key: Key = None) -> Json:
    """Start a search for the best settings."""
    by = current_actor().name
    return _whole(started_once(request, lambda: services.start_study(**body.job_values(), created_by=by)))


@router.post("/studies/sweep", response={202: StudyOut})
def start_sweep(request: HttpRequest, body: SweepIn, key: Key = None) -> Json:
    """Start to measure a series of loads."""
    by = current_actor().name
    return _whole(started_once(request, lambda: services.start_sweep(**body.job_values(), created_by=by)))


@router.post("/studies/demo", response={202: StudyOut})
def start_demo(request: HttpRequest, key: Key = None) -> Json:
    """Start the demo, a study of the simulated server."""
    return _whole(started_once(request, lambda: services.start_demo(created_by=current_actor().name)))


@router.post("/studies/{int:study}/resume", response={202: StudyOut})
def resume_study(request: HttpRequest, study: Number, body: ResumeIn = ResumeIn(), key: Key = None) -> Json:  # noqa: B008
    """Go on from a study's last finished trial."""
    found(services.study_numbered, study)
    return _whole(started_once(request, lambda: services.resume_study(study, more_s=body.budget_s)))


def _summary(study: Study) -> Json:
    own = {"study": study.pk, "source": study.source, "strategy": study.plan_snapshot["strategy"]}
    return job_json(study) | own | {"verdict": study.verdict or None}


def _whole(study: Study) -> Json:
    return job_json(study) | study_json(study) | (sweep_result(study) if study.is_sweep else {})


_studies = Resource(router, "/studies/{int:study}", StudySummary, _summary, services.study_numbered)
_studies.lists("List studies and sweeps, newest first.", Study.objects.defer("findings", "answers").all, StudyFilter)
_studies.reads("Read a study, with its trials.", StudyOut, _whole)
