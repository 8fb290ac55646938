"""A load's requests, built shortly before they are due. Times are seconds from the start of the run."""

import heapq
import math
from collections.abc import Iterator
from itertools import count

from msgspec.structs import replace

from benchmarks.load.messages import Plan
from benchmarks.load.request import Request, RequestBuilder
from benchmarks.workloads.agenda import Agenda
from benchmarks.workloads.spec import Load

_MAX_PREPARED_REQUESTS = 4096
_MAX_PREPARED_BYTES = 32 * 2**20
_PREPARED_AT_ONCE = 8
_LARGE_BYTES = 2**16  # Building one of these takes long enough for the loop to need its turn.


class Feed:
    """`next_due_s` is infinite when nothing is due until a request ends, or ever."""

    def __init__(self, plan: Plan) -> None:
        load = replace(plan.load, duration_s=None) if plan.goes_on else plan.load
        self._builder, self._agenda = RequestBuilder(plan), Agenda(plan.workload, load, plan.shard, plan.shards)
        self._builds_ahead = plan.workload.has_sessions or not plan.load.concurrency
        self._prepared: list[tuple[float, int, Request]] = []  # A heap.
        self._prepared_bytes, self._order = 0, count()
        self.next_due_s = self._agenda.next_due_s

    def steer(self, load: Load, elapsed_s: float) -> None:
        """Arrivals that were built ahead belong to the old rate. Users and later turns carry on."""
        kept = (each for each in self._prepared if load.concurrency or each[2].shape.turn > 1)
        self._prepared = sorted((due_s - elapsed_s, order, request) for due_s, order, request in kept)
        self._prepared_bytes = sum(len(request.payload) for *_, request in self._prepared)
        self._agenda.steer(replace(load, duration_s=None), elapsed_s)
        self._look_ahead()

    def take(self) -> Request:
        if not self._prepared or self._agenda.next_due_s < self._prepared[0][0]:
            self._prepare_one()
        *_, request = heapq.heappop(self._prepared)
        self._prepared_bytes -= len(request.payload)
        self._look_ahead()
        return request

    def ended(self, request: Request, at_s: float, *, ok: bool) -> None:
        if ok and request.of_session:
            self._builder.remember(request)
        self._agenda.ended(request.shape, request.of_session, at_s, ok=ok)
        self._look_ahead()

    def prepare(self, until_s: float) -> int:
        """Does a little work ahead of time, and says how many requests are due by then."""
        if not self._builds_ahead:
            return self._agenda.idle_users if self.next_due_s < math.inf else 0
        for _ in range(_PREPARED_AT_ONCE):
            full = len(self._prepared) >= _MAX_PREPARED_REQUESTS or self._prepared_bytes >= _MAX_PREPARED_BYTES
            if full or self._agenda.next_due_s > until_s or self._prepare_one() > _LARGE_BYTES:
                break
        return len(self._prepared)

    def overdue(self, now_s: float) -> Iterator[tuple[float, Request]]:
        """What was due and never taken, once the run is stopped."""
        yield from ((due_s, request) for due_s, _, request in self._prepared if due_s <= now_s)
        while self._builds_ahead and (due_s := self._agenda.next_due_s) <= now_s:
            shape, session = self._agenda.take()
            yield due_s, Request(shape, b"", session)

    def _prepare_one(self) -> int:
        due_s = self._agenda.next_due_s
        request = self._builder.build(*self._agenda.take())
        heapq.heappush(self._prepared, (due_s, next(self._order), request))
        self._prepared_bytes += len(request.payload)
        return len(request.payload)

    def _look_ahead(self) -> None:
        self.next_due_s = min(self._agenda.next_due_s, self._prepared[0][0] if self._prepared else math.inf)
