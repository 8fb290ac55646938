"""What a monitor carries from one reading to the next, besides its counters. Times are in Unix seconds."""

from typing import Any

import msgspec

from benchmarks.errors import CannotMeasure
from benchmarks.monitoring.drift import Tuning
from benchmarks.monitoring.rules import Alarm
from benchmarks.units import DAY_S, HOUR_S

MEMORY_FORMAT = 1
_PEAK_KEPT_S = 7 * DAY_S
_FEWEST_HOURS_OF_DAY = 22  # A nightly study's own load hides the others.


class Probe(msgspec.Struct, frozen=True, kw_only=True):
    at_s: float
    failures: int = 0  # In a row.
    problem: str = ""
    took_s: float | None = None


class Memory(msgspec.Struct, kw_only=True):
    format: int = MEMORY_FORMAT
    alarms: dict[str, Alarm] = {}  # By the name of their condition.
    probe: Probe | None = None  # The latest.
    stored_s: float = 0.0  # When totals last went into the history.
    tuning: Tuning | None = None
    energy: dict[str, Any] | None = None  # From `find_energy`.
    tuning_s: float = 0.0  # When those were looked up.
    peaks_rps: dict[int, float] = {}  # The highest demand of any five minutes, by the hour in which they ended.

    # Of the server, as it was last read.
    simulated: bool = False
    replicas: int = 1
    bounds: dict[str, tuple[float, ...]] = {}  # Of each latency's and stage's buckets.

    # Of what tailtuner itself is doing to it.
    own_load: bool = False  # Its time is being left out.
    own_restart: bool = False
    restarter: str = ""  # The job that was last taken to have it down, until it is seen up.
    runs: list[int] = []  # That were loading it, or about to.
    newest_run: int | None = None  # That has been looked at.
    loaded_s: float = 0.0  # When a job last loaded it,
    spell_s: float = 0.0  # and when the first of the jobs did that led up to that one.
    excused: list[str] = []  # The jobs whose time is left out.
    held: bytes = b""  # A Tally of requests that may turn out to be ours.
    chunks: list[list[int]] = []  # Of our records, by reading, that are not yet taken out of those.
    newest_chunk: int = 0

    @staticmethod
    def of(stored: dict[str, Any]) -> "Memory":
        if stored.get("format", MEMORY_FORMAT) > MEMORY_FORMAT:
            raise CannotMeasure("A later release of tailtuner last read this monitor. Upgrade this one.")
        return msgspec.convert(stored, Memory, str_keys=True)

    def note_demand(self, demand_rps: float, now_s: float) -> None:
        """The history cannot give a peak later, since it is thinned to hours."""
        hour, peaks = int(now_s // HOUR_S), self._recent_peaks(now_s)
        self.peaks_rps = peaks | {hour: max(round(demand_rps, 3), peaks.get(hour, 0.0))}

    def peak_rps(self, now_s: float) -> float | None:
        """None until nearly every time of day has been seen, and some traffic."""
        peaks = self._recent_peaks(now_s)
        return max(peaks.values()) or None if len({hour % 24 for hour in peaks}) >= _FEWEST_HOURS_OF_DAY else None

    def _recent_peaks(self, now_s: float) -> dict[int, float]:
        return {hour: peak for hour, peak in self.peaks_rps.items() if (hour + 1) * HOUR_S > now_s - _PEAK_KEPT_S}
