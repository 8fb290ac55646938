"""Makes the factsheet of a run, a study, a choice, or a target over a period."""

from collections import Counter
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from importlib.metadata import version
from typing import Any

import msgspec
from django.db.models import F, Q
from django.utils import timezone
from msgspec.structs import replace

from benchmarks.errors import BadInput
from benchmarks.reports.comparison import workload_work
from benchmarks.reports.objectives import worst
from benchmarks.reports.wording import VERDICT_MARKS, headline, why_inconclusive
from console.choices import summaries as choices
from console.choices.models import Choice
from console.choices.selectors import choice_numbered, studies_of_variations
from console.factsheets.document import (
    BreakingPoint,
    Candidate,
    Decision,
    Factsheet,
    LoadMark,
    Measurement,
    PastRun,
    Period,
    Quality,
    Subject,
)
from console.factsheets.inputs import Inputs
from console.factsheets.measurements import measurement_of
from console.factsheets.repeat_command import choice_command, run_command, study_command
from console.factsheets.summaries import choice_summary, period_summary, run_summary, study_summary
from console.jobs.models import State
from console.jobs.target_spec import format_hardware
from console.runs.models import Run
from console.runs.selectors import run_numbered
from console.runs.summaries import scenario_facts
from console.studies.models import Study
from console.studies.services import study_numbered
from console.studies.summaries import advice, gain_sentences, load_of, proof_in, study_headline
from console.targets.models import Target
from console.targets.selectors import target_named
from tuner.searches import AUTO, SWEEP

_LATEST_SWEEPS = 50
_IDENTITY = ("model", "model_source", "engine", "version", "context_tokens")
_DEFINITIONS = (
    "TTFT and e2e run from when a request was due to its first and its last token, so a late send cannot hide a delay. "
    "TPOT is the time between those two for each further token. ITL is the gap between two chunks of a reply, pooled "
    "over all replies, and the longest gap is each reply's own.",
    "Latencies describe the successful requests that were due in the window, after any warm-up. Attainment and "
    "verdicts count them all, and a failed request is late. Goodput is the good requests a second.",
    "Verdicts and intervals hold at 95% confidence, and allow for neighbouring requests being alike. They cover the "
    "noise within a run, and not a machine whose speed drifts between runs.",
)
_ANSWERS, _SKILL = "the quality and safety of the answers", "the skill and safety of the model"
_MOST_RUNS_IN_A_PERIOD = 1000
USUAL_PERIOD = timedelta(days=30)


def draft(
    inputs: Inputs,
    run: int | None,
    study: int | None,
    choice: int | None,
    target: str | None,
    first: date | None,
    last: date | None,
) -> Factsheet:
    """Of whichever is named: a target over those days, a choice, a study or a run."""
    if target is not None:
        return period_factsheet(target_named(target), *whole_days(first, last), inputs)
    if choice is not None:
        return choice_factsheet(choice_numbered(choice), inputs)
    if study is not None:
        return study_factsheet(study_numbered(study), inputs)
    return run_factsheet(run_numbered(run or 0), inputs)


def whole_days(first: date | None, last: date | None) -> tuple[datetime, datetime]:
    """By default, the last 30."""
    last = last or timezone.now().date()
    first = first or last - min(USUAL_PERIOD, last - last.min)
    return datetime.combine(first, time.min, UTC), datetime.combine(last, time.max, UTC)


def run_factsheet(run: Run, inputs: Inputs) -> Factsheet:
    if run.is_active or not run.report or not run.report["requests"]["sent"]:
        raise BadInput(f"{run} is {run.state} and has no figures, so it has no factsheet. Choose one that has.")
    given, inputs = inputs, inputs.completed_from(run)
    result, breaks = measurement_of(run, inputs), _breaking_point(run)
    return Factsheet(
        format=1,
        kind="run",
        about=str(run),
        made_at=timezone.now().replace(microsecond=0),
        made_with=f"tailtuner {version('tailtuner')}",
        source=result.source,
        verdict=result.verdict,
        headline=headline(run.report),
        remarks=list(filter(None, [why_inconclusive(run.report)])),
        subject=_subject(run, inputs),
        result=result,
        breaking_point=breaks,
        method=_method_of(run),
        not_measured=list(_not_measured(run, result, breaks)),
        command=run_command(run),
        summary=run_summary(run, given, has_other_loads=bool(breaks)),
    )


