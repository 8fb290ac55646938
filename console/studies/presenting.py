"""A study as pages, the terminal and scripts see it."""

from typing import Any

from benchmarks.engines.knobs import format_knobs, format_value
from benchmarks.reports.wording import VERDICT_MARKS, deciding_objective, describe_objective, format_rate, headline
from benchmarks.units import format_ms, format_share
from console.jobs.models import State
from console.runs.models import Run
from console.runs.presenting import report_json
from console.studies.models import Study


def trial_line(run: Run) -> str:
    result = headline(run.report) if run.state == State.COMPLETED and run.report else run.error or run.state
    return f"Trial {run.number} ({format_knobs(run.knobs)}): {result}"


def study_headline(study: Study) -> str:
    if not study.verdict:
        return ""
    mark, simulated = VERDICT_MARKS[study.verdict], " (simulated)" if study.simulated else ""
    if study.best is None or not study.best.report:
        return f"{mark} No setting that was tried was within the SLO{simulated}"
    report = study.best.report
    figures = f"goodput {format_rate(report['goodput_rps'])}, {describe_objective(deciding_objective(report))}"
    if study.best == study.baseline:
        return f"{mark} Nothing beat your settings{simulated}: {figures}"
    before = format_rate(study.baseline.report["goodput_rps"] if study.baseline and study.baseline.report else None)
    standing = "meets the SLO" if study.verdict == "met" else "is within the SLO as measured"
    return f"{mark} The best setting {standing}{simulated}: {figures}; the baseline's goodput was {before}"


def comparison_rows(study: Study) -> list[tuple[str, str, str]]:
    """Each row has a label, the baseline's value and the best trial's."""
    sides = [study.baseline, study.best]
    names = dict.fromkeys(name for run in sides if run for name in run.knobs)
    baseline, best = (_comparison_column(run, list(names)) for run in sides)
    return [(label, baseline.get(label, "no data"), best.get(label, "no data")) for label in baseline | best]


def study_json(study: Study) -> dict[str, Any]:
    trials = list(study.trials.order_by("number").for_listing())
    return {
        "study": study.pk,
        "state": study.state,
        "source": "simulated" if study.simulated else "measured",
        "strategy": study.plan.strategy,
        "verdict": study.verdict or None,
        "restarts": sum(trial.restarted for trial in trials),
        "ending": study.ending,
        "trials": [_trial_json(trial) for trial in trials],
        "baseline": study.baseline and _trial_json(study.baseline),
        "best": study.best and _trial_json(study.best) | {"command": study.best.command or None},
    }


def _comparison_column(run: Run | None, knob_names: list[str]) -> dict[str, str]:
    if run is None or not run.report:
        return {}
    report = run.report
    return {
        **{name: format_value(run.knobs.get(name)) for name in knob_names},
        "Verdict": f"{VERDICT_MARKS[report['verdict']]} {report['verdict']}",
        "Goodput": format_rate(report["goodput_rps"]),
        "Throughput": format_rate(report["throughput_rps"]),
        **{
            f"{each['label']} (limit {format_ms(each['limit_ms'])})": format_ms(each["value_ms"])
            for each in report["objectives"]
        },
        "Attainment": format_share(report["attainment"]),
        "Requests": f"{report['requests']['sent']:,}",
    }


def _trial_json(run: Run) -> dict[str, Any]:
    return {
        "number": run.number,
        "run": run.pk,
        "state": run.state,
        "knobs": run.knobs,
        "why": run.why,
        "restarted": run.restarted,
        "error": run.error or None,
        "report": report_json(run),
    }
