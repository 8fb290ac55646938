"""Policies against slow and failed attempts: hedges, retries, circuit breakers, and degrading under stress."""

import math
from collections import deque
from random import Random

from tuner.policies.settings import Policies
from tuner.policies.traffic import Request, Upstream

_SAMPLES_KEPT = 1000
_SAMPLES_BETWEEN_UPDATES = 50
_SPENT_ON_THE_USUAL = 0.8  # Of a hedge budget. The rest is kept for bursts.
_MARGIN = 1.05  # Idle replicas answer in the very same time, and a hedge for each tie would drain the budget.
_CLEARLY_LATE = 1.9  # Times the delay, which a request reaches when it is looked at a second time.
_KEPT_FOR_STALLS = 5
_RELIEF = 0.8


class Budget:
    """Extra attempts as a share of requests. Savings are capped, so that a quiet hour cannot pay for a storm."""

    def __init__(self, share: float, *, most: float, at_first: float = 0.0) -> None:
        self._share, self._most, self._saved = share, most, at_first

    def earn(self) -> None:
        self._saved = min(self._saved + self._share, self._most)

    def spend(self, *, keeping: float = 0.0) -> bool:
        affordable = self._saved >= 1 + keeping
        self._saved -= affordable
        return affordable


class Hedger:
    """A second attempt, elsewhere, for a request whose first token is late."""

    def __init__(self, policies: Policies) -> None:
        after_s, share = policies.hedge_after_s, policies.hedge_budget
        self.budget, self._level = Budget(share, most=100), 1 - _SPENT_ON_THE_USUAL * share
        self.after_s, self._is_fixed = after_s, after_s is not None
        self._recent_s: deque[float] = deque(maxlen=_SAMPLES_KEPT)
        self._count = 0

    def affords(self, waited_s: float) -> bool:
        """A delay that was learnt lies among the usual waits, and those must not use up what a stall will need."""
        is_barely_late = not self._is_fixed and waited_s < _CLEARLY_LATE * (self.after_s or 0)
        return self.budget.spend(keeping=_KEPT_FOR_STALLS * is_barely_late)

    def observe(self, ttft_s: float) -> None:
        if self._is_fixed:
            return
        self._recent_s.append(ttft_s)
        self._count += 1
        if self._count % _SAMPLES_BETWEEN_UPDATES == 0:
            self.after_s = _MARGIN * sorted(self._recent_s)[math.ceil(self._level * len(self._recent_s)) - 1]


class Retrier:
    def __init__(self, policies: Policies, rng: Random) -> None:
        self._retries, self._backoff_s, self._rng = policies.retries, policies.retry_backoff_s, rng
        self.budget = None if policies.retry_budget is None else Budget(policies.retry_budget, most=10, at_first=5)

    def wait_s(self, failures: int) -> float | None:
        """None to give up. The wait is random, so that requests which failed together do not return together."""
        if failures > self._retries or (self.budget and not self.budget.spend()):
            return None
        return self._backoff_s * 2 ** (failures - 1) * self._rng.uniform(0.5, 1.5)


class Breakers:
    """Failures in a row take a replica out. After each pause it gets one request, whose success brings it back."""

    def __init__(self, policies: Policies) -> None:
        self._failures, self._open_s = policies.breaker_failures, policies.breaker_open_s
        self._streaks: dict[Upstream, int] = {}
        self.open_until_s: dict[Upstream, float] = {}

    def allows(self, upstream: Upstream, now_s: float) -> bool:
        return now_s >= self.open_until_s.get(upstream, now_s)

    def sent(self, upstream: Upstream, now_s: float) -> None:
        if upstream in self.open_until_s:
            self.open_until_s[upstream] = now_s + self._open_s

    def succeeded(self, upstream: Upstream) -> None:
        self._streaks.pop(upstream, None)
        self.open_until_s.pop(upstream, None)

    def failed(self, upstream: Upstream, now_s: float) -> None:
        self._streaks[upstream] = streak = self._streaks.get(upstream, 0) + 1
        if streak == self._failures:
            self.open_until_s[upstream] = now_s + self._open_s


class Degrader:
    """Under stress, caps a reply's length or moves it to the smaller model. It lets go only well below the mark."""

    def __init__(self, policies: Policies) -> None:
        self._above, self._to_tokens = policies.degrade_above or math.inf, policies.degrade_to_tokens
        self._is_stressed = False

    def apply(self, request: Request, pressure: int) -> None:
        self._is_stressed = pressure >= self._above * (_RELIEF if self._is_stressed else 1)
        if self._is_stressed:
            request.max_tokens, request.needs_fallback = self._to_tokens, self._to_tokens is None
            request.expected_tokens = min(request.expected_tokens, self._to_tokens or math.inf)
