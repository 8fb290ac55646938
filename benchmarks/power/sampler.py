"""Reads a server's meter while a run goes on, and turns each card's readings into spans."""

import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.deadlines import in_background
from benchmarks.endpoint import Endpoint
from benchmarks.power.log import CardLog, PowerLog, Span
from benchmarks.power.meters import MOST_CARD_WATTS, CardReading, Meter, MeterFailed, PageMeter
from benchmarks.power.spec import NVML, MeterSpec
from benchmarks.server_info import ServerInfo

_LIVE_AFTER = 8  # Changes, with never a repeat.
_LONGEST_HOLD_S = 3.0  # A power reading says nothing about a longer silence after it.
_MAX_SPANS = 600
_SHORTEST_INTERVAL_S = 0.1
_LIVE_INTERVAL_S = 0.5
_LONGEST_INTERVAL_S = 1.0
_TIMING_SHARE = 0.01  # A counter's update is dated to within one interval, which is kept to this share of the window.
_CPU_SHARE = 0.02  # Of a core, which the load may share.
_LAST_READING_WAIT_S = 0.2


class PowerSampler:
    """Every reading is taken in a thread, so a meter that hangs or fails holds nothing up."""

    def __init__(self, meter: Meter, spec: MeterSpec, *, window_start_s: float) -> None:
        self._meter, self._spec, self._window_start_s = meter, spec, window_start_s
        self._lock = threading.Lock()
        self._cards: dict[str, _CardTracker] = {}
        self._is_simulated = False
        self._failed_readings, self._failure = 0, ""

    def log(self) -> PowerLog | None:
        """None if a meter that nobody asked for is not there."""
        if self._spec.is_automatic and not self._meter.kind:
            return None
        with self._lock:
            return PowerLog(
                gpus=self._spec.gpus,
                gpu_count=self._spec.gpu_count,
                given_gpus=self._spec.given_gpus,
                deployment=self._spec.deployment,
                meter="emulator" if self._is_simulated else self._meter.kind,
                is_simulated=self._is_simulated,
                cards=[card.log() for card in self._cards.values()],
                failed_readings=self._failed_readings,
                failure=self._failure,
            )

    def sampling(self, clock_s: Callable[[], float]) -> contextlib.AbstractContextManager[None]:
        return in_background(partial(self._keep_taking, clock_s), patience_s=_LAST_READING_WAIT_S)

    def read_once(self) -> PowerLog | None:
        with contextlib.closing(self._meter):
            self.take(time.monotonic)
        return self.log()

    def take(self, clock_s: Callable[[], float]) -> None:
        asked_s = clock_s()
        try:
            readings = self._meter.read()
        except MeterFailed as error:
            with self._lock:
                self._failed_readings, self._failure = self._failed_readings + 1, str(error)
            return
        slack_s = (clock_s() - asked_s) / 2
        with self._lock:
            for reading in readings:
                if reading.name not in self._cards:
                    self._cards[reading.name] = _CardTracker(reading)
                self._cards[reading.name].add(reading, time_s=asked_s + slack_s, slack_s=slack_s)
                self._is_simulated |= reading.is_simulated

    def interval_s(self, now_s: float) -> float:
        is_live = bool(self._cards) and all(card.counter.is_live for card in self._cards.values())
        wanted_s = abs(now_s - self._window_start_s) * _TIMING_SHARE
        return min(max(wanted_s, _LIVE_INTERVAL_S if is_live else _SHORTEST_INTERVAL_S), _LONGEST_INTERVAL_S)

    def _keep_taking(self, clock_s: Callable[[], float], done: threading.Event) -> None:
        with contextlib.closing(self._meter):
            while not done.is_set():
                cpu_before_s = time.thread_time()
                self.take(clock_s)
                affordable_s = min((time.thread_time() - cpu_before_s) / _CPU_SHARE, 2 * _LONGEST_INTERVAL_S)
                done.wait(max(self.interval_s(clock_s()), affordable_s))
            self.take(clock_s)


def power_sampler(
    spec: MeterSpec | None, endpoint: Endpoint, server: ServerInfo, *, window_start_s: float = 0.0
) -> PowerSampler | None:
    meter: Meter
    if server.is_simulated and (spec is None or spec.is_automatic):  # The emulator models its own power.
        spec = MeterSpec(url=f"{endpoint.url}/metrics", is_automatic=True)  # A proxy may not pass that page on.
        meter = PageMeter(spec.url, ca_pem=endpoint.ca_pem)
    elif spec is None:
        return None
    elif spec.url == NVML:
        from benchmarks.power.nvml import NvmlMeter  # Other runs are spared the import of its bindings.

        meter = NvmlMeter(spec, parent_pid=endpoint.parent_pid)
    else:
        meter = PageMeter(spec.url)
    return PowerSampler(meter, spec, window_start_s=window_start_s)