def study_factsheet(study: Study, inputs: Inputs) -> Factsheet:
    """With no winner, it describes the trial that came nearest."""
    shown = study.best or study.trial_named("nearest")
    if study.is_active or not shown:
        raise BadInput(f"{study} is {study.state} and has no result, so it has no factsheet. Choose one that has.")
    sheet, baseline = run_factsheet(shown, inputs), study.baseline
    if study.is_sweep:
        return sheet
    if study.plan.seeks_capacity or study.plan.quality_role or baseline == shown:
        baseline = None  # It is only where the search began.
    has_before = baseline and baseline.report and baseline.report["requests"]["sent"] and not baseline.is_glimpse
    unfinished = [f"The study {'was ' * (study.state in (State.PAUSED, State.STOPPED))}{study.state} before its end."]
    last = advice(study) if study.best else ["The figures are those of the nearest trial."]
    proof = proof_in(study) or shown
    doubts = [f"At {load_of(shown)}: {each}" for each in sheet.remarks]
    remarks = [*unfinished * (study.state != State.COMPLETED), *doubts, *gain_sentences(study), *last]
    trials = study.trials.filter(counts=True).count()
    confirmed = "was then" if (study.findings or {}).get("confirmed") else "was not"
    search = (
        f"The {study.plan.strategy} search made {trials} trials. The setting shown {confirmed} measured again on fresh "
        "requests." + " Before is the study's baseline." * bool(has_before)
    )
    quality = shown.quality or study.quality  # Only its words and tolerance are taken: its examples hold prompts.
    return replace(
        sheet,
        kind="study",
        about=str(study),
        verdict=study.verdict or None,
        headline=study_headline(study),
        remarks=list(filter(None, remarks)),
        before=measurement_of(baseline, inputs.completed_from(baseline)) if baseline and has_before else None,
        method=[*sheet.method, search],
        not_measured=[_SKILL if quality and each == _ANSWERS else each for each in sheet.not_measured],
        command=study_command(study),
        quality=msgspec.convert(quality, Quality | None),
        summary=study_summary(study, proof, inputs),
        proved=measurement_of(proof, inputs.completed_from(proof)) if proof != shown else None,
    )


def choice_factsheet(choice: Choice, inputs: Inputs) -> Factsheet:
    """With no winner, it describes the first candidate that has figures."""
    studies = (each.study for each in (choice.winner, *choice.candidates.all()) if each and each.study)
    shown = next((each for each in studies if each.best or each.trial_named("nearest")), None)
    if choice.state != State.COMPLETED or not (shown and (result := choice.result)):
        raise BadInput(f"{choice} is {choice.state} and has no result, so it has no factsheet. Choose one that has.")
    if inputs.price_per_hour is not None or inputs.currency:
        raise BadInput(
            "A choice rests on the prices that it was made with. Leave the price out.", field="price_per_hour"
        )
    sheet, rows = study_factsheet(shown, inputs), result["candidates"]
    trial = headline(run_numbered(sheet.on_front.run).report or {})
    whose = "the one chosen" if choice.winner else f"row {[row['study'] for row in rows].index(shown.pk) + 1}"
    return replace(
        sheet,
        about=str(choice),
        source=result["source"],
        verdict=choice.verdict or None,
        headline=choices.headline(choice),
        remarks=[f"Beyond the candidates' table, the figures are those of {whose}. {trial}.", *sheet.remarks],
        command=choice_command(choice),
        choice=Decision(number=choice.pk, currency=result["currency"], candidates=list(map(_candidate, rows))),
        summary=sheet.summary and choice_summary(choice, sheet.summary),
    )


