"""An upstream server, whether it serves, and the connections to it that are kept alive."""

import asyncio
import contextlib
import logging
import math
from collections import deque
from time import monotonic
from typing import Protocol, cast
from urllib.parse import urlsplit

import httptools

from benchmarks.addresses import allowed_addresses
from benchmarks.endpoint import Endpoint
from gateway.clients import Incoming
from gateway.messages import MAX_HEAD_BYTES, Header, passed_on
from gateway.records import DOWN, FAILING, SERVING

logger = logging.getLogger(__name__)

_MAX_IDLE_S = 3.0  # vLLM closes a connection after 5.
_CONNECT_TIMEOUT_S = 5.0
_ADDRESSES_KEPT_S = 30.0
_COMPLAINT_EVERY_S = 10.0
_PROBE_AFTER_S = _PROBE_TIMEOUT_S = 5.0
_FAILURES_IN_A_ROW, _FAILING_S = 3, 30.0
_MAX_ANSWER_BYTES = 2**20


class Receiver(Protocol):
    def got_head(self, status: int, phrase: bytes, headers: list[Header]) -> None: ...

    def got_body(self, body: bytes, is_whole: bool) -> None: ...

    def lost(self, *, may_be_unread: bool) -> None: ...


class OwnAnswer:
    def __init__(self) -> None:
        self.status, self.body, self.ended = 0, bytearray(), asyncio.Event()

    def got_head(self, status: int, phrase: bytes, headers: list[Header]) -> None:
        self.status = status

    def got_body(self, body: bytes, is_whole: bool) -> None:
        self.body += body[: _MAX_ANSWER_BYTES - len(self.body)]
        if is_whole:
            self.ended.set()

    def lost(self, *, may_be_unread: bool) -> None:
        self.ended.set()


def _state_from(status: int) -> str:
    """A refusal says nothing: it may be a proxy's."""
    return SERVING if status in (200, 429) else "" if 0 < status < 500 else DOWN


class Replica:
    def __init__(self, endpoint: Endpoint) -> None:
        parts = urlsplit(endpoint.url)
        self.url, self._prefix, self.host_header = endpoint.url, parts.path.encode(), parts.netloc.encode()
        self._tls = endpoint.ssl_context() if parts.scheme == "https" else None
        self._host, self._port = parts.hostname or "", parts.port or (443 if self._tls else 80)
        self.credentials = {name.encode(): value.encode() for name, value in endpoint.request_headers().items()}
        self.idle: dict[Connection, float] = {}  # Oldest first.
        self.busy = 0
        self.life = object()  # A new one once it has been down, since it may come back with another model.
        self._addresses: list[str] = []
        self._resolved_s = self._complained_s = -math.inf
        self._lookup: asyncio.Future[None] | None = None
        self._lacks_v1 = False
        self.wants_key: bool | None = None
        self.stored_ids = deque[str](maxlen=4096)  # Of its latest responses.
        self._state, self._failures = "", 0
        self._known_s = self._failed_s = -math.inf
        self._probing: asyncio.Task[None] | None = None

    def head_for(self, incoming: Incoming, own: dict[bytes, bytes], dropped: frozenset[bytes]) -> bytes:
        """Of a caller's request, with our `own` headers in place of those that are `dropped`."""
        if incoming.caller:  # Its key is for the gateway alone, and nobody else is lent the replica's.
            own = self.credentials | own
            dropped = dropped.union(self.credentials, [b"authorization", b"x-api-key"])
        lines = b"".join([b"%s: %s\r\n" % each for each in ({b"host": self.host_header} | own).items()])
        path = self._prefix + (incoming.target.removeprefix(b"/v1") if self._lacks_v1 else incoming.target)
        return b"%s %s HTTP/1.1\r\n%s%s\r\n" % (incoming.method, path, lines, passed_on(incoming.headers, dropped))

    def state(self, now_s: float) -> str:
        """Empty while nothing is known."""
        is_failing = self._failures >= _FAILURES_IN_A_ROW and now_s - self._failed_s < _FAILING_S
        return FAILING if is_failing and self._state != DOWN else self._state

    def served(self, now_s: float) -> None:
        self._state, self._known_s, self._failures = SERVING, now_s, 0

    def failed(self, now_s: float) -> None:
        self._failures, self._failed_s = self._failures + 1, now_s

    def probe_if_silent(self, now_s: float) -> None:
        if not self._probing or (now_s - self._known_s > _PROBE_AFTER_S and self._probing.done()):
            self._probing = asyncio.create_task(self._probe())

    async def _probe(self) -> None:
        began_s = monotonic()
        state = _state_from((await self.ask(b"/health")).status)
        if not state:  # A proxy in front of it may pass only the API.
            state = _state_from(await self._find_api())
        elif state == SERVING and (self._state != SERVING or self.wants_key is None):
            await self._find_api()
        if self._known_s < began_s:  # Otherwise it has given tokens meanwhile.
            if (state == DOWN) != (self._state == DOWN):
                logger.warning("%s %s.", self.url, "is down" if state == DOWN else "answers again")
                self._failures, self.life = 0, object()
            self._state, self._known_s = state, monotonic()

    async def _find_api(self) -> int:
        """The status of its list of models. Some hosted APIs and proxies have that, and the rest, without /v1."""
        status = (await self.ask(b"/v1/models")).status
        bare = (await self.ask(b"/models")).status if status == 404 else 0
        self.wants_key = status in (401, 403) or bool(self.wants_key and status != 200)
        if status == 200 or bare in (200, 401):
            self._lacks_v1 = status != 200
        return bare or status

    async def ask(self, route: bytes, body: bytes = b"") -> OwnAnswer:
        """For the gateway itself. Its status is 0 if it gave none. A health check, which has no body, connects anew."""
        probe, headers = OwnAnswer(), {b"host": self.host_header} | self.credentials
        headers |= {b"content-type": b"application/json", b"content-length": b"%d" % len(body)} if body else {}
        if connection := (body and self.take()) or await self.connect():
            lines = b"".join([b"%s: %s\r\n" % each for each in headers.items()])
            method = b"POST" if body else b"GET"
            connection.send(probe, b"%s %s%s HTTP/1.1\r\n%s\r\n%s" % (method, self._prefix, route, lines, body))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(probe.ended.wait(), _PROBE_TIMEOUT_S)
            if not probe.ended.is_set():
                connection.close()
        return probe

    def take(self) -> "Connection | None":
        while self.idle:
            if not (connection := self.idle.popitem()[0]).is_closing:
                return connection
        return None

    def put(self, connection: "Connection") -> None:
        self.idle[connection] = monotonic()

    def expire(self, now_s: float) -> None:
        for connection in [each for each, since_s in self.idle.items() if now_s - since_s > _MAX_IDLE_S]:
            connection.close()

    async def connect(self) -> "Connection | None":
        try:
            if monotonic() - self._resolved_s > _ADDRESSES_KEPT_S:
                if not self._lookup or self._lookup.done():
                    self._lookup = asyncio.ensure_future(self._resolve())
                    self._lookup.add_done_callback(lambda lookup: lookup.cancelled() or lookup.exception())
                if not self._addresses:  # Otherwise the last ones serve meanwhile.
                    await self._lookup
            return await self._connect_to_any()
        except OSError as error:
            self._resolved_s = -math.inf
            if monotonic() - self._complained_s > _COMPLAINT_EVERY_S:
                self._complained_s = monotonic()
                logger.warning("Cannot connect to %s: %s", self.url, str(error) or "no answer")
            return None

    async def _resolve(self) -> None:
        found = await asyncio.to_thread(allowed_addresses, self._host, self._port)
        self._addresses, self._resolved_s = [each[4][0] for each in found], monotonic()

    async def _connect_to_any(self) -> "Connection":
        *others, last = self._addresses
        for address in others:
            try:
                return await self._connect_to(address)
            except OSError:  # As with localhost, where a server may listen on only one of two.
                self._addresses = [*(each for each in self._addresses if each != address), address]
        return await self._connect_to(last)

    async def _connect_to(self, address: str) -> "Connection":
        name = self._host if self._tls else None
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            _, connection = await asyncio.get_running_loop().create_connection(
                lambda: Connection(self), address, self._port, ssl=self._tls, server_hostname=name
            )
        return connection


