"""A run's records as a file."""

import hashlib
from collections.abc import Iterator
from typing import Literal

from benchmarks.engines.knobs import Knobs
from benchmarks.files.record_files import RunWindow, export_records
from benchmarks.reports.conditions import find_window
from console.runs.models import Run
from console.runs.records import load_records


def export_run(run: Run, file_format: Literal["csv", "jsonl"], *, with_warmup: bool = False) -> Iterator[bytes]:
    """Without the warm-up, it holds exactly the requests that the latency figures describe.

    Such a file names no window: it lacks the warm-up's requests that ended in it, so its rates would read low.
    """
    records, load = load_records(run), run.load
    offered = {"concurrency": load.concurrency, "rate": load.rate_rps}
    knobs: Knobs = {name: value for name, value in offered.items() if value is not None}
    if with_warmup:
        window = RunWindow.of(load, (run.conditions or {}).get("stopped_at_s"))
    else:
        records, window = find_window(records, load).due, None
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
