from argparse import Namespace

from benchmarks.engines.base import split_assignment
from benchmarks.engines.knobs import LOAD_KNOBS
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.reports.wording import why_inconclusive
from console.cli import inputs, output
from console.cli.exits import BY_VERDICT
from console.cli.progress import follow
from console.studies.models import Study
from console.studies.presenting import comparison_rows, study_headline, study_json
from console.studies.services import start_study
from tuner.plan import ClimbSettings
from tuner.searches.hill_climb import PAPER_WARMUP_S
from tuner.space import parse_space


def tune(options: Namespace) -> int:
    target = inputs.target_from(options)
    engine, workload = target.spec.engine, inputs.workload_from(options)
    space, start = parse_space(options.knob, engine), engine.parse_assignments(options.start)
    has_load_knob = any(name in LOAD_KNOBS for name in [*start, *(dimension.name for dimension in space)])
    study = start_study(
        target=target,
        slo=inputs.slo_from(options),
        workload=workload,
        load=inputs.load_from(options, workload, default_warmup_s=PAPER_WARMUP_S, has_load_knob=has_load_knob),
        space=space,
        start=start,
        strategy=options.strategy,
        budget_s=options.budget,
        climb=ClimbSettings(steps=dict(map(_step, options.step)), rounds=options.rounds),
        created_by=inputs.author(),
        inline=True,
    )
    follow(study, total_s=study.plan.budget_s)
    if not study.verdict:
        raise CannotMeasure(f"{study} ended before any trial had a result.")
    if options.json:
        output.print_json(study_json(study))
    else:
        _print_study(study)
    return BY_VERDICT[study.verdict]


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
    output.print_table(["", "Baseline", "Best"], comparison_rows(study))
    if best and best.command:
        output.say(f"Serve with:\n  {best.command}")
    if best and "concurrency" in best.knobs:
        output.say(f"This holds only behind an admission limit of {best.knobs['concurrency']} requests in flight.")
    output.say(f"Stored as study {study.pk}, with {study.trials.count()} trials. {study.ending}", "dim")