class Connection(asyncio.Protocol):
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._parser = httptools.HttpResponseParser(self)
        self._receiver: Receiver | None = None
        self._headers: list[Header] = []
        self._parts: list[bytes] = []
        self._phrase = b""
        self._head_bytes = 0
        self._has_head = self._is_whole = self._is_framed = self._keeps_alive = False
        self._was_used = self._is_paused = False

    @property
    def is_closing(self) -> bool:
        return self.transport.is_closing()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def send(self, receiver: Receiver, request: bytes) -> None:
        self._receiver, self._head_bytes = receiver, 0
        self._has_head = self._is_whole = False
        self.transport.write(request)

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused and not self.is_closing:
            self._is_paused = is_paused
            self.transport.pause_reading() if is_paused else self.transport.resume_reading()

    def close(self) -> None:
        """Closing is what tells a server to stop generating."""
        self._receiver = None
        self._replica.idle.pop(self, None)
        self.transport.abort()

    def data_received(self, data: bytes) -> None:
        receiver = self._receiver
        if receiver is None:  # Such as the 408 with which some servers close an idle connection.
            return self.close()
        is_sound = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            is_sound = self._keeps_alive = False
        if self._has_head:
            parts = self._parts
            body = parts[0] if len(parts) == 1 else b"".join(parts)
            parts.clear()
            if self._is_whole:
                self._release()
                return receiver.got_body(body, True)
            receiver.got_body(body, False)
        else:
            self._head_bytes += len(data)
            is_sound &= self._head_bytes <= MAX_HEAD_BYTES
        if not is_sound and self._receiver:
            self.close()
            receiver.lost(may_be_unread=False)

    def connection_lost(self, error: Exception | None) -> None:
        receiver, self._receiver = self._receiver, None
        self._replica.idle.pop(self, None)
        del self._parser  # It refers back to us.
        if receiver and self._has_head and not self._is_framed and error is None:
            receiver.got_body(b"", True)
        elif receiver:
            receiver.lost(may_be_unread=self._was_used and not self._has_head and not self._head_bytes)

    # httptools calls these six.

    def on_message_begin(self) -> None:
        if self._is_whole:
            raise ValueError("A second reply to one request")
        self._headers, self._phrase, self._is_framed = [], b"", False

    def on_status(self, part: bytes) -> None:
        self._phrase += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._has_head:
            self._headers.append((lower := name.lower(), name, value))
            self._is_framed |= lower in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200 and self._receiver:
            self._has_head = True
            self._receiver.got_head(status, self._phrase, self._headers)

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        self._is_whole, self._keeps_alive = self._has_head, self._parser.should_keep_alive()

    def _release(self) -> None:
        if not self._keeps_alive or self.transport.get_write_buffer_size():
            return self.close()
        self._receiver, self._was_used = None, True
        self.set_paused(False)
        self._replica.put(self)
