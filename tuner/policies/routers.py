"""Which replica of a pool gets a request."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from random import Random

from tuner.policies.lengths import Bins
from tuner.policies.settings import Policies
from tuner.policies.tail import Breakers
from tuner.policies.traffic import Request, Upstream

_NEW_SAMPLE_WEIGHT = 0.2
_MEMORY_S = 20.0  # A replica that is shunned gives no news, so its reputation fades and it is tried again.
_FULL_S = 1.0
_KEYS_A_REPLICA, _KEYS_AT_EACH_END = 16_384, 8
_RECENT_A_REPLICA, _FEWEST_IF_HOT = 16, 4
_BORNE_SHARE, _BORNE_REQUESTS, _WORTH_IT_TOKENS = 0.5, 8, 1000


class Router:
    def choose(self, candidates: Sequence[Upstream], request: Request, now_s: float) -> Upstream:
        raise NotImplementedError

    def count(self, upstream: Upstream, change: int) -> None:
        """An attempt has begun (1) or ended (-1)."""
        upstream.in_flight += change

    def began(self, upstream: Upstream, request: Request) -> None:
        """The replica has read the prompt, and given a token."""

    def observe(self, upstream: Upstream, took_s: float, output_tokens: int, now_s: float) -> None:
        """An attempt has ended, with so many tokens to show for its time."""


class RoundRobin(Router):
    def __init__(self) -> None:
        self._turn = -1

    def choose(self, candidates: Sequence[Upstream], request: Request, now_s: float) -> Upstream:
        self._turn += 1
        return candidates[self._turn % len(candidates)]


class LeastLoaded(Router):
    """The fewest requests in flight. Equals take turns."""

    def __init__(self, upstreams: Sequence[Upstream]) -> None:
        self._all, self._by_load = upstreams, defaultdict[int, dict[Upstream, None]](dict)
        for upstream in upstreams:
            self._by_load[upstream.in_flight][upstream] = None
        self._least = min(self._by_load, default=0)

    def choose(self, candidates: Sequence[Upstream], request: Request, now_s: float) -> Upstream:
        if candidates is self._all:
            return next(iter(self._by_load[self._least]))
        least = min(upstream.in_flight for upstream in candidates)
        equals = {upstream for upstream in candidates if upstream.in_flight == least}
        return next(upstream for upstream in self._by_load[least] if upstream in equals)

    def count(self, upstream: Upstream, change: int) -> None:
        del self._by_load[upstream.in_flight][upstream]
        upstream.in_flight += change
        self._by_load[upstream.in_flight][upstream] = None
        if upstream.in_flight < self._least or not self._by_load[self._least]:
            self._least = upstream.in_flight


class PrefixAffinity(LeastLoaded):
    """The least loaded of the replicas that have read the longest start of the prompt, and are not overloaded."""

    def __init__(self, upstreams: Sequence[Upstream]) -> None:
        super().__init__(upstreams)
        self._recent = deque[set[Hashable]](maxlen=_RECENT_A_REPLICA * len(upstreams))

    def choose(self, candidates: Sequence[Upstream], request: Request, now_s: float) -> Upstream:
        least = min(each.in_flight for each in candidates)
        ends = zip(request.prefix, accumulate(tokens for _, tokens in request.prefix), strict=True)
        for (key, _), tokens in reversed(list(ends)):
            most = least + (_BORNE_SHARE * least + _BORNE_REQUESTS) * min(tokens / _WORTH_IT_TOKENS, 1)
            if holders := [each for each in candidates if key in each.prefixes and each.in_flight <= most]:
                # What is more than one replica's share of the traffic, as a system prompt is, belongs on all of them.
                uses = sum(key in each for each in self._recent)
                is_hot = uses >= max(len(self._recent) / len(self._all), _FEWEST_IF_HOT)
                return super().choose(candidates if is_hot else holders, request, now_s)
        return super().choose(candidates, request, now_s)

    def began(self, upstream: Upstream, request: Request) -> None:
        keys = [key for key, _ in request.prefix]
        self._recent.append(set(keys))
        for key in keys[:_KEYS_AT_EACH_END] + keys[-_KEYS_AT_EACH_END:]:  # Others share its start, or go on from it.
            upstream.prefixes[key] = upstream.prefixes.pop(key, None)
        while len(upstream.prefixes) > _KEYS_A_REPLICA:
            upstream.prefixes.popitem(last=False)


@dataclass(slots=True)
class _Pace:
    took_s: float = 0.0
    tokens: float = 0.0
    seen_s: float = -math.inf

    def add(self, took_s: float, tokens: int, now_s: float, weight: float) -> None:
        self.took_s += weight * (took_s - self.took_s)
        self.tokens += weight * (tokens + 1 - self.tokens)
        self.seen_s = now_s

    @property
    def token_s(self) -> float:
        return self.took_s / self.tokens if self.tokens else 0.0


class LatencyEwma(Router):
    """Of two replicas drawn at random, the one with the lower recent time per token × requests in flight."""

    def __init__(self, rng: Random) -> None:
        self._rng, self._pool = rng, _Pace()
        self._paces: dict[Upstream, _Pace] = {}

    def choose(self, candidates: Sequence[Upstream], request: Request, now_s: float) -> Upstream:
        if (count := len(candidates)) == 1:
            return candidates[0]
        place = int(self._rng.random() * count)
        one, other = candidates[place], candidates[(place + 1 + int(self._rng.random() * (count - 1))) % count]
        return one if self._cost(one, now_s) <= self._cost(other, now_s) else other

    def observe(self, upstream: Upstream, took_s: float, output_tokens: int, now_s: float) -> None:
        pace = self._paces.get(upstream) or self._paces.setdefault(upstream, _Pace())
        pace.add(took_s, output_tokens, now_s, _NEW_SAMPLE_WEIGHT)
        self._pool.add(took_s, output_tokens, now_s, _NEW_SAMPLE_WEIGHT / len(self._paces))

    def _cost(self, upstream: Upstream, now_s: float) -> float:
        token_s = self._pool.token_s or 1.0
        if pace := self._paces.get(upstream):
            token_s += (pace.token_s - token_s) * math.exp((pace.seen_s - now_s) / _MEMORY_S)
        return token_s * (upstream.in_flight + 1)


def _new_router(name: str, upstreams: Sequence[Upstream], rng: Random) -> Router:
    by_load = PrefixAffinity if name == "prefix" else LeastLoaded
    return LatencyEwma(rng) if name == "latency" else RoundRobin() if name == "round-robin" else by_load(upstreams)


class Pool:
    """Replicas that serve the same model, with their router and breakers."""

    def __init__(self, upstreams: Sequence[Upstream], policies: Policies, rng: Random, bins: Bins | None) -> None:
        self.upstreams, self._members, self._bins = upstreams, set(upstreams), bins
        self.in_flight = sum(upstream.in_flight for upstream in upstreams)
        self.router = _new_router(policies.router, upstreams, rng)
        self._reserved = [upstreams[each.start : each.stop] for each in bins.reserve(len(upstreams))] if bins else []
        self.full_until_s: dict[Upstream, float] = {}
        self.breakers = Breakers(policies) if policies.breaker_failures else None

    def count(self, upstream: Upstream, change: int) -> None:
        if upstream in self._members:
            self.in_flight += change
            self.router.count(upstream, change)
        else:  # It has left the pool, and is finishing what it had.
            upstream.in_flight += change

    def note_full(self, upstream: Upstream, now_s: float) -> None:
        """It is the last choice for a moment. A quick refusal would otherwise make it look the least loaded."""
        self.full_until_s[upstream] = now_s + _FULL_S
        if self.breakers:
            self.breakers.succeeded(upstream)

    def is_full(self, upstream: Upstream, now_s: float) -> bool:
        return now_s < self.full_until_s.get(upstream, now_s)

    def choose(self, request: Request, now_s: float) -> Upstream | None:
        """Never one that has the request already, and one that failed it or is full only if there is no other."""
        candidates = self._reserved[self._bins.of(request.expected_tokens)] if self._bins else self.upstreams
        if request.attempts or request.failed_on or self.full_until_s or (self.breakers and self.breakers.open_until_s):
            usable = self._usable(candidates, request, now_s) or self._usable(self.upstreams, request, now_s)
            candidates = [upstream for upstream in usable if upstream not in request.failed_on] or usable
            candidates = [upstream for upstream in candidates if not self.is_full(upstream, now_s)] or candidates
        return self.router.choose(candidates, request, now_s) if candidates else None

    def _usable(self, candidates: Sequence[Upstream], request: Request, now_s: float) -> list[Upstream]:
        barred = {attempt.upstream for attempt in request.attempts}
        if self.breakers:
            barred |= {each for each in self.breakers.open_until_s if not self.breakers.allows(each, now_s)}
        return [upstream for upstream in candidates if upstream not in barred]
