"""A result against the schedule's baseline. That stays fixed, so a slow decline shows too."""

from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.errors import BadInput
from benchmarks.reports.regression import regressions
from benchmarks.workloads.spec import Load
from console.jobs.models import State
from console.runs.models import Run
from console.schedules.models import Schedule

FIRST, SAME, BETTER, WORSE, UNKNOWN = "first", "same", "better", "worse", "unknown"

_CANNOT_JUDGE = {
    "client_limited": "the load generator was the bottleneck",
    "stopped_early": "it ended early",
}


class Comparison(NamedTuple):
    outcome: str
    words: str


def compare(baseline: Run | None, run: Run) -> Comparison:
    if why := _why_unfit(run):
        was_within = baseline and baseline.report and baseline.report["within_slo"]
        if baseline and was_within and run.was_cut_as_lost and _is_same_test(baseline, run):
            return Comparison(WORSE, f"It was cut short as sure to miss the SLO, which {baseline} was within.")
        return Comparison(UNKNOWN, f"It was not compared with the baseline: {why}.")
    if not baseline or not baseline.report:
        return Comparison(FIRST, f"{run} is the baseline from now on.")
    if not _is_same_test(baseline, run):
        return Comparison(FIRST, f"{baseline} had another load, so {run} is the baseline from now on.")
    assert run.report
    if found := regressions(baseline.report, run.report):
        return Comparison(WORSE, f"Worse than the baseline, {baseline}. {' '.join(found)}")
    if regressions(run.report, baseline.report):
        return Comparison(BETTER, f"Better than {baseline} beyond the noise, so {run} is the baseline from now on.")
    return Comparison(SAME, f"No change beyond the noise from the baseline, {baseline}.")


def check_baseline(schedule: Schedule, run: Run) -> None:
    if why := _why_unfit(run):
        raise BadInput(f"{run} cannot be a baseline: {why}. Choose another.")
    job = schedule.job
    is_alike = (run.workload, run.slo, run.target_id) == (job.workload, job.slo, schedule.target_id)
    if not is_alike or run.scenario or (not job.request and _pressure(run.load) != _pressure(job.load)):
        raise BadInput(f"{run} had another target, load, workload or SLO than {schedule}. Choose one with the same.")


def _why_unfit(run: Run) -> str:
    if run.state != State.COMPLETED or not run.report or not run.report["requests"]["ok"]:
        return "it has no figures"
    return next((_CANNOT_JUDGE[each["code"]] for each in run.report["warnings"] if each["code"] in _CANNOT_JUDGE), "")


def _is_same_test(first: Run, second: Run) -> bool:
    return (_pressure(first.load), first.workload, first.slo) == (_pressure(second.load), second.workload, second.slo)


def _pressure(load: Load) -> Load:
    """Without its length, which a study chooses anew each time."""
    return replace(load, duration_s=None, requests=None, warmup_s=0.0, seed=0, processes=None, workers=1)
