"""The turns that were skipped. Those with a result are the trend, and stay."""

from console.core.retention import Rule
from console.schedules.models import Stage, Turn

_SKIPPED = Turn.objects.filter(stage=Stage.SKIPPED)
RULES = [Rule("skips", "skipped turns", default_days=90, due=lambda before: [_SKIPPED.filter(due_at__lt=before)])]
