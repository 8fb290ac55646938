"""A run's records as a file."""

import hashlib
from collections.abc import Iterator
from typing import Literal

import numpy as np

from benchmarks.engines.knobs import Knobs
from benchmarks.files.record_export import export_records
from benchmarks.files.window_columns import RunWindow
from benchmarks.reports.window import find_window
from console.runs.models import Run
from console.runs.records import load_records


def export_run(run: Run, file_format: Literal["csv", "jsonl"], *, with_warmup: bool = False) -> Iterator[bytes]:
    """The requests that its figures rest on: those due in the window, and those of the warm-up that ran on into it."""
    records, load = load_records(run), run.load
    offered = {"concurrency": load.concurrency, "rate": load.rate_rps}
    knobs: Knobs = {name: value for name, value in offered.items() if value is not None}
    window: RunWindow | None = RunWindow.of(load, (run.conditions or {}).get("stopped_at_s"))
    if not with_warmup:
        measured = find_window(records, load)
        if run.export_format == 1:  # Byte for byte, since a published factsheet may hold its hash.
            records, window = measured.due, None
        elif load.warmup_s:
            counted = (records["due_s"] >= load.warmup_s) | (records["ended_s"] >= measured.start_s)
            records = records.where(np.flatnonzero(counted))
    return export_records(records, knobs=knobs | run.knobs, format=file_format, source=run.source, window=window)


def records_hash(run: Run) -> str | None:
    """The SHA-256 of its CSV, which anyone can check. A long run's takes seconds, so it is kept."""
    if not run.records_sha256 and run.chunks.exists():
        digest = hashlib.sha256()
        for piece in export_run(run, "csv"):
            digest.update(piece)
        run.records_sha256 = digest.hexdigest()
        run.row().update(records_sha256=run.records_sha256)
    return run.records_sha256 or None
