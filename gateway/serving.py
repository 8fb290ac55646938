"""The gateway as a process: it listens, reloads on SIGHUP, and drains on SIGTERM."""

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic

import uvloop

from benchmarks.endpoint import Endpoint
from benchmarks.errors import BadInput
from gateway.clients import Client
from gateway.couriers import Courier, Printer, SpanExporter
from gateway.following import Follower
from gateway.proxy import Proxy
from gateway.settings import Settings

logger = logging.getLogger(__name__)

_TIDY_EVERY_S = 0.5
_LAST_DELIVERY_S = 3.0
_MOST_FILES = 65_536
_THREAD_TURN_S = 0.0005  # How long a courier may keep the loop from the interpreter.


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
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, min(_MOST_FILES, most)), most))
    sys.setswitchinterval(_THREAD_TURN_S)
    uvloop.run(_serve(options, settings))


async def _serve(options: ServeOptions, settings: Settings) -> None:
    loop, proxy, signals = asyncio.get_running_loop(), Proxy(settings), asyncio.Queue[int]()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, signals.put_nowait, number)
    couriers = _couriers(options, proxy)
    server = await _listen(options, proxy)
    for courier in couriers:
        courier.start()
    tidying = asyncio.create_task(_tidy(proxy))
    gc.freeze()  # Or each full collection would go through every module, and stall all streams.
    while await signals.get() == signal.SIGHUP:
        await _reload(options, proxy)
    server.close()
    await _drain(proxy, options.drain_s, signals)
    tidying.cancel()
    for courier in couriers:
        courier.end()
    await asyncio.gather(*(asyncio.to_thread(courier.join, _LAST_DELIVERY_S) for courier in couriers))


def _couriers(options: ServeOptions, proxy: Proxy) -> list[Courier]:
    couriers: list[Courier] = [Printer()] if options.prints_records else []
    if options.console:
        couriers.append(Follower(options.console, proxy))
    proxy.records = [courier.outbox for courier in couriers]
    if options.collector_url:
        couriers.append(SpanExporter(options.collector_url, options.collector_headers))
        proxy.spans = couriers[-1].outbox
    return couriers


async def _listen(options: ServeOptions, proxy: Proxy) -> asyncio.Server:
    host, loop = options.host, asyncio.get_running_loop()
    try:
        server = await loop.create_server(lambda: Client(proxy), host, options.port, backlog=4096)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address on this machine"
        raise BadInput(f"Cannot listen on {host}:{options.port}: {cause}. Choose another --host or --port.") from None
    logger.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, server.sockets[0].getsockname()[1])
    return server


async def _tidy(proxy: Proxy) -> None:
    while True:
        await asyncio.sleep(_TIDY_EVERY_S)
        try:
            proxy.tidy(monotonic())
        except Exception:  # Every time limit depends on the next round.
            logger.exception("Tidying failed")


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