def period_factsheet(target: Target, start: datetime, end: datetime, inputs: Inputs) -> Factsheet:
    """Runs under different loads cannot be pooled, so the figures are the latest run's, beside a list of them all."""
    span = f"{start:%Y-%m-%d} to {end:%Y-%m-%d}"
    if start >= end:
        raise BadInput("The period ends before it starts. Put the earlier date first.", field="start")
    # A study's other trials tried settings that the target never served with.
    as_it_served = Q(study=None) | Q(study__baseline=F("pk")) & ~Q(study__in=studies_of_variations())
    found = Run.objects.filter(as_it_served, target=target, state=State.COMPLETED, started_at__range=(start, end))
    runs = list(found.filter(what_if=None).order_by("started_at").for_listing()[: _MOST_RUNS_IN_A_PERIOD + 1])
    if len(runs) > _MOST_RUNS_IN_A_PERIOD:
        raise BadInput(f"That period has over {_MOST_RUNS_IN_A_PERIOD:,} runs. Choose a shorter one.", field="start")
    if not (runs := [run for run in runs if run.report and run.report["requests"]["sent"] and not _is_short(run)]):
        none = f"{target} has no completed run from {span}, short trials aside."
        raise BadInput(f"{none} Widen the period, or measure it.", field="start")
    sheet, past = run_factsheet(runs[-1], inputs), [_past_run(run) for run in runs]
    counts = Counter(each.verdict or "with no SLO" for each in past)
    verdict, is_simulated = worst([each.verdict or "" for each in past]), any(run.simulated for run in runs)
    tally = ", ".join(f"{count} {word}" for word, count in counts.most_common())
    lead = f"{VERDICT_MARKS.get(verdict or '', '')} {len(runs)} run{'s' * (len(runs) > 1)} from {span}".strip()
    return replace(
        sheet,
        kind="period",
        about=span,
        source="simulated" if is_simulated else "measured",
        verdict=verdict,
        headline=f"{lead}{' (simulated)' * is_simulated}: {tally}",
        remarks=[f"The figures are those of the latest, {sheet.about.lower()}. {sheet.headline}.", *sheet.remarks],
        period=Period(start=start, end=end, runs=past),
        not_measured=[*sheet.not_measured, "the live traffic between these runs"],
        summary=sheet.summary and period_summary(past, sheet.summary, is_simulated=is_simulated),
    )


def _candidate(row: dict[str, Any]) -> Candidate:
    figures = {
        name: dict(zip(("value", "low", "high"), (row[name], *(interval or (None, None))), strict=True))
        for name, interval in row["intervals"].items()
        if row[name] is not None
    }
    return msgspec.convert(row | figures, Candidate)


def _subject(run: Run, inputs: Inputs) -> Subject:
    server = run.server or {}
    model, source = server.get("model", ""), server.get("model_source", "")
    return Subject(
        target=run.spec.name,
        model=model,
        model_source=source if source != model else "",
        revision=inputs.model_revision or _revision(run),
        engine=server.get("engine", ""),
        engine_version=server.get("version", ""),
        context_tokens=server.get("context_tokens"),
        hardware="" if run.simulated else format_hardware(run.gpus, run.spec.gpu_model),
        simulation=[fact for fact in scenario_facts(run.report or {}) if fact[0] != "Knobs"] if run.scenario else [],
        intended_use=inputs.intended_use or "",
        limits=inputs.limits or "",
    )


def _revision(run: Run) -> str:
    launched = run.spec.engine.in_full(run.spec.command).value_of("--revision") if run.spec.command else None
    return str((run.server or {}).get("settings", {}).get("revision") or launched or "")


def _past_run(run: Run) -> PastRun:
    report = run.report or {}
    return PastRun(
        run=run.pk,
        date=run.started_at or run.created_at,
        load=run.load_text,
        settings=run.settings,
        verdict=report["verdict"],
        e2e_p99_ms=(report["e2e_ms"] or {}).get("p99"),
        goodput_rps=report["goodput_rps"] if report["objectives"] else None,
        joules_per_request=(report["energy"] or {}).get("joules_per_request"),
    )


