"""A replica with continuous batching, in virtual time.

While it only decodes, it sleeps until the next sequence ends. Whatever disturbs it first runs the steps that had begun.
"""

from tuner.engine.scheduler import Scheduler, Sequence
from tuner.policies.traffic import Attempt
from tuner.simulator.events import Events
from tuner.simulator.servers import Replies, Usage, output_tokens_of

_NONE: list[Sequence] = []


class ContinuousReplica:
    def __init__(self, scheduler: Scheduler, events: Events, replies: Replies, *, slowness: float) -> None:
        self._scheduler, self._call_at, self._replies, self._slowness = scheduler, events.call_at, replies, slowness
        self._busy_since_s: float | None = None
        self._coasting_since_s: float | None = None
        self._turn = 0  # A wake-up from an earlier turn was overtaken.
        self._started = self._finished = _NONE  # At the end of the step in hand.
        self._served_s: dict[Sequence, float] = {}
        self._busy_s = self._stepped_s = self._member_s = 0.0

    def add(self, attempt: Attempt, now_s: float) -> None:
        request = attempt.request
        attempt.handle = Sequence(request.prompt_tokens, output_tokens_of(attempt), request.owner.prefix, attempt)
        if not self._scheduler.waiting:  # Behind others, it could not begin anyway.
            self._interrupt(now_s)
        self._scheduler.add(attempt.handle)
        if self._busy_since_s is None:
            self._busy_since_s = now_s
            self._call_at(now_s, self._wake, self._turn)  # Requests that come together start together.

    def abort(self, attempt: Attempt, now_s: float) -> None:
        self._interrupt(now_s)
        self._scheduler.abort(attempt.handle)
        self._served_s.pop(attempt.handle, None)
        attempt.handle = None

    def set_slowness(self, slowness: float, now_s: float) -> None:
        self._interrupt(now_s)
        self._slowness = slowness

    def usage(self, now_s: float) -> Usage:
        self._interrupt(now_s)
        busy_s = self._busy_s + (0 if self._busy_since_s is None else now_s - self._busy_since_s)
        return Usage(busy_s=busy_s, batches=self._stepped_s, members=self._member_s)

    def gauges(self) -> dict[str, float]:
        scheduler, counters = self._scheduler, self._scheduler.counters
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "kv_usage": scheduler.kv_usage,
            "preemptions": counters.preemptions,
            "prefix_hits": counters.prefix_hits,
            "prefix_queries": counters.prefix_queries,
            "accepted_tokens": counters.accepted_tokens,
            "draft_tokens": counters.draft_tokens,
        }

    def _interrupt(self, now_s: float) -> None:
        if (since_s := self._coasting_since_s) is None:
            return
        self._coasting_since_s = None
        duration_s, self._finished = self._scheduler.coast((now_s - since_s) / self._slowness)
        duration_s *= self._slowness
        self._stepped_s += duration_s
        self._member_s += duration_s * (len(self._scheduler.running) + len(self._finished))
        self._turn += 1
        ends_s = since_s + duration_s
        self._call_at(ends_s if ends_s > now_s else now_s, self._wake, self._turn)

    def _wake(self, turn: int, now_s: float) -> None:
        if turn != self._turn:
            return
        scheduler = self._scheduler
        if (since_s := self._coasting_since_s) is not None:
            self._coasting_since_s, self._finished = None, scheduler.coast()[1]
            self._stepped_s += now_s - since_s
            self._member_s += (now_s - since_s) * (len(scheduler.running) + len(self._finished))
        if self._started or self._finished:
            self._deliver(now_s)
        if not (scheduler.running or scheduler.waiting):
            self._busy_s, self._busy_since_s = self._busy_s + now_s - (self._busy_since_s or 0.0), None
            return
        if duration_s := scheduler.coasting_s() * self._slowness:
            self._coasting_since_s = now_s
        else:
            duration_s, admitted, self._started, self._finished = scheduler.advance()
            duration_s *= self._slowness
            self._stepped_s += duration_s
            self._member_s += duration_s * (len(scheduler.running) + len(self._finished))
            for sequence in admitted:
                self._served_s[sequence] = now_s
        self._call_at(now_s + duration_s, self._wake, turn)

    def _deliver(self, now_s: float) -> None:
        started, finished, self._started, self._finished = self._started, self._finished, _NONE, _NONE
        for sequence in started:
            served_s = self._served_s.pop(sequence, now_s)
            if (attempt := sequence.owner).is_live:
                attempt.request.owner.served_s = served_s
                self._replies.first_token(attempt, now_s)
        for sequence in finished:
            attempt = sequence.owner
            attempt.handle = None
            if attempt.is_live:
                self._replies.finished(attempt, now_s, sequence.output_tokens)
