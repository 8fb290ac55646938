"""The points behind a study's frontier and its charts of each knob's effect."""

from typing import Any

from benchmarks.engines.knobs import format_knobs, format_value
from console.jobs.models import State
from console.runs.models import Run
from console.studies.models import Study
from tuner.goals import GOALS


def study_charts(study: Study) -> dict[str, Any]:
    plan, goal = study.plan, GOALS[study.plan.goal]
    trials = study.trials.filter(state=State.COMPLETED, counts=True).order_by("pk").for_listing()
    points = [] if study.is_active else [_point(study, trial) for trial in trials]
    varied = [each.name for each in plan.space if len({point["knobs"][each.name] for point in points}) > 1]
    return {"goal": {"label": goal.label, "unit": goal.unit}, "trials": points, "knobs": varied}


def _point(study: Study, trial: Run) -> dict[str, Any]:
    report, plan = trial.report or {}, study.plan
    figure = GOALS[plan.goal].figure(report, study.spec.price_per_hour or 1.0)
    energy = report["energy"] or {}
    in_force = (trial.server or {}).get("settings", {}) | trial.knobs
    values = {each.name: in_force.get(each.name) for each in plan.space}
    return {
        "label": f"Trial {trial.number}: {format_knobs(trial.knobs)}",
        "knobs": {
            name: value if type(value) in (int, float) else format_value(value) for name, value in values.items()
        },
        "kind": "best"
        if trial == study.best
        else "baseline"
        if trial == study.baseline
        else "within"
        if report["within_slo"]
        else "outside",
        "within": report["within_slo"],
        "figure": figure and figure[0],
        "goodput_rps": report["goodput_rps"],
        "joules_per_request": energy.get("joules_per_request"),
        "energy_uncertainty": energy.get("uncertainty"),
        "energy_simulated": energy.get("source") == "simulated",
        "objectives_ms": [objective["value_ms"] for objective in report["objectives"]],
    }
