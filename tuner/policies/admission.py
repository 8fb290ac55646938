"""How much is let in, and who goes next when a slot comes free."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from statistics import median

from benchmarks.record_layout import gap_at_s
from benchmarks.slo import GAP_METRICS, POOLED, Objective, Slo
from tuner.policies.reach import FirstTokenReach, ReplyReach
from tuner.policies.settings import Policies
from tuner.policies.traffic import Gaps, Request, slo_ratio_of

_NEW_SAMPLE_WEIGHT = 0.05
_FIRST_SLOTS_PER_REPLICA = 16
_FEWEST_SAMPLES = 8
_LATEST = 16
_IDLE_SLOWDOWN, _IDLE_TTFT_SLO_RATIO = 1.2, 0.15
# The rest were chosen by a search over simulated engines of many kinds, at twice their capacity and below it.
_AIMED_SLO_RATIO = 0.93
_SPENT_SHARE = 0.45  # Of the late replies that an objective allows. Its own swings take the rest.
_OVERRULED_SHARE = 0.1  # Of the votes on an objective that is out of reach, or one burst would decide.
_LEAST_STEP, _MOST_STEP = 0.6, 1.45
_NEAR_THE_LIMIT = 0.83
_AIMED_TTFT, _TTFT_GAIN, _LEAST_TTFT_GAIN = 0.6, 0.4, 0.2
_OPENING_STEP, _AS_PROMPT, _EASY_SLO_RATIO = 1.6, 1.05, 0.56
_KEPT_MISSES, _KEPT_GENERATIONS, _KEPT_SHARE = 3, 1.8, 0.4
_POOLED_MISSES, _POOLS_PERCENTILE = 2, 80
_STALL_MARGIN = 1.2  # One step stalls every stream, so the first sign of too high a limit is many late replies.
_OF_STREAMS = ("ttft", *GAP_METRICS)

Order = Callable[[Request], float]  # The lowest goes first, and among equals the earliest.

_PROMPT_TOKENS_PER_OUTPUT_TOKEN = 20  # In the work that they take.
_NEW_WORK_WEIGHT = 0.01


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

    def is_hopeless(self, ahead: int, slots: float) -> bool:
        return ahead * self._service_s / slots >= self.max_queue_s


class ConcurrencyLimit:
    def __init__(self, slots: float) -> None:
        self.slots = slots


class _GapPool:
    """ITL's percentile over the latest replies: as few as have enough gaps to show it."""

    def __init__(self, objective: Objective) -> None:
        self._share, self._counts, self._gap_s = objective.allowed_share, Counter[int](), math.nan

    def gap_s(self, gaps: Gaps) -> float:
        self._counts.update(gaps.counts)
        if (allowed := self._share * self._counts.total()) >= _POOLED_MISSES:
            while allowed >= 0:
                allowed -= self._counts.pop(longest := max(self._counts))
            self._counts, self._gap_s = Counter(), gap_at_s(longest + 0.5)
        return self._gap_s


