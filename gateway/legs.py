"""One attempt at a request, on one replica."""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

from benchmarks.load.reply import Reply
from gateway.heads import HOP_BY_HOP, Header, passed_on, value_of
from gateway.meters import Meter, Scan
from gateway.replicas import Connection, Replica
from gateway.settings import UpstreamSettings
from tuner.policies.traffic import Attempt

if TYPE_CHECKING:
    from gateway.exchanges import Exchange

_CROSSING_S = 0.5  # The longest round trip in which a server's close and our request may have crossed.
_connecting: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.


class Leg:
    meter: Meter

    def __init__(
        self, exchange: "Exchange", attempt: Attempt, replica: Replica, upstream: UpstreamSettings, *, holds: bool
    ) -> None:
        self._exchange, self.attempt, self.replica, self.upstream = exchange, attempt, replica, upstream
        self.holds = holds  # Its reply is kept back until the first token, since another attempt may replace it.
        self.held = bytearray()
        self.degraded = ""
        self.status = 0
        self.head = b""
        self.is_stream = self.has_length = self.is_over = False
        self.connection: Connection | None = None
        self._request = b""

    def start(self, request: bytes) -> None:
        self._request = request
        self.replica.busy += 1
        if connection := self.replica.take():
            self._send_on(connection)
        else:
            self._connect()

    def cancel(self) -> None:
        if self.connection:
            self.connection.close()
        self._end()

    def got_head(self, status: int, phrase: bytes, headers: list[Header]) -> None:
        self.status, self._request = status, b""
        self.head = b"HTTP/1.1 %d %s\r\n%s" % (status, phrase, passed_on(headers, HOP_BY_HOP))
        self.has_length = status in (204, 304) or b"\ncontent-length:" in self.head.lower()
        self.is_stream = (
            status == 200
            and value_of(headers, b"content-type").lower().startswith(b"text/event-stream")
            and value_of(headers, b"content-encoding") in (b"", b"identity")
        )
        self.meter = Reply() if self.is_stream and self._exchange.route.has_choices else Scan(is_stream=self.is_stream)

    def got_body(self, body: bytes, is_whole: bool) -> None:
        if is_whole:
            self._end()
        self._exchange.received(self, body, is_whole)

    def lost(self, *, may_be_unread: bool) -> None:
        self.connection = None
        if may_be_unread and monotonic() - self.attempt.sent_s < _CROSSING_S:
            return self._connect()
        self._end()
        self._exchange.ended(self, is_whole=False)

    def _connect(self) -> None:
        task = asyncio.create_task(self._send_on_new_connection())
        _connecting.add(task)
        task.add_done_callback(_connecting.discard)

    async def _send_on_new_connection(self) -> None:
        connection = await self.replica.connect()
        if self.is_over:
            if connection:
                self.replica.put(connection)
        elif connection and not connection.is_closing:
            self._send_on(connection)
        else:
            self.lost(may_be_unread=False)

    def _send_on(self, connection: Connection) -> None:
        self.connection = connection
        connection.send(self, self._request)

    def _end(self) -> None:
        self.replica.busy -= not self.is_over
        self.is_over, self.connection, self._request = True, None, b""
        self.attempt.handle = None
