"""The WebSocket that streams a job's events to its page. A stream has one reader for all its viewers in a process."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qs

from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncJsonWebsocketConsumer
from django.db import Error as DatabaseFailure
from django.db import connections

from console.jobs.events import events_after, last_sequence, listen
from console.jobs.services import find_job

logger = logging.getLogger(__name__)

EVENTS_PER_MESSAGE = 1000
_POLL_S = 0.25
_RETRY_S = 0.5

Result = TypeVar("Result")

_reader = ThreadPoolExecutor(1, "events")  # One thread, so one connection, which stays open while anyone watches.
_feeds: dict[str, "Feed"] = {}


class JobConsumer(AsyncJsonWebsocketConsumer):
    channel_layer_alias = "none"  # Its feed listens to the layer. A consumer that did would die with Redis.
    _sender: asyncio.Task[None] | None = None

    async def __call__(self, *connection: Any) -> None:
        try:
            await super().__call__(*connection)
        finally:  # Also when it is cancelled, for which `disconnect` is not called.
            if self._sender:
                self._sender.cancel()

    async def connect(self) -> None:
        self._stream = self.scope["url_route"]["kwargs"]["stream"]
        if not await database_sync_to_async(find_job)(self._stream):
            return await self.close()
        await self.accept()
        after = parse_qs(self.scope["query_string"].decode("latin-1")).get("after", ["0"])[0]
        self._sender = asyncio.create_task(self._send_events(int(after[:9]) if after.isdecimal() else 0))

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None, **kwargs: Any) -> None:
        """Pages only listen."""

    async def _send_events(self, after: int) -> None:
        try:
            with watching(self._stream) as feed:
                while events := await feed.after(after):
                    await self.send_json({"events": events})
                    after = events[-1]["sequence"]
        except OSError:  # The viewer left in the middle of a message.
            return
        except Exception:
            logger.exception("The socket of %s failed", self._stream)
        await self.close()  # The page connects again, and goes on from its last event.


class Feed:
    """It holds only the latest events. A viewer that is further behind reads the database, and delays nobody."""

    def __init__(self, stream: str) -> None:
        self.viewers = 0
        self._stream = stream
        self._last = 0
        self._latest: deque[dict[str, Any]] = deque(maxlen=EVENTS_PER_MESSAGE)
        self._grown, self._notified = asyncio.Event(), asyncio.Event()
        self._poller = asyncio.create_task(self._poll())
        self._poller.add_done_callback(lambda _: self._grown.set())
        self._listener = asyncio.create_task(listen(stream, self._notified.set))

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
                    await self._notified.wait()
            self._notified.clear()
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
