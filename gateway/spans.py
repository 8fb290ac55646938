"""W3C trace context, and a span for each request in OTLP's JSON encoding."""

import re
from collections.abc import Sequence
from random import getrandbits
from typing import Any, NamedTuple

import msgspec

from gateway.heads import Header, value_of
from gateway.records import Record

_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")
_SERVER_KIND = 2
_ERROR = 2


class Span(NamedTuple):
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


def encode_spans(spans: Sequence[tuple[Span, Record]]) -> bytes:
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
        "gen_ai.request.max_tokens": record.max_tokens,
        "gen_ai.usage.input_tokens": 0 if record.estimated else record.prompt_tokens,
        "gen_ai.usage.output_tokens": 0 if record.estimated else record.output_tokens,
        "error.type": record.status if has_failed else "",
    }
    own = ("cohort", "template", "version", "set", "upstream", "attempts", "degraded")
    moments = {"sent": record.queue_s, "first token": record.ttft_s}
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
    return [
        {"key": key, "value": {"intValue" if isinstance(value, int) else "stringValue": str(value)}}
        for key, value in values.items()
        if value
    ]
