"""What a monitor carries from one reading to the next, besides its counters. Times are in Unix seconds."""

from typing import Any

import msgspec

from benchmarks.errors import CannotMeasure
from benchmarks.monitoring.drift import Tuning
from benchmarks.monitoring.rules import Alarm

MEMORY_FORMAT = 1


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
    tuning_s: float = 0.0  # When it was looked up.

    # Of the server, as it was last read.
    simulated: bool = False
    replicas: int = 1
    bounds: dict[str, tuple[float, ...]] = {}  # Of each latency's buckets.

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
        return msgspec.convert(stored, Memory)
