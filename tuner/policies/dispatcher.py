"""Joins the policies: it is told what happened, and tells its runtime what to send, cancel or refuse.

Every request that arrives ends exactly once: by `finished`, by `abandon`, or by the runtime's `refuse`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from benchmarks.slo import Slo
from tuner.policies.admission import AdaptiveLimit, ConcurrencyLimit, Queue, RateLimit, Shedder
from tuner.policies.lengths import Bins
from tuner.policies.routers import Pool
from tuner.policies.settings import Policies
from tuner.policies.tail import Degrader, Hedger, Retrier
from tuner.policies.traffic import (
    DEADLINE,
    RATE_LIMITED,
    SERVER_ERROR,
    SHED,
    TIMEOUT,
    UNAVAILABLE,
    Attempt,
    Gaps,
    Request,
    Runtime,
    Upstream,
)

_LEAST_TOKEN_S, _FEWEST_BUFFERED = 0.0001, 8  # So many tokens that come faster than this were buffered on the way.


@dataclass(slots=True)
class Tally:
    requests: int = 0
    attempts: int = 0
    hedges: int = 0
    retries: int = 0
    spilled: int = 0


class Dispatcher:
    """With `bins`, each bin's requests go to the replicas that are reserved for it."""

    _hedger: Hedger | None

    def __init__(
        self,
        runtime: Runtime,
        upstreams: Sequence[Upstream],
        policies: Policies,
        *,
        slo: Slo = (),
        bins: Bins | None = None,
        seed: int = 0,
    ) -> None:
        self._runtime, self._rng, self.tally = runtime, Random(f"policies {seed}"), Tally()
        self._configure(upstreams, policies, slo, bins)

    def reconfigure(
        self, upstreams: Sequence[Upstream], policies: Policies, now_s: float, *, slo: Slo, bins: Bins | None = None
    ) -> None:
        """No request is lost. An upstream that stays must be the same object."""
        queue, limit, hedger, before = self.queue, self.limit, self._hedger, self._policies
        for gone in self._upstreams.difference(upstreams):  # If it returns, it will have been restarted.
            gone.prefixes.clear()
        self._configure(upstreams, policies, slo, bins)
        if isinstance(self.limit, AdaptiveLimit):
            self.limit.take_over(limit)
        if policies == before:
            self._hedger = hedger
        while queue.length:
            self.queue.push(queue.pop())
        self._fill_slots(now_s)

    def _configure(self, upstreams: Sequence[Upstream], policies: Policies, slo: Slo, bins: Bins | None) -> None:
        self._upstreams, self._policies, rng = set(upstreams), policies, self._rng
        self._main = Pool([each for each in upstreams if not each.is_fallback], policies, rng, bins)
        self._fallback = Pool([each for each in upstreams if each.is_fallback], policies, rng, None)
        self.queue, most = Queue(policies), policies.limit or math.inf
        self.limit = ConcurrencyLimit(most)
        if policies.adaptive_limit:
            self.limit = AdaptiveLimit(slo, replicas=len(self._main.upstreams), most=most)
        self._rate_limit = RateLimit(policies.rate_limit_rps) if policies.rate_limit_rps else None
        self._shedder = None if policies.max_queue_s is None else Shedder(policies.max_queue_s)
        self._hedger = Hedger(policies) if policies.hedge else None
        self._retrier = Retrier(policies, rng)
        self._degrader = Degrader(policies) if policies.degrade_above else None

    def arrive(self, request: Request) -> None:
        now_s = request.arrived_s
        self.tally.requests += 1
        if self._rate_limit and not self._rate_limit.admits(now_s):
            return self._refuse(request, RATE_LIMITED, now_s)
        if self._hedger:
            self._hedger.budget.earn()
        if self._retrier.budget:
            self._retrier.budget.earn()
        if self._degrader:
            self._degrader.apply(request, self._main.in_flight + self.queue.length)
        if self._policies.deadline_s:
            self._runtime.call_at(now_s + self._policies.deadline_s, self._expire, request)
        self._admit(request, now_s)

    def first_token(self, attempt: Attempt, now_s: float) -> None:
        """From here on, bytes have gone to the client: the request is neither hedged nor retried."""
        request = attempt.request
        request.first_token_s = now_s
        if isinstance(self.limit, AdaptiveLimit) and request.streams and not attempt.upstream.is_fallback:
            queued_s = self._queued_s(attempt)
            self.limit.began(attempt.concurrency, queued_s, queued_s + now_s - attempt.sent_s, attempt.own_s(now_s))
        attempt.upstream.turn_s, attempt.upstream.may_be_full = now_s, True
        attempt.set_waiting(False)
        if self._hedger and request.streams:
            self._hedger.observe(now_s - request.attempts[0].sent_s)
        pool = self._pool_of(attempt)
        pool.router.began(attempt.upstream, request)
        if pool.breakers:
            pool.breakers.succeeded(attempt.upstream)
        if len(request.attempts) > 1:
            for loser in request.attempts:
                if loser is not attempt:
                    self._cancel(loser, now_s)
        if self.queue.length:
            self._fill_slots(now_s)

    def finished(self, attempt: Attempt, now_s: float, output_tokens: int, gaps: Gaps | None = None) -> None:
        request, service_s = attempt.request, now_s - attempt.sent_s
        request.is_over = True
        if attempt.upstream.may_be_full:
            attempt.upstream.turn_s, attempt.upstream.may_be_full = now_s, False
        if isinstance(self.limit, AdaptiveLimit) and not attempt.upstream.is_fallback:
            self._report_to(self.limit, attempt, now_s, output_tokens, gaps)
        if self._shedder:
            self._shedder.observe(service_s)
        pool = self._release(attempt)
        pool.router.observe(attempt.upstream, service_s, output_tokens, now_s)
        pool.full_until_s.pop(attempt.upstream, None)
        if self.queue.length:
            self._fill_slots(now_s)

    def failed(self, attempt: Attempt, now_s: float, reason: str = SERVER_ERROR, *, is_full: bool = False) -> None:
        """With `is_full`, the replica said that it has no room, which only a live one can."""
        request, pool = attempt.request, self._release(attempt)
        if is_full:
            pool.note_full(attempt.upstream, now_s)
        elif pool.breakers:
            pool.breakers.failed(attempt.upstream, now_s)
        request.failed_on += (attempt.upstream,)
        if not request.attempts:
            wait_s = self._retrier.wait_s(len(request.failed_on)) if request.first_token_s is None else None
            if wait_s is None:
                self._refuse(request, reason, now_s)
            else:
                self._runtime.call_at(now_s + wait_s, self._admit, request)
        self._fill_slots(now_s)

    def abandon(self, request: Request, now_s: float) -> None:
        """Its client has left."""
        self._drop(request, now_s)
        self._fill_slots(now_s)

    def _report_to(self, limit: AdaptiveLimit, attempt: Attempt, now_s: float, tokens: int, gaps: Gaps | None) -> None:
        request, since_s = attempt.request, attempt.sent_s - self._queued_s(attempt)
        e2e_s, ttft_s = now_s - since_s, (request.first_token_s or now_s) - since_s
        is_buffered = tokens >= _FEWEST_BUFFERED and e2e_s - ttft_s < _LEAST_TOKEN_S * tokens
        streamed = request.streams and not is_buffered
        # Until its first token it waited only for those before it. After that, it shared the server with newcomers.
        decoding_share = (1 - ttft_s / e2e_s if e2e_s else 0) if streamed else 0.5
        concurrency = attempt.concurrency + decoding_share * (self._main.in_flight - attempt.concurrency) / 2
        limit.observe(concurrency, ttft_s if streamed else None, e2e_s, tokens, gaps if streamed else None)

    def _queued_s(self, attempt: Attempt) -> float:
        """A longer wait than shedding allows is no fault of the limit, and a lower one would lengthen it."""
        return min(attempt.sent_s - attempt.request.arrived_s, self._policies.max_queue_s or 0)

    def _admit(self, request: Request, now_s: float) -> None:
        if request.is_over:
            return
        if request.needs_fallback or (not self.queue.length and self._has_slot()):
            return self._start(request, now_s)
        shedder = self._shedder
        ahead = self.queue.length if self._policies.queue == "first-come" else 0  # In another order it may overtake.
        if shedder and shedder.is_hopeless(ahead, self.limit.slots):
            return self._refuse(request, SHED, now_s)
        self.queue.push(request)
        if shedder:
            self._runtime.call_at(now_s + shedder.max_queue_s, self._shed, (request, len(request.failed_on)))

    def _has_slot(self) -> bool:
        return self._main.in_flight < self.limit.slots or self._may_spill()

    def _may_spill(self) -> bool:
        """The fallback pool takes as many for each of its replicas as the main one does."""
        share = len(self._fallback.upstreams) / (len(self._main.upstreams) or 1)
        return self._policies.spill and self._fallback.in_flight < share * self.limit.slots

    def _fill_slots(self, now_s: float) -> None:
        while self.queue.length and self._has_slot():
            self._start(self.queue.pop(), now_s)

    def _start(self, request: Request, now_s: float) -> None:
        upstream = None
        if not request.needs_fallback and self._main.in_flight < self.limit.slots:
            upstream = self._main.choose(request, now_s)
        if (upstream is None or self._main.is_full(upstream, now_s)) and (request.needs_fallback or self._may_spill()):
            upstream = self._fallback.choose(request, now_s) or upstream
            self.tally.spilled += bool(upstream and upstream.is_fallback and not request.needs_fallback)
        if request.only_on:
            upstream = request.only_on if request.only_on in self._upstreams else None
        if upstream is None:
            return self._refuse(request, UNAVAILABLE, now_s)
        if request.failed_on:
            self.tally.retries += 1
        attempt = self._send(request, upstream, now_s)
        # A reply that comes whole is usually late because it is long, so only a delay that was given hedges it.
        if self._hedger and self._hedger.after_s is not None and (request.streams or self._policies.hedge_after_s):
            self._runtime.call_at(now_s + self._hedger.after_s, self._hedge, attempt)

    def _send(self, request: Request, upstream: Upstream, now_s: float) -> Attempt:
        pool = self._fallback if upstream.is_fallback else self._main
        pool.count(upstream, 1)
        self.tally.attempts += 1
        attempt = Attempt(request, upstream, now_s, pool.in_flight)
        attempt.set_waiting(request.streams)
        request.attempts += (attempt,)
        if pool.breakers:
            pool.breakers.sent(upstream, now_s)
        if self._policies.retry_after_s and request.streams:
            self._runtime.call_at(now_s + self._policies.retry_after_s, self._give_up_on, attempt)
        self._runtime.send(attempt)
        return attempt

    def _hedge(self, attempt: Attempt, now_s: float) -> None:
        request, pool = attempt.request, self._pool_of(attempt)
        if not attempt.is_live or request.first_token_s is not None or pool.in_flight >= self.limit.slots:
            return
        if not self._hedger or request.only_on or not (upstream := pool.choose(request, now_s)):
            return
        waited_s = now_s - attempt.sent_s
        if self._hedger.affords(waited_s):
            self.tally.hedges += 1
            self._send(request, upstream, now_s)
        elif waited_s:  # If it is still silent after as long again, it needs a hedge more than those that took them.
            self._runtime.call_at(now_s + waited_s, self._hedge, attempt)

    def _give_up_on(self, attempt: Attempt, now_s: float) -> None:
        if attempt.is_live and attempt.request.first_token_s is None:
            self._runtime.cancel(attempt)
            self._pool_of(attempt).router.observe(attempt.upstream, now_s - attempt.sent_s, 0, now_s)
            self.failed(attempt, now_s, TIMEOUT)

    def _expire(self, request: Request, now_s: float) -> None:
        if not request.is_over and request.first_token_s is None and (request.streams or not request.attempts):
            self._refuse(request, DEADLINE, now_s)
            self._fill_slots(now_s)

    def _shed(self, waiter: tuple[Request, int], now_s: float) -> None:
        request, failures = waiter
        if request.is_queued and len(request.failed_on) == failures:  # A retry's wait has its own timer.
            self._refuse(request, SHED, now_s)

    def _refuse(self, request: Request, reason: str, now_s: float) -> None:
        self._drop(request, now_s)
        self._runtime.refuse(request, reason)

    def _drop(self, request: Request, now_s: float) -> None:
        request.is_over = True
        if request.is_queued:
            self.queue.remove(request)
        for attempt in request.attempts:
            self._cancel(attempt, now_s)

    def _cancel(self, attempt: Attempt, now_s: float) -> None:
        pool = self._release(attempt)
        if attempt.request.first_token_s in (None, now_s):  # Its silence so far is news about its replica.
            pool.router.observe(attempt.upstream, now_s - attempt.sent_s, 0, now_s)
        self._runtime.cancel(attempt)

    def _release(self, attempt: Attempt) -> Pool:
        request, pool = attempt.request, self._pool_of(attempt)
        attempt.is_live = False
        attempt.set_waiting(False)
        pool.count(attempt.upstream, -1)
        others = request.attempts
        request.attempts = tuple(each for each in others if each is not attempt) if len(others) > 1 else ()
        return pool

    def _pool_of(self, attempt: Attempt) -> Pool:
        return self._fallback if attempt.upstream.is_fallback else self._main
