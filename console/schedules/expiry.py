"""The turns that were skipped. Those with a result are the trend, and stay."""

from datetime import datetime

from console.core.retention import Rows, Rule
from console.schedules.models import Stage, Turn


def _skipped(before: datetime) -> list[Rows]:
    return [Turn.objects.filter(stage=Stage.SKIPPED, due_at__lt=before)]


RULES = [Rule(name="skips", unit="skipped turns", default_days=90, due=_skipped)]
