"""The load, as a measurement would send it: open arrivals or a closed loop, with the same warm-up and timeouts."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from random import Random
from struct import Struct
from typing import Any

import numpy as np

from benchmarks.record_layout import NOT_KNOWN, UNFINISHED
from benchmarks.records import Floats, Records
from benchmarks.workloads.agenda import Agenda, Session
from benchmarks.workloads.data import Trace
from benchmarks.workloads.schedule import Shape, clipped, shapes
from tuner.engine.gaps import Gaps, gap_columns
from tuner.engine.prefix_cache import Prefix, Stretches, cut
from tuner.policies.dispatcher import Dispatcher
from tuner.policies.lengths import Bins, LengthPredictor
from tuner.policies.traffic import DEADLINE, RATE_LIMITED, SERVER_ERROR, SHED, TIMEOUT, UNAVAILABLE, Request
from tuner.simulator.events import Events
from tuner.simulator.replicas import Work
from tuner.simulator.scenario import Scenario

_MESSAGES = {
    SHED: "Refused, since it would have queued for too long.",
    RATE_LIMITED: "Refused by the rate limit.",
    DEADLINE: "Dropped, with no first token by its deadline.",
    UNAVAILABLE: "Refused, since every replica's breaker was open.",
    SERVER_ERROR: "A fault of the scenario made it fail.",
    TIMEOUT: "It took longer than its timeout.",
    UNFINISHED: "The simulation was stopped.",
}
# What `Clients._record` packs. Times are from the start of the run.
_COLUMNS = (
    *("number", "due_s", "sent_s", "served_s", "ttft_s", "ended_s", "stall_ended_s"),
    *("prompt_tokens", "output_tokens", "asked_output_tokens", "status", "cohort"),
    *("session", "turn", "turns", "reusable_tokens", "cached_tokens"),
)
_ROW = Struct(f"{len(_COLUMNS)}d")
_NO_GAPS = Gaps()
_Callback = Callable[[], None]

_HISTORY = 20_000  # Requests like the workload's, from which the bins and the predictor learn beforehand.

_REQUESTS_PER_CHECKPOINT = 2000


class Recorder:
    """Collects requests as they end, and gives them as a measurement's records."""

    def __init__(self, cohorts: tuple[str, ...], warmup_s: float) -> None:
        labels = dict.fromkeys(["", *_MESSAGES, *_MESSAGES.values(), *cohorts])
        self.label_numbers, self._warmup_s = {label: number for number, label in enumerate(labels)}, warmup_s
        self.rows: list[bytes] = []
        self.gaps: list[Gaps] = []
        self._parts: list[Records] = []
        self._numbers: list[Floats] = []
        self._waits_s: list[Floats] = []

    def flush(self) -> Records:
        """The requests that ended since the last time."""
        table = np.frombuffer(b"".join(self.rows)).reshape(-1, len(_COLUMNS))
        columns: dict[str, Any] = dict(zip(_COLUMNS, table.T, strict=True))
        numbers, served_s = columns.pop("number"), columns.pop("served_s")
        due_s, status = columns["due_s"], columns["status"]
        columns |= {name: columns[name] - due_s for name in ("ttft_s", "stall_ended_s")}
        part = Records.from_columns(
            labels=tuple(self.label_numbers),
            **columns | gap_columns(self.gaps),
            e2e_s=np.where(status == 0, columns["ended_s"] - due_s, np.nan),
            error=np.where(status == 0, 0, status + len(_MESSAGES)),
        )
        self.rows, self.gaps = [], []
        self._parts.append(part)
        self._numbers.append(numbers.copy())
        self._waits_s.append((served_s - due_s)[(status == 0) & (due_s >= self._warmup_s)])
        return part

    def finish(self) -> tuple[Records, Floats]:
        """All records, and how long each measured success waited for its service to begin."""
        self.flush()
        rows = np.concatenate([part.rows for part in self._parts])
        rows["gaps_at"] = np.cumsum(rows["gap_bins"]) - rows["gap_bins"]
        records = Records(rows, tuple(self.label_numbers), np.concatenate([part.gap_table for part in self._parts]))
        self._parts.clear()
        return records.where(np.argsort(np.concatenate(self._numbers))), np.concatenate(self._waits_s)


