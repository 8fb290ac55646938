from argparse import Namespace
from typing import Any

from benchmarks.engines.knobs import format_knobs
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.workloads.spec import Workload
from console.cli import inputs, output
from console.cli.exits import BY_VERDICT
from console.cli.progress import follow
from console.cli.terminal import terminal
from console.rollouts import proposals, services
from console.rollouts.models import Outcome, Rollout, Watch
from console.rollouts.summaries import VERDICTS, rollout_headline, rollout_json
from console.studies.services import study_numbered
from console.targets.models import Setting, Target
from console.targets.selectors import target_named


def rollout(options: Namespace) -> int:
    if (job := start(options)).is_active:
        follow(job)
    return report(options, job)


def start(options: Namespace) -> Rollout:
    return _decide(options) or _start(options)


def report(options: Namespace, job: Rollout) -> int:
    if not job.outcome:
        raise CannotMeasure(f"{job} was stopped. {rollout_headline(job)}.")
    result = rollout_json(job)
    if options.json:
        output.print_json(result)
    else:
        output.say_verdict(rollout_headline(job), VERDICTS[job.outcome])
        output.say(job.reason)
        settings = format_knobs(result["knobs"]) or "the command's own"
        output.print_facts([("In force", settings), ("Serving at", result["url"] or "stopped")])
        if job.outcome == Outcome.PAUSED:
            output.say(
                f"Decide with: tailtuner rollout --promote {job.pk}, --roll-back {job.pk} or --watch-again {job.pk}"
            )
    return 0 if options.roll_back else BY_VERDICT[VERDICTS[job.outcome]]


def _decide(options: Namespace) -> Rollout | None:
    if not (number := options.promote or options.roll_back or options.watch_again):
        return None
    paused = services.rollout_numbered(number)
    if options.promote:
        services.promote(paused, by=inputs.author())
    elif options.roll_back:
        services.roll_back(paused, by=inputs.author(), inline=terminal().is_local)
    else:
        services.watch_again(paused, inline=terminal().is_local)
    return paused


def _start(options: Namespace) -> Rollout:
    if not options.target:
        raise BadInput("No target was given. Give --target NAME; `tailtuner target list` shows them.")
    target = target_named(options.target)
    if options.return_to:
        if options.set or not (setting := Setting.objects.filter(target=target, pk=options.return_to).first()):
            raise BadInput(f"Give --return-to alone, with a number from: tailtuner target history {target.name}")
        return services.return_to(setting, **inputs.job_owner())
    return services.start_rollout(**job_values(options, target), **inputs.job_owner())


def job_values(options: Namespace, target: Target) -> dict[str, Any]:
    study = study_numbered(options.study) if options.study else None
    changes = (proposals.winning_knobs(study) if study else {}) | target.spec.engine.parse_assignments(options.set)
    watch = Watch.TRAFFIC if options.real_traffic else Watch.PROBE
    has_load = options.concurrency is not None or options.rate is not None or options.trace
    if options.real_traffic and has_load:
        raise BadInput("--real-traffic sends no load. Leave out --concurrency, --rate and --trace.")
    if options.real_traffic:
        workload, load = Workload(), proposals.traffic_watch(options.duration, options.warmup)
    elif study and not has_load:
        workload, load = study.workload, proposals.watch_for_winner(study, watch, options.duration)
    else:
        workload = inputs.workload_from(options)
        load = inputs.load_from(options, workload)
    guard = {"slo": inputs.slo_from(options) or (study.slo if study else ()), "watch": watch, "study": study}
    return {"target": target, "changes": changes, "workload": workload, "load": load} | guard
