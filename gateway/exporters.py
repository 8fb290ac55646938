"""Exports records and trace spans on threads of their own, so that no slow receiver delays a request."""

import logging
import re
import sys
import threading
from collections import deque
from collections.abc import Sequence
from random import getrandbits
from typing import Any, Generic, NamedTuple, TypeVar

import httpx
import msgspec

from benchmarks.errors import TailtunerError
from benchmarks.http_client import guarded_client
from gateway.messages import Header, value_of
from gateway.records import Record

_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")
_SERVER_KIND = 2
_ERROR = 2

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_KEPT = 50_000
_BATCH = 500  # With their gaps, they must fit the 2.5 MB that the console reads.
_EVERY_S = 1.0
TIMEOUT_S = 10.0


class Span(NamedTuple):
    """Its ids, as in W3C trace context."""

    trace: bytes
    own: bytes
    parent: bytes
    flags: bytes

    @property
    def traceparent(self) -> bytes:
        return b"00-%s-%s-%s" % (self.trace, self.own, self.flags)


def new_span(headers: list[Header]) -> Span | None:
    """None if the caller's trace is not sampled. Its context then passes unchanged."""
    own = b"%016x" % (getrandbits(64) or 1)
    if match := _TRACEPARENT.fullmatch(value_of(headers, b"traceparent")):
        return Span(match[1], own, match[2], match[3]) if int(match[3], 16) & 1 else None
    return Span(b"%032x" % (getrandbits(128) or 1), own, b"", b"01")


class Outbox(Generic[T]):
    """When it is full, the oldest go."""

    def __init__(self, name: str, most: int = _MOST_KEPT) -> None:
        self.name, self._items, self.dropped = name, deque[T](maxlen=most), 0

    def add(self, item: T) -> None:
        self.dropped += len(self._items) == self._items.maxlen
        self._items.append(item)

    def take(self) -> list[T]:
        return [self._items.popleft() for _ in range(min(len(self._items), _BATCH))]

    @property
    def waiting(self) -> int:
        return len(self._items)


class Exporter(threading.Thread, Generic[T]):
    """A batch that could not be delivered is offered again, unchanged and under the same number."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.outbox = Outbox[T](name)
        self._is_ending = threading.Event()
        self._batch: list[T] = []
        self._number = 1
        self._last_error = ""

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
            if self._last_error != (message := str(error) or type(error).__name__):
                logger.warning("Cannot deliver to the %s, and will keep trying: %s", self.name, message)
            self._last_error = message
            return False
        if self._last_error:
            logger.warning("The %s answers again.", self.name)
        self._number += bool(self._batch)
        self._batch, self._last_error = [], ""
        return True


class StdoutExporter(Exporter[Record]):
    def deliver(self, batch: list[Record], number: int) -> None:
        # Not through sys.stdout, whose lock a thread that is stuck on a full pipe would hold at exit.
        with open(sys.stdout.fileno(), "wb", closefd=False) as output:
            output.write(msgspec.json.Encoder().encode_lines(batch))


class SpanExporter(Exporter[tuple[Span, Record]]):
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


def encode_spans(spans: Sequence[tuple[Span, Record]]) -> bytes:
    """In OTLP's JSON encoding."""
    scope = {"scope": {"name": "tailtuner.gateway"}, "spans": [_span(*each) for each in spans]}
    resource = {"attributes": _attributes({"service.name": "tailtuner-gateway"})}
    return msgspec.json.encode({"resourceSpans": [{"resource": resource, "scopeSpans": [scope]}]})


def _span(span: Span, record: Record) -> dict[str, Any]:
    def at(offset_s: float) -> str:
        return str(round((record.start_s + offset_s) * 1e6) * 1000)

    has_failed = record.status != "ok"
    attributes = {
        "gen_ai.operation.name": record.operation,
        "gen_ai.request.model": record.model,
        "gen_ai.request.max_tokens": record.max_tokens or None,
        "gen_ai.usage.input_tokens": None if record.estimated else record.prompt_tokens,
        "gen_ai.usage.output_tokens": None if record.estimated else record.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
        "error.type": record.status if has_failed else "",
    }
    own = ("cohort", "template", "version", "set", "upstream", "attempts", "degraded", "max_itl_s")
    moments = {"sent": record.queue_s, "first token": record.ttft_s, "longest gap ended": record.stall_ended_s}
    return {
        "traceId": span.trace.decode(),
        "spanId": span.own.decode(),
        "parentSpanId": span.parent.decode(),
        "name": f"{record.operation} {record.model}".strip(),
        "kind": _SERVER_KIND,
        "startTimeUnixNano": at(0),
        "endTimeUnixNano": at(record.e2e_s),
        "attributes": _attributes(attributes | {f"tailtuner.{name}": getattr(record, name) for name in own}),
        "events": [
            {"name": name, "timeUnixNano": at(when_s)} for name, when_s in moments.items() if when_s is not None
        ],
        "status": {"code": _ERROR} if has_failed and record.is_judged else {},
    }


def _attributes(values: dict[str, Any]) -> list[dict[str, Any]]:
    kinds = {int: "intValue", float: "doubleValue", str: "stringValue"}
    return [
        {"key": key, "value": {kinds[type(value)]: value if type(value) is float else str(value)}}
        for key, value in values.items()
        if value not in (None, "")
    ]
