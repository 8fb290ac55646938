"""One request, from its arrival to its record. Its reply comes from the one leg that is chosen."""

from time import monotonic, time
from typing import TYPE_CHECKING

from benchmarks.server_info import EMULATOR_OWNER
from gateway.bodies import read_body, rewritten
from gateway.clients import Client, Incoming
from gateway.heads import BY_REASON, HOP_BY_HOP, passed_on, value_of
from gateway.legs import Leg
from gateway.meters import fault_in
from gateway.records import CANCELLED, GAVE_UP, Record, label
from gateway.routes import Route
from gateway.spans import new_span
from tuner.policies.strain import strain_of
from tuner.policies.traffic import SERVER_ERROR, TIMEOUT, Request

if TYPE_CHECKING:
    from gateway.lanes import Lane
    from gateway.proxy import Proxy

_MAX_HELD_BYTES = 256 * 2**10
_TEMPLATE_HEADER = b"x-tailtuner-template"
_REPLACED = HOP_BY_HOP | {b"host", b"content-length", b"expect", b"accept-encoding"}


class Exchange:
    def __init__(self, proxy: "Proxy", client: Client, incoming: Incoming, route: Route, lane: "Lane") -> None:
        self._proxy, self._client, self._incoming, self.route, self.lane = proxy, client, incoming, route, lane
        asked = self._asked = read_body(bytes(incoming.body))
        expected_tokens = lane.lengths.expected(asked) if lane.lengths else 0.0
        self.request = Request(
            incoming.arrived_s, asked.prompt_tokens, expected_tokens, proxy.cohort_of(incoming), self
        )
        self.request.streams = asked.streams
        self._span = new_span(incoming.headers) if proxy.spans is not None and route.operation else None
        self._chosen: Leg | None = None  # Once there is one, bytes have gone to the client.
        self._latest: Leg | None = None
        self._failed: Leg | None = None  # The last whose failure was a whole reply, which can be passed on.
        self._attempts, self._heard_s = 0, incoming.arrived_s
        self._is_chunked = self._was_slow = self._is_over = False

    def send(self, leg: Leg) -> None:
        incoming, replica = self._incoming, leg.replica
        self._latest = leg
        self._attempts += 1
        own = {b"host": replica.host_header, b"accept-encoding": b"identity"}  # A compressed reply cannot be timed.
        dropped = _REPLACED
        if incoming.caller:  # Its key is for the gateway alone, and nobody else is lent the replica's.
            own |= replica.credentials
            dropped = dropped.union(own, [b"authorization"])
        if self._span:
            own[b"traceparent"] = self._span.traceparent
            dropped = dropped | {b"traceparent"}
        body = self._body_for(leg)
        if body or incoming.method == b"POST":
            own[b"content-length"] = b"%d" % len(body)
        lines = b"".join([b"%s: %s\r\n" % each for each in own.items()]) + passed_on(incoming.headers, dropped)
        leg.start(b"%s %s%s HTTP/1.1\r\n%s\r\n%s" % (incoming.method, replica.prefix, incoming.target, lines, body))

    def received(self, leg: Leg, body: bytes, is_whole: bool) -> None:
        now_s = self._heard_s = monotonic()
        meter = leg.meter
        if leg is self._chosen:
            if body or is_whole:
                self._client.write(self._framed(body, is_whole))
            meter.feed(body, now_s)
        else:
            meter.feed(body, now_s)
            leg.held += body
            has_begun = meter.first_at is not None or (leg.status == 200 and not leg.is_stream)
            if not leg.holds or has_begun:
                self._choose(leg, is_whole)
            elif len(leg.held) > _MAX_HELD_BYTES:
                self._choose(leg, is_whole)
                self.lane.dispatcher.first_token(leg.attempt, now_s)
        if self.request.first_token_s is None and leg.status == 200 and (meter.first_at or not leg.is_stream):
            self.lane.dispatcher.first_token(leg.attempt, now_s)
        if is_whole:
            self.ended(leg, is_whole=True)

    def ended(self, leg: Leg, *, is_whole: bool) -> None:
        now_s, dispatcher, status = monotonic(), self.lane.dispatcher, leg.status
        if status == 200:
            fault = fault_in(leg.meter, is_whole=is_whole)
        else:
            fault = f"http_{status}" if status else "connection"
        is_callers_own = is_whole and 200 < status < 500 and status != 429
        if fault and not is_callers_own:
            self._failed = leg if is_whole else self._failed
            if self._chosen:
                self.request.first_token_s = self.request.first_token_s or now_s  # Which rules a retry out.
                self._finish(fault, is_whole=is_whole)
            return dispatcher.failed(leg.attempt, now_s)
        if not self._chosen:
            self._choose(leg, is_whole)
        if not fault and self.request.first_token_s is None:
            dispatcher.first_token(leg.attempt, now_s)
        if fault or self._was_slow:  # Its time says nothing about the server.
            dispatcher.abandon(self.request, now_s)
        else:
            dispatcher.finished(leg.attempt, now_s, leg.meter.usage_tokens or leg.meter.outputs or 1)
        self._finish(fault, is_whole=is_whole)

    def refuse(self, reason: str) -> None:
        if self._is_over:
            return
        if self._chosen:
            return self._finish(reason, is_whole=False)
        if leg := self._failed:
            self._choose(leg, True)
            return self._finish("stream_error" if leg.status == 200 else f"http_{leg.status}", is_whole=True)
        reply = BY_REASON[reason]
        self._client.write(reply.head() + self._client.end_of_head() + reply.body)
        self._finish("connection" if reason == SERVER_ERROR else reason, is_whole=True)

    def client_left(self) -> None:
        now_s, leg = monotonic(), self._chosen
        if leg and leg.meter.done:  # Some clients leave at [DONE], before HTTP's own ending.
            leg.cancel()
            return self.ended(leg, is_whole=False)
        self.lane.dispatcher.abandon(self.request, now_s)
        self._finish(GAVE_UP if self.is_late(now_s) else CANCELLED, is_whole=False)

    def is_late(self, now_s: float) -> bool:
        """Already, and not by the caller's own doing."""
        if self._was_slow or not self.route.operation:
            return False
        arrived_s, tokens = self.request.arrived_s, max(self._chosen.meter.outputs, 1) if self._chosen else 1
        ttft_s = (self.request.first_token_s or now_s) - arrived_s
        clear = ("e2e", "ttft") if self._asked.streams else ("e2e",)  # The others depend on the final length.
        objectives = (each for each in self.lane.slo if each.metric in clear and not each.output_range)
        return any((strain_of(each, ttft_s, now_s - arrived_s, tokens) or 0) > 1 for each in objectives)

    def set_paused(self, is_paused: bool) -> None:
        self._was_slow, self._heard_s = True, monotonic()
        if self._chosen and self._chosen.connection:
            self._chosen.connection.set_paused(is_paused)

    def check(self, now_s: float) -> None:
        if now_s - self._heard_s > self._proxy.settings.timeout_s and self._client.paused_since_s is None:
            self.lane.dispatcher.abandon(self.request, now_s)
            self.refuse(TIMEOUT)

    def _body_for(self, leg: Leg) -> bytes | bytearray:
        cap, model, asked = self.request.max_tokens, leg.upstream.model, self._asked
        if not (cap and asked.is_readable and self.route.length_key) or 0 < asked.max_tokens <= cap:
            cap = None
        leg.degraded = ", ".join([f"max_tokens={cap}"] * bool(cap) + ["fallback"] * leg.upstream.fallback)
        if not (cap or (model and asked.is_readable)):
            return self._incoming.body
        return rewritten(bytes(self._incoming.body), model=model, max_tokens=cap, length_key=self.route.length_key)

    def _choose(self, leg: Leg, is_whole: bool) -> None:
        self._chosen, head = leg, leg.head
        self._is_chunked = self._incoming.takes_chunks and not leg.has_length
        if self._is_chunked:
            head += b"transfer-encoding: chunked\r\n"
        if leg.degraded:
            head += b"x-tailtuner-degraded: %s\r\n" % leg.degraded.encode()
        self._client.write(head + self._client.end_of_head() + self._framed(bytes(leg.held), is_whole))
        leg.held.clear()

    def _framed(self, body: bytes, is_whole: bool) -> bytes:
        if not self._is_chunked:
            return body
        chunk = b"%x\r\n%s\r\n" % (len(body), body) if body else b""
        return chunk + b"0\r\n\r\n" if is_whole else chunk

    def _finish(self, fault: str, *, is_whole: bool) -> None:
        self._is_over = True
        self._client.finish(is_whole=is_whole)
        if self.route.operation:
            self._proxy.note(self._record(fault), self._span)
        self._chosen = self._latest = self._failed = self.request.owner = None  # Each refers back to us.

    def _record(self, fault: str) -> Record:
        now_s, arrived_s, asked, leg = monotonic(), self.request.arrived_s, self._asked, self._chosen or self._latest
        record = Record(
            start_s=round(time() - (now_s - arrived_s), 6),
            e2e_s=round(now_s - arrived_s, 6),
            prompt_tokens=asked.prompt_tokens,
            max_tokens=asked.max_tokens,
            status=fault or "ok",
            cohort=self.request.cohort,
            template=label(value_of(self._incoming.headers, _TEMPLATE_HEADER)) or asked.template,
            operation=self.route.operation,
            set=self.lane.name,
            attempts=self._attempts,
        )
        if leg:
            record.upstream, record.version, record.degraded = leg.replica.url, leg.upstream.version, leg.degraded
            record.queue_s = round(leg.attempt.sent_s - arrived_s, 6)
        if leg and leg.status == 200:
            meter = leg.meter
            record.model = label((leg.upstream.model or asked.model).encode(errors="replace"))  # A server knew it.
            record.prompt_tokens = meter.prompt_tokens or asked.prompt_tokens
            record.output_tokens = meter.usage_tokens or meter.outputs
            record.estimated, record.simulated = meter.prompt_tokens is None, EMULATOR_OWNER.encode() in leg.head
            if meter.first_at is not None:
                record.ttft_s = round(meter.first_at - arrived_s, 6)
                record.e2e_s = record.e2e_s if fault else round(meter.last_at - arrived_s, 6)
            if self.lane.lengths and not fault:
                self.lane.lengths.observe(asked, record.output_tokens)
        record.context_tokens = record.prompt_tokens + record.output_tokens
        return record
