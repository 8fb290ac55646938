from argparse import Namespace

from console.accounts.actors import current_actor
from console.cli import inputs, output
from console.cli.exits import BY_VERDICT
from console.cli.inputs import flags_given, given_in, request_from, upload_named
from console.cli.progress import follow, job_owner
from console.gateways import services as gateways
from console.gateways.models import Shift
from console.gateways.summaries import shift_headline, shift_json
from console.rollouts.summaries import VERDICTS
from console.runs.services import resolve
from console.targets.selectors import target_named


def shift(options: Namespace) -> int:
    follow(job := start_shift(options))
    return report_shift(options, job)


def start_shift(options: Namespace) -> Shift:
    return gateways.start_shift(
        gateways.gateway_named(options.gateway),
        [target_named(name) for name in options.to],
        percents=gateways.parse_percents(options.steps or gateways.DEFAULT_PERCENTS),
        step_s=gateways.DEFAULT_STEP_S if options.duration is None else options.duration,
        **job_owner(),
    )


def report_shift(options: Namespace, job: Shift) -> int:
    result = shift_json(job)
    if options.json:
        output.print_json(result)
    else:
        output.say_verdict(shift_headline(job), VERDICTS[result["outcome"]])
        output.say(result["reason"])
    return BY_VERDICT[VERDICTS[result["outcome"]]]
