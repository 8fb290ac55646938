"""A load against the simulated engine, in virtual time. It yields the same records as a measurement."""

import heapq
import math
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.record_layout import UNFINISHED
from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions
from benchmarks.workloads.schedule import Shape, open_schedule, shapes
from benchmarks.workloads.spec import Load, Workload
from benchmarks.workloads.users import stagger_span_s
from tuner.engine.scheduler import Scheduler, Sequence

_TICK_S = 1.0
_LABELS = ("", "timeout", UNFINISHED)
_OK, _TIMEOUT, _UNFINISHED = range(3)

_Row = tuple[float, float, float, int, int, int]  # Due, first token, ended, prompt tokens, output tokens, status.


class Simulation:
    """`slowness` stretches every step. `give_up` sees each second's records, and can end the run."""

    def __init__(
        self,
        scheduler: Scheduler,
        workload: Workload,
        load: Load,
        *,
        slowness: float = 1.0,
        give_up: Callable[[Records], bool] | None = None,
    ) -> None:
        self._scheduler, self._load, self._slowness, self._give_up = scheduler, load, slowness, give_up
        self._prefix_tokens = workload.shared_prefix_tokens
        self._arrivals = _ClosedLoop(workload, load) if load.concurrency else _OpenArrivals(workload, load)
        self._in_flight: dict[Sequence, list[float]] = {}  # Oldest first; each has its due and first-token times.
        self._rows: list[_Row] = []
        self._samples: list[dict[str, float]] = []
        self._awaited = self._shown = 0
        self.now_s = 0.0

    def run(self) -> tuple[Records, Conditions]:
        arrivals, scheduler, last_due_s = self._arrivals, self._scheduler, self._load.last_due_s
        tick_s, stopped_at_s = 0.0, None
        while self._awaited or arrivals.next_due_s < last_due_s:
            if scheduler.is_idle:
                self.now_s = max(self.now_s, arrivals.next_due_s)
            while arrivals.next_due_s <= self.now_s:
                self._submit(*arrivals.take())
            step = scheduler.advance(max(min(arrivals.next_due_s, tick_s) - self.now_s, 0) / self._slowness)
            self.now_s += step.duration_s * self._slowness
            for sequence in step.started:
                self._in_flight[sequence][1] = self.now_s
            for sequence in step.finished:
                self._end(sequence, _OK)
            if self.now_s >= tick_s:
                tick_s = self.now_s + _TICK_S
                if self._tick():
                    stopped_at_s = self.now_s
                    break
        for sequence in list(self._in_flight):
            self._end(sequence, _UNFINISHED)
        conditions = Conditions(source="simulated", stopped_at_s=stopped_at_s, server_samples=self._samples)
        return _records(sorted(self._rows)), conditions

    def _submit(self, due_s: float, shape: Shape) -> None:
        shared = min(self._prefix_tokens, shape.prompt_tokens - 1)
        sequence = Sequence(shape.prompt_tokens, shape.output_tokens, ((shared, shared),) if shared else ())
        self._scheduler.add(sequence)
        self._in_flight[sequence] = [due_s, math.nan]
        self._awaited += due_s < self._load.last_due_s

    def _end(self, sequence: Sequence, status: int) -> None:
        due_s, first_s = self._in_flight.pop(sequence)
        if status != _OK:
            self._scheduler.abort(sequence)
        if due_s < self._load.last_due_s:
            self._awaited -= 1
            self._rows.append((due_s, first_s, self.now_s, sequence.prompt_tokens, sequence.output_tokens, status))
        self._arrivals.ended(self.now_s)

    def _tick(self) -> bool:
        oldest_allowed_s = self.now_s - self._load.timeout_s
        while self._in_flight and self._in_flight[oldest := next(iter(self._in_flight))][0] < oldest_allowed_s:
            self._end(oldest, _TIMEOUT)
        scheduler, counters = self._scheduler, self._scheduler.counters
        self._samples.append(
            {
                "time_s": self.now_s,
                "running": len(scheduler.running),
                "waiting": len(scheduler.waiting),
                "kv_usage": scheduler.kv_usage,
                "preemptions": counters.preemptions,
                "prefix_hits": counters.prefix_hits,
                "prefix_queries": counters.prefix_queries,
                "accepted_tokens": counters.accepted_tokens,
                "draft_tokens": counters.draft_tokens,
            }
        )
        fresh, self._shown = self._rows[self._shown :], len(self._rows)
        return bool(self._give_up and fresh and self._give_up(_records(fresh)))


def _records(rows: list[_Row]) -> Records:
    due_s, first_s, ended_s, prompt_tokens, output_tokens, status = np.array(rows).reshape(-1, 6).T
    return Records.from_columns(
        labels=_LABELS,
        due_s=due_s,
        ended_s=ended_s,
        ttft_s=first_s - due_s,
        e2e_s=np.where(status == _OK, ended_s - due_s, np.nan),
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        status=status,
    )


class _OpenArrivals:
    def __init__(self, workload: Workload, load: Load) -> None:
        self._schedule: Iterator[tuple[float, Shape]] = open_schedule(workload, load)
        self.next_due_s, self._shape = math.inf, Shape(0, 0)
        self.take()

    def take(self) -> tuple[float, Shape]:
        taken = self.next_due_s, self._shape
        self.next_due_s, self._shape = next(self._schedule, (math.inf, self._shape))
        return taken

    def ended(self, at_s: float) -> None:
        pass


class _ClosedLoop:
    def __init__(self, workload: Workload, load: Load) -> None:
        assert load.concurrency
        self._load, self._shapes, self._left = load, shapes(workload, load.seed), load.requests or math.inf
        self._due_s = [stagger_span_s(load) * user / load.concurrency for user in range(load.concurrency)]
        self._last_sent_s = load.last_sent_s

    @property
    def next_due_s(self) -> float:
        return self._due_s[0] if self._due_s and self._left and self._due_s[0] < self._last_sent_s else math.inf

    def take(self) -> tuple[float, Shape]:
        due_s = heapq.heappop(self._due_s)
        self._left -= due_s >= self._load.warmup_s
        return due_s, next(self._shapes)

    def ended(self, at_s: float) -> None:
        heapq.heappush(self._due_s, at_s)
