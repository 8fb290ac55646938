"""The columns in which a file of records keeps its run's window. Each holds one value, on every row."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from benchmarks.files.labels import Numbers
from benchmarks.files.numbers import read_numbers
from benchmarks.files.table import Table
from benchmarks.records import Floats
from benchmarks.workloads.spec import MAX_DURATION_S, Load


class RunWindow(NamedTuple):
    """The fields are the columns' names. None leaves a column out."""

    warmup_s: float | None = None
    run_duration_s: float | None = None
    stopped_at_s: float | None = None

    @classmethod
    def of(cls, load: Load, stopped_at_s: float | None) -> "RunWindow":
        return cls(load.warmup_s or None, load.duration_s if load.is_timed else None, stopped_at_s)

    def columns(self) -> dict[str, float]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def applied_to(self, load: Load, due_s: Floats) -> Load:
        warmup_s = self.warmup_s or 0.0
        if self.run_duration_s and not load.replays_trace:
            return replace(load, warmup_s=warmup_s, duration_s=self.run_duration_s, requests=None)
        return replace(load, warmup_s=warmup_s, requests=int((due_s >= warmup_s).sum()))


def read_window_columns(table: Table, mark: str) -> dict[str, Floats]:
    return {name: read_numbers(table.columns[name], mark, {}) for name in RunWindow._fields if name in table.columns}


def window_of_rows(columns: dict[str, Floats], rows: Numbers, due_s: Floats) -> RunWindow | None:
    """None if the rows disagree on their window or do not fit it, as when two exports were joined."""
    values = {}
    for name, column in columns.items():
        value, *others = np.unique(column[rows]).tolist()
        if others or value < 0 or value > 2 * MAX_DURATION_S:
            return None
        if not np.isnan(value):
            values[name] = value
    window = RunWindow(**values)
    into_window_s = due_s[-1] - (window.warmup_s or 0.0)
    return window if 0 <= into_window_s <= (window.run_duration_s or np.inf) or not values else None
