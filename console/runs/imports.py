"""Runs that something else measured."""

from pathlib import Path
from typing import BinaryIO

import msgspec
from django.db import transaction
from django.utils import timezone

from benchmarks.files.options import ReadOptions
from benchmarks.files.record_files import ImportedRun
from benchmarks.files.run_files import read_runs
from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions
from benchmarks.reports.warnings import warning
from benchmarks.server_info import ServerInfo
from benchmarks.slo import Slo
from benchmarks.workloads.lengths import MAX_TOKENS
from benchmarks.workloads.spec import Workload
from console.audit.services import record
from console.jobs.models import State
from console.runs.models import Run
from console.runs.records import report_fields, store_records
from console.runs.services import load_job_fields
from console.targets.models import Target


def import_runs(source: Path | BinaryIO, *, name: str, options: ReadOptions, slo: Slo, created_by: str) -> list[Run]:
    found = read_runs(source, name=name, options=options)
    with transaction.atomic():
        return [_import_run(each, name=name[:100], slo=slo, created_by=created_by) for each in found]


def store_imported(
    run: Run, records: Records, conditions: Conditions, *, warnings: list[dict[str, str]], source: dict[str, str]
) -> Run:
    """Completes and saves a run that something else measured. `source` names that in the audit log."""
    run.state, run.ended_at = State.COMPLETED, timezone.now()
    for name, value in report_fields(run, conditions, records).items():
        setattr(run, name, value)
    assert run.report
    run.report["warnings"] += warnings
    with transaction.atomic():
        run.save()
        store_records(run, records)
        record("imported", run, after=source)
    run.refresh_from_db()
    return run


def _import_run(imported: ImportedRun, *, name: str, slo: Slo, created_by: str) -> Run:
    run = Run(
        **load_job_fields(Target(name=name), slo, _workload_of(imported)) | {"simulated": imported.simulated},
        load_snapshot=msgspec.to_builtins(imported.load),
        knobs=imported.knobs,
        server=msgspec.to_builtins(ServerInfo(model=imported.model)) if imported.model else None,
        imported_from=imported.origin,
        created_by=created_by,
    )
    notes = [f"Imported from {imported.origin}; tailtuner cannot tell whether that client kept up.", *imported.notes]
    warnings = [warning("imported", " ".join(notes))]
    return store_imported(run, imported.records, imported.conditions, warnings=warnings, source={"file": name})


def _workload_of(imported: ImportedRun) -> Workload:
    def span(column: str) -> str:
        tokens = imported.records[column].clip(1, MAX_TOKENS)
        return "..".join(map(str, dict.fromkeys([tokens.min(), tokens.max()])))

    return Workload(prompt_tokens=span("asked_prompt_tokens"), output_tokens=span("asked_output_tokens"))
