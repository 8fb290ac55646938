"""django-celery-beat's scheduler, which by itself would sit idle for as long as the clock was set back."""

from typing import Any

from django.utils import timezone
from django_celery_beat.schedulers import DatabaseScheduler


class SteadyScheduler(DatabaseScheduler):
    def tick(self, *arguments: Any, **options: Any) -> float:
        for entry in (self._schedule or {}).values():
            if entry.last_run_at > (now := timezone.now()):
                entry.last_run_at = entry.model.last_run_at = now
                self._heap = None  # Its order is by the old clock.
        return super().tick(*arguments, **options)
