"""The database holds the events; the channel layer only rings to say that there are more."""

import logging
from typing import Any

from asgiref.sync import async_to_sync
from django.conf import settings
from django.db import transaction
from django.db.models import Max

from console.jobs.models import Event

logger = logging.getLogger(__name__)


def add_event(stream: str, kind: str, data: dict[str, Any]) -> None:
    """Call it in a transaction that has updated the job's row, which makes writers take turns."""
    last = Event.objects.filter(stream=stream).aggregate(last=Max("sequence"))["last"] or 0
    Event.objects.create(stream=stream, sequence=last + 1, kind=kind, data=data)
    if settings.CHANNEL_LAYERS:
        transaction.on_commit(lambda: _ring(stream))


def events_after(stream: str, sequence: int, *, limit: int | None = None) -> list[dict[str, Any]]:
    events = Event.objects.filter(stream=stream, sequence__gt=sequence).order_by("sequence")
    return [dict(event) for event in events.values("sequence", "kind", "data")[:limit]]


def _ring(stream: str) -> None:
    from channels.layers import get_channel_layer

    try:
        async_to_sync(get_channel_layer().group_send)(stream, {"type": "ring"})
    except Exception as error:  # The consumer's timer finds the event anyway.
        logger.warning("Could not ring %s: %s", stream, error)
