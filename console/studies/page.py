"""What a study's page shows beyond its result: where it stands, the next step, each trial, and the charts' points."""

from dataclasses import dataclass
from typing import Any

from django.urls import reverse

from benchmarks.engines.knobs import engine_part, format_knobs, format_value
from console.jobs.models import State
from console.runs.models import Run
from console.studies.models import Study
from console.studies.summaries import (
    changes_from,
    changes_of,
    gain_from_change,
    goal_of,
    launch_forms,
    load_of,
    outshining,
    trial_result,
)

_PHASES = {"baseline": "Baseline", "proof": "Proof", "confirmation": "Confirmation"}


@dataclass(frozen=True)
class NextStep:
    text: str
    button: str
    url: str
    adds_time: bool = False


@dataclass(frozen=True, kw_only=True)
class TrialRow:
    run: Run
    phase: str
    load: str
    knobs: str  # Those of the engine that differ between trials.
    result: str
    tone: str
    outcome: str
    decides: bool  # Otherwise it only guided the search.


def is_worth_applying(study: Study) -> bool:
    """The winner is a change, was confirmed, and beat the user's settings beyond the noise."""
    if not (changes_of(study) and (study.findings or {}).get("confirmed")):
        return False
    if gain := gain_from_change(study):
        return bool(gain["exceeds_noise"] and (gain["change"] > 0) == goal_of(study).more_is_better)
    # With no gain to show, the user's settings may have failed, or missed the SLO under every load.
    own_results = {trial_result(each)[1] for each in _own_trials(study, list(study.trials.for_listing()))}
    return bool(own_results & {"missed", State.FAILED}) and not own_results & {"met", "within"}


def next_step(study: Study) -> NextStep | None:
    if study.state != State.COMPLETED or study.plan.quality_role:
        return None
    findings, is_changed = study.findings or {}, bool(changes_of(study))
    if is_worth_applying(study):
        if url := rollout_url(study):
            return NextStep("Apply it to the target. It rolls back if the SLO suffers.", "Roll it out under guard", url)
        return NextStep("Start your server with the new flags.", "Show the flags", "#use-it")
    if study.ran_out_of_time and not (findings.get("proved") and study.plan.seeks_capacity):
        text = f"{study.ending} With more time, it goes on from its last trial."
        return NextStep(text, "Add time", reverse("study-resume", args=[study.pk]), adds_time=True)
    if not study.best:
        url = f"{reverse('study-new')}?target={study.target_id or ''}"
        return NextStep("Try a looser SLO, a lighter load or other knobs.", "New study", url)
    text = "Check it in a longer run before you change anything." if is_changed else "There is nothing to roll out."
    if study.plan.seeks_capacity:
        proved = study.trial_named("proved")
        text = f"Plan on {load_of(proved)}." if proved else "A longer run may prove it."
    return NextStep(text, "Benchmark this load", f"{reverse('run-new')}?study={study.pk}")


def rollout_url(study: Study) -> str:
    deployment = launch_forms(study)
    is_change = study.state == State.COMPLETED and changes_of(study)
    if is_change and deployment and ("command" in deployment or study.spec.live_rollouts):
        return f"{reverse('rollout-winner')}?study={study.pk}&target={study.target_id or ''}"
    return ""


