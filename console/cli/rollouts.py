"""`tailtuner rollout` and `shift`."""

from argparse import Namespace

from benchmarks.engines.knobs import format_knobs
from benchmarks.errors import BadInput, CannotMeasure
from console.accounts.roles import current_actor
from console.choices.models import Choice
from console.cli import output
from console.cli.inputs import flags_given, is_confirmed, request_from
from console.cli.jobs import job_owner
from console.cli.terminal import BY_VERDICT, terminal
from console.gateways import services as gateways
from console.gateways.models import Shift
from console.gateways.summaries import shift_headline, shift_json
from console.jobs.launch import Launch
from console.rollouts import proposals, services, summaries
from console.rollouts.models import UNDECIDED, Outcome, Rollout
from console.rollouts.requests import RolloutRequest
from console.rollouts.services import rollout_numbered
from console.targets.history import last_judged
from console.targets.models import Standing, Target
from console.targets.selectors import target_named
from console.targets.services import require_managed


def start_rollout(options: Namespace) -> Rollout:
    if number := options.promote or options.roll_back or options.watch_again:
        return _decide(options, rollout_numbered(number))
    if options.return_to:
        return _return(options)
    values = proposals.resolve_rollout(request_from(options, RolloutRequest), output.note)
    job = services.start_rollout(**values, **job_owner())
    if handover := summaries.coming_handover(job):
        output.note(f"{handover['owner']} owns it. Apply this change once it is asked for:\n{handover['text']}")
    _warn(values["target"], job.after, job.choice)
    return job


def report_rollout(options: Namespace, job: Rollout) -> int:
    if not job.outcome:
        raise CannotMeasure(f"{job} was stopped. {summaries.rollout_headline(job)}.")
    result = summaries.rollout_json(job)
    if options.json:
        output.print_json(result)
    else:
        output.say_verdict(summaries.rollout_headline(job), summaries.VERDICTS[job.outcome])
        output.say(job.reason)
        in_force = format_knobs(result["knobs"]) or "the command's own"
        names = () if job.after.has_base_of(job.before) else ("command", "image")
        base = [(name.capitalize(), result[name]) for name in names if result[name]]
        how = [("Applied", summaries.way_text(job))] if job.is_live or job.restart_reason else []
        place = [("Serving at", result["url"] or "stopped")] * (not job.handover)  # Its pods may not have started.
        output.print_facts([("In force", in_force), *base, *how, *place])
        if job.handover and job.outcome in UNDECIDED:
            output.say(
                f"Revert the change, or decide with: tailtuner rollout --promote {job.pk} or --watch-again {job.pk}"
            )
        elif job.outcome == Outcome.PAUSED:
            choices = f"--promote {job.pk}, --roll-back {job.pk} or --watch-again {job.pk}"
            output.say(f"Decide with: tailtuner rollout {choices}")
    return 0 if options.roll_back else BY_VERDICT[summaries.VERDICTS[job.outcome]]


def start_shift(options: Namespace) -> Shift:
    gateway, new = gateways.gateway_named(options.gateway), list(map(target_named, options.to))
    percents = gateways.parse_percents(options.steps or gateways.DEFAULT_PERCENTS)
    step_s = gateways.DEFAULT_STEP_S if options.duration is None else options.duration
    return gateways.start_shift(gateway, new, percents=percents, step_s=step_s, **job_owner())


def report_shift(options: Namespace, job: Shift) -> int:
    result = shift_json(job)
    if options.json:
        output.print_json(result)
    else:
        output.say_verdict(shift_headline(job), summaries.VERDICTS[result["outcome"]])
        output.say(result["reason"])
    return BY_VERDICT[summaries.VERDICTS[result["outcome"]]]


def _decide(options: Namespace, paused: Rollout) -> Rollout:
    _refuse_flags(options, f"{paused} keeps its own settings, SLO and load.")
    if options.target and target_named(options.target) != paused.target:
        raise BadInput(f"{paused} is on {paused.spec.name}, not on {options.target}. Check its number.")
    if options.promote:
        services.promote(paused, by=current_actor().name)
    elif options.roll_back:
        services.roll_back(paused, by=current_actor().name, inline=terminal().is_local)
        assert paused.target
        _warn(paused.target, paused.good)
    else:
        services.watch_again(paused, inline=terminal().is_local)
    return paused


def _return(options: Namespace) -> Rollout:
    if not options.target:
        raise BadInput("No target was given. Give --target NAME; `tailtuner target list` shows them.")
    _refuse_flags(options, "--return-to brings back earlier settings, and watches nothing.")
    require_managed(target := target_named(options.target))
    if not (setting := target.history.filter(pk=options.return_to).first()):
        raise BadInput(f"Give --return-to a number from: tailtuner target history {target.name}")
    output.note(summaries.return_text(setting))
    _warn(target, setting.launch)
    earlier = last_judged(target, setting.launch)
    if earlier and earlier.standing == Standing.ROLLED_BACK and not is_confirmed():
        raise BadInput("Nothing was changed.")
    return services.return_to(setting, **job_owner())


def _refuse_flags(options: Namespace, why: str) -> None:
    if flags := [str(each.flag) for each in flags_given(options, RolloutRequest) if each.name != "target"]:
        raise BadInput(f"{why} Leave out {', '.join(flags)}.")


def _warn(target: Target, launch: Launch, choice: Choice | None = None) -> None:
    for name, old, new in summaries.base_changes(target.spec, target.spec.launch, launch):
        output.note(f"Old {name}: {old}\nNew {name}: {new}")
    for warning in summaries.restart_warnings(target, launch, choice):
        output.note(warning)
