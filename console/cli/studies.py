"""`tailtuner tune` and `sweep`."""

from argparse import Namespace

from benchmarks.engines.knobs import format_value
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.reports.wording import format_rate, why_inconclusive
from benchmarks.slo import METRIC_LABELS
from benchmarks.units import format_ms
from console.accounts.roles import current_actor
from console.cli import output
from console.cli.inputs import flags_given, request_from
from console.cli.jobs import job_owner
from console.cli.terminal import BY_VERDICT, terminal
from console.jobs.models import State
from console.runs.services import resolve
from console.studies import services, summaries
from console.studies.models import Study
from console.studies.requests import StudyRequest, SweepRequest


def start_tune(options: Namespace) -> Study:
    if options.resume is None:
        return services.start_study(**resolve(request_from(options, StudyRequest), notify=output.note), **job_owner())
    if any(flag.name not in ("api_key", "budget_s") for flag in flags_given(options, StudyRequest)):
        raise BadInput(
            "A resumed study keeps its own server, knobs, SLO and load. Give only --resume STUDY [--budget MORE]."
        )
    study = services.study_numbered(options.resume)
    # As at its start, the variable holds the key only of a server that this user named with flags.
    takes_key = options.api_key or (not study.spec.name and study.created_by == current_actor().name)
    api_key = request_from(options, StudyRequest).server.api_key if takes_key else ""
    return services.resume_study(study.pk, inline=terminal().is_local, api_key=api_key, more_s=options.budget_s)


def report_tune(options: Namespace, study: Study) -> int:
    if study.is_sweep:
        return report_sweep(options, study)
    if not study.verdict:
        raise CannotMeasure(
            f"{study} ended before any trial had a result. Go on with: tailtuner tune --resume {study.pk}"
        )
    if options.json:
        output.print_json(summaries.study_json(study))
    else:
        _print_study(study)
    return BY_VERDICT[study.verdict if study.state == State.COMPLETED else "inconclusive"]


def start_sweep(options: Namespace) -> Study:
    return services.start_sweep(**resolve(request_from(options, SweepRequest), notify=output.note), **job_owner())


def report_sweep(options: Namespace, study: Study) -> int:
    result = summaries.sweep_result(study)
    if not result["points"]:
        raise CannotMeasure(f"{study} ended before any load had a result.")
    if options.json:
        output.print_json(summaries.study_json(study) | result)
    else:
        output.say_verdict(result["summary"], study.verdict)
        metrics = list(dict.fromkeys(["ttft", "e2e", *(each.metric for each in study.slo)]))
        headings = [result["knob"], "Result", "Throughput", "Goodput", *(f"p99 {METRIC_LABELS[m]}" for m in metrics)]
        words = {trial.pk: summaries.trial_result(trial)[0] for trial in study.trials.for_listing()}
        rows = (_cells(each, words[each["run"]], each == result["knee"], metrics) for each in result["points"])
        output.print_table(headings, rows, text_columns=2)
        output.say(f"Stored as sweep {study.pk}.", "dim")
    is_open = study.state != State.COMPLETED or (study.findings or {}).get("unjudged")  # Also with no SLO.
    return BY_VERDICT["inconclusive" if is_open else study.verdict or None]


def _print_study(study: Study) -> None:
    output.say_verdict(summaries.study_headline(study), study.verdict)
    best = study.best
    for sentence in summaries.gain_sentences(study):
        output.say(sentence)
    if best and best.report and (reason := why_inconclusive(best.report)):
        output.say(f"Trial {best.number}, the best: {reason}")
    sides = summaries.comparison(study)
    output.print_table(["", *sides["runs"]], ([label, *values] for label, values in sides["rows"]))
    if deployment := summaries.launch_forms(study):
        output.say(f"Serve with:\n  {deployment.get('command') or deployment['flags']}")
    for sentence in summaries.advice(study):
        output.say(sentence)
    output.print_warnings((study.findings or {})["warnings"])
    for trial in study.failed_trials().filter(quality__isnull=False):
        output.say(summaries.trial_line(trial))
    ending = study.ending if study.state == State.COMPLETED else f"Go on with: tailtuner tune --resume {study.pk}"
    if study.ran_out_of_time:
        ending += f" Give it more time with: tailtuner tune --resume {study.pk} --budget 15m"
    output.say(f"Stored as study {study.pk}, with {study.trials.filter(counts=True).count()} trials. {ending}", "dim")


def _cells(point: dict, word: str, is_knee: bool, metrics: list[str]) -> list[str]:
    return [
        format_value(point["load"]) + " ← knee" * is_knee,
        word,
        *(format_rate(point[name]) for name in ("throughput_rps", "goodput_rps")),
        *(format_ms(point["p99_ms"][metric]) for metric in metrics),
    ]
