"""A run's records as a file."""

import hashlib
from collections.abc import Iterator
from typing import Literal

from benchmarks.engines.knobs import Knobs
from benchmarks.files.record_export import export_records
from benchmarks.reports.window import find_window
from console.runs.models import Run
from console.runs.records import load_records


def export_run(run: Run, file_format: Literal["csv", "jsonl"], *, with_warmup: bool = False) -> Iterator[bytes]:
    """Without the warm-up, the file holds exactly the requests that the latency figures describe."""
    records, load = load_records(run), run.load
    offered = {"concurrency": load.concurrency, "rate": load.rate_rps}
    knobs: Knobs = {name: value for name, value in offered.items() if value is not None}
    return export_records(
        records if with_warmup else find_window(records, load).due,
        knobs=knobs | run.knobs,
        format=file_format,
        source="simulated" if run.simulated else "measured",
    )


def records_hash(run: Run) -> str | None:
    """The SHA-256 of its CSV, which anyone can check. A long run's takes seconds, so it is kept."""
    if not run.records_sha256 and run.chunks.exists():
        digest = hashlib.sha256()
        for piece in export_run(run, "csv"):
            digest.update(piece)
        run.records_sha256 = digest.hexdigest()
        run.row().update(records_sha256=run.records_sha256)
    return run.records_sha256 or None
