"""A sweep's result: goodput and p99 against load, and the knee."""

from typing import Any

from benchmarks.engines.knobs import format_value
from benchmarks.reports.wording import VERDICT_MARKS, format_rate, warns
from benchmarks.slo import METRIC_LABELS
from benchmarks.units import format_ms
from console.jobs.models import State
from console.studies.models import Study
from tuner.searches.sweep import find_knee


def sweep_result(study: Study) -> dict[str, Any]:
    knob = study.plan.space[0].name
    trials = list(study.trials.filter(state=State.COMPLETED, counts=True).order_by("number").for_listing())
    points = [_point(trial.pk, trial.knobs[knob], trial.report or {}) for trial in trials]
    knee = find_knee([trial.report for trial in trials])
    simulated = " (simulated)" if study.simulated else ""
    limited = [format_value(trial.knobs[knob]) for trial in trials if warns(trial.report, "client_limited")]
    if knee is None:
        summary = f"No load that was measured {'was within the SLO' if study.slo else 'could be judged'}{simulated}"
    else:
        point = points[knee.place]
        load = f"{knob} {format_value(point['load'])}"
        where = (
            f"The knee is at {load}" if knee.passed else f"No knee up to {load}{'; try higher loads' * (not limited)}"
        )
        rate = f"{'goodput' if study.slo else 'throughput'} {format_rate(point['goodput_rps'])}"
        summary = f"{where}{simulated}: {rate}, p99 e2e {format_ms(point['p99_ms']['e2e'])}"
    if limited:
        summary += f". The load generator was the bottleneck at {knob} {', '.join(limited)}; give it idle cores"
    return {
        "knob": knob,
        "points": points,
        "knee": points[knee.place] if knee and knee.passed else None,
        "summary": f"{VERDICT_MARKS.get(study.verdict, '')} {summary}".strip(),
    }


def _point(run_id: int, load: float, report: dict[str, Any]) -> dict[str, Any]:
    figures = {name: report[name] for name in ("verdict", "throughput_rps", "goodput_rps", "goodput_interval_rps")}
    p99_ms = {metric: (report[f"{metric}_ms"] or {}).get("p99") for metric in METRIC_LABELS}
    return {"run": run_id, "load": load, "p99_ms": p99_ms} | figures
