"""Gateways' records of real requests. A run or a workload that was made from them keeps its own copy."""

from datetime import datetime

from console.core.retention import Rows, Rule
from console.gateways.models import Batch, Instance


def _old_rows(before: datetime) -> list[Rows]:
    before_s = before.timestamp()
    return [Batch.objects.filter(ended_s__lt=before_s), Instance.objects.filter(seen_s__lt=before_s)]


RULES = [Rule(name="gateway", unit="batches of records", default_days=7, due=_old_rows)]
