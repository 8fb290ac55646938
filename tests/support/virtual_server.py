"""One simulated engine under a load that can be steered, as a study's real server and load generator are."""

import dataclasses
import math

import msgspec
import numpy as np

from benchmarks.record_layout import NOT_KNOWN, UNFINISHED
from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions
from benchmarks.workloads.agenda import Agenda
from benchmarks.workloads.spec import MAX_DURATION_S
from tuner.engine.gaps import Gaps, gap_columns
from tuner.engine.scheduler import Sequence
from tuner.simulator.clients import Requests
from tuner.simulator.scenario import Scenario

_LABELS = ("", UNFINISHED, "timeout")
_COLUMNS = (
    *("due_s", "ttft_s", "ended_s", "status", "prompt_tokens", "output_tokens", "asked_output_tokens"),
    *("session", "turn", "turns", "reusable_tokens", "cached_tokens"),
)


@dataclasses.dataclass(slots=True)
class _Call:
    due_s: float
    shape: object
    session: object
    first_s: float = math.nan


class VirtualServer:
    """`slowness_at` gives the factor on its step times at a time since it began to serve."""

    def __init__(self, scheduler, workload, slowness_at):
        self.scheduler, self._workload, self.slowness_at = scheduler, workload, slowness_at
        self.now_s = self._origin_s = 0.0
        self._agenda, self._calls = None, {}

    def play(self, load, *, traffic="own", is_glimpse=False, give_up=None, most_waiting=math.inf):
        """Records and conditions. `give_up` sees each second's records, and can end the run."""
        sent = load if traffic == "own" else msgspec.structs.replace(load, duration_s=MAX_DURATION_S)
        if traffic == "continues" and self._agenda:
            self._agenda.steer(sent, self.now_s - self._origin_s)
            for sequence in self._calls:
                self._take_gaps(sequence)
        else:
            self.end_traffic()
            self._agenda = Agenda(self._workload, sent)
            self._requests = Requests(Scenario(profile=self.scheduler.profile, workload=self._workload, load=load))
        self._origin_s, self._timeout_s, self._rows, self._gaps = self.now_s, load.timeout_s, [], []
        samples, parts, stopped_at_s, last_due_s = [self._sample()], [], None, self.now_s + load.last_due_s
        while stopped_at_s is None and not self._is_over(last_due_s, is_glimpse):
            self._serve_until(min(self.now_s + 1, last_due_s if self.now_s < last_due_s else math.inf))
            samples.append(self._sample())
            if watched := give_up and self._rows:
                parts.append(self._flush())
            if (watched and give_up(parts[-1])) or len(self.scheduler.waiting) > most_waiting:
                stopped_at_s = self.now_s - self._origin_s
        for sequence in self._calls:
            self._record(sequence, 1)
        records = Records.join([*parts, self._flush()])
        if traffic == "own":
            self.end_traffic()
            records = records.where(np.flatnonzero(records["due_s"] < load.last_due_s))
        return records, Conditions(source="simulated", stopped_at_s=stopped_at_s, server_samples=samples)

    def wait(self, seconds):
        """Any traffic goes on, unrecorded."""
        if self._agenda:
            self._serve_until(self.now_s + seconds)
        else:
            self.now_s += seconds

    def end_traffic(self):
        for sequence in self._calls:
            self.scheduler.abort(sequence)
        self._agenda, self._calls = None, {}

    def _is_over(self, last_due_s, is_glimpse):
        if is_glimpse:
            return self.now_s >= last_due_s
        awaited = self._calls and next(iter(self._calls.values())).due_s < last_due_s
        is_timed = last_due_s < math.inf
        return not awaited and (self.now_s >= last_due_s if is_timed else self._agenda.next_due_s == math.inf)

    def _serve_until(self, until_s):
        scheduler, agenda, calls, origin_s = self.scheduler, self._agenda, self._calls, self._origin_s
        slowness, now_s = self.slowness_at(self.now_s), self.now_s
        overhead_s = scheduler.profile.overhead_s
        while now_s < until_s:
            while (due_s := origin_s + agenda.next_due_s) + overhead_s <= now_s:
                shape, session = agenda.take()
                sequence = Sequence(shape.prompt_tokens, shape.output_tokens, self._requests.prefix(shape, session))
                calls[sequence] = _Call(due_s, shape, session)
                scheduler.add(sequence)
            next_s = min(due_s + overhead_s, until_s)
            if scheduler.is_idle:
                now_s = next_s
                continue
            step = scheduler.advance((next_s - now_s) / slowness)
            self.now_s = now_s = now_s + step.duration_s * slowness
            scheduler.end_step(now_s, step.finished)
            for sequence in step.started:
                calls[sequence].first_s = now_s
            for sequence in step.finished:
                self._end(sequence, 0)
        self.now_s = now_s
        while calls and calls[oldest := next(iter(calls))].due_s < now_s - self._timeout_s:
            scheduler.abort(oldest)
            self._end(oldest, 2)

    def _end(self, sequence, status):
        self._record(sequence, status)
        call = self._calls.pop(sequence)
        self._agenda.ended(call.shape, call.session, self.now_s - self._origin_s, ok=not status)

    def _take_gaps(self, sequence):
        gaps, log = sequence.gaps, self.scheduler.log
        if gaps.joined_at is not None:
            log.leave(gaps)
            sequence.gaps = Gaps()
            log.join(sequence.gaps)
        elif gaps.after:  # It was preempted.
            sequence.gaps = Gaps(last_chunk_s=gaps.last_chunk_s)
        return gaps

    def _record(self, sequence, status):
        call, origin_s = self._calls[sequence], self._origin_s
        shape, session = call.shape, call.session
        self._gaps.append(self._take_gaps(sequence) if status else sequence.gaps)
        tokens = shape.prompt_tokens, self.scheduler.generated(sequence), shape.output_tokens
        turn = (session.number, shape.turn, len(session.turns)) if session else (0, 0, 0)
        cache = shape.reusable_tokens, NOT_KNOWN if status else sequence.cached_tokens
        times_s = call.due_s - origin_s, call.first_s - call.due_s, self.now_s - origin_s
        self._rows.append((*times_s, status, *tokens, *turn, *cache))

    def _flush(self):
        columns = dict(zip(_COLUMNS, np.array(self._rows).reshape(-1, len(_COLUMNS)).T, strict=True))
        e2e_s = np.where(columns["status"] == 0, columns["ended_s"] - columns["due_s"], np.nan)
        gaps, self._rows, self._gaps = gap_columns(self._gaps), [], []
        return Records.from_columns(labels=_LABELS, e2e_s=e2e_s, error=columns["status"], **columns | gaps)

    def _sample(self):
        scheduler = self.scheduler
        gauges = {"running": len(scheduler.running), "waiting": len(scheduler.waiting), "kv_usage": scheduler.kv_usage}
        counters = {name: getattr(scheduler.counters, name) for name in type(scheduler.counters).__slots__}
        return {"time_s": self.now_s - self._origin_s} | gauges | counters
