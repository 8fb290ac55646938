"""The events of jobs that ended long ago."""

from collections.abc import Iterator
from datetime import datetime

from django.db.models import CharField, Exists, OuterRef, Value
from django.db.models.functions import Cast, Concat

from console.core.retention import Rows, Rule, delete_in_batches
from console.jobs.models import ACTIVE_STATES, Event
from console.jobs.services import job_models


def _jobs_with_old_events(before: datetime) -> list[Rows]:
    """A job's "end" is deleted last, so a job that still has one is not done with."""
    due = []
    for kind, model in job_models().items():
        ends = Event.objects.filter(stream=Concat(Value(f"{kind}-"), Cast(OuterRef("pk"), CharField())), kind="end")
        due.append(model._default_manager.filter(Exists(ends), ended_at__lt=before).exclude(state__in=ACTIVE_STATES))
    return due


def _expire_events(jobs: Rows) -> Iterator[int]:
    for pk in list(jobs.order_by("pk").values_list("pk", flat=True)):
        job = jobs.model(pk=pk)
        events = Event.objects.filter(stream=job.stream)
        end = events.filter(kind="end").order_by("sequence").last()
        if end and jobs.filter(pk=pk).exists():  # It may have been resumed since.
            earlier = events.filter(sequence__lt=end.sequence)
            for _ in delete_in_batches(earlier.exclude(pk__in=job.lasting_events(earlier, end.sequence).values("pk"))):
                yield 0
            end.delete()
            yield 1


RULES = [Rule(name="events", unit="jobs", default_days=30, due=_jobs_with_old_events, expire=_expire_events)]
