"""The database holds the events; the channel layer only rings to say that there are more."""

from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import Max

from console.jobs.models import Event


def add_event(stream: str, kind: str, data: dict[str, Any]) -> None:
    """Call it in a transaction that has updated the job's row, which makes writers take turns."""
    Event.objects.create(stream=stream, sequence=last_sequence(stream) + 1, kind=kind, data=data)
    if settings.CHANNEL_LAYERS:
        from console.jobs.bell import ring  # Channels would slow the start of a command that has no use for it.

        transaction.on_commit(lambda: ring(stream))


def last_sequence(stream: str) -> int:
    return Event.objects.filter(stream=stream).aggregate(last=Max("sequence"))["last"] or 0


def charted_s(stream: str) -> float:
    """Where the chart of a job that is resumed goes on from."""
    last = Event.objects.filter(stream=stream, kind__in=("tick", "trial")).order_by("sequence").last()
    return float(last.data["time_s"]) if last else 0.0


def events_after(stream: str, sequence: int, *, limit: int | None = None) -> list[dict[str, Any]]:
    events = Event.objects.filter(stream=stream, sequence__gt=sequence).order_by("sequence")
    return [dict(event) for event in events.values("sequence", "kind", "data")[:limit]]
