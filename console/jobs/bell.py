"""Hints that a stream has new events. Nothing waits for the channel layer, and nothing fails with it."""

import asyncio
import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable

from channels.layers import get_channel_layer

logger = logging.getLogger(__name__)

_TIMEOUT_S = 2.0
_RETRY_S = 1.0
_REJOIN_S = 30.0  # Redis forgets its groups when it restarts, and its client may reconnect without a word.


def ring(stream: str) -> None:
    _ringer_of(os.getpid()).ring(stream)


async def listen(stream: str, on_ring: Callable[[], None]) -> None:
    """Until it is cancelled."""
    if not (layer := get_channel_layer()):
        return
    channel = await layer.new_channel()
    try:
        while True:
            try:
                async with asyncio.timeout(_REJOIN_S):
                    await layer.group_add(stream, channel)
                    while await layer.receive(channel):
                        on_ring()
            except Exception:  # Whoever rings logs the outage.
                await asyncio.sleep(_RETRY_S)
    finally:
        with contextlib.suppress(Exception):
            await asyncio.wait_for(layer.group_discard(stream, channel), _TIMEOUT_S)


class _Ringer:
    """Rings from a thread of its own, so that a Redis that hangs cannot hold up a measurement."""

    def __init__(self) -> None:
        self._waiting: set[str] = set()
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="ringer", daemon=True).start()

    def ring(self, stream: str) -> None:
        with self._changed:
            self._waiting.add(stream)
            self._changed.notify()

    def _run(self) -> None:
        loop, is_failing = asyncio.new_event_loop(), False  # One loop, so one connection.
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                streams, self._waiting = self._waiting, set()
            try:
                loop.run_until_complete(_send(streams))
                is_failing = False
            except Exception as error:
                if not is_failing:
                    logger.warning("The channel layer is down, so live pages go by their timer: %r", error)
                is_failing = True


@functools.cache
def _ringer_of(process_id: int) -> _Ringer:
    """A forked process does not inherit the thread."""
    return _Ringer()


async def _send(streams: set[str]) -> None:
    for stream in streams:
        await asyncio.wait_for(get_channel_layer().group_send(stream, {"type": "ring"}), _TIMEOUT_S)