def standing(study: Study, trials: list[Run]) -> dict[str, Any]:
    """The best so far, and the best that the user's own settings have done, which may be at another load."""
    goal, own = goal_of(study), _own_trials(study, trials)
    results = {each: trial_result(each)[1] for each in own}
    # A short trial's goodput is mostly the luck of its arrivals, so a search for a rate is told by its rates.
    is_by_rate = study.plan.goal == "goodput" and "rate" in (each.name for each in study.plan.space)

    def worth(run: Run) -> float:
        return run.load.rate_rps or 0.0 if is_by_rate else goal.merit(run.report or {})

    def side(run: Run | None) -> dict[str, Any] | None:
        if not (run and run.report and (figure := goal.figure(run.report, run.price_per_hour or 1.0))):
            return None
        knobs = format_knobs(engine_part(run.knobs)) if run not in own else "your settings"
        return {"run": run, "figure": load_of(run) if is_by_rate else goal.format(figure[0]), "knobs": knobs}

    within = [each for each in own if results[each] in ("met", "within")]
    chosen = (each for each in (study.best, study.trial_named("baseline_at_best_load")) if each in within)
    baseline = next(chosen, None) or max(within, key=worth, default=None)
    return {
        "goal": "load within the SLO" if is_by_rate else goal.label,
        "best": side(study.best),
        "baseline": side(baseline),
        "proved": side(study.trial_named("proved")),
        "baseline_missed": "missed" in results.values(),
        "is_confirmed": (study.findings or {}).get("confirmed"),
    }


def trial_rows(study: Study, trials: list[Run]) -> list[TrialRow]:
    findings, in_force = {} if study.is_sweep else study.findings or {}, [each.knobs_in_force for each in trials]
    names = [each.name for each in study.plan.engine_space]
    varied = [name for name in names if len({knobs[name] for knobs in in_force if name in knobs}) > 1]
    named = {findings.get(name) for name in ("baseline", "baseline_at_best_load", "best", "proved", "nearest")} - {None}
    rows, rivals = [], outshining(study, trials)
    for trial, knobs in zip(trials, in_force, strict=True):
        result, tone = trial_result(trial)
        outcome = findings.get("outcomes", {}).get(str(trial.number), "")
        if trial == study.best and findings:
            outcome = "The winner." if study.state == State.COMPLETED else "The best so far."
        elif trial in rivals:
            outcome = "These settings were not shown to be clearly better than the winner's."
        elif trial.role == "probe" and tone == "within" and trial.report and findings.get("confirmed"):
            outcome = f"A short trial of {trial.report['requests']['sent']:,} requests only guides the search."
        rows.append(
            TrialRow(
                run=trial,
                phase="Sweep" if study.is_sweep else _PHASES.get(trial.role, "Search"),
                load=load_of(trial),
                knobs=format_knobs({name: knobs[name] for name in varied if name in knobs}),
                result=result,
                tone=tone,
                outcome=outcome,
                decides=trial.number in named or bool(trial.number and trial.role != "probe" and not trial.is_glimpse),
            )
        )
    return rows


def trial_points(study: Study, rows: list[TrialRow]) -> list[dict[str, Any]]:
    """Each trial as the charts need it. One that was not judged has no figures."""
    goal, names, points = goal_of(study), study.knob_names, []
    for row in rows:
        run = row.run
        report = run.report if row.tone in ("met", "within", "missed") and not run.error else None
        figure = report and goal.figure(report, run.price_per_hour or 1.0)
        energy, in_force, load = (report or {}).get("energy") or {}, run.knobs_in_force, run.load
        kind = "outside" if row.tone == "missed" else "within" if row.decides else "short"
        points.append(
            {
                "number": run.number,
                **{name: getattr(row, name) for name in ("phase", "load", "result", "outcome")},
                "setting": row.knobs,
                "knobs": {name: in_force.get(name) for name in names},
                "labels": {name: format_value(in_force.get(name)) for name in names},
                "kind": report and {study.baseline: "baseline", study.best: "best"}.get(run, kind),
                "offered_rps": None if run.workload.has_sessions else load.rate_rps,
                "figure": figure and figure[0],
                "goodput_rps": report and report["goodput_rps"],
                "joules_per_request": energy.get("joules_per_request"),
                "energy_uncertainty": energy.get("uncertainty"),
                "energy_simulated": energy.get("source") == "simulated",
                "objectives_ms": [each["value_ms"] for each in report["objectives"]] if report else [],
            }
        )
    return points


def _own_trials(study: Study, trials: list[Run]) -> list[Run]:
    counted = sorted((each for each in trials if each.counts), key=lambda each: each.number or 0)
    own = counted[0].knobs_in_force if counted else {}
    return [each for each in counted if not changes_from(own, each)]