class Requests:
    """A workload's requests as the engine and the policies see them."""

    def __init__(self, scenario: Scenario) -> None:
        workload, policies, seed = scenario.workload, scenario.policies, scenario.load.seed
        self._stretches = Stretches()
        self._common: Prefix = (("common", scenario.common_tokens),) if scenario.common_tokens else ()
        self._has_blocks = isinstance(workload.data, Trace) and bool(workload.data.block_ends)
        self._error, self._rng = policies.prediction_error, Random(f"predictions {seed}")
        self._predictor = self.bins = None
        if policies.uses_lengths:
            count = min(_HISTORY, 10 * len(workload.data)) if workload.data else _HISTORY
            turns = (turn for first in shapes(workload, seed + 10**9) for turn in first.turns)
            history = [clipped(shape, scenario.profile.context_tokens) for shape in islice(turns, count)]
            if policies.lengths == "predicted" and self._error is None:
                prompts, outputs, *_ = zip(*history, strict=True)
                self._predictor = LengthPredictor(prompts, outputs)
            self.bins = Bins([self._expected_tokens(shape) for shape in history], policies.bins)

    def new(self, shape: Shape, prefix: Prefix, caller: object, now_s: float) -> Request:
        work = Work(caller, shape.output_tokens)
        expected_tokens = self._expected_tokens(shape) if self.bins else shape.output_tokens
        return Request(now_s, shape.prompt_tokens, expected_tokens, shape.cohort, work, prefix)

    def _expected_tokens(self, shape: Shape) -> float:
        if self._predictor:
            return self._predictor.predict(shape.prompt_tokens)
        return shape.output_tokens * self._rng.lognormvariate(0, self._error) if self._error else shape.output_tokens

    def prefix(self, shape: Shape, session: Session | None) -> Prefix:
        """What it shares with others, and then the rest of its prompt and its reply, which take memory too."""
        if session and shape.continues:
            prefix = cut(session.history[shape.continues - 1], min(shape.kept_tokens, shape.prompt_tokens))
        elif shape.blocks:
            prefix = cut(self._stretches.of(shape.blocks, shape.block_tokens), shape.prompt_tokens)
        else:
            prefix = cut(self._common, shape.prompt_tokens - 1) if self._common else ()
        if session or self._has_blocks:
            prefix += ((object(), shape.prompt_tokens + shape.output_tokens - sum(tokens for _, tokens in prefix)),)
        if session:
            session.history = (*(session.history or ()), prefix)
        return prefix


@dataclass(slots=True, eq=False)
class _Caller:
    number: int
    due_s: float
    shape: Shape
    session: Session | None
    sent_s: float = math.nan
    calls: tuple[Request, ...] = ()  # Empty once it has ended.
    awaited: int = 0