def _method_of(run: Run) -> list[str]:
    """The first sentence says where the figures come from."""
    if run.scenario:
        origin = "Simulated in virtual time. The figures are predictions, and no server was measured."
    elif run.imported_from:
        origin = f"Imported from {run.imported_from}. Another client timed the requests, and the date is the import's."
    elif run.simulated:
        origin = "Timed against a simulated server. No figure describes a real model or GPU."
    else:
        origin = "Every request was streamed and timed by tailtuner's load generator."
    closed = ["The load is a closed loop. Its goodput holds only behind that admission limit, and is not capacity."]
    return [origin, *closed * bool(run.load.concurrency), *_DEFINITIONS]


def _not_measured(run: Run, result: Measurement, breaking_point: BreakingPoint | None) -> Iterator[str]:
    yield _ANSWERS
    if not run.workload.has_real_text and not run.imported_from:
        yield "real prompts (the text was synthetic)"
    if not result.latency("itl"):
        yield "stalls within replies (ITL)"
    if not result.objectives:
        yield "compliance (no SLO was set)"
    elif not (breaking_point and breaking_point.broke):
        yield "the load at which the SLO breaks"
    if not any(group.by == "cohort" for group in result.fairness.groups):
        yield "cohorts of users"
    yield from (name for name in ("energy", "carbon", "cost") if getattr(result, name) is None)
    if result.energy and result.energy.idle_watts is None:
        yield "idle power"


def _is_short(run: Run) -> bool:
    """Before its trials that decide, auto makes short ones, which can show a miss but not that a load holds."""
    is_early = run.role == "probe" or (run.number == 1 and not run.load.replays_trace)
    return bool(is_early and run.study and run.study.plan_snapshot["strategy"] == AUTO)


def _breaking_point(run: Run) -> BreakingPoint | None:
    """The load at which the SLO breaks, from the run's study or the latest sweep of its server, workload and SLO."""
    if not run.slo_specs or run.load.replays_trace or run.scenario or run.imported_from:
        return None
    sweeps = Study.objects.filter(target=run.target, plan_snapshot__strategy=SWEEP)[:_LATEST_SWEEPS]
    for study in [run.study] if run.study else (each for each in sweeps if _is_like(each, run)):
        trials = study.trials.filter(state=State.COMPLETED, counts=True).for_listing()
        if found := _breaking_point_among([trial for trial in trials if _differs_only_in_load(trial, run)], study):
            return found
    return None


def _is_like(sweep: Study, run: Run) -> bool:
    same_server = all(getattr(sweep.spec, name) == getattr(run.spec, name) for name in ("url", "command", "launcher"))
    same_work = workload_work(sweep.workload) == workload_work(run.workload)
    return same_server and same_work and set(sweep.slo_specs) == set(run.slo_specs)


def _differs_only_in_load(trial: Run, run: Run) -> bool:
    def traits(each: Run) -> object:
        load = each.load
        arrivals = load.rate_rps and (load.arrivals, load.burstiness, load.max_in_flight)
        return [(each.server or {}).get(name) for name in _IDENTITY], each.settings, arrivals

    return traits(trial) == traits(run)


def _breaking_point_among(trials: list[Run], study: Study) -> BreakingPoint | None:
    def mark(trial: Run) -> LoadMark:
        return LoadMark(load=trial.load.concurrency or trial.load.rate_rps or 0, run=trial.pk)

    if len({mark(trial).load for trial in trials}) < 2:
        return None
    missed = [mark(each) for each in trials if (each.report or {})["verdict"] == "missed" or each.was_cut_as_lost]
    broke = min(missed, key=lambda each: each.load, default=None)
    within = [mark(each) for each in trials if (each.report or {})["within_slo"] and not _is_short(each)]
    held = max((each for each in within if not broke or each.load < broke.load), key=lambda m: m.load, default=None)
    if not (held or broke):
        return None
    knob = "concurrency" if trials[0].load.concurrency else "rate"
    return BreakingPoint(knob=knob, found_by=f"{study} of {study.created_at:%Y-%m-%d}", held=held, broke=broke)  # type: ignore[arg-type]
