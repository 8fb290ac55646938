"""The WebSocket that streams a job's events to its page."""

import asyncio
import contextlib
from typing import Any
from urllib.parse import parse_qs, urlsplit

from channels.auth import AuthMiddlewareStack
from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncJsonWebsocketConsumer
from channels.routing import URLRouter
from django.conf import settings
from django.http.request import split_domain_port, validate_host
from django.urls import re_path

from console.jobs.events import events_after
from console.jobs.services import find_job

_POLL_S = 0.25
_EVENTS_PER_MESSAGE = 1000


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
    _sender: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        self._stream = self.scope["url_route"]["kwargs"].get("stream", "")
        allowed = self.scope["user"].is_authenticated and is_same_origin(self.scope)
        if not allowed or not await database_sync_to_async(find_job)(self._stream):
            return await self.close()
        await self.accept()
        after = parse_qs(self.scope["query_string"].decode("latin-1")).get("after", ["0"])[0]
        self._rung = asyncio.Event()
        self._sender = asyncio.create_task(self._send_events(int(after[:9]) if after.isdecimal() else 0))
        if self.channel_layer:
            await self.channel_layer.group_add(self._stream, self.channel_name)

    async def disconnect(self, code: int) -> None:
        if self._sender:
            self._sender.cancel()
            if self.channel_layer:
                await self.channel_layer.group_discard(self._stream, self.channel_name)

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None, **kwargs: Any) -> None:
        """Pages only listen."""

    async def ring(self, message: dict[str, Any]) -> None:
        self._rung.set()

    async def _send_events(self, after: int) -> None:
        try:
            while True:
                self._rung.clear()
                events = await database_sync_to_async(events_after)(self._stream, after, limit=_EVENTS_PER_MESSAGE)
                if events:
                    await self.send_json({"events": events})
                    after = events[-1]["sequence"]
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._rung.wait(), _POLL_S)
        except Exception:
            await self.close()  # The page connects again, and goes on from its last event.
            raise


socket_application = AuthMiddlewareStack(
    URLRouter(
        [
            re_path(r"^ws/jobs/(?P<stream>[a-z]+-\d{1,18})/$", JobConsumer.as_asgi()),
            re_path("", JobConsumer.as_asgi()),  # Refuses, where the router would raise.
        ]
    )
)
