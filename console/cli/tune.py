from console.studies import services
from console.cli.progress import job_owner
from console.accounts.actors import current_actor
from console.targets.selectors import target_named
from console.cli.inputs import request_from, given_in, flags_given, upload_named
from console.cli import output
from console.runs.services import resolve
from argparse import Namespace
from typing import Any

from benchmarks.engines.base import split_assignment
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.reports.wording import why_inconclusive
from console.cli import output
from console.studies.requests import StudyRequest
from console.cli.exits import BY_VERDICT
from console.cli.progress import follow
from console.cli.terminal import terminal
from console.jobs.models import State
from console.studies.models import Study
from console.studies.services import resume_study, start_study
from console.studies.summaries import (
    admission_advice,
    comparison,
    deployment_of,
    gain_sentences,
    study_headline,
    study_json,
)
from tuner.plan import DEFAULT_BUDGET_S, ClimbSettings
from tuner.planning import SearchSpec, usual_warmup_s
from tuner.searches import DEFAULT_STRATEGY
from tuner.space import parse_space

def tune(options: Namespace) -> int:
    if (study := start_tune(options)).is_active:
        follow(study)
    return report_tune(options, study)


def start_tune(options: Namespace) -> Study:
    if options.resume is None:
        return services.start_study(**resolve(request_from(options, StudyRequest), notify=output.note), **job_owner())
    if flags_given(options, StudyRequest):
        raise BadInput("A resumed study keeps its own server, knobs, SLO, load and budget. Give only --resume STUDY.")
    return services.resume_study(options.resume, inline=terminal().is_local)


def report_tune(options: Namespace, study: Study) -> int:
    if study.is_sweep:
        return report_sweep(options, study)
    if not study.verdict:
        raise CannotMeasure(
            f"{study} ended before any trial had a result. Go on with: tailtuner tune --resume {study.pk}"
        )
    if options.json:
        output.print_json(study_json(study))
    else:
        _print_study(study)
    return BY_VERDICT[study.verdict if study.state == State.COMPLETED else "inconclusive"]


def _print_study(study: Study) -> None:
    output.say_verdict(study_headline(study), study.verdict)
    best = study.best
    if best and best.report and (reason := why_inconclusive(best.report)):
        output.say(reason)
    for sentence in gain_sentences(study):
        output.say(sentence)
    sides = comparison(study)
    output.print_table(["", *sides["runs"]], ([label, *values] for label, values in sides["rows"]))
    if best and best.command:
        output.say(f"Serve with:\n  {deployment_of(best)['command']}")
    if best and (advice := admission_advice(best)):
        output.say(advice)
    output.print_warnings((study.findings or {})["warnings"])
    ending = study.ending if study.state == State.COMPLETED else f"Go on with: tailtuner tune --resume {study.pk}"
    output.say(f"Stored as study {study.pk}, with {study.trials.count()} trials. {ending}", "dim")