class _Mark(NamedTuple):
    time_s: float
    slack_s: float
    value: float


class _Series:
    """Dates each change of a value, and keeps the spans made from those changes."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.read: _Mark | None = None
        self.change: _Mark | None = None
        self.changes = 0
        self._has_repeated = False
        self._update_within_s = float("inf")
        self._span_limit = _MAX_SPANS

    @property
    def is_live(self) -> bool:
        """It is fresh at every reading, so there are no updates to watch for."""
        return self.changes >= _LIVE_AFTER and not self._has_repeated

    def note(self, read: _Mark) -> _Mark | None:
        """The change, if this reading is one. The first is not, because its age is unknown."""
        before, self.read = self.read, read
        if before is None:
            return None
        if read.value == before.value:
            self._has_repeated = True
            return None
        age_s = read.time_s - before.time_s
        if self.is_live:
            age_s = min(age_s, self._update_within_s)
        else:
            self._update_within_s = min(age_s, self._update_within_s)
        self.changes += 1
        return _Mark(read.time_s - age_s / 2, age_s / 2 + read.slack_s, read.value)

    def keep(self, start: _Mark, end: _Mark, joules: float) -> None:
        self.spans += _span(start, end, joules)
        if len(self.spans) > self._span_limit:
            self.spans = _merged(self.spans, up_to_s=3 * end.time_s / _MAX_SPANS)
            self._span_limit = max(_MAX_SPANS, len(self.spans) + _MAX_SPANS // 4)


class _CardTracker:
    """A meter repeats a value until its next update, so only a change is news."""

    def __init__(self, first: CardReading) -> None:
        self._first, self._pods = first, first.pods
        self.counter, self._power = _Series(), _Series()
        self._read_s: tuple[float, float] | None = None
        self._resets = 0

    def add(self, reading: CardReading, *, time_s: float, slack_s: float = 0.0) -> None:
        self._pods |= reading.pods
        if reading.counter_j is not None:
            self._count(_Mark(time_s, slack_s, reading.counter_j))
        if reading.watts is not None:
            self._integrate(_Mark(time_s, slack_s, reading.watts))
        if reading.counter_j is not None or reading.watts is not None:
            self._read_s = (self._read_s[0] if self._read_s else time_s, time_s)

    def log(self) -> CardLog:
        counter, power = self.counter, self._power
        # A counter that stands still while the power changes is not supported by the card.
        is_counted = bool(counter.changes) or (counter.read is not None and not power.changes)
        spans = list(counter.spans if is_counted else power.spans)
        if not is_counted and (start := power.change) and (end := power.read):
            spans += _span(start, end, start.value * (end.time_s - start.time_s))
        return CardLog(
            name=self._first.name,
            gpu_index=self._first.gpu_index,
            is_sliced=self._first.is_sliced,
            pods=sorted(self._pods),
            read_s=self._read_s,
            is_counted=is_counted,
            spans=spans,
            unchanged_watts=power.read.value if power.read and not is_counted and not power.changes else None,
            resets=self._resets,
        )

    def _count(self, read: _Mark) -> None:
        if not (end := self.counter.note(read)):
            return
        start, self.counter.change = self.counter.change, end
        if start:
            joules, longest_s = end.value - start.value, end.time_s - start.time_s + end.slack_s + start.slack_s
            if 0 < joules <= MOST_CARD_WATTS * longest_s:
                self.counter.keep(start, end, joules)
            else:
                self._resets += 1

    def _integrate(self, read: _Mark) -> None:
        """Each value holds until midway to the reading that replaces it, which adds up to the trapezoid rule."""
        power, before = self._power, self._power.read
        start, end = power.change, power.note(read)
        if before and read.time_s - before.time_s > _LONGEST_HOLD_S:
            end, power.change = before, read if start or end else None
        elif end:
            power.change = end
        if start and end:
            power.keep(start, end, start.value * (end.time_s - start.time_s))


def _span(start: _Mark, end: _Mark, joules: float) -> list[Span]:
    """Empty if it would have no length."""
    span = Span(*(round(each, 4) for each in (start.time_s, end.time_s, joules, start.slack_s, end.slack_s)))
    return [span] if span.length_s > 0 else []


def _merged(spans: list[Span], *, up_to_s: float) -> list[Span]:
    merged = spans[:1]
    for span in spans[1:]:
        last = merged[-1]
        if last.end_s == span.start_s and span.end_s - last.start_s <= up_to_s:
            merged[-1] = Span(last.start_s, span.end_s, last.joules + span.joules, last.start_slack_s, span.end_slack_s)
        else:
            merged.append(span)
    return merged
