"""Replicas that serve the same model, with their router and breakers."""

from collections.abc import Sequence
from random import Random

from tuner.policies.lengths import Bins
from tuner.policies.routing import new_router
from tuner.policies.settings import Policies
from tuner.policies.tail import Breakers
from tuner.policies.traffic import Request, Upstream


class Pool:
    def __init__(self, upstreams: Sequence[Upstream], policies: Policies, rng: Random, bins: Bins | None) -> None:
        self.upstreams, self._members, self._bins = upstreams, set(upstreams), bins
        self.in_flight = sum(upstream.in_flight for upstream in upstreams)
        self.router = new_router(policies.router, upstreams, rng)
        self._reserved = [upstreams[each.start : each.stop] for each in bins.reserve(len(upstreams))] if bins else []
        self.breakers = None
        if policies.breaker_failures:
            self.breakers = Breakers(failures=policies.breaker_failures, open_s=policies.breaker_open_s)

    def count(self, upstream: Upstream, change: int) -> None:
        if upstream in self._members:
            self.in_flight += change
            self.router.count(upstream, change)
        else:  # It has left the pool, and is finishing what it had.
            upstream.in_flight += change

    def choose(self, request: Request, now_s: float) -> Upstream | None:
        """Never one that has the request already, and one that failed it only if there is no other."""
        candidates = self._reserved[self._bins.of(request.expected_tokens)] if self._bins else self.upstreams
        if request.attempts or request.failed_on or (self.breakers and self.breakers.open_until_s):
            usable = self._usable(candidates, request, now_s) or self._usable(self.upstreams, request, now_s)
            candidates = [upstream for upstream in usable if upstream not in request.failed_on] or usable
        return self.router.choose(candidates, now_s) if candidates else None

    def _usable(self, candidates: Sequence[Upstream], request: Request, now_s: float) -> list[Upstream]:
        barred = {attempt.upstream for attempt in request.attempts}
        if self.breakers:
            barred |= {each for each in self.breakers.open_until_s if not self.breakers.allows(each, now_s)}
        return [upstream for upstream in candidates if upstream not in barred]