class AdaptiveLimit(ConcurrencyLimit):
    """Follows the most requests in flight at which the SLO holds.

    Each reply votes for a limit: the concurrency that it met, scaled by how far it was from the SLO. The limit is the
    vote at the objective's percentile. A vote names its own concurrency, so a change's lag makes no swings.
    """

    def __init__(self, slo: Slo, *, replicas: int, most: float = math.inf) -> None:
        super().__init__(min(_FIRST_SLOTS_PER_REPLICA * replicas, most))
        self._slo, self._replicas, self._least, self._most = slo, replicas, min(replicas, most), most
        # The pools' percentiles scatter round that of all gaps, so most of them must be in time, but not nearly all.
        voters = {replace(each, percentile=_POOLS_PERCENTILE) if each.metric == POOLED else each: each for each in slo}
        self._pools = {voter: _GapPool(each) for voter, each in voters.items() if each.metric == POOLED}
        self._votes: dict[Objective, deque[tuple[float, float]]] = {objective: deque() for objective in voters}
        self._unread = self._firsts = self._replies = 0
        self._fastest_first_s = self._fastest_token_s = math.inf
        self._usual_e2e_s = self._first_ttfts_s = 0.0
        self._latest_ttfts_s, self._latest_slowdowns = deque[float](maxlen=_LATEST), deque[float](maxlen=_LATEST)
        self._reaches = {each: (FirstTokenReach if each.metric == "ttft" else ReplyReach)(each) for each in voters}
        self._is_opening = True

    def take_over(self, before: ConcurrencyLimit) -> None:
        """From the limit that was in force until the settings changed."""
        if not isinstance(before, AdaptiveLimit):
            self.slots = min(before.slots, self._most) if before.slots < math.inf else self.slots
        elif (before._replicas, before._most, before._slo) == (self._replicas, self._most, self._slo):
            vars(self).update(vars(before))
        else:
            self._set(before.slots * self._replicas / before._replicas)
            self._reaches |= {each: reach for each, reach in before._reaches.items() if each in self._reaches}

    def began(self, concurrency: int, queued_s: float, ttft_s: float, own_s: float) -> None:
        """A stream that left with so many in flight has its first token.

        `ttft_s` includes `queued_s`, and `own_s`, which it would have taken with no other prompt beside it.
        """
        self._fastest_first_s = min(self._fastest_first_s, ttft_s)
        own_s = max(own_s, self._fastest_first_s)  # Others move on while it crosses the network.
        self._latest_ttfts_s.append(ttft_s)
        self._firsts += 1
        if self._firsts <= _FEWEST_SAMPLES:
            self._first_ttfts_s += (ttft_s - queued_s - self._first_ttfts_s) / self._firsts
        for objective, reach in self._reaches.items():
            if isinstance(reach, FirstTokenReach):
                reach.observe(max(ttft_s - queued_s - own_s, 0), own_s, self._fastest_first_s)
                if not objective.output_range:
                    self._vote_on_ttft(objective, concurrency, ttft_s)
        # Replies are slow to end, and until they say otherwise a first token as prompt as ever is sign enough of room.
        is_prompt = self._firsts > _FEWEST_SAMPLES and ttft_s - queued_s <= _AS_PROMPT * self._first_ttfts_s
        if self._is_opening and is_prompt:
            self._set(max(self.slots, _OPENING_STEP * concurrency))

    def observe(
        self, concurrency: float, ttft_s: float | None, e2e_s: float, output_tokens: int, gaps: Gaps | None
    ) -> None:
        """A request has succeeded, with so many in flight beside it. If it was not streamed, it has no TTFT."""
        self._replies += 1
        self._usual_e2e_s += (e2e_s - self._usual_e2e_s) * max(1 / self._replies, _NEW_SAMPLE_WEIGHT)
        if output_tokens >= _FEWEST_SAMPLES:
            self._fastest_token_s = min(self._fastest_token_s, (e2e_s - (ttft_s or 0)) / (output_tokens - 1))
        alone_s = (self._fastest_first_s if ttft_s else 0) + (output_tokens - 1) * self._fastest_token_s
        if slowdown := e2e_s / alone_s if 0 < alone_s < math.inf else 0:
            self._latest_slowdowns.append(slowdown)
        if ttft_s is None and all(objective.metric in _OF_STREAMS for objective in self._votes) and not self._firsts:
            self._set(max(self.slots, _OPENING_STEP * concurrency))  # The SLO has no say about this traffic.
        for objective, reach in self._reaches.items():
            pool = self._pools.get(objective)
            gap_s = (pool.gap_s(gaps) if pool else _STALL_MARGIN * gaps.longest_s) if gaps else math.nan
            if not (slo_ratio := slo_ratio_of(objective, ttft_s or 0, e2e_s, output_tokens, gap_s)):
                continue
            if isinstance(reach, ReplyReach):
                if slowdown:
                    reach.observe(slo_ratio, slowdown, concurrency / self._replicas)
                # A rare reply that is too long for the limit at any load would only drive the limit down.
                if reach.is_beyond or not (objective.metric == "e2e" and objective.limit_s < alone_s < math.inf):
                    slo_ratio = reach.curable(slo_ratio)
                    self._vote(objective, concurrency, _AIMED_SLO_RATIO / slo_ratio, slo_ratio)
            elif objective.output_range and ttft_s:
                self._vote_on_ttft(objective, concurrency, ttft_s)

    def _vote_on_ttft(self, objective: Objective, concurrency: float, ttft_s: float) -> None:
        """TTFT is flat until the server's batch is full. Then, by Little's law, each request more adds its share."""
        slo_ratio = self._reaches[objective].curable(ttft_s / objective.limit_s)
        stay_s = self._usual_e2e_s or 2 * objective.limit_s
        step = 1 + _TTFT_GAIN * (_AIMED_TTFT - slo_ratio) * objective.limit_s / stay_s
        # Prompts differ so much that one which was in time says nothing against the limit.
        if slo_ratio < _AIMED_SLO_RATIO:
            step = max(step, 1 + _LEAST_TTFT_GAIN * (1 - slo_ratio))
            step *= max(self.slots / concurrency, 1) if concurrency >= _NEAR_THE_LIMIT * self.slots else 1
        self._vote(objective, concurrency, step, slo_ratio)

    def _vote(self, objective: Objective, concurrency: float, step: float, slo_ratio: float) -> None:
        votes = self._votes[objective]
        vote = concurrency * min(max(step, _LEAST_STEP), _MOST_STEP)
        has_room_for_one = slo_ratio * (concurrency + 1) < _AIMED_SLO_RATIO * concurrency and step > 1
        if has_room_for_one or (step >= _MOST_STEP and self._reaches[objective].is_beyond):
            vote = max(vote, concurrency + 1)  # Or 1 would stay 1 for good.
        votes.append((concurrency, vote))
        # The first replies met a rush of prompts that a steady load does not have, so they are soon forgotten.
        most = min(_KEPT_MISSES / objective.allowed_share, _KEPT_SHARE * self._replies, 2000)
        while len(votes) > max(_KEPT_GENERATIONS * self.slots, most, 2 * _FEWEST_SAMPLES):
            votes.popleft()
        self._is_opening &= slo_ratio < _EASY_SLO_RATIO
        self._unread += 1
        if self._unread >= max(self.slots / 4, _FEWEST_SAMPLES / 2) or (step < 1 and len(votes) < 100):
            self._unread = 0
            voted = min(self._voted_limit(objective) for objective, votes in self._votes.items() if votes)
            if self._is_idling():
                voted = max(voted, self.slots + (concurrency >= self.slots))
            self._set(max(voted, self.slots) if self._is_opening else voted)

    def _is_idling(self) -> bool:
        """If the usual request is as fast as on an empty server, load is not why others are late."""
        if len(self._latest_slowdowns) < _LATEST or median(self._latest_slowdowns) > _IDLE_SLOWDOWN:
            return False
        usual_s = median(self._latest_ttfts_s or [0.0])
        return all(usual_s < _IDLE_TTFT_SLO_RATIO * each.limit_s for each in self._votes if each.metric == "ttft")

    def _voted_limit(self, objective: Objective) -> float:
        # A reply that was in time at a lower concurrency says nothing against the present limit.
        known = self._votes[objective]
        near = _NEAR_THE_LIMIT * min(self.slots, max(concurrency for concurrency, _ in known))
        votes = sorted(
            vote if vote < concurrency or concurrency >= _NEAR_THE_LIMIT * self.slots else max(vote, self.slots)
            for concurrency, vote in known
            if concurrency >= near or vote < concurrency
        )
        overruled = _OVERRULED_SHARE * self._reaches[objective].is_beyond
        rank = int(max(_SPENT_SHARE * objective.allowed_share, overruled) * len(known))
        if len(votes) <= rank:
            return self.slots
        # Short replies end first, so only a whole generation can vouch for a higher limit.
        is_vouched = len(known) >= max(near, _FEWEST_SAMPLES) and len(votes) >= _FEWEST_SAMPLES
        return votes[rank] if is_vouched else min(votes[rank], self.slots)

    def _set(self, slots: float) -> None:
        self.slots = min(max(round(slots), self._least), self._most)


