from argparse import Namespace
from typing import Any

from benchmarks.errors import CannotMeasure
from console.cli import inputs
from console.cli.gating import check_gate, finish_bench
from console.cli.progress import follow
from console.jobs.models import State
from console.runs.presenting import report_json
from console.runs.services import run_numbered, start_run


def job_values(options: Namespace) -> dict[str, Any]:
    target, slo, workload = inputs.target_from(options), inputs.slo_from(options), inputs.workload_from(options)
    return {"target": target, "slo": slo, "workload": workload, "load": inputs.load_from(options, workload)}


def bench(options: Namespace) -> int:
    baseline = None if options.baseline is None else report_json(run_numbered(options.baseline))
    check_gate(options, baseline)
    run = start_run(**job_values(options), created_by=inputs.author(), inline=True)
    follow(run, total_s=run.load.duration_s and run.load.last_due_s)
    report = report_json(run)
    if not report or not report["requests"]["sent"]:
        raise CannotMeasure(f"{run} was stopped before it had measured anything.")
    return finish_bench(options, report, baseline, was_stopped=run.state == State.STOPPED)
