"""The part of a run that its figures describe."""

from bisect import bisect_left
from dataclasses import dataclass

from benchmarks.records import Mask, Records
from benchmarks.workloads.spec import Load


@dataclass(frozen=True, slots=True)
class Window:
    start_s: float
    end_s: float
    due: Records  # The requests due in it, however late they ended.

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
        end_s = load.last_due_s if stopped_at_s is None else min(load.last_due_s, stopped_at_s)
        return Window(load.warmup_s, max(end_s, load.warmup_s), due)
    if not len(due):
        return Window(load.warmup_s, load.warmup_s, due)
    return Window(float(due["due_s"][0]), float(due["ended_s"].max()), due)
