"""A run's records: in the database, as a file, and as the report that its row keeps."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from typing import Any, Literal

import msgspec
from django.db.models import Max, Sum

from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput
from benchmarks.files.record_files import RunWindow, export_records
from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions, find_window
from benchmarks.reports.server_state import sample_series
from benchmarks.reports.summary import summarise_window
from benchmarks.reports.tail import percentile_curves, slowest_requests
from benchmarks.reports.timeline import whole_timeline, with_power
from console.runs.models import RecordChunk, Run

_RECORDS_PER_CHUNK = 50_000


def chunks_of(run: Run, records: Records) -> list[RecordChunk]:
    """Not yet saved, so that a long run can be packed before its transaction begins."""
    starts = range(0, len(records), _RECORDS_PER_CHUNK)
    parts = (records.where(slice(first, first + _RECORDS_PER_CHUNK)) for first in starts)
    return [RecordChunk(run=run, count=len(part), data=part.encode()) for part in parts]


def store_records(run: Run, records: Records) -> None:
    for chunk in chunks_of(run, records):
        chunk.save()


def load_records(run: Run) -> Records:
    so_far = run.chunks.aggregate(count=Sum("count"), last=Max("pk"))  # A live run goes on adding chunks.
    chunks = run.chunks.filter(pk__lte=so_far["last"] or 0).order_by("pk").values_list("data", flat=True)
    with closing(data for data in chunks.iterator(50)) as stored:  # Or a damaged chunk would leave the cursor open.
        records = Records.join((Records.decode(bytes(data)) for data in stored), count=so_far["count"] or 0)
    # Asked after the reading, during which they may have begun to go.
    if expired_at := run.row().values_list("records_expired_at", flat=True).first():
        raise BadInput(
            f"The records of {run} expired on {expired_at:%Y-%m-%d}; its report and charts are kept. "
            "Measure it again, or import an earlier export. TAILTUNER_KEEP_RECORDS_DAYS says how long records stay."
        )
    return records


def report_fields(run: Run, conditions: Conditions, records: Records | None = None) -> dict[str, Any]:
    """`records` spare reading them back, for a caller that has them all, in the order due."""
    records, load, slo = load_records(run) if records is None else records, run.load, run.slo
    window, report = find_window(records, load, conditions.stopped_at_s), None
    timeline = whole_timeline(records, slo)  # First, so that its memory is free again before the window's is taken.
    if len(records) or run.study_id:
        report = summarise_window(records, window, load=load, slo=slo, conditions=conditions)
    charts = {
        "timeline": with_power(timeline, conditions),
        "distribution": percentile_curves(window.due),
        "slowest": slowest_requests(window.due),
        "server": sample_series(conditions.server_samples),
    }
    return {"conditions": msgspec.to_builtins(conditions), "report": report, "charts": charts}


def recover_run(run: Run) -> None:
    """Reports on the records that reached the database before the run's process vanished."""
    records = load_records(run)
    if len(records) and run.report is None:
        last_s = float(records["ended_s"].max())
        conditions = Conditions(source=run.source, real_text=run.workload.has_real_text, stopped_at_s=last_s)
        run.row().update(**report_fields(run, conditions, records))


def export_run(run: Run, file_format: Literal["csv", "jsonl"], *, with_warmup: bool = False) -> Iterator[bytes]:
    """Without the warm-up, it holds exactly the requests that the latency figures describe.

    Such a file names no window: it lacks the warm-up's requests that ended in it, so its rates would read low.
    """
    records, load = load_records(run), run.load
    offered = {"concurrency": load.concurrency, "rate": load.rate_rps}
    knobs: Knobs = {name: value for name, value in offered.items() if value is not None}
    if with_warmup:
        if load.is_timed:  # As for any run, without the cool-down.
            records = records.where(slice(records["due_s"].searchsorted(load.last_due_s)))
        window = RunWindow.of(load, (run.conditions or {}).get("stopped_at_s"))
    else:
        records, window = find_window(records, load).due, None
    cache = (run.report or {}).get("prefix_cache") or {}
    rate = cache["hit_rate"] if cache.get("hit_rate_source") == "server_metrics" else None
    return export_records(
        records, knobs=knobs | run.knobs, format=file_format, source=run.source, window=window, server_hit_rate=rate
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
