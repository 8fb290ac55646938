"""A WebSocket, which is relayed byte for byte once its replica has accepted it."""

import asyncio
from time import monotonic

from gateway.clients import Client, Incoming
from gateway.messages import BY_REASON, HOP_BY_HOP, OwnReply, refusal
from gateway.replicas import Replica
from tuner.policies.traffic import SERVER_ERROR, TIMEOUT

_UPGRADE = {b"connection": b"upgrade", b"upgrade": b"websocket"}
_REPLACED = HOP_BY_HOP | {b"host", b"content-length"}
_ACCEPTED = b"HTTP/1.1 101"
_REFUSED = refusal(502, SERVER_ERROR, "The server refused the WebSocket. Check the key, and that its model has one.")


class Tunnel(asyncio.Protocol):
    """The replica's end. Until it has switched protocols it gets nothing more, which might ask for any other route."""

    def __init__(self, client: Client, incoming: Incoming, replica: Replica) -> None:
        self._client, self._replica, self._began_s = client, replica, monotonic()
        self._transport: asyncio.Transport | None = None
        self._answer, self._is_open, self._is_over = b"", False, False
        replica.busy += 1
        self._opening = asyncio.create_task(self._open(replica.head_for(incoming, _UPGRADE, _REPLACED)))

    async def _open(self, request: bytes) -> None:
        if not (connection := await self._replica.connect()) or connection.is_closing:
            return self._end(BY_REASON[SERVER_ERROR])
        self._transport = connection.transport
        self._transport.set_protocol(self)
        self._transport.write(request)

    def data_received(self, data: bytes) -> None:
        if self._is_open:
            return self._client.write(data)
        self._answer += data
        if self._answer.startswith(_ACCEPTED):
            self._is_open, self._client.relay = True, self._transport
            self._client.write(self._answer)
        elif not _ACCEPTED.startswith(self._answer):
            self._end(_REFUSED)

    def connection_lost(self, error: Exception | None) -> None:
        self._end(None if self._is_open else BY_REASON[SERVER_ERROR])

    def pause_writing(self) -> None:
        self._client.hold_back(True)

    def resume_writing(self) -> None:
        self._client.hold_back(False)

    def client_left(self) -> None:
        self._opening.cancel()
        self._end(None)

    def set_paused(self, is_paused: bool) -> None:
        if self._transport and not self._is_over:
            self._transport.pause_reading() if is_paused else self._transport.resume_reading()

    def check(self, now_s: float, timeout_s: float) -> None:
        if not self._is_open and now_s - self._began_s > timeout_s:
            self._opening.cancel()
            self._end(BY_REASON[TIMEOUT])

    def _end(self, reply: OwnReply | None) -> None:
        if not self._is_over:
            self._is_over, self._client.relay = True, None
            self._replica.busy -= 1
            if self._transport:
                self._transport.close()
            self._client.reply(reply) if reply else self._client.finish(is_whole=False)
