"""How much is let in."""

import math
from collections import deque

from benchmarks.slo import Objective, Slo
from tuner.policies.strain import strain_of

_NEW_SAMPLE_WEIGHT = 0.05
_FIRST_PLACES_PER_REPLICA = 16
_AIMED_STRAIN = 0.92
_SPENT_SHARE = 0.6  # Of the late replies that an objective allows. Its own swings take the rest.
_LEAST_STEP, _MOST_STEP = 0.7, 2.0
_NEAR_THE_LIMIT = 0.85
_FEWEST_SAMPLES = 8


class RateLimit:
    """A token bucket that holds one second's worth."""

    def __init__(self, rate_rps: float) -> None:
        self._rate_rps, self._filled_s = rate_rps, -math.inf
        self._tokens = self._most = max(rate_rps, 1.0)

    def admits(self, now_s: float) -> bool:
        self._tokens = min(self._tokens + (now_s - self._filled_s) * self._rate_rps, self._most)
        self._filled_s = now_s
        admitted = self._tokens >= 1 - 1e-9
        self._tokens -= admitted
        return admitted


class Shedder:
    """Refuses at once a request that the queue ahead of it would hold for too long."""

    def __init__(self, max_queue_s: float) -> None:
        self.max_queue_s, self._service_s = max_queue_s, 0.0

    def observe(self, service_s: float) -> None:
        self._service_s += (service_s - self._service_s) * (_NEW_SAMPLE_WEIGHT if self._service_s else 1)

    def is_hopeless(self, ahead: int, places: float) -> bool:
        return ahead * self._service_s / places >= self.max_queue_s


class ConcurrencyLimit:
    def __init__(self, places: float = math.inf) -> None:
        self.places = places

    def observe(self, company: float, ttft_s: float, e2e_s: float, output_tokens: int) -> None:
        """A request has succeeded, with so many in flight beside it."""


class AdaptiveLimit(ConcurrencyLimit):
    """Follows the most requests in flight at which the SLO holds.

    Each reply votes for a limit: the company that it had, scaled by how far it was from the SLO. The limit is the
    vote at the objective's percentile. A vote names its own company, so a change's slow effect makes no swings.
    """

    def __init__(self, slo: Slo, *, replicas: int, most: float = math.inf) -> None:
        super().__init__(min(_FIRST_PLACES_PER_REPLICA * replicas, most))
        self._least, self._most = min(replicas, most), most
        self._votes: dict[Objective, deque[tuple[float, float]]] = {objective: deque() for objective in slo}
        self._unread = 0
        self._fastest_first_s = self._fastest_token_s = math.inf

    def observe(self, company: float, ttft_s: float, e2e_s: float, output_tokens: int) -> None:
        self._fastest_first_s = min(self._fastest_first_s, ttft_s)
        if output_tokens >= _FEWEST_SAMPLES:
            self._fastest_token_s = min(self._fastest_token_s, (e2e_s - ttft_s) / (output_tokens - 1))
        alone_s = self._fastest_first_s + (output_tokens - 1) * self._fastest_token_s
        for objective, votes in self._votes.items():
            if not (strain := strain_of(objective, ttft_s, e2e_s, output_tokens)):
                continue
            # A reply that is too long for the limit at any load would only drive the limit to nothing.
            if objective.metric == "e2e" and objective.limit_s < alone_s < math.inf:
                continue
            votes.append((company, company * min(max(_AIMED_STRAIN / strain, _LEAST_STEP), _MOST_STEP)))
            while len(votes) > max(3 * self.places, min(2 / objective.allowed_share, 2000)):
                votes.popleft()
        self._unread += 1
        if self._unread >= max(self.places / 4, _FEWEST_SAMPLES / 2):
            self._unread = 0
            wishes = [self._wish(objective) for objective, votes in self._votes.items() if votes]
            self.places = min(max(round(min(wishes, default=self.places)), self._least), self._most)

    def _wish(self, objective: Objective) -> float:
        # A reply that was in time with little company says nothing against the present limit, nor for a higher one.
        near = _NEAR_THE_LIMIT * self.places
        votes = sorted(vote for company, vote in self._votes[objective] if company >= near or vote < company)
        rank = int(_SPENT_SHARE * objective.allowed_share * len(self._votes[objective]))
        if len(votes) <= rank:
            return self.places
        # Short replies end first, so only a whole generation can vouch for a higher limit.
        return votes[rank] if len(votes) >= max(self.places, _FEWEST_SAMPLES) else min(votes[rank], self.places)
