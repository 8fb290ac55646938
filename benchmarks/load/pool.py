"""Connections opened ahead of need, so that no request waits for a handshake."""

import errno
import selectors
from itertools import takewhile
from time import monotonic

from benchmarks.load.connection import Connection, Listener, Peer
from benchmarks.load.reply import Failure

_MAX_IDLE_S = 1.9  # Under the shortest common keep-alive limit: gunicorn's 2 s. vLLM's is 5 s.
_MAX_UNUSED_S = 10.0  # That limit starts with the first reply.
_MAX_TLS_HANDSHAKES = 64  # At once. Each takes milliseconds of CPU at both ends, so more would only queue.
_CONNECT_TIMEOUT_S = 10.0
_RETRY_S = 0.1
_OPENED_PER_TURN = 4
_SHORTAGES = {
    errno.EMFILE: "file descriptors",
    errno.ENFILE: "file descriptors",
    errno.EADDRNOTAVAIL: "local ports",
    errno.ENOBUFS: "socket memory",
    errno.ENOMEM: "socket memory",
}


class Pool:
    def __init__(self, peer: Peer, selector: selectors.BaseSelector, listener: Listener) -> None:
        self._peer, self._selector, self._listener = peer, selector, listener
        self.idle: dict[Connection, None] = {}  # Oldest first.
        self.opening: dict[Connection, None] = {}
        self.handshake_s = 0.0
        self.shortage = ""  # What this machine ran out of while a request waited.
        self._retry_at = 0.0

    def take(self) -> Connection | None:
        connection = next(iter(self.idle), None)
        if connection:
            del self.idle[connection]
        return connection

    def put(self, connection: Connection) -> None:
        now = monotonic()
        if connection in self.opening:
            del self.opening[connection]
            self.handshake_s = max(now - connection.changed_at, 0.95 * self.handshake_s)
        connection.changed_at = now
        self.idle[connection] = None

    def forget(self, connection: Connection) -> None:
        self.idle.pop(connection, None)
        if connection in self.opening:
            del self.opening[connection]
            self._retry_at = monotonic() + _RETRY_S

    def top_up(self, *, needed: int, spare: int) -> Failure | None:
        """Opens a few connections at most, so that sends keep their turn. A failure is one waiting request's."""
        wanted = needed + (spare if monotonic() >= self._retry_at else 0)
        room = _MAX_TLS_HANDSHAKES - len(self.opening) if self._peer.tls else _OPENED_PER_TURN
        for _ in range(min(wanted - len(self.idle) - len(self.opening), _OPENED_PER_TURN, room)):
            try:
                self.opening[Connection(self._peer, self._selector, self._listener)] = None
            except OSError as error:
                self._retry_at = monotonic() + _RETRY_S
                if error.errno not in _SHORTAGES:
                    return Failure("connection", f"Could not connect: {error.strerror}.")
                if needed > len(self.opening):
                    self.shortage = _SHORTAGES[error.errno]
                break
        return None

    def expire(self, now: float) -> None:
        for connection in list(takewhile(lambda each: now - each.changed_at > _MAX_IDLE_S, self.idle)):
            if connection.replies or now - connection.changed_at > _MAX_UNUSED_S:
                connection.close()
        while self.opening and now - (oldest := next(iter(self.opening))).changed_at > _CONNECT_TIMEOUT_S:
            oldest.close()
            failure = Failure("connection", f"Could not connect: no answer in {_CONNECT_TIMEOUT_S:g} s.")
            self._listener.open_failed(oldest, failure)
