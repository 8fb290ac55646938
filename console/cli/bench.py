from argparse import Namespace
from typing import Any

from benchmarks.errors import CannotMeasure
from console.cli import inputs, output
from console.cli.exits import BY_VERDICT
from console.cli.progress import follow
from console.jobs.models import State
from console.runs.presenting import report_json
from console.runs.services import start_run


def job_values(options: Namespace) -> dict[str, Any]:
    target, slo, workload = inputs.target_from(options), inputs.slo_from(options), inputs.workload_from(options)
    return {"target": target, "slo": slo, "workload": workload, "load": inputs.load_from(options, workload)}


def bench(options: Namespace) -> int:
    run = start_run(**job_values(options), created_by=inputs.author(), inline=True)
    follow(run, total_s=run.load.duration_s and run.load.last_due_s)
    report = report_json(run)
    if not report or not report["requests"]["sent"]:
        raise CannotMeasure(f"{run} was stopped before it had measured anything.")
    if options.json:
        output.print_json(report)
    else:
        output.print_report(report)
        output.say(f"Stored as run {run.pk}.", "dim")
    return BY_VERDICT["inconclusive" if run.state == State.STOPPED else report["verdict"]]
