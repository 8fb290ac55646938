"""The gateway as a process: it listens, follows a console or reloads on SIGHUP, and drains on SIGTERM."""

import asyncio
import gc
import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic, time
from typing import TypeVar

import msgspec
import uvloop

from benchmarks.endpoint import Endpoint
from benchmarks.errors import BadInput, TailtunerError
from benchmarks.http_client import guarded_client
from benchmarks.processes import allow_many_connections
from benchmarks.server_info import error_text
from gateway.clients import Client
from gateway.exporters import TIMEOUT_S, Exporter, SpanExporter, StdoutExporter
from gateway.proxy import Proxy
from gateway.records import SYNC_PATH, InstanceReport, Record, SyncReply
from gateway.settings import Settings

T = TypeVar("T")

logger = logging.getLogger(__name__)

_TIDY_EVERY_S = 0.5
_LAST_DELIVERY_S = 3.0
_THREAD_TURN_S = 0.0005  # How long an exporter may keep the loop from the interpreter.


class ConsoleExporter(Exporter[Record]):
    """Gives a console the records, and takes its settings in return. Without it, the last settings stay."""

    def __init__(self, console: Endpoint, proxy: Proxy) -> None:
        super().__init__("console")
        self._url, self._proxy, self._loop = console.url + SYNC_PATH, proxy, asyncio.get_running_loop()
        headers = console.request_headers() | {"content-type": "application/json"}
        self._client = guarded_client(timeout=TIMEOUT_S, headers=headers, verify=console.ssl_context())
        self._instance, self._revision, self._refusal = secrets.token_hex(8), "", ""

    def deliver(self, batch: list[Record], number: int) -> None:
        proxy = self._proxy
        busy, states, limits, overdue = self._on_loop(
            lambda: (proxy.busy(), proxy.states(monotonic()), proxy.limits(), proxy.overdue(monotonic()))
        )
        report = InstanceReport(
            instance=self._instance,
            host=socket.gethostname(),
            revision=self._revision,
            refusal=self._refusal,
            busy=busy,
            states=states,
            limits=limits,
            overdue=overdue,
            dropped=self.outbox.dropped,
            is_leaving=self._is_ending.is_set(),
            clock_s=time(),
            batch=number,
            records=batch,
        )
        response = self._client.post(self._url, content=msgspec.json.encode(report))
        if response.status_code in (400, 413):  # Offering them again would keep every later setting away too.
            self.outbox.dropped += len(batch)
            batch.clear()
        if not response.is_success:
            raise TailtunerError(f"It answered {response.status_code}: {error_text(response.content)[:200]}")
        reply = msgspec.json.decode(response.content, type=SyncReply)
        if reply.settings is None:
            self._refusal = ""
        else:
            self._apply(reply)

    def _apply(self, reply: SyncReply) -> None:
        try:
            settings = msgspec.convert(reply.settings, Settings).checked()
        except (BadInput, msgspec.ValidationError) as error:
            if self._refusal != str(error):
                logger.warning("The console's settings cannot be used, so the last ones stay: %s", error)
            self._refusal = str(error)
            return
        self._on_loop(lambda: self._proxy.apply(settings))
        self._revision, self._refusal = reply.revision, ""
        logger.info("Took the console's settings %s.", reply.revision)

    def _on_loop(self, work: Callable[[], T]) -> T:
        async def run() -> T:
            return work()

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result(TIMEOUT_S)


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """What cannot change while it runs."""

    read_settings: Callable[[], Settings]
    host: str = "127.0.0.1"
    port: int = 8080
    drain_s: float = 600.0
    console: Endpoint | None = None
    prints_records: bool = False
    collector_url: str = ""
    collector_headers: dict[str, str] = field(default_factory=dict)


def serve(options: ServeOptions) -> None:
    settings = options.read_settings()
    allow_many_connections()
    sys.setswitchinterval(_THREAD_TURN_S)
    uvloop.run(_serve(options, settings))


async def _serve(options: ServeOptions, settings: Settings) -> None:
    loop, proxy, signals = asyncio.get_running_loop(), Proxy(settings), asyncio.Queue[int]()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, signals.put_nowait, number)
    exporters = _exporters(options, proxy)
    server = await _listen(options, proxy)
    for exporter in exporters:
        exporter.start()
    tidying = asyncio.create_task(keep_tidy(proxy))
    gc.freeze()  # Or each full collection would go through every module, and stall all streams.
    while await signals.get() == signal.SIGHUP:
        await _reload(options, proxy)
    server.close()
    await _drain(proxy, options.drain_s, signals)
    tidying.cancel()
    for exporter in exporters:
        exporter.end()
    await asyncio.gather(*(asyncio.to_thread(exporter.join, _LAST_DELIVERY_S) for exporter in exporters))


def _exporters(options: ServeOptions, proxy: Proxy) -> list[Exporter]:
    exporters: list[Exporter] = [StdoutExporter("output")] if options.prints_records else []
    if options.console:
        exporters.append(ConsoleExporter(options.console, proxy))
    proxy.records = [exporter.outbox for exporter in exporters]
    if options.collector_url:
        exporters.append(SpanExporter(options.collector_url, options.collector_headers))
        proxy.spans = exporters[-1].outbox
    return exporters


async def _listen(options: ServeOptions, proxy: Proxy) -> asyncio.Server:
    host, loop = options.host, asyncio.get_running_loop()
    try:
        server = await loop.create_server(lambda: Client(proxy), host, options.port, backlog=4096)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address on this machine"
        raise BadInput(f"Cannot listen on {host}:{options.port}: {cause}. Choose another --host or --port.") from None
    logger.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, server.sockets[0].getsockname()[1])
    return server


async def keep_tidy(proxy: Proxy) -> None:
    while True:
        try:
            proxy.tidy(monotonic())
            proxy.probe(monotonic())
        except Exception:  # Every time limit depends on the next round.
            logger.exception("Tidying failed")
        await asyncio.sleep(_TIDY_EVERY_S)


async def _reload(options: ServeOptions, proxy: Proxy) -> None:
    if options.console:
        return logger.info("The settings come from the console, so there is nothing to reload.")
    try:
        proxy.apply(await asyncio.to_thread(options.read_settings))
        logger.info("Reloaded the settings.")
    except BadInput as error:
        logger.warning("The new settings cannot be used, so the last ones stay: %s", error)


async def _drain(proxy: Proxy, most_s: float, signals: asyncio.Queue[int]) -> None:
    proxy.is_draining, give_up_s = True, monotonic() + most_s
    logger.info("Finishing the requests in flight. A second signal cuts them off.")
    while proxy.clients and signals.empty() and monotonic() < give_up_s:
        await asyncio.sleep(0.05)  # First, so that a request which is already in a socket's buffer is read.
        for client in list(proxy.clients):
            client.close_if_idle()
    for client in list(proxy.clients):
        client.abort()
    await asyncio.sleep(0)
