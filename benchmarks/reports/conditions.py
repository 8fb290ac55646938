"""What a report needs to know about a run besides its records: its conditions, and its window."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

from benchmarks.power.log import PowerLog
from benchmarks.records import Mask, Records
from benchmarks.workloads.spec import Load

_FIRST_REPLIES, _BRIEF_S = 10, 2.0


class ClientState(msgspec.Struct, frozen=True, kw_only=True):
    processes: int = 1
    cpu_share: float = 0.0  # Of one core, in the busiest process.
    resent: int = 0  # Requests sent again because a kept-alive connection closed under them.
    shortage: str = ""


class Conditions(msgspec.Struct, frozen=True, kw_only=True):
    source: Literal["measured", "simulated"] = "measured"
    real_text: bool = False
    client: ClientState | None = None  # None when our load generator did not make the records.
    stopped_at_s: float | None = None
    server_samples: list[dict[str, float]] = []  # From its /metrics, each with `time_s` from the start of the run.
    power: PowerLog | None = None  # None when there was no meter.
    is_tunnelled: bool = False  # The load went through SSH.
    settings_problem: str = ""  # Why the server's own settings could not be read.
    cache_block_tokens: int | None = None  # The size of the server's KV blocks.
    notes: list[str] = []  # Sentences on what was not sent as given.
    skipped_rows: int = 0  # Of an imported file, which may have been requests and could not be read.


@dataclass(frozen=True, slots=True)
class Window:
    """The part of a run that its figures describe."""

    start_s: float
    end_s: float
    due: Records  # The requests due in it, however late they ended.
    first_row: int  # Of those, among the whole run's.

    @property
    def span_s(self) -> float:
        return self.end_s - self.start_s

    def completed(self, records: Records) -> Mask:
        return (records["ended_s"] >= self.start_s) & (records["ended_s"] <= self.end_s)


def find_window(records: Records, load: Load, stopped_at_s: float | None = None) -> Window:
    """`records` are in the order due."""
    first = bisect_left(records["due_s"], load.warmup_s)  # NumPy's search would first copy the column.
    due = records.from_row(first)
    if load.is_timed:
        if (count := bisect_left(due["due_s"], load.last_due_s)) < len(due):  # Traffic that goes on is recorded too.
            due = due.where(slice(count))
        end_s = load.last_due_s if stopped_at_s is None else min(load.last_due_s, stopped_at_s)
        return Window(load.warmup_s, max(end_s, load.warmup_s), due, first)
    if not len(due):
        return Window(load.warmup_s, load.warmup_s, due, first)
    return Window(float(due["due_s"][0]), float(due["ended_s"].max()), due, first)


def filled_at_s(records: Records, window: Window, load: Load) -> float:
    """When most of the first replies had ended, if that is well into the window; otherwise the window's start."""
    first = records.where(slice(_FIRST_REPLIES))
    if not (load.is_timed and first.ok.any()) or first["due_s"][0] < 0:  # Then it took over earlier traffic.
        return window.start_s
    filled_s = float(first["due_s"][0] + np.quantile(first["e2e_s"][first.ok], 0.8, method="lower"))
    return filled_s if filled_s - window.start_s > max(0.05 * window.span_s, _BRIEF_S) else window.start_s
