"""A request from its arrival to its record, its attempts at replicas, and the set of replicas that dispatches them.

Its reply comes from the one attempt that is chosen.
"""

import asyncio
import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from random import SystemRandom
from time import monotonic, time
from typing import Any

from benchmarks.load.reply import Reply
from benchmarks.record_layout import pack_gaps
from benchmarks.server_info import EMULATOR_OWNER, says_busy
from benchmarks.slo import Slo
from gateway.cache import Lookup
from gateway.clients import Client, Incoming
from gateway.exporters import Span
from gateway.messages import (
    BY_REASON,
    GENERATING,
    HOP_BY_HOP,
    BodySummary,
    Header,
    OwnReply,
    Route,
    WholeReply,
    fault_in,
    passed_on,
    rewritten,
    value_of,
)
from gateway.records import CANCELLED, GAVE_UP, Record, label
from gateway.replicas import Connection, Replica
from gateway.settings import UpstreamSettings
from tuner.policies.dispatcher import Dispatcher
from tuner.policies.lengths import LengthLearner
from tuner.policies.settings import Policies
from tuner.policies.traffic import DEADLINE, SERVER_ERROR, TIMEOUT, Attempt, Request, Timer, Upstream, slo_ratio_of

_CROSSING_S = 0.5  # The longest round trip in which a server's close and our request may have crossed.
_connecting: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.

_MAX_HELD_BYTES = 256 * 2**10
_MAX_OPENING_BYTES = 4096
_TEMPLATE_HEADER = b"x-tailtuner-template"
_STORED_ID = re.compile(rb'"id":\s*"([\w.:@-]{1,100})"')
_REPLACED = HOP_BY_HOP | {b"host", b"content-length", b"expect", b"accept-encoding"}

Member = tuple[Replica, UpstreamSettings]
OnEnd = Callable[[Record, Span | None], None]


class LiveAttempt:
    """One attempt at a request, on one replica."""

    meter: Reply

    def __init__(
        self, exchange: "Exchange", dispatched: Attempt, replica: Replica, upstream: UpstreamSettings, *, holds: bool
    ) -> None:
        self._exchange, self.dispatched, self.replica, self.upstream = exchange, dispatched, replica, upstream
        self.holds = holds  # Its reply is kept back until the first token, since another attempt may replace it.
        self.held = bytearray()
        self.opening = b""  # Of its reply's body, which may say why it has no tokens.
        self.degraded = ""
        self.status = 0
        self.head = b""
        self.is_stream = self.has_length = self.is_over = False
        self.connection: Connection | None = None
        self._request = b""

    def start(self, request: bytes) -> None:
        self._request = request
        self.replica.busy += 1
        if connection := self.replica.take():
            self._send_on(connection)
        else:
            self._connect()

    def cancel(self) -> None:
        if self.connection:
            self.connection.close()
        self._end()

    def got_head(self, status: int, phrase: bytes, headers: list[Header]) -> None:
        self.status, self._request = status, b""
        self.head = b"HTTP/1.1 %d %s\r\n%s" % (status, phrase, passed_on(headers, HOP_BY_HOP))
        self.has_length = status in (204, 304) or b"\ncontent-length:" in self.head.lower()
        self.is_stream = (
            status == 200
            and value_of(headers, b"content-type").lower().startswith(b"text/event-stream")
            and value_of(headers, b"content-encoding") in (b"", b"identity")
        )
        self.meter = self._exchange.route.stream() if self.is_stream else WholeReply()

    def got_body(self, body: bytes, is_whole: bool) -> None:
        if is_whole:
            self._end()
        self._exchange.received(self, body, is_whole)

    def lost(self, *, may_be_unread: bool) -> None:
        self.connection = None
        if may_be_unread and monotonic() - self.dispatched.sent_s < _CROSSING_S:
            return self._connect()
        self._end()
        self._exchange.ended(self, is_whole=False)

    def _connect(self) -> None:
        task = asyncio.create_task(self._send_on_new_connection())
        _connecting.add(task)
        task.add_done_callback(_connecting.discard)

    async def _send_on_new_connection(self) -> None:
        connection = await self.replica.connect()
        if self.is_over:
            if connection:
                self.replica.put(connection)
        elif connection and not connection.is_closing:
            self._send_on(connection)
        else:
            self.lost(may_be_unread=False)

    def _send_on(self, connection: Connection) -> None:
        self.connection = connection
        connection.send(self, self._request)

    def _end(self) -> None:
        self.replica.busy -= not self.is_over
        self.is_over, self.connection, self._request = True, None, b""
        self.dispatched.handle = None


