from console.runs.requests import BenchmarkRequest
from console.cli.progress import job_owner
from console.accounts.actors import current_actor
from console.targets.selectors import target_named
from console.cli.inputs import request_from, given_in, flags_given, upload_named
from console.cli import output
from console.runs.services import resolve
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


def bench(options: Namespace) -> int:
    follow(run := start_bench(options))
    return report_bench(options, run)


def start_bench(options: Namespace) -> Run:
    check_gate(options, _baseline(options))
    return start_run(**resolve(request_from(options, BenchmarkRequest), notify=output.note), **job_owner())


def report_bench(options: Namespace, run: Run) -> int:
    figures = report_json(run)
    if not figures or not figures["requests"]["sent"]:
        raise CannotMeasure(f"{run} was stopped before it had measured anything.")
    return finish_bench(options, figures, _baseline(options), was_stopped=run.state == State.STOPPED)


def _baseline(options: Namespace) -> dict[str, Any] | None:
    return None if options.baseline is None else report_json(run_numbered(options.baseline))
