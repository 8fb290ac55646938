"""Carries records and spans away on threads of their own, so that no slow receiver delays a request."""

import logging
import sys
import threading
from collections import deque
from typing import Generic, TypeVar

import httpx
import msgspec

from benchmarks.errors import TailtunerError
from benchmarks.guarded_http import guarded_client
from gateway.records import Record
from gateway.spans import Span, encode_spans

logger = logging.getLogger(__name__)

T = TypeVar("T")

MOST_KEPT = 50_000
_BATCH = 2000
_EVERY_S = 1.0
TIMEOUT_S = 10.0


class Outbox(Generic[T]):
    """When it is full, the oldest go."""

    def __init__(self, name: str, most: int = MOST_KEPT) -> None:
        self.name, self._items, self.dropped = name, deque[T](maxlen=most), 0

    def add(self, item: T) -> None:
        self.dropped += len(self._items) == self._items.maxlen
        self._items.append(item)

    def take(self) -> list[T]:
        return [self._items.popleft() for _ in range(min(len(self._items), _BATCH))]

    @property
    def waiting(self) -> int:
        return len(self._items)


class Courier(threading.Thread, Generic[T]):
    """A batch that could not be delivered is offered again, unchanged and under the same number."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.outbox = Outbox[T](name)
        self._is_ending = threading.Event()
        self._batch: list[T] = []
        self._number = 1
        self._complaint = ""

    def deliver(self, batch: list[T], number: int) -> None:
        raise NotImplementedError

    def run(self) -> None:
        while True:
            is_last = self._is_ending.is_set()
            while self._try_once() and self.outbox.waiting >= (1 if is_last else _BATCH):
                pass
            if is_last:
                return
            self._is_ending.wait(_EVERY_S)

    def end(self) -> None:
        self._is_ending.set()

    def _try_once(self) -> bool:
        self._batch = self._batch or self.outbox.take()
        try:
            self.deliver(self._batch, self._number)
        except (httpx.HTTPError, OSError, TailtunerError, ValueError) as error:
            if self._complaint != (complaint := str(error) or type(error).__name__):
                logger.warning("Cannot deliver to the %s, and will keep trying: %s", self.name, complaint)
            self._complaint = complaint
            return False
        if self._complaint:
            logger.warning("The %s answers again.", self.name)
        self._number += bool(self._batch)
        self._batch, self._complaint = [], ""
        return True


class Printer(Courier[Record]):
    def __init__(self) -> None:
        super().__init__("output")

    def deliver(self, batch: list[Record], number: int) -> None:
        # Not through sys.stdout, whose lock a thread that is stuck on a full pipe would hold at exit.
        with open(sys.stdout.fileno(), "wb", closefd=False) as output:
            output.write(msgspec.json.Encoder().encode_lines(batch))


class SpanExporter(Courier[tuple[Span, Record]]):
    def __init__(self, url: str, headers: dict[str, str]) -> None:
        super().__init__("collector")
        self._url = url.removesuffix("/v1/traces") + "/v1/traces"
        self._client = guarded_client(timeout=TIMEOUT_S, headers=headers | {"content-type": "application/json"})

    def deliver(self, batch: list[tuple[Span, Record]], number: int) -> None:
        if not batch:
            return
        response = self._client.post(self._url, content=encode_spans(batch))
        if response.status_code in (429, 502, 503, 504):  # OTLP allows a second try only after these.
            raise TailtunerError(f"It answered {response.status_code}.")
        if not response.is_success:
            if not self.outbox.dropped:
                logger.warning("The collector refuses spans with %s. Check its URL and headers.", response.status_code)
            self.outbox.dropped += len(batch)
