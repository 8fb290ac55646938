"""Makes the factsheet of a run, of a study, or of a target over a period."""

from collections import Counter
from datetime import datetime
from importlib.metadata import version

from django.db.models import F, Q
from django.utils import timezone
from msgspec.structs import replace

from benchmarks.errors import BadInput
from benchmarks.reports.objectives import worst
from benchmarks.reports.wording import VERDICT_MARKS, headline, why_inconclusive
from console.factsheets.breaking import breaking_point
from console.factsheets.document import FACTSHEET_FORMAT, Factsheet, PastRun, Period, Subject
from console.factsheets.evidence import method_of, not_measured
from console.factsheets.inputs import Inputs
from console.factsheets.measurements import measurement_of, settings_of
from console.factsheets.repeating import run_command, study_command
from console.jobs.models import State
from console.runs.models import Run
from console.runs.summaries import scenario_facts
from console.studies.models import Study
from console.studies.summaries import admission_advice, gain_sentences, study_headline
from console.targets.models import Target

_MOST_RUNS_IN_A_PERIOD = 1000


def run_factsheet(run: Run, inputs: Inputs) -> Factsheet:
    if run.is_active or not run.report or not run.report["requests"]["sent"]:
        raise BadInput(f"{run} is {run.state} and has no figures, so it has no factsheet. Choose one that has.")
    inputs = inputs.completed_from(run)
    result, breaks = measurement_of(run, inputs), breaking_point(run)
    return Factsheet(
        format=FACTSHEET_FORMAT,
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
        method=method_of(run),
        not_measured=not_measured(run, result, breaks),
        command=run_command(run),
    )


def study_factsheet(study: Study, inputs: Inputs) -> Factsheet:
    """With no winner, it describes the trial that came nearest."""
    shown = study.best or study.trial_named("nearest")
    if study.is_active or not shown:
        raise BadInput(f"{study} is {study.state} and has no result, so it has no factsheet. Choose one that has.")
    if study.is_sweep:
        return run_factsheet(shown, inputs)
    sheet, baseline = run_factsheet(shown, inputs), study.baseline
    has_before = baseline and baseline != shown and baseline.report and baseline.report["requests"]["sent"]
    unfinished = [f"The study {'was ' * (study.state in (State.PAUSED, State.STOPPED))}{study.state} before its end."]
    advice = [admission_advice(shown)] if study.best else ["The figures are those of the nearest trial."]
    remarks = [*unfinished * (study.state != State.COMPLETED), *sheet.remarks, *gain_sentences(study), *advice]
    trials = study.trials.filter(counts=True).count()
    confirmed = "was then" if (study.findings or {}).get("confirmed") else "was not"
    search = (
        f"The {study.plan.strategy} search made {trials} trials. The setting shown {confirmed} measured again on fresh "
        "requests. Before is the study's baseline."
    )
    return replace(
        sheet,
        kind="study",
        about=str(study),
        verdict=study.verdict or None,
        headline=study_headline(study),
        remarks=list(filter(None, remarks)),
        before=measurement_of(baseline, inputs.completed_from(study)) if baseline and has_before else None,
        method=[*sheet.method, search],
        command=study_command(study),
    )


def period_factsheet(target: Target, start: datetime, end: datetime, inputs: Inputs) -> Factsheet:
    """Runs under different loads cannot be pooled, so the figures are the latest run's, beside a list of them all."""
    span = f"{start:%Y-%m-%d} to {end:%Y-%m-%d}"
    if start >= end:
        raise BadInput("The period ends before it starts. Put the earlier date first.", field="start")
    # A study's other trials tried settings that the target never served with.
    as_it_served = Q(study=None) | Q(study__baseline=F("pk"))
    found = Run.objects.filter(as_it_served, target=target, state=State.COMPLETED, started_at__range=(start, end))
    runs = list(found.filter(what_if=None).order_by("started_at").for_listing()[: _MOST_RUNS_IN_A_PERIOD + 1])
    if len(runs) > _MOST_RUNS_IN_A_PERIOD:
        raise BadInput(f"That period has over {_MOST_RUNS_IN_A_PERIOD:,} runs. Choose a shorter one.", field="start")
    if not (runs := [run for run in runs if run.report and run.report["requests"]["sent"]]):
        raise BadInput(f"{target} has no completed run from {span}. Widen the period, or measure it.", field="start")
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
    )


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
        hardware="" if run.simulated else run.spec.hardware,
        simulation=[fact for fact in scenario_facts(run.report or {}) if fact[0] != "Knobs"] if run.scenario else [],
        intended_use=inputs.intended_use or "",
        limits=inputs.limits or "",
    )


def _revision(run: Run) -> str:
    launched = run.spec.command.value_of("--revision") if run.spec.command else None
    return str((run.server or {}).get("settings", {}).get("revision") or launched or "")


def _past_run(run: Run) -> PastRun:
    report = run.report or {}
    return PastRun(
        run=run.pk,
        date=run.started_at or run.created_at,
        load=run.load_text,
        settings=settings_of(run),
        verdict=report["verdict"],
        e2e_p99_ms=(report["e2e_ms"] or {}).get("p99"),
        goodput_rps=report["goodput_rps"] if report["objectives"] else None,
        joules_per_request=(report["energy"] or {}).get("joules_per_request"),
    )
