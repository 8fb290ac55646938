"""A load process. It reads its plan from its parent, and ends when the pipe from the parent closes."""

import contextlib
import gc
import math
import os
import selectors
import signal
import socket
import sys
import time
from functools import partial
from typing import IO
from urllib.parse import urlsplit

from benchmarks.addresses import allowed_addresses
from benchmarks.deadlines import read_deadline
from benchmarks.endpoint import Endpoint
from benchmarks.load.connection import Peer
from benchmarks.load.driver import Driver
from benchmarks.load.messages import Batch, Ready, Steer, frame, read_message
from benchmarks.processes import allow_many_connections

_LAST_BATCH_S = 60.0


def _send(pending: bytearray, message: Batch | Ready) -> None:
    """Never blocks while the load runs, however slowly the parent reads."""
    pending += frame(message)
    os.set_blocking(1, isinstance(message, Batch) and (message.final or message.stopped_at_s is not None))
    with contextlib.suppress(BlockingIOError):
        while pending:
            del pending[: os.write(1, pending)]


def _resolve(endpoint: Endpoint) -> Peer:
    url = urlsplit(endpoint.url)
    secure, hostname = url.scheme == "https", url.hostname or ""
    candidates = allowed_addresses(hostname, url.port or (443 if secure else 80))
    family, _, _, _, address = next((each for each in candidates[:-1] if _answers(each[0], each[4])), candidates[-1])
    return Peer(family, address, hostname, endpoint.ssl_context() if secure else None)


def _answers(family: int, address: tuple) -> bool:
    """A name such as localhost has several addresses, and the server may listen on only one."""
    with contextlib.suppress(OSError), socket.socket(family) as probe:
        probe.settimeout(2)
        return probe.connect_ex(address) == 0
    return False


class _DeadlineAlarm:
    """Ends this process when its deadline runs out. By SIGALRM, which needs nothing of the load's loop."""

    def __init__(self, until: float, driver: Driver) -> None:
        self._until, self._driver = until, driver
        os.set_blocking(sys.stdin.fileno(), False)
        signal.signal(signal.SIGALRM, self._hear_parent)  # If this process stood still, later deadlines are waiting.
        driver.selector.register(sys.stdin, selectors.EVENT_READ, self._hear_parent)
        self._hear_parent()

    def _hear_parent(self, *_: object) -> None:
        with contextlib.suppress(BlockingIOError):
            while (until := read_deadline(sys.stdin.fileno())) is not None:
                self._until = until
            self._driver.stop()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            self._until = time.monotonic() + _LAST_BATCH_S
        if (left_s := self._until - time.monotonic()) <= 0:
            sys.exit("The job's lease ran out.")
        if left_s < math.inf:
            signal.setitimer(signal.ITIMER_REAL, left_s)


def _obey(orders: IO[bytes], driver: Driver, _events: int) -> None:
    if isinstance(order := read_message(orders), Steer):
        driver.steer(order)
    elif order:
        driver.cut()
    else:
        driver.stop()


def main() -> None:
    allow_many_connections()
    plan = read_message(sys.stdin.buffer)
    if plan is None:
        return
    send = partial(_send, bytearray())
    driver = Driver(plan, _resolve(plan.endpoint), send)
    gc.disable()  # A collection pauses the loop for milliseconds, and nothing here makes cycles.
    driver.prepare()
    send(Ready())
    start = read_message(sys.stdin.buffer)
    if start is None:
        return
    _DeadlineAlarm(start.until, driver)
    # A buffer would hide a second order from the selector.
    with os.fdopen(int(sys.argv[1]), "rb", buffering=0) as orders:
        driver.selector.register(orders, selectors.EVENT_READ, partial(_obey, orders, driver))
        driver.run(start.at)


if __name__ == "__main__":
    try:
        main()
    except BrokenPipeError:
        pass  # The parent has gone.
    except OSError as error:
        sys.exit(str(error))
    os._exit(0)  # Freeing thousands of connections one by one would only delay the report.
