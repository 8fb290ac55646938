"""Turns a run's stored records into what its row keeps."""

from typing import Any

import msgspec

from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions
from benchmarks.reports.distribution import percentile_curves, slowest_requests
from benchmarks.reports.server_state import sample_series
from benchmarks.reports.summary import summarise
from benchmarks.reports.timeline import whole_timeline, with_power
from benchmarks.reports.window import find_window
from console.runs.models import Run
from console.runs.records import load_records


def report_fields(run: Run, conditions: Conditions, records: Records | None = None) -> dict[str, Any]:
    """`records` spare reading them back, for a caller that has them all, in the order due."""
    records, slo = load_records(run) if records is None else records, run.slo
    due = find_window(records, run.load).due
    return {
        "conditions": msgspec.to_builtins(conditions),
        "report": summarise(records, load=run.load, slo=slo, conditions=conditions)
        if len(records) or run.study_id
        else None,
        "charts": {
            "timeline": with_power(whole_timeline(records, slo), conditions),
            "distribution": percentile_curves(due),
            "slowest": slowest_requests(due),
            "server": sample_series(conditions.server_samples),
        },
    }


def salvage_run(run: Run) -> None:
    """Reports on the records that reached the database before the run's process vanished."""
    records = load_records(run)
    if len(records) and run.report is None:
        conditions = Conditions(
            source="simulated" if run.simulated else "measured",
            real_text=run.workload.has_real_text,
            stopped_at_s=float(records["ended_s"].max()),
        )
        run.row().update(**report_fields(run, conditions, records))
