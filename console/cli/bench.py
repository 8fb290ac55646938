from argparse import Namespace
from typing import Any

from benchmarks.errors import CannotMeasure
from console.cli import inputs
from console.cli.gating import check_gate, finish_bench
from console.cli.progress import follow
from console.jobs.models import State
from console.runs.models import Run
from console.runs.selectors import run_numbered
from console.runs.services import start_run
from console.runs.summaries import report_json


def job_values(options: Namespace) -> dict[str, Any]:
    target, slo, workload = inputs.target_from(options), inputs.slo_from(options), inputs.workload_from(options)
    return {"target": target, "slo": slo, "workload": workload, "load": inputs.load_from(options, workload)}


def bench(options: Namespace) -> int:
    follow(run := start(options))
    return report(options, run)


def start(options: Namespace) -> Run:
    check_gate(options, _baseline(options))
    return start_run(**job_values(options), **inputs.job_owner())


def report(options: Namespace, run: Run) -> int:
    figures = report_json(run)
    if not figures or not figures["requests"]["sent"]:
        raise CannotMeasure(f"{run} was stopped before it had measured anything.")
    return finish_bench(options, figures, _baseline(options), was_stopped=run.state == State.STOPPED)


def _baseline(options: Namespace) -> dict[str, Any] | None:
    return None if options.baseline is None else report_json(run_numbered(options.baseline))
