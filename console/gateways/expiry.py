"""Gateways' records of real requests, and previews, which quote prompts. A run or a workload keeps its own copy."""

from datetime import datetime

from console.core.retention import Rows, Rule
from console.gateways.models import Batch, Instance, Preview
from console.jobs.models import Event


def _old_rows(before: datetime) -> list[Rows]:
    before_s, previews = before.timestamp(), Preview.objects.filter(ended_at__lt=before)
    events = Event.objects.filter(stream__in=[each.stream for each in previews.only("pk")])
    return [Batch.objects.filter(ended_s__lt=before_s), Instance.objects.filter(seen_s__lt=before_s), events, previews]


RULES = [Rule(name="gateway", unit="batches of records", default_days=7, due=_old_rows)]
