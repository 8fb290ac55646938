"""One HTTP/1.1 connection, plain or TLS, whose reads carry the time that the kernel received them.

asyncio's transports cannot read that timestamp, which is why this works on the socket itself.
"""

import errno
import fcntl
import os
import selectors
import socket
import ssl
import struct
import sys
import termios
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple, Protocol

import httptools

from benchmarks.load.reply import Failure, Inflater
from benchmarks.load.request import Request

KERNEL_STAMPS = sys.platform == "linux"

_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("ll")
_ANCILLARY_BYTES = socket.CMSG_SPACE(_TIMESPEC.size)
_CROSSING_S = 0.5  # The longest round trip in which a close and our request may have crossed.
_READ_BYTES = 65_536
_BUFFER = bytearray(_READ_BYTES)
_BUFFERS, _VIEW = [_BUFFER], memoryview(_BUFFER)


class Peer(NamedTuple):
    family: int
    address: Any
    hostname: str
    tls: ssl.SSLContext | None


class Listener(Protocol):
    watched_until: float  # Nothing that is unread now arrived before this.
    wall_clock_ahead_s: float  # Of the monotonic one.
    keeps_alive: bool  # Some connection has had a second reply.
    lingers: bool  # Responses stay open after their stream is over, so their end is not waited for.

    def opened(self, connection: "Connection") -> None: ...

    def open_failed(self, connection: "Connection", failure: Failure) -> None: ...

    def closed(self, connection: "Connection") -> None: ...

    def answered(self, connection: "Connection", request: Request, failure: Failure | None, at: float) -> None: ...

    def unread(self, request: Request) -> None: ...


