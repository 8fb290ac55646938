"""The coarsest totals of real traffic. Finer ones are thinned as they are written."""

from datetime import datetime

from console.core.retention import Rows, Rule
from console.monitoring.models import Monitor, Total


def _old_totals(before: datetime) -> list[Rows]:
    # Naming the monitors lets the database use its index.
    return [Total.objects.filter(monitor__in=Monitor.objects.values("pk"), at_s__lt=before.timestamp())]


RULES = [Rule(name="traffic", unit="totals", default_days=31, due=_old_totals)]
