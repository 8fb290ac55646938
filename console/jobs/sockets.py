"""The WebSocket that streams a job's events to its page."""

import asyncio
import logging
from typing import Any
from urllib.parse import parse_qs

from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncJsonWebsocketConsumer

from console.jobs.feeds import watching
from console.jobs.services import find_job

logger = logging.getLogger(__name__)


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
