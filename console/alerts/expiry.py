"""Alerts that resolved long ago, with their deliveries, and silences that ended then."""

from datetime import datetime

from console.alerts.models import Alert, Silence
from console.core.retention import Rows, Rule


def _over(before: datetime) -> list[Rows]:
    return [Alert.objects.filter(resolved_at__lt=before), Silence.objects.filter(ends_at__lt=before)]


RULES = [Rule(name="alerts", unit="alerts and silences", default_days=365, due=_over)]
