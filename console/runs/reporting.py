"""Turns a run's stored records into what its row keeps."""

from typing import Any

import msgspec

from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions, find_window
from benchmarks.reports.server_state import sample_series
from benchmarks.reports.summary import summarise_window
from benchmarks.reports.tail import percentile_curves, slowest_requests
from benchmarks.reports.timeline import whole_timeline, with_power
from console.jobs.registry import recovers
from console.runs.models import Run
from console.runs.records import load_records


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


@recovers(Run)
def recover_run(run: Run) -> None:
    """Reports on the records that reached the database before the run's process vanished."""
    records = load_records(run)
    if len(records) and run.report is None:
        conditions = Conditions(
            source=run.source,
            real_text=run.workload.has_real_text,
            stopped_at_s=float(records["ended_s"].max()),
        )
        run.row().update(**report_fields(run, conditions, records))
