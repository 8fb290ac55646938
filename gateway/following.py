"""Follows a console: takes its settings, and gives it the records. Without it, the last settings stay."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from benchmarks.endpoint import Endpoint
from benchmarks.errors import BadInput, TailtunerError
from benchmarks.guarded_http import guarded_client
from benchmarks.server_errors import error_text
from gateway.couriers import TIMEOUT_S, Courier
from gateway.proxy import Proxy
from gateway.records import Record
from gateway.settings import Settings
from gateway.wire import SYNC_PATH, InstanceReport, Orders

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Follower(Courier[Record]):
    def __init__(self, console: Endpoint, proxy: Proxy) -> None:
        super().__init__("console")
        self._url, self._proxy, self._loop = console.url + SYNC_PATH, proxy, asyncio.get_running_loop()
        headers = console.request_headers() | {"content-type": "application/json"}
        self._client = guarded_client(timeout=TIMEOUT_S, headers=headers, verify=console.ssl_context())
        self._instance, self._revision, self._refusal = secrets.token_hex(8), "", ""

    def deliver(self, batch: list[Record], number: int) -> None:
        proxy = self._proxy
        busy, limits, overdue = self._on_loop(lambda: (proxy.busy(), proxy.limits(), proxy.overdue(time.monotonic())))
        report = InstanceReport(
            instance=self._instance,
            host=socket.gethostname(),
            revision=self._revision,
            refusal=self._refusal,
            busy=busy,
            limits=limits,
            overdue=overdue,
            dropped=self.outbox.dropped,
            is_leaving=self._is_ending.is_set(),
            clock_s=time.time(),
            batch=number,
            records=batch,
        )
        response = self._client.post(self._url, content=msgspec.json.encode(report))
        if response.status_code in (400, 413):  # Offering them again would keep every later setting away too.
            self.outbox.dropped += len(batch)
            batch.clear()
        if not response.is_success:
            raise TailtunerError(f"It answered {response.status_code}: {error_text(response.content)[:200]}")
        orders = msgspec.json.decode(response.content, type=Orders)
        if orders.settings is None:
            self._refusal = ""
        else:
            self._obey(orders)

    def _obey(self, orders: Orders) -> None:
        try:
            settings = msgspec.convert(orders.settings, Settings).checked()
        except (BadInput, msgspec.ValidationError) as error:
            if self._refusal != str(error):
                logger.warning("The console's settings cannot be used, so the last ones stay: %s", error)
            self._refusal = str(error)
            return
        self._on_loop(lambda: self._proxy.apply(settings))
        self._revision, self._refusal = orders.revision, ""
        logger.info("Took the console's settings %s.", orders.revision)

    def _on_loop(self, work: Callable[[], T]) -> T:
        async def run() -> T:
            return work()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result(TIMEOUT_S)