class Connection:
    def __init__(self, peer: Peer, selector: selectors.BaseSelector, listener: Listener) -> None:
        self._selector, self._listener = selector, listener
        self._socket = socket.socket(peer.family, socket.SOCK_STREAM)
        self._parser = httptools.HttpResponseParser(self)
        self._tls: ssl.SSLObject | None = None
        if peer.tls:
            self._tls_in, self._tls_out = ssl.MemoryBIO(), ssl.MemoryBIO()
            self._tls = peer.tls.wrap_bio(self._tls_in, self._tls_out, server_hostname=peer.hostname)
        self.descriptor, self._unsent = self._socket.fileno(), bytearray()
        self._ready = self._heard = self._complete = self._framed = self._keep_alive = False
        self.is_connecting = self._awaits_room = True
        self.is_closed = False
        self.replies = 0
        self.request: Request | None = None
        self.read_at = self.changed_at = monotonic()
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if KERNEL_STAMPS:
            self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        if (code := self._socket.connect_ex(peer.address)) not in (0, errno.EINPROGRESS):
            self._socket.close()
            raise OSError(code, os.strerror(code))
        selector.register(self._socket, selectors.EVENT_WRITE, self.on_ready)

    def send(self, request: Request) -> None:
        self.request, self._feed = request, request.reply.feed
        self._heard = self._complete = self._framed = False
        request.sent_at = monotonic()
        try:
            if self._tls:
                self._tls.write(request.payload)
            self._write(self._tls_out.read() if self._tls else request.payload)
        except OSError as error:
            self._lost(error)

    def abandon(self, failure: Failure | None) -> None:
        """Gives up on the request. Closing is what tells the server to stop generating."""
        self.close()
        self._settle(failure, monotonic())

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._selector.unregister(self._socket)
            self._socket.close()
            del self._parser  # It refers back to us, and the load process runs without the cycle collector.
            self._listener.closed(self)

    # httptools calls these four.

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in (b"content-length", b"transfer-encoding"):
            self._framed = True
        elif name == b"content-encoding" and self.request and value.strip().lower() not in (b"", b"identity"):
            self._feed = Inflater(self.request.reply, value).feed

    def on_headers_complete(self) -> None:
        if self.request:
            self.request.reply.http_status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        if self.request:
            self._feed(body, self.read_at)

    def on_message_complete(self) -> None:
        self._complete = self._parser.get_status_code() >= 200
        self._keep_alive = self._parser.should_keep_alive()

    def _connected(self) -> None:
        if code := self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            raise OSError(code, os.strerror(code))
        self.is_connecting = False
        self._watch(for_room=False)
        self._shake_hands()

    def _shake_hands(self) -> None:
        if self._tls:
            try:
                self._tls.do_handshake()
            except ssl.SSLWantReadError:
                return self._write(self._tls_out.read())
            self._write(self._tls_out.read())
        self._ready = True
        self._listener.opened(self)

    def on_ready(self, events: int) -> None:
        if self.is_closed:
            return
        try:
            if self.is_connecting:
                return self._connected()
            if events & selectors.EVENT_READ:
                self._read()
            if events & selectors.EVENT_WRITE and not self.is_closed:
                self._write(b"")
        except BlockingIOError:
            pass
        except OSError as error:
            self._lost(error)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.abandon(Failure("malformed", f"The response is not valid HTTP: {error}."))

    def _read(self) -> None:
        size, ancillary, _, _ = self._socket.recvmsg_into(_BUFFERS, _ANCILLARY_BYTES)
        now = self.read_at = monotonic()
        if not size:
            return self._lost(None)
        if ancillary:
            # The stamp is on the wall clock, which can be stepped, so it is trusted only within what we know.
            seconds, nanoseconds = _TIMESPEC.unpack(ancillary[0][2])
            stamped_at = seconds - self._listener.wall_clock_ahead_s + nanoseconds * 1e-9
            if self._listener.watched_until - 1.0 < stamped_at < now:
                self.read_at = stamped_at
        if self._tls is None:
            return self._parse(_VIEW[:size], stamped=self.read_at != now)
        self._tls_in.write(_VIEW[:size])
        if not self._ready:
            return self._shake_hands()
        plain, ended = self._decrypt(self._tls)
        if plain:
            self._parse(plain, stamped=self.read_at != now)
        if ended and not self.is_closed:
            self._lost(None)

    def _decrypt(self, tls: ssl.SSLObject) -> tuple[bytes, bool]:
        plain = b""
        try:
            while self._tls_in.pending or tls.pending():
                if not (piece := tls.read(_READ_BYTES)):
                    return plain, True
                plain += piece
        except ssl.SSLWantReadError:
            pass
        return plain, False

    def _parse(self, data: bytes | memoryview, *, stamped: bool) -> None:
        request = self.request
        if request is None:  # Such as the 408 with which some servers close an idle connection.
            return self.close()
        self._heard = True
        reply = request.reply
        outputs, chunks, last_at = reply.outputs, reply.outputs + reply.blanks, reply.last_at
        self._parser.feed_data(data)
        # A read has one stamp, that of its newest bytes. If it holds several tokens, the first may have come earlier.
        if (chunks := reply.outputs + reply.blanks - chunks) > stamped:
            blind_s = self.read_at - self._listener.watched_until
            reply.read_late(blind_s, merged=chunks - 1, waited_s=max(self.read_at - last_at, 0.0))
            if reply.outputs > outputs + stamped and (not outputs or (not stamped and reply.done)):
                request.blind_s = max(request.blind_s, blind_s)
        if self._complete:
            self.replies += 1
            if not self._keep_alive or self._unsent:
                self.close()
            self._settle(reply.close(whole=True), self.read_at)
        elif reply.done and self._listener.lingers:
            self.abandon(reply.close(whole=False))

    def _write(self, data: bytes) -> None:
        self._unsent += data
        if self._unsent:
            with suppress(BlockingIOError):
                del self._unsent[: self._socket.send(self._unsent)]
        self._watch(for_room=bool(self._unsent))

    def _watch(self, *, for_room: bool) -> None:
        if for_room != self._awaits_room:
            self._awaits_room = for_room
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if for_room else 0)
            self._selector.modify(self._socket, events, self.on_ready)

    def _lost(self, error: OSError | None) -> None:
        request, cause = self.request, (error.strerror or str(error)) if error else "closed by the server"
        resend = request is not None and not self._heard and not request.resent and self._was_never_read(error)
        self.close()
        if not self._ready:
            self._listener.open_failed(self, Failure("connection", f"Could not connect: {cause}."))
        elif request and resend:
            self.request = None
            self._listener.unread(request)
        elif request and self._heard:
            self._settle(request.reply.close(whole=not self._framed and error is None), monotonic())
        else:
            self._settle(Failure("connection", f"The connection ended before any response: {cause}."), monotonic())

    def _was_never_read(self, error: OSError | None) -> bool:
        """Tells a kept-alive connection that closed under our request from a server that took it and hung up."""
        assert self.request
        if monotonic() - self.request.sent_at > _CROSSING_S:
            return False
        if self.replies and not self._listener.keeps_alive:  # It may close after every reply, without saying so.
            return True
        if error is not None:  # Closing on unread bytes resets the connection.
            return True
        try:
            return fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)) != bytes(4)  # Still unacknowledged.
        except OSError:
            return True

    def _settle(self, failure: Failure | None, at: float) -> None:
        request, self.request = self.request, None
        if request:
            self._listener.answered(self, request, failure, at)