class Exchange:
    _lookup: Lookup | None = None

    def __init__(
        self,
        client: Client,
        incoming: Incoming,
        route: Route,
        summary: BodySummary,
        replica_set: "ReplicaSet",
        cohort: str,
        span: Span | None,
        on_end: OnEnd,
    ) -> None:
        self._client, self._incoming, self.route, self.replica_set = client, incoming, route, replica_set
        self._span, self._on_end = span, on_end
        self._summary = summary
        expected_tokens = (
            replica_set.lengths.expected(summary.prompt_tokens, summary.max_tokens) if replica_set.lengths else 0.0
        )
        self.request = Request(incoming.arrived_s, summary.prompt_tokens, expected_tokens, cohort, self, summary.prefix)
        self.request.streams = summary.streams
        self._generates = route.operation in GENERATING and not summary.is_deferred
        self._unasked: list[tuple[ReplicaSet, Upstream]] = []
        self._chosen: LiveAttempt | None = None  # Once there is one, bytes have gone to the client.
        self._latest: LiveAttempt | None = None
        self._failed: LiveAttempt | None = None  # The last whose failure was a whole reply, which can be passed on.
        self._attempts, self._heard_s = 0, incoming.arrived_s
        self._is_chunked = self._was_slow = self._is_over = False

    def looked_up(self, lookup: Lookup) -> None:
        if self._is_over:
            return
        self._lookup = lookup
        if lookup.entry:
            return self._reply(lookup.entry.reply, "")
        self.request.arrived_s = monotonic()  # The policies neither learn from the embedding's time nor shed for it.
        self.replica_set.dispatcher.arrive(self.request)

    def ask_in_turn(self, places: list[tuple["ReplicaSet", Upstream]]) -> None:
        """Until one has the stored response."""
        (self.replica_set, upstream), *self._unasked = places
        self.request = replace(self.request, arrived_s=monotonic(), only_on=upstream, failed_on=(), is_over=False)
        self.replica_set.dispatcher.arrive(self.request)

    def send(self, attempt: LiveAttempt) -> None:
        incoming, replica = self._incoming, attempt.replica
        self._latest = attempt
        self._attempts += 1
        own, dropped = {b"accept-encoding": b"identity"}, _REPLACED  # A compressed reply cannot be timed.
        if self._span:
            own[b"traceparent"] = self._span.traceparent
            dropped = dropped | {b"traceparent"}
        body = self._body_for(attempt)
        if body or incoming.method == b"POST":
            own[b"content-length"] = b"%d" % len(body)
        attempt.start(replica.head_for(incoming, own, dropped) + body)

    def received(self, attempt: LiveAttempt, body: bytes, is_whole: bool) -> None:
        now_s = self._heard_s = monotonic()
        meter = attempt.meter
        if meter.first_at is None:
            attempt.opening += body[: _MAX_OPENING_BYTES - len(attempt.opening)]
        if attempt is self._chosen:
            if body or is_whole:
                self._client.write(self._framed(body, is_whole))
            meter.feed(body, now_s)
        else:
            meter.feed(body, now_s)
            attempt.held += body
            has_begun = meter.first_at is not None or (attempt.status == 200 and not attempt.is_stream)
            if not attempt.holds or has_begun:
                self._choose(attempt, is_whole)
            elif len(attempt.held) > _MAX_HELD_BYTES:
                self._choose(attempt, is_whole)
                self.replica_set.dispatcher.first_token(attempt.dispatched, now_s)
        if attempt.status == 200 and (meter.first_at or not attempt.is_stream):
            if self.route.operation:
                attempt.replica.served(now_s)
            if self.request.first_token_s is None:
                self.replica_set.dispatcher.first_token(attempt.dispatched, now_s)
        if is_whole:
            self.ended(attempt, is_whole=True)

    def ended(self, attempt: LiveAttempt, *, is_whole: bool) -> None:
        now_s, dispatcher, status = monotonic(), self.replica_set.dispatcher, attempt.status
        if status in (0, 404) and self._unasked and not self._chosen:
            dispatcher.abandon(self.request, now_s)
            return self.ask_in_turn(self._unasked)
        if status == 200:
            fault = fault_in(attempt.meter, is_whole=is_whole)
        else:
            fault = f"http_{status}" if status else "connection"
        is_callers_own = is_whole and (200 < status < 500 or status == 501) and status != 429  # 501: no such task.
        if fault and not is_callers_own:
            self._failed = attempt if is_whole else self._failed
            if self._chosen:
                self.request.first_token_s = self.request.first_token_s or now_s  # Which rules a retry out.
                self._finish(fault, is_whole=is_whole)
            if not (is_full := says_busy(status, attempt.opening)):
                attempt.replica.failed(now_s)
            return dispatcher.failed(attempt.dispatched, now_s, is_full=is_full)
        if not self._chosen:
            self._choose(attempt, is_whole)
        if not fault and self.request.first_token_s is None:
            dispatcher.first_token(attempt.dispatched, now_s)
        if fault or self._was_slow or self._is_outside_slo:  # Its time says nothing about the server.
            dispatcher.abandon(self.request, now_s)
        else:
            tokens = attempt.meter.usage_tokens or attempt.meter.outputs
            self.replica_set.generates |= self._generates and tokens > 0
            dispatcher.finished(attempt.dispatched, now_s, tokens // attempt.meter.choices or 1, attempt.meter.gaps)
        self._finish(fault, is_whole=is_whole)

    def refuse(self, reason: str) -> None:
        if self._is_over:
            return
        if self._chosen:
            return self._finish(reason, is_whole=False)
        if attempt := self._failed:
            self._choose(attempt, True)
            return self._finish("stream_error" if attempt.status == 200 else f"http_{attempt.status}", is_whole=True)
        self._reply(BY_REASON[reason], "connection" if reason == SERVER_ERROR else reason)

    def client_left(self) -> None:
        now_s, attempt = monotonic(), self._chosen
        if attempt and attempt.meter.done:  # Some clients leave at [DONE], before HTTP's own ending.
            attempt.cancel()
            return self.ended(attempt, is_whole=False)
        self.replica_set.dispatcher.abandon(self.request, now_s)
        self._finish(GAVE_UP if self.is_late(now_s) else CANCELLED, is_whole=False)

    def is_late(self, now_s: float) -> bool:
        """Already, and not by the caller's own doing."""
        if self._was_slow or self._is_outside_slo or not self.route.operation:
            return False
        arrived_s, tokens = self._incoming.arrived_s, max(self._chosen.meter.outputs, 1) if self._chosen else 1
        ttft_s = (self.request.first_token_s or now_s) - arrived_s
        gap_s = math.nan
        if self._chosen and (gaps := self._chosen.meter.gaps).last_at:
            gap_s = max(now_s - min(gaps.last_at.values()), gaps.longest_s)
        clear = ("e2e", "ttft", "max_itl") if self._summary.streams else ("e2e",)  # The others show only at the end.
        objectives = (each for each in self.replica_set.slo if each.metric in clear and not each.output_range)
        return any((slo_ratio_of(each, ttft_s, now_s - arrived_s, tokens, gap_s) or 0) > 1 for each in objectives)

    @property
    def _is_outside_slo(self) -> bool:
        return self._summary.is_deferred or (self.replica_set.generates and not self._generates)

    def set_paused(self, is_paused: bool) -> None:
        self._was_slow, self._heard_s = True, monotonic()
        if self._chosen and self._chosen.connection:
            self._chosen.connection.set_paused(is_paused)

    def check(self, now_s: float, timeout_s: float) -> None:
        if now_s - self._heard_s > timeout_s and self._client.paused_since_s is None:
            self.replica_set.dispatcher.abandon(self.request, now_s)
            self.refuse(TIMEOUT)

    def _body_for(self, attempt: LiveAttempt) -> bytes | bytearray:
        cap, model, summary = self.request.max_tokens, attempt.upstream.model, self._summary
        if not (cap and summary.is_readable and self.route.length_key) or 0 < summary.max_tokens <= cap:
            cap = None
        attempt.degraded = ", ".join([f"max_tokens={cap}"] * bool(cap) + ["fallback"] * attempt.upstream.fallback)
        if not (cap or (model and summary.is_readable)):
            return self._incoming.body
        return rewritten(bytes(self._incoming.body), model=model, max_tokens=cap, length_key=self.route.length_key)

    def _reply(self, reply: OwnReply, fault: str) -> None:
        reply = reply.for_target(self._incoming.target)
        self._client.write(reply.head() + self._end_of_head() + reply.body)
        self._finish(fault, is_whole=True)

    def _end_of_head(self) -> bytes:
        return (self._lookup.header if self._lookup else b"") + self._client.end_of_head()

    def _choose(self, attempt: LiveAttempt, is_whole: bool) -> None:
        self._chosen, head = attempt, attempt.head
        self._is_chunked = self._incoming.takes_chunks and not attempt.has_length
        if self._is_chunked:
            head += b"transfer-encoding: chunked\r\n"
        if attempt.degraded:
            head += b"x-tailtuner-degraded: %s\r\n" % attempt.degraded.encode()
        self._client.write(head + self._end_of_head() + self._framed(bytes(attempt.held), is_whole))
        attempt.held.clear()

    def _framed(self, body: bytes, is_whole: bool) -> bytes:
        if self._lookup:
            self._lookup.saw(body)
        if not self._is_chunked:
            return body
        chunk = b"%x\r\n%s\r\n" % (len(body), body) if body else b""
        return chunk + b"0\r\n\r\n" if is_whole else chunk

    def _finish(self, fault: str, *, is_whole: bool) -> None:
        self._is_over = True
        if self._latest and self.request.first_token_s is None and fault in (GAVE_UP, DEADLINE, TIMEOUT):
            self._latest.replica.failed(monotonic())  # A hung engine's server still answers a probe.
        lookup, attempt = self._lookup, self._chosen
        if lookup and attempt and not (fault or attempt.degraded) and lookup.version == self.replica_set.version:
            lookup.keep(attempt.head, has_limit=bool(self._summary.max_tokens))
        if attempt and self._incoming.target.startswith(b"/v1/responses"):
            attempt.replica.stored_ids += map(bytes.decode, _STORED_ID.findall(attempt.opening)[:1])
        self._client.finish(is_whole=is_whole)
        if self.route.operation:
            self._on_end(self._record(fault), self._span)
        self._chosen = self._latest = self._failed = self.request.owner = None  # Each refers back to us.

    def _record(self, fault: str) -> Record:
        now_s, arrived_s, summary = monotonic(), self._incoming.arrived_s, self._summary
        record = Record(
            start_s=round(time() - (now_s - arrived_s), 6),
            e2e_s=round(now_s - arrived_s, 6),
            prompt_tokens=summary.prompt_tokens,
            max_tokens=summary.max_tokens,
            status=fault or "ok",
            cohort=self.request.cohort,
            template=label(value_of(self._incoming.headers, _TEMPLATE_HEADER)) or summary.template,
            operation=self.route.operation,
            set=self.replica_set.name,
            attempts=self._attempts,
            outside_slo=self._is_outside_slo,
            cache=self._lookup.result if self._lookup else "",
        )
        if attempt := self._chosen or self._latest:
            record.upstream = attempt.replica.url
            record.version = attempt.upstream.version
            record.degraded = attempt.degraded
            record.queue_s = round(attempt.dispatched.sent_s - arrived_s, 6)
        if attempt and attempt.status == 200:
            meter = attempt.meter
            model = attempt.upstream.model or summary.model  # A server knew it.
            record.model = label(model.encode(errors="replace"))
            record.prompt_tokens = meter.prompt_tokens or summary.prompt_tokens
            record.output_tokens, record.burst_tokens = meter.usage_tokens or meter.outputs, meter.burst_tokens
            record.estimated, record.simulated = meter.prompt_tokens is None, EMULATOR_OWNER.encode() in attempt.head
            if meter.first_at is not None:
                record.ttft_s = round(meter.first_at - arrived_s, 6)
                record.e2e_s = record.e2e_s if fault else round(meter.last_at - arrived_s, 6)
            record.cached_tokens = meter.cached_tokens if meter.cached_tokens >= 0 else None
            record.choices = meter.choices
            if fault and not meter.done:
                meter.gaps.wait_until(now_s)
            if meter.gaps.longest_s >= 0 and not self._was_slow:  # A slow reader made gaps, and hid the server's.
                record.max_itl_s, record.itl_histogram = round(meter.gaps.longest_s, 6), pack_gaps(meter.gaps.counts)
                record.stall_ended_s = round(meter.gaps.longest_ended_at - arrived_s, 6)
            if self.replica_set.lengths and self._generates and not fault:
                self.replica_set.lengths.observe(summary.prompt_tokens, summary.max_tokens, record.output_tokens)
        record.context_tokens = record.prompt_tokens + record.output_tokens
        return record


class ReplicaSet:
    """The replicas behind one dispatcher, and the runtime that its policies drive."""

    def __init__(self, name: str, members: Sequence[Member], policies: Policies, slo: Slo) -> None:
        self.name, self._loop = name, asyncio.get_running_loop()
        self._upstreams: dict[tuple[str, bool], Upstream] = {}
        self.members: dict[Upstream, Member] = {}
        self.lengths: LengthLearner | None = None
        self.generates = False  # Until it has, as a model for embeddings never does, the SLO is about all requests.
        self._take(members, policies, slo)
        self.dispatcher = Dispatcher(self, list(self.members), policies, slo=slo, seed=SystemRandom().getrandbits(32))

    @property
    def version(self) -> Hashable:
        """It changes whenever a replica may have begun to serve another model."""
        own = (member for member in self.members.values() if not member[1].fallback)
        return frozenset((replica.life, each.model, each.version) for replica, each in own)

    def update(self, members: Sequence[Member], policies: Policies, slo: Slo) -> None:
        """Requests in flight go on, and count against the new limit."""
        if (list(members), policies, slo) != (list(self.members.values()), self.policies, self.slo):
            self._take(members, policies, slo)
            self._reconfigure()

    def learn(self) -> None:
        if self.lengths and self.lengths.learn() and self.policies.bins > 1:
            self._reconfigure()

    def send(self, attempt: Attempt) -> None:
        exchange = attempt.request.owner
        holds = self._may_replace_attempts or bool(attempt.request.only_on)
        attempt.handle = LiveAttempt(exchange, attempt, *self.members[attempt.upstream], holds=holds)
        exchange.send(attempt.handle)

    def cancel(self, attempt: Attempt) -> None:
        if attempt.handle:
            attempt.handle.cancel()

    def refuse(self, request: Request, reason: str) -> None:
        if request.owner:
            request.owner.refuse(reason)

    def call_at(self, time_s: float, timer: Timer, argument: Any) -> None:
        self._loop.call_later(max(time_s - monotonic(), 0), _fire, timer, argument, time_s)

    def _take(self, members: Sequence[Member], policies: Policies, slo: Slo) -> None:
        known = self._upstreams
        self.members = {
            known.setdefault((each.url, each.fallback), Upstream(len(known), each.fallback)): (replica, each)
            for replica, each in members
        }
        self.policies, self.slo = policies, slo
        self._may_replace_attempts = bool(
            policies.hedge or policies.retries or policies.retry_after_s or policies.deadline_s
        )
        self.lengths = LengthLearner(policies, self.lengths) if policies.uses_lengths else None

    def _reconfigure(self) -> None:
        bins = self.lengths.bins if self.lengths else None
        self.dispatcher.reconfigure(list(self.members), self.policies, monotonic(), slo=self.slo, bins=bins)


def _fire(timer: Timer, argument: Any, time_s: float) -> None:
    timer(argument, max(monotonic(), time_s))  # The loop rounds to a millisecond, so it can be early.
