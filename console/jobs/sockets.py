"""The WebSocket that streams a job's events to its page."""

import asyncio
import contextlib
import logging
from typing import Any
from urllib.parse import parse_qs, urlsplit

from channels.auth import AuthMiddlewareStack
from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncJsonWebsocketConsumer
from channels.routing import URLRouter
from django.conf import settings
from django.http.request import split_domain_port, validate_host
from django.urls import re_path

from console.jobs.feeds import watching
from console.jobs.services import find_job

logger = logging.getLogger(__name__)


def is_same_origin(scope: dict[str, Any]) -> bool:
    """Stricter than Channels' validator, which would let in a page from another port of this host."""
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
    origin, host = headers.get("origin", ""), headers.get("host", "")
    if origin in settings.CSRF_TRUSTED_ORIGINS:
        return True
    with contextlib.suppress(ValueError):
        return urlsplit(origin).netloc == host and validate_host(split_domain_port(host)[0], settings.ALLOWED_HOSTS)
    return False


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
        self._stream = self.scope["url_route"]["kwargs"].get("stream", "")
        allowed = self.scope["user"].is_authenticated and is_same_origin(self.scope)
        if not allowed or not await database_sync_to_async(find_job)(self._stream):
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


socket_application = AuthMiddlewareStack(
    URLRouter(
        [
            re_path(r"^ws/jobs/(?P<stream>[a-z]+-\d{1,18})/$", JobConsumer.as_asgi()),
            re_path("", JobConsumer.as_asgi()),  # Refuses, where the router would raise.
        ]
    )
)