class Clients:
    """`on_checkpoint` is called every few thousand requests."""

    _dispatcher: Dispatcher

    def __init__(
        self, scenario: Scenario, events: Events, requests: Requests, recorder: Recorder, on_checkpoint: _Callback
    ) -> None:
        self._load = load = scenario.load
        self._events, self._requests, self._recorder, self._on_checkpoint = events, requests, recorder, on_checkpoint
        self._fan_out, self._last_due_s = scenario.fan_out, load.last_due_s
        self._slots, self._context_tokens = load.max_in_flight or math.inf, scenario.profile.context_tokens
        self._unsent: deque[_Caller] = deque()
        self._sent: deque[_Caller] = deque()  # Oldest first, with some that have ended behind one that has not.
        self._watches_timeouts = False
        self._outstanding = 0  # Measured requests that have not ended.
        self._until_checkpoint = _REQUESTS_PER_CHECKPOINT
        self.begun = self.ended = self.degraded = 0
        self.last_measured_due_s = 0.0
        self._agenda, self._awaited_s = Agenda(scenario.workload, load), math.inf

    def start(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._await_next()

    @property
    def is_done(self) -> bool:
        return not self._outstanding and self._agenda.next_due_s >= self._last_due_s

    def call_ended(self, request: Request, now_s: float, output_tokens: int, failure: str) -> None:
        caller = request.owner.caller
        caller.awaited -= 1
        if failure and self._fan_out > 1:
            self._events.call_at(now_s, self._fail, (caller, failure))
        elif not caller.awaited:
            self._end(caller, request, now_s, output_tokens, failure)

    def cut_off(self, now_s: float) -> None:
        for caller in (*self._unsent, *(each for each in self._sent if each.calls)):
            if caller.due_s < self._last_due_s:
                self._record(caller, caller.calls[0] if caller.calls else None, now_s, 0, UNFINISHED)

    def _await_next(self) -> None:
        if (due_s := self._agenda.next_due_s) < self._awaited_s:
            self._awaited_s = due_s
            self._events.call_at(max(due_s, self._events.now_s), self._arrive)

    def _arrive(self, _: None, now_s: float) -> None:
        """Takes all that is due now, so that no replica starts a step between them."""
        while self._agenda.next_due_s <= now_s:
            shape, session = self._agenda.take()
            self.begun += 1
            if now_s < self._last_due_s:
                self.last_measured_due_s, self._outstanding = now_s, self._outstanding + 1
            shape = clipped(shape, self._context_tokens) if self._load.clip_to_context else shape
            caller = _Caller(self.begun, now_s, shape, session)
            if self._slots and not self._unsent:
                self._send(caller, now_s)
            else:
                self._unsent.append(caller)
        if self._awaited_s <= now_s:
            self._awaited_s = math.inf
        self._await_next()

    def _send(self, caller: _Caller, now_s: float) -> None:
        self._slots -= 1
        self._sent.append(caller)
        if not self._watches_timeouts:
            self._watches_timeouts = True
            self._events.call_at(now_s + self._load.timeout_s, self._time_out)
        caller.sent_s, caller.awaited = now_s, self._fan_out
        prefix = self._requests.prefix(caller.shape, caller.session)
        calls: tuple[Request, ...] = (self._requests.new(caller.shape, prefix, caller, now_s),)
        if self._fan_out > 1:
            calls += tuple(self._requests.new(caller.shape, prefix, caller, now_s) for _ in range(self._fan_out - 1))
        caller.calls = calls
        for request in calls:
            self._dispatcher.arrive(request)

    def _send_waiting(self, _: None, now_s: float) -> None:
        while self._slots and self._unsent:
            self._send(self._unsent.popleft(), now_s)

    def _time_out(self, _: None, now_s: float) -> None:
        while self._sent and self._sent[0].sent_s + self._load.timeout_s <= now_s:
            self._fail((self._sent[0], TIMEOUT), now_s)
        self._watches_timeouts = bool(self._sent)
        if self._sent:
            self._events.call_at(self._sent[0].sent_s + self._load.timeout_s, self._time_out)

    def _fail(self, failure: tuple[_Caller, str], now_s: float) -> None:
        caller, reason = failure
        if calls := caller.calls:
            self._end(caller, calls[0], now_s, 0, reason)
            for request in calls:
                if not request.is_over:
                    self._dispatcher.abandon(request, now_s)

    def _end(self, caller: _Caller, last: Request, now_s: float, output_tokens: int, failure: str) -> None:
        if self._fan_out > 1 and not failure:
            if any(call.first_token_s is None for call in caller.calls):
                return  # One has just failed, and that ends it.
            last = max(caller.calls, key=lambda call: call.first_token_s or 0.0)
        caller.calls = ()
        self._slots += 1
        while self._sent and not self._sent[0].calls:
            self._sent.popleft()
        if self._unsent:
            self._events.call_at(now_s, self._send_waiting)
        if caller.session or self._load.concurrency:
            self._agenda.ended(caller.shape, caller.session, now_s, ok=not failure)
            self._await_next()
        if caller.due_s < self._last_due_s:
            self._record(caller, last, now_s, output_tokens, failure)
            self._outstanding -= 1
            if self.is_done:
                self._events.stop()
        self._until_checkpoint -= self._fan_out
        if self._until_checkpoint <= 0:
            self._until_checkpoint = _REQUESTS_PER_CHECKPOINT
            self._on_checkpoint()

    def _record(self, caller: _Caller, call: Request | None, now_s: float, output_tokens: int, failure: str) -> None:
        shape, session, numbers = caller.shape, caller.session, self._recorder.label_numbers
        first_s, served_s, gaps = math.nan, math.nan, _NO_GAPS
        if call and call.first_token_s is not None:
            first_s, served_s = call.first_token_s, call.owner.served_s
            if self._fan_out == 1:  # Several calls make no one stream.
                gaps = call.owner.gaps
                if failure:
                    call.owner.server.cut_off(gaps, now_s)
            is_degraded = call.needs_fallback or output_tokens < shape.output_tokens
            self.degraded += is_degraded and not failure and caller.due_s >= self._load.warmup_s
        self.ended += 1
        self._recorder.gaps.append(gaps)
        self._recorder.rows.append(
            _ROW.pack(
                caller.number,
                caller.due_s,
                caller.sent_s,
                served_s,
                first_s,
                now_s,
                gaps.longest_ended_s,
                shape.prompt_tokens,
                output_tokens,
                shape.output_tokens,
                numbers[failure],
                numbers[shape.cohort],
                session.number if session else 0,
                shape.turn,
                len(session.turns) if session else 0,
                shape.reusable_tokens,
                call.owner.cached_tokens if call and not failure else NOT_KNOWN,
            )
        )
