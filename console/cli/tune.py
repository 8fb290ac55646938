from argparse import Namespace
from typing import Any

from benchmarks.engines.base import split_assignment
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.reports.wording import why_inconclusive
from console.cli import inputs, output, sweep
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

_KEPT = (
    *("url", "launch", "kubernetes", "target", "knob", "start", "slo", "workload", "prompts", "concurrency", "rate"),
    *("trace", "trace_from", "trace_to", "duration", "requests", "warmup"),
)


def tune(options: Namespace) -> int:
    if (study := start(options)).is_active:
        follow(study)
    return report(options, study)


def start(options: Namespace) -> Study:
    if options.resume is None:
        return start_study(**job_values(options), **inputs.job_owner())
    usual = {"budget": DEFAULT_BUDGET_S, "strategy": DEFAULT_STRATEGY, "goal": "goodput", "speed": 1}
    if any(getattr(options, name) for name in _KEPT) or any(getattr(options, name) != usual[name] for name in usual):
        raise BadInput("A resumed study keeps its own server, knobs, SLO, load and budget. Give only --resume STUDY.")
    return resume_study(options.resume, inline=terminal().is_local)


def report(options: Namespace, study: Study) -> int:
    if study.is_sweep:
        return sweep.report(options, study)
    if not study.verdict:
        raise CannotMeasure(
            f"{study} ended before any trial had a result. Go on with: tailtuner tune --resume {study.pk}"
        )
    if options.json:
        output.print_json(study_json(study))
    else:
        _print_study(study)
    return BY_VERDICT[study.verdict if study.state == State.COMPLETED else "inconclusive"]


def job_values(options: Namespace) -> dict[str, Any]:
    target, workload = inputs.target_from(options), inputs.workload_from(options)
    request = SearchSpec(
        space=parse_space(options.knob, target.spec.engine),
        start=target.spec.engine.parse_assignments(options.start),
        strategy=options.strategy,
        goal=options.goal,
        budget_s=options.budget,
        climb=ClimbSettings(steps=dict(map(_step, options.step)), rounds=options.rounds),
        length_is_free=options.duration is None,
    )
    load = inputs.load_from(
        options, workload, default_warmup_s=usual_warmup_s(options.strategy), has_load_knob=request.has_load_knob
    )
    return {"request": request, "target": target, "slo": inputs.slo_from(options), "workload": workload, "load": load}


def _step(text: str) -> tuple[str, float]:
    name, size = split_assignment(text, example="max_num_seqs=8")
    try:
        return name, float(size)
    except ValueError:
        raise BadInput(f"{size!r} is not a step for {name}. Give a number above 0.") from None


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
