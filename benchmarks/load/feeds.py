"""Feeds say when the next request is due. Their times are seconds from the start of the run.

`next_due_s` is infinite when nothing is due until a request ends, or ever.
"""

import heapq
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter

from benchmarks.load.messages import Plan
from benchmarks.load.request import Request, RequestBuilder
from benchmarks.workloads.schedule import FAILURE_PAUSE_S, Shape, open_schedule, shapes, stagger_span_s

_MAX_PREPARED_REQUESTS = 4096
_MAX_PREPARED_BYTES = 32 * 2**20
_PREPARED_PER_TURN = 8


class OpenFeed:
    """Arrivals on an absolute schedule, which nothing that the server does can delay."""

    def __init__(self, plan: Plan) -> None:
        self._builder = RequestBuilder(plan)
        self._schedule = islice(open_schedule(plan.workload, plan.load), plan.shard, None, plan.shards)
        self._following = next(self._schedule, None)
        self._prepared: deque[tuple[float, Request]] = deque()
        self._prepared_bytes = 0
        self.next_due_s = self._following[0] if self._following else math.inf

    def take(self) -> Request:
        if not self._prepared:
            self._prepare_one()
        _, request = self._prepared.popleft()
        self._prepared_bytes -= len(request.payload)
        upcoming = self._prepared[0] if self._prepared else self._following
        self.next_due_s = upcoming[0] if upcoming else math.inf
        return request

    def ended(self, at_s: float, *, ok: bool) -> None:
        pass

    def prepare(self, until_s: float) -> int:
        """Does a little work ahead of time, and says how many requests are due by then."""
        for _ in range(_PREPARED_PER_TURN):
            full = len(self._prepared) >= _MAX_PREPARED_REQUESTS or self._prepared_bytes >= _MAX_PREPARED_BYTES
            if full or not self._following or self._following[0] > until_s:
                break
            self._prepare_one()
        return bisect_right(self._prepared, until_s, key=itemgetter(0))

    def overdue(self, now_s: float) -> Iterator[tuple[float, Shape]]:
        """What was due and never taken, once the run is stopped."""
        yield from ((due_s, request.shape) for due_s, request in self._prepared if due_s <= now_s)
        while self._following and self._following[0] <= now_s:
            yield self._following
            self._following = next(self._schedule, None)

    def _prepare_one(self) -> None:
        assert self._following
        due_s, shape = self._following
        request = self._builder.build(shape)
        self._prepared.append((due_s, request))
        self._prepared_bytes += len(request.payload)
        self._following = next(self._schedule, None)


class ClosedFeed:
    """Users who each send a request when their last one ends."""

    def __init__(self, plan: Plan) -> None:
        load = plan.load
        assert load.concurrency
        self._load, self._builder = load, RequestBuilder(plan)
        self._shapes = islice(shapes(plan.workload, load.seed), plan.shard, None, plan.shards)
        self._left = len(range(plan.shard, load.requests, plan.shards)) if load.requests else math.inf
        span_s = stagger_span_s(load)
        self._due_s = [span_s * user / load.concurrency for user in range(plan.shard, load.concurrency, plan.shards)]
        self._timed_a_reply = False
        self._look_ahead()

    def take(self) -> Request:
        self._left -= heapq.heappop(self._due_s) >= self._load.warmup_s
        self._look_ahead()
        return self._builder.build(next(self._shapes))

    def ended(self, at_s: float, *, ok: bool) -> None:
        if ok and not self._timed_a_reply:
            # Replies take about `at_s`, so that is long enough to spread the users who have yet to start.
            self._timed_a_reply = True
            waiting = sorted(self._due_s)
            self._due_s = [min(due_s, at_s * (1 + rank / len(waiting))) for rank, due_s in enumerate(waiting, 1)]
        heapq.heappush(self._due_s, at_s if ok else at_s + FAILURE_PAUSE_S)
        self._look_ahead()

    def prepare(self, until_s: float) -> int:
        return len(self._due_s) if self.next_due_s < math.inf else 0

    def overdue(self, now_s: float) -> Iterator[tuple[float, Shape]]:
        return iter(())

    def _look_ahead(self) -> None:
        more = self._due_s and self._left > 0 and self._due_s[0] < self._load.last_sent_s
        self.next_due_s = self._due_s[0] if more else math.inf
