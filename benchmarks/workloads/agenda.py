"""When each request of a load is due, given how the earlier ones ended. Times are seconds from the start of the run."""

import heapq
import math
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from benchmarks.workloads.schedule import FAILURE_PAUSE_S, Shape, open_schedule, shapes, stagger_span_s
from benchmarks.workloads.spec import Load, Workload

_PASSES_PER_LOAD = 2**24  # Over a file: more than a load has requests.


@dataclass(slots=True, eq=False)
class Session:
    number: int  # From 1, and unique among a load's shards.
    turns: tuple[Shape, ...]
    history: Any = None  # Whatever its player needs to remember of the earlier turns.


class Agenda:
    """One shard of a load. `next_due_s` is infinite when nothing is due until a request ends, or ever.

    Open arrivals keep an absolute schedule, which nothing that the server does can delay. A closed loop's user begins
    again when its request or session ends. A later turn is due its think time after the reply before it.
    """

    def __init__(self, workload: Workload, load: Load, shard: int = 0, shards: int = 1) -> None:
        self._load, self._last_sent_s = load, load.last_sent_s
        self._workload, self._shard, self._shards = workload, shard, shards
        self._spare_users = 0  # They leave as their request or session ends.
        self._numbers, self._first_passes = count(shard + 1, shards), count(_PASSES_PER_LOAD, _PASSES_PER_LOAD)
        self._later: list[tuple[float, int, Session, Shape]] = []  # A heap, as is the next.
        self._users_s: list[float] = []
        self._arrival = None
        if users := load.concurrency:
            self._shapes = islice(shapes(workload, load.seed, load.speed), shard, None, shards)
            self._users_s = [stagger_span_s(load) * user / users for user in range(shard, users, shards)]
        else:
            self._schedule = islice(open_schedule(workload, load), shard, None, shards)
            self._arrival = next(self._schedule, None)
        is_counted = users or workload.has_sessions  # Otherwise the schedule ends by itself.
        self._left = len(range(shard, load.requests, shards)) if load.requests and is_counted else math.inf
        self._promised = 0  # The turns that sessions under way have yet to send.
        self._has_spread_users = False
        self._look_ahead()

    def steer(self, load: Load, elapsed_s: float) -> None:
        """Goes on under another load of the same kind, whose time 0 is `elapsed_s` of this one. Sessions carry on."""
        shard, shards, before, first_pass = self._shard, self._shards, self._load, next(self._first_passes)
        self._load, self._last_sent_s = load, load.last_sent_s
        self._later = [(due_s - elapsed_s, number, *rest) for due_s, number, *rest in self._later]  # type: ignore[misc]
        if load.concurrency and before.concurrency:
            self._shapes = islice(shapes(self._workload, load.seed, load.speed, first_pass), shard, None, shards)
            had, wanted = (len(range(shard, users, shards)) for users in (before.concurrency, load.concurrency))
            more, idle_s = wanted - had - self._spare_users, sorted(due_s - elapsed_s for due_s in self._users_s)
            joining_s = [stagger_span_s(load) * user / more for user in range(more)]
            self._users_s = sorted(idle_s[: max(len(idle_s) + more, 0)] + joining_s)
            self._spare_users, self._has_spread_users = max(-more - len(idle_s), 0), True
        else:
            self._schedule = islice(open_schedule(self._workload, load, first_pass), shard, None, shards)
            self._arrival = next(self._schedule, None)
        self._look_ahead()

    @property
    def idle_users(self) -> int:
        return len(self._users_s)

    def take(self) -> tuple[Shape, Session | None]:
        """What is due at `next_due_s`."""
        session: Session | None
        self._left -= self.next_due_s >= self._load.warmup_s
        if self._later and self._later[0][0] == self.next_due_s:
            *_, session, shape = heapq.heappop(self._later)
            self._promised -= 1
        else:
            if self._arrival:
                shape, self._arrival = self._arrival[1], next(self._schedule, None)
            else:
                heapq.heappop(self._users_s)
                shape = next(self._shapes)
            session = Session(next(self._numbers), shape.turns) if shape.turn else None
            self._promised += len(shape.later)
        self._look_ahead()
        return shape, session

    def ended(self, shape: Shape, session: Session | None, at_s: float, *, ok: bool) -> None:
        """A failed turn ends its session."""
        turns_left = len(session.turns) - shape.turn if session else 0
        if session and turns_left and ok:
            following = session.turns[shape.turn]
            heapq.heappush(self._later, (at_s + following.think_s, session.number, session, following))
        elif self._spare_users:
            self._spare_users -= 1
        elif self._load.concurrency:
            if turns_left and self._left <= self._promised:  # Users who had been held back are due only from now.
                self._users_s = [max(due_s, at_s) for due_s in self._users_s]
            self._promised -= turns_left
            if ok and not self._has_spread_users:
                # They take about `at_s`, so that is long enough to spread the users who have yet to start.
                self._has_spread_users, waiting = True, sorted(self._users_s)
                self._users_s = [min(due_s, at_s * (1 + rank / len(waiting))) for rank, due_s in enumerate(waiting, 1)]
            heapq.heappush(self._users_s, at_s if ok else at_s + FAILURE_PAUSE_S)
        self._look_ahead()

    def _look_ahead(self) -> None:
        due_s = self._later[0][0] if self._later else math.inf
        if self._arrival:
            due_s = self._arrival[0] if self._arrival[0] < due_s else due_s  # Far faster than `min`.
        elif self._users_s and (self._load.warmup_s or self._left > self._promised):
            # With no warm-up, a number of requests is spent on whole sessions. With one, the load stays steady.
            due_s = min(due_s, self._users_s[0])
        self.next_due_s = due_s if self._left > 0 and due_s < self._last_sent_s else math.inf
