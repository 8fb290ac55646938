"""One reader of a stream for all its viewers in this process."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from django.db import Error as DatabaseFailure
from django.db import connections

from console.jobs import bell
from console.jobs.events import events_after, last_sequence

logger = logging.getLogger(__name__)

EVENTS_PER_MESSAGE = 1000
_POLL_S = 0.25
_RETRY_S = 0.5

Result = TypeVar("Result")

_reader = ThreadPoolExecutor(1, "events")  # One thread, so one connection, which stays open while anyone watches.
_feeds: dict[str, "Feed"] = {}


class Feed:
    """It holds only the latest events. A viewer that is further behind reads the database, and delays nobody."""

    def __init__(self, stream: str) -> None:
        self.viewers = 0
        self._stream = stream
        self._last = 0
        self._latest: deque[dict[str, Any]] = deque(maxlen=EVENTS_PER_MESSAGE)
        self._grown, self._rung = asyncio.Event(), asyncio.Event()
        self._poller = asyncio.create_task(self._poll())
        self._poller.add_done_callback(lambda _: self._grown.set())
        self._listener = asyncio.create_task(bell.listen(stream, self._rung.set))

    async def after(self, sequence: int) -> list[dict[str, Any]]:
        """Waits until there are some."""
        while self._last <= sequence:
            if self._poller.done():
                self._poller.result()  # Raises whatever ended it.
            await self._grown.wait()
        if self._latest and self._latest[0]["sequence"] <= sequence + 1:
            return [event for event in self._latest if event["sequence"] > sequence]
        return await self._read_after(sequence)

    def close(self) -> None:
        self._poller.cancel()
        self._listener.cancel()

    async def _poll(self) -> None:
        self._advance_to(await _read(partial(last_sequence, self._stream)))
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_S):
                    await self._rung.wait()
            self._rung.clear()
            if events := await self._read_after(self._last):
                self._latest.extend(events)
                self._advance_to(events[-1]["sequence"])

    def _advance_to(self, sequence: int) -> None:
        self._last = sequence
        self._grown.set()
        self._grown.clear()

    async def _read_after(self, sequence: int) -> list[dict[str, Any]]:
        events = await _read(partial(events_after, self._stream, sequence, limit=EVENTS_PER_MESSAGE))
        # A page reloads when a message closes with "end", so a resumed job's earlier end must not close one.
        return events[:-1] if len(events) == EVENTS_PER_MESSAGE and events[-1]["kind"] == "end" else events


@contextlib.contextmanager
def watching(stream: str) -> Iterator[Feed]:
    feed = _feeds[stream] = _feeds.get(stream) or Feed(stream)
    feed.viewers += 1
    try:
        yield feed
    finally:
        feed.viewers -= 1
        if not feed.viewers:
            _feeds.pop(stream).close()
        if not _feeds:
            _reader.submit(connections.close_all)


async def _read(query: Callable[[], Result]) -> Result:
    """Tries until the database answers, so that a socket outlasts its restart."""
    loop, has_failed = asyncio.get_running_loop(), False
    while True:
        try:
            return await loop.run_in_executor(_reader, query)
        except DatabaseFailure as error:
            if not has_failed:
                logger.warning("Live pages are waiting for the database: %s", error)
            has_failed = True
            await loop.run_in_executor(_reader, connections.close_all)
            await asyncio.sleep(_RETRY_S)
