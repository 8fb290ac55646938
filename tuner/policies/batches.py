"""Multi-bin batching: static batches drawn from requests of like length, so that few wait for a long one."""

import heapq
import math
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.slo import Slo
from tuner.policies.lengths import Bins
from tuner.policies.settings import Policies
from tuner.policies.traffic import Attempt, slo_ratio_of

_AIMED_SLO_RATIO = 0.8  # Of the SLO, for a batch's own time. The rest is for the wait.
_SHRINK, _GROW = 0.8, 1.1


class Batch(NamedTuple):
    members: list[Attempt]
    bin: int
    most_steps: float  # Members that are not done by then are stragglers.


@dataclass(slots=True)
class BatchSize:
    """One bin's. It shrinks when size is what makes a batch late, and grows while batches fill."""

    most: int
    size: float
    fastest_step_s: float = math.inf
    fewest_members: float = math.inf

    def observe(self, *, members: int, slo_ratio: float, step_s: float, backlog: int) -> None:
        self.fastest_step_s = min(self.fastest_step_s, step_s)
        self.fewest_members = min(self.fewest_members, members)
        has_tried_small = self.fewest_members <= max(self.most / 8, 1)
        is_curable = not has_tried_small or slo_ratio * self.fastest_step_s / step_s < _AIMED_SLO_RATIO
        # Smaller batches serve less, so behind a backlog they would only lengthen the wait.
        if slo_ratio > _AIMED_SLO_RATIO and is_curable and backlog < self.size:
            self.size = max(min(self.size, members) * _SHRINK, 1)
        elif members >= int(self.size):
            self.size = min(self.size * _GROW + 1, self.most)


class Batcher:
    """A full bin goes first, and among equals the one that has waited longest. The last bin is the slow queue."""

    def __init__(self, bins: Bins, policies: Policies, slo: Slo, *, size: int, replicas: int) -> None:
        self._bins, self._policies, self._slo, self.slow_bin = bins, policies, slo, bins.count
        self._waiting: list[OrderedDict[Attempt, float]] = [OrderedDict() for _ in range(bins.count + 1)]
        self._sizes = [BatchSize(size, size) for _ in self._waiting]
        ranges = bins.reserve(replicas) if policies.reserve_replicas else [range(replicas)] * bins.count
        self.replicas_of = [*ranges, ranges[-1]]
        self._bins_of = [
            [number for number, served in enumerate(self.replicas_of) if replica in served]
            for replica in range(replicas)
        ]
        self.waiting = 0

    def add(self, attempt: Attempt, now_s: float, *, is_straggler: bool = False) -> int:
        number = self.slow_bin if is_straggler else self._bins.of(attempt.request.expected_tokens)
        self._waiting[number][attempt] = now_s
        self.waiting += 1
        return number

    def remove(self, attempt: Attempt) -> None:
        for number in (self._bins.of(attempt.request.expected_tokens), self.slow_bin):
            self.waiting -= self._waiting[number].pop(attempt, None) is not None

    def take(self, replica: int, now_s: float, *, most_tokens: float) -> Batch | None:
        """`most_tokens` is what the replica's memory holds."""
        heads = [
            (len(waiting) < int(self._sizes[number].size), next(iter(waiting.values())), number)
            for number in self._bins_of[replica]
            if (waiting := self._waiting[number])
        ]
        if not heads:
            return None
        is_short, since_s, number = min(heads)
        sources, size = [self._waiting[each] for each in self._merged_with(number)], int(self._sizes[number].size)
        if is_short and now_s < since_s + self._policies.batch_wait_s and sum(map(len, sources)) < size:
            return None
        members = self._draw(sources, size, most_tokens)
        factor = None if number == self.slow_bin else self._policies.straggler_factor
        most_steps = math.ceil(factor * max(each.request.expected_tokens for each in members)) if factor else math.inf
        return Batch(members, number, most_steps)

    def observe(self, batch: Batch, *, first_s: float, took_s: float, fewest_tokens: int, most_tokens: int) -> None:
        if not self._policies.adaptive_batch:
            return
        step_s = (took_s - first_s) / max(most_tokens - 1, 1)
        gaps_s = {"itl": step_s, "max_itl": step_s * (most_tokens - fewest_tokens + 1)}  # A last token awaits the rest.
        slo_ratio = max(
            slo_ratio_of(objective, first_s, took_s, tokens, gaps_s.get(objective.metric, 0)) or 0
            for objective in self._slo
            for tokens in (fewest_tokens, most_tokens)
        )
        size, backlog = self._sizes[batch.bin], len(self._waiting[batch.bin])
        size.observe(members=len(batch.members), slo_ratio=slo_ratio, step_s=took_s / most_tokens, backlog=backlog)

    def _merged_with(self, number: int) -> range:
        """With adaptive bins there are only as many as the backlog can fill, and neighbours act as one."""
        if not self._policies.adaptive_bins or number == self.slow_bin:
            return range(number, number + 1)
        width = math.ceil(self._bins.count / max(self.waiting // int(self._sizes[number].size), 1))
        first = number // width * width
        return range(first, min(first + width, self._bins.count))

    def _draw(self, sources: list[OrderedDict[Attempt, float]], size: int, most_tokens: float) -> list[Attempt]:
        members: list[Attempt] = []
        heads = [(next(iter(source.values())), place) for place, source in enumerate(sources) if source]
        heapq.heapify(heads)
        while heads and len(members) < size:
            source = sources[place := heapq.heappop(heads)[1]]
            request = next(iter(source)).request
            most_tokens -= request.prompt_tokens + request.expected_tokens
            if members and most_tokens < 0:
                break
            members.append(source.popitem(last=False)[0])
            if source:
                heapq.heappush(heads, (next(iter(source.values())), place))
        self.waiting -= len(members)
        return members
