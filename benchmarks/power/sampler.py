"""Reads a meter while a run goes on."""

import contextlib
import threading
import time
from collections.abc import Callable
from functools import partial

from benchmarks.power.log import PowerLog
from benchmarks.power.meter import Meter, MeterFailed
from benchmarks.power.spec import MeterSpec
from benchmarks.power.tracking import CardTracker
from benchmarks.servers.control import in_background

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
        self._cards: dict[str, CardTracker] = {}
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
                    self._cards[reading.name] = CardTracker(reading)
                self._cards[reading.name].add(reading, time_s=asked_s + slack_s, slack_s=slack_s)
                self._is_simulated |= reading.is_simulated

    def interval_s(self, now_s: float) -> float:
        is_live = bool(self._cards) and all(card.is_live for card in self._cards.values())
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