class _ShortestFirst:
    """A request counts as having come later the larger it is, by under `overtake_s`. So none starves."""

    def __init__(self, overtake_s: float) -> None:
        self._overtake_s, self._usual_work = overtake_s, 0.0

    def __call__(self, request: Request) -> float:
        work = 1 + request.expected_tokens + request.prompt_tokens / _PROMPT_TOKENS_PER_OUTPUT_TOKEN
        self._usual_work += (work - self._usual_work) * (_NEW_WORK_WEIGHT if self._usual_work else 1)
        return request.arrived_s + self._overtake_s * work / (work + self._usual_work)


class Queue:
    def __init__(self, policies: Policies) -> None:
        orders: dict[str, Order] = {
            "first-come": lambda request: request.arrived_s,
            "priority": lambda request: policies.priorities.get(request.cohort, 0),
            "shortest-first": _ShortestFirst(policies.overtake_s),
        }
        self._order, self._pushes = orders[policies.queue], 0
        self._heap: list[tuple[float, int, Request]] = []
        self.length = 0

    def push(self, request: Request) -> None:
        request.is_queued = True
        self.length += 1
        self._pushes += 1
        heapq.heappush(self._heap, (self._order(request), self._pushes, request))

    def remove(self, request: Request) -> None:
        request.is_queued = False
        self.length -= 1
        if len(self._heap) > 2 * self.length + 64:  # Those that are always overtaken would never be popped.
            self._heap = [entry for entry in self._heap if entry[2].is_queued]
            heapq.heapify(self._heap)

    def pop(self) -> Request:
        while not (request := heapq.heappop(self._heap)[2]).is_queued:
            pass
        self.remove(request)
        return request
