"""A result against the schedule's baseline. That stays fixed, so a slow decline shows too."""

from typing import NamedTuple

from benchmarks.errors import BadInput
from benchmarks.reports.comparison import regressions
from benchmarks.reports.wording import comparison_caveats, is_doubtful
from console.jobs.models import State
from console.runs.models import Run
from console.schedules.models import Schedule

FIRST, SAME, BETTER, WORSE, UNKNOWN = "first", "same", "better", "worse", "unknown"


class Comparison(NamedTuple):
    outcome: str
    words: str


def compare(baseline: Run | None, run: Run) -> Comparison:
    if baseline and _is_same_test(baseline, run) and (how := _how_worse(baseline, run)):
        return Comparison(WORSE, how)
    if why := _why_unfit(run):
        return Comparison(UNKNOWN, f"It was not compared with the baseline. {why}")
    if not baseline or not baseline.report:
        return Comparison(FIRST, f"{run} is the baseline from now on.")
    if not _is_same_test(baseline, run):
        return Comparison(FIRST, f"{baseline} had another load, so {run} is the baseline from now on.")
    assert run.report
    if regressions(run.report, baseline.report):
        return Comparison(BETTER, f"Better than {baseline} beyond the noise, so {run} is the baseline from now on.")
    return Comparison(SAME, f"No change beyond the noise from the baseline, {baseline}.")


def check_baseline(schedule: Schedule, run: Run) -> None:
    if why := _why_unfit(run):
        raise BadInput(f"{run} cannot be a baseline. {why} Choose another.")
    job = schedule.job
    is_alike = (run.workload, run.slo, run.target_id) == (job.workload, job.slo, schedule.target_id)
    if not is_alike or run.scenario or (not job.request and run.load.compared_part != job.load.compared_part):
        raise BadInput(f"{run} had another target, load, workload or SLO than {schedule}. Choose one with the same.")


def _how_worse(baseline: Run, run: Run) -> str:
    """A run can be worse and yet unfit to be a baseline, as when every request failed."""
    if not (baseline.report and run.report):
        return ""
    if baseline.report["within_slo"] and run.was_cut_as_lost:
        return f"It was cut short as sure to miss the SLO, which {baseline} was within."
    if run.state != State.COMPLETED or is_doubtful(run.report):
        return ""
    found = regressions(baseline.report, run.report)
    return f"Worse than the baseline, {baseline}. {' '.join(found)}" if found else ""


def _why_unfit(run: Run) -> str:
    if run.state != State.COMPLETED or not run.report or not run.report["requests"]["ok"]:
        return "It has no figures."
    return " ".join(["Its figures are in doubt.", *comparison_caveats(run.report)]) if is_doubtful(run.report) else ""


def _is_same_test(first: Run, second: Run) -> bool:
    """Their lengths may differ, since a study chooses them anew each time."""
    is_same_load = first.load.compared_part == second.load.compared_part
    return is_same_load and (first.workload, first.slo) == (second.workload, second.slo)
