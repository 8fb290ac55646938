"""A job's events. The database holds them, and the channel layer only says that there are more.

Nothing waits for the channel layer, and nothing fails with it.
"""

import asyncio
import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from channels.layers import get_channel_layer
from django.conf import settings
from django.db import transaction
from django.db.models import Max

from console.jobs.models import Event

logger = logging.getLogger(__name__)
_TIMEOUT_S = 2.0
_RETRY_S = 1.0
_REJOIN_S = 30.0  # Redis forgets its groups when it restarts, and its client may reconnect without a word.


def add_event(stream: str, kind: str, data: dict[str, Any]) -> None:
    """Call it in a transaction that has updated the job's row, which makes writers take turns."""
    Event.objects.create(stream=stream, sequence=last_sequence(stream) + 1, kind=kind, data=data)
    if settings.CHANNEL_LAYERS:
        transaction.on_commit(lambda: _notices_of(os.getpid()).put(stream))


def last_sequence(stream: str) -> int:
    return Event.objects.filter(stream=stream).aggregate(last=Max("sequence"))["last"] or 0


def charted_s(stream: str) -> float:
    """Where the chart of a job that is resumed goes on from."""
    last = Event.objects.filter(stream=stream, kind__in=("tick", "trial")).order_by("sequence").last()
    return float(last.data["time_s"]) if last else 0.0


def events_after(stream: str, sequence: int, *, limit: int | None = None) -> list[dict[str, Any]]:
    events = Event.objects.filter(stream=stream, sequence__gt=sequence).order_by("sequence")
    return [dict(event) for event in events.values("sequence", "kind", "data")[:limit]]


async def listen(stream: str, on_notice: Callable[[], None]) -> None:
    """Calls back whenever the stream may have new events, until it is cancelled."""
    if not (layer := get_channel_layer()):
        return
    channel = await layer.new_channel()
    try:
        while True:
            try:
                async with asyncio.timeout(_REJOIN_S):
                    await layer.group_add(stream, channel)
                    while await layer.receive(channel):
                        on_notice()
            except Exception:  # The notifier logs the outage.
                await asyncio.sleep(_RETRY_S)
    finally:
        with contextlib.suppress(Exception):
            await asyncio.wait_for(layer.group_discard(stream, channel), _TIMEOUT_S)


@functools.cache
def _notices_of(process_id: int) -> SimpleQueue[str]:
    """A thread sends them, so that a Redis that hangs cannot hold up a measurement. A fork does not inherit it."""
    streams = SimpleQueue[str]()
    threading.Thread(target=_notify, args=(streams,), name="notifier", daemon=True).start()
    return streams


def _notify(streams: SimpleQueue[str]) -> None:
    loop, is_failing = asyncio.new_event_loop(), False  # One loop, so one connection.
    while True:
        try:
            for stream in {streams.get(), *(streams.get() for _ in range(streams.qsize()))}:
                sending = get_channel_layer().group_send(stream, {"type": "events.added"})
                loop.run_until_complete(asyncio.wait_for(sending, _TIMEOUT_S))
            is_failing = False
        except Exception as error:
            if not is_failing:
                logger.warning("The channel layer is down, so live pages go by their timer: %r", error)
            is_failing = True
