from argparse import Namespace

from console.cli import inputs, output
from console.cli.exits import BY_VERDICT
from console.cli.progress import follow
from console.gateways import services
from console.gateways.models import Shift
from console.gateways.summaries import shift_headline, shift_json
from console.rollouts.summaries import VERDICTS
from console.targets.selectors import target_named


def shift(options: Namespace) -> int:
    follow(job := start(options))
    return report(options, job)


def start(options: Namespace) -> Shift:
    return services.start_shift(
        services.gateway_named(options.gateway),
        [target_named(name) for name in options.to],
        percents=services.parse_percents(options.steps or services.DEFAULT_PERCENTS),
        step_s=services.DEFAULT_STEP_S if options.duration is None else options.duration,
        **inputs.job_owner(),
    )


def report(options: Namespace, job: Shift) -> int:
    result = shift_json(job)
    if options.json:
        output.print_json(result)
    else:
        output.say_verdict(shift_headline(job), VERDICTS[result["outcome"]])
        output.say(result["reason"])
    return BY_VERDICT[VERDICTS[result["outcome"]]]
