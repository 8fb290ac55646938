"""A job that another carries out under its own claim, as a study does its trials and a rollout its looks."""

import time
from collections.abc import Callable
from typing import Any

from django.utils import timezone

from console.jobs.claims import DATABASE_TROUBLE, Claim, ClaimLost
from console.jobs.events import charted_s
from console.jobs.models import Job, State
from console.jobs.services import ending_for


def begun_now() -> dict[str, Any]:
    """The fields of a part, which is never queued."""
    return {"state": State.RUNNING, "inline": True, "started_at": timezone.now()}


def failure_of(work: Callable[[], object]) -> Exception | None:
    """With the claim or the database gone, nothing can be written, so those are raised."""
    try:
        work()
    except (ClaimLost, *DATABASE_TROUBLE):
        raise
    except Exception as error:
        return error
    return None


def end_part(part: Job, claim: Claim, failure: Exception | None, **values: Any) -> None:
    ending = ending_for(failure) if failure else {"state": State.COMPLETED}
    claim.save(part, **ending, **values, ended_at=timezone.now())


class ChartClock:
    """Places each part on its job's one chart. That of a job which is resumed goes on from where it was."""

    def __init__(self, job: Job) -> None:
        self._origin = time.monotonic() - charted_s(job.stream)

    def now(self) -> dict[str, float]:
        return {"time_s": round(time.monotonic() - self._origin, 2)}
