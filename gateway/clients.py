"""A caller's connection: reads its requests within the stated limits, and answers them in order."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from time import monotonic
from typing import Protocol, cast

import httptools

from gateway.messages import MAX_HEAD_BYTES, MAX_HEADERS, REALTIME, Header, OwnReply, refusal, route_of, value_of
from gateway.settings import Caller, Settings

MAX_HELD_BYTES = 512 * 2**20  # Of all requests' bodies together.
_WRITE_BUFFER_BYTES = 64 * 2**10
_IDLE_S = 75.0
_HEAD_S = 30.0
_BODY_S = 120.0
_STALLED_READER_S = 60.0
_LINGER_S = 5.0

_HEAD_TOO_LARGE = refusal(431, "head_too_large", f"The limits are {MAX_HEADERS} headers and {MAX_HEAD_BYTES} bytes.")
_MALFORMED = refusal(400, "malformed", "The request is not valid HTTP/1.1.")
_TOO_SLOW = refusal(408, "too_slow", "The request took too long to arrive.")
_FULL = refusal(503, "full", "The gateway holds too many large requests. Try again shortly.")


@dataclass(slots=True)
class Incoming:
    method: bytes = b""
    target: bytes = b""
    headers: list[Header] = field(default_factory=list)
    body: bytearray = field(default_factory=bytearray)
    arrived_s: float = 0.0  # When it was whole: a slow upload is not the server's doing.
    keeps_alive: bool = False
    takes_chunks: bool = True
    caller: Caller | None = None
    refused: OwnReply | None = None


class Answer(Protocol):
    def client_left(self) -> None: ...

    def set_paused(self, is_paused: bool) -> None: ...

    def check(self, now_s: float, timeout_s: float) -> None: ...


class Service(Protocol):
    settings: Settings
    clients: set["Client"]
    held_bytes: int
    is_draining: bool

    def screen(self, incoming: Incoming) -> OwnReply | None: ...

    def handle(self, client: "Client", incoming: Incoming) -> None: ...


class _Refused(Exception):
    def __init__(self, reply: OwnReply) -> None:
        self.reply = reply


class Client(asyncio.Protocol):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self._reading: Incoming | None = None
        self._waiting: deque[Incoming] = deque()
        self._current: Incoming | None = None
        self._in_head = self._is_held_back = False
        self._head_bytes = self._bytes_without_body = self._held_bytes = 0
        self._expires_s = monotonic() + _IDLE_S
        self.paused_since_s: float | None = None
        self.answer: Answer | None = None
        self.relay: asyncio.Transport | None = None  # A WebSocket's other end.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES)
        self._service.clients.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._service.clients.discard(self)
        self._parser = None
        self._waiting.clear()
        if self.answer:
            self.answer.client_left()
        self._hold(-self._held_bytes)

    def data_received(self, data: bytes) -> None:
        if self.relay:
            return self.relay.write(data)
        if self._parser is None:
            return
        self._bytes_without_body += len(data)
        try:
            self._parser.feed_data(data)
            if self._reading and self._bytes_without_body > 5 * MAX_HEAD_BYTES:  # The parser hoards an endless header.
                self._refuse(_HEAD_TOO_LARGE)
        except httptools.HttpParserUpgrade as upgrade:
            assert self._reading
            if route_of(self._reading.target) is not REALTIME:
                return self._decline_upgrade(self._reading, data[upgrade.args[0] :])
            self._reading.keeps_alive = False
            self._waiting.append(self._reading)
            self._parser = self._reading = None
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._refuse(cause.reply if isinstance(cause, _Refused) else _MALFORMED)
        self._take_next()

    def pause_writing(self) -> None:
        self.paused_since_s = monotonic()
        if self.answer:
            self.answer.set_paused(True)

    def resume_writing(self) -> None:
        self.paused_since_s = None
        if self.answer:
            self.answer.set_paused(False)
        self._take_next()

    # httptools calls these six.

    def on_message_begin(self) -> None:
        self._reading, self._in_head, self._head_bytes = Incoming(), True, 0
        self._expires_s = monotonic() + _HEAD_S

    def on_url(self, part: bytes) -> None:
        self._count_head(len(part)).target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        incoming = self._count_head(len(name) + len(value) + 4)
        if self._in_head:  # Trailers are dropped.
            incoming.headers.append((name.lower(), name, value))

    def on_headers_complete(self) -> None:
        incoming, parser = self._count_head(0), self._parser
        assert parser
        self._in_head, self._expires_s = False, monotonic() + _BODY_S
        incoming.method, incoming.takes_chunks = parser.get_method(), parser.get_http_version() == "1.1"
        incoming.keeps_alive = incoming.takes_chunks and parser.should_keep_alive()
        if reply := self._service.screen(incoming):
            raise _Refused(reply)
        self._check_size(int(value_of(incoming.headers, b"content-length") or 0))
        if value_of(incoming.headers, b"expect") and not (self._current or self._waiting or parser.should_upgrade()):
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, part: bytes) -> None:
        assert self._reading
        self._check_size(len(self._reading.body) + len(part))
        if self._service.held_bytes > max(MAX_HELD_BYTES, self._service.settings.max_body_bytes):
            raise _Refused(_FULL)
        self._reading.body += part
        self._bytes_without_body = 0
        self._hold(len(part))

    def on_message_complete(self) -> None:
        assert self._reading
        assert self._parser
        if not self._parser.should_upgrade():
            self._reading.arrived_s = monotonic()
            self._waiting.append(self._reading)
            self._reading, self._bytes_without_body = None, 0

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def end_of_head(self) -> bytes:
        assert self._current
        self._current.keeps_alive &= not self._service.is_draining
        return b"\r\n" if self._current.keeps_alive else b"connection: close\r\n\r\n"

    def reply(self, reply: OwnReply) -> None:
        assert self._current
        reply = reply.for_target(self._current.target)
        self.write(reply.head() + self.end_of_head() + (b"" if self._current.method == b"HEAD" else reply.body))
        self.finish(is_whole=True)

    def finish(self, *, is_whole: bool) -> None:
        """A reply that is not whole ends with the connection, which is how the caller learns of it."""
        incoming, self._current, self.answer = self._current, None, None
        assert incoming
        self._hold(-min(len(incoming.body), self._held_bytes))
        incoming.body = bytearray()  # A policy's timer may keep the request alive for long.
        self._expires_s = monotonic() + _IDLE_S
        if self._transport.is_closing():
            return
        if incoming.refused:  # Closing on unread bytes would reset the connection, and the reply could be lost.
            self._transport.write_eof()
            self._expires_s = monotonic() + _LINGER_S
        elif not (is_whole and incoming.keeps_alive) or self._service.is_draining:
            self._transport.close()
        elif self._waiting:
            asyncio.get_running_loop().call_soon(self._take_next)

    def check(self, now_s: float) -> None:
        if self.paused_since_s is not None and now_s - self.paused_since_s > _STALLED_READER_S:
            self.abort()
        elif self.answer:
            self.answer.check(now_s, self._service.settings.timeout_s)
        elif now_s > self._expires_s and self._reading:
            self._refuse(_TOO_SLOW)
            self._take_next()
        elif now_s > self._expires_s and self.paused_since_s is None:
            self.abort()

    def close_if_idle(self) -> None:
        if not (self._current or self._reading or self._waiting):
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def _take_next(self) -> None:
        if self._transport.is_closing():
            return
        if self._waiting and not self._current and self.paused_since_s is None:
            incoming = self._current = self._waiting.popleft()
            if incoming.refused:
                self.reply(incoming.refused)
            else:
                self._service.handle(self, incoming)
        # Reading goes on during a reply, since that is how a caller's leaving shows, but not behind a pipelined one.
        if not self.relay:
            self.hold_back(bool(self._waiting))

    def hold_back(self, is_held_back: bool) -> None:
        if is_held_back != self._is_held_back and not self._transport.is_closing():
            self._is_held_back = is_held_back
            self._transport.pause_reading() if is_held_back else self._transport.resume_reading()

    def _refuse(self, reply: OwnReply) -> None:
        reading = self._reading or Incoming()
        self._waiting.append(Incoming(reading.method, reading.target, refused=reply))
        self._parser = self._reading = None

    def _decline_upgrade(self, incoming: Incoming, rest: bytes) -> None:
        """Java's client, for one, offers HTTP/2 with every request, and the parser then stops before the body."""
        lines = [b"%s: %s\r\n" % (name, value) for lower, name, value in incoming.headers if lower != b"upgrade"]
        self._parser, self._bytes_without_body = httptools.HttpRequestParser(self), 0
        self.data_received(b"%s %s HTTP/1.1\r\n%s\r\n%s" % (incoming.method, incoming.target, b"".join(lines), rest))

    def _count_head(self, size: int) -> Incoming:
        assert self._reading
        self._head_bytes += size
        if self._head_bytes > MAX_HEAD_BYTES or len(self._reading.headers) > MAX_HEADERS:
            raise _Refused(_HEAD_TOO_LARGE)
        return self._reading

    def _check_size(self, size: int) -> None:
        if size > (most := self._service.settings.max_body_bytes):
            raise _Refused(refusal(413, "body_too_large", f"The body is over the limit of {most:,} bytes."))

    def _hold(self, size: int) -> None:
        self._held_bytes += size
        self._service.held_bytes += size
