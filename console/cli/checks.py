"""`tailtuner target test`."""

from console.cli.progress import job_owner
from console.accounts.actors import current_actor
from console.targets.selectors import target_named
from console.cli.inputs import request_from, given_in, flags_given, upload_named
from console.cli import output
from console.runs.services import resolve
from argparse import Namespace

from benchmarks.errors import CannotMeasure
from console.cli import inputs, output
from console.cli.progress import follow
from console.jobs.models import State
from console.targets.models import Check
from console.targets.selectors import target_named
from console.targets.services import start_check


def test(options: Namespace) -> int:
    follow(check := start_test(options))
    return report_test(options, check)


def start_test(options: Namespace) -> Check:
    return start_check(target_named(options.name), **job_owner())


def report_test(options: Namespace, check: Check) -> int:
    if check.state != State.COMPLETED:
        raise CannotMeasure("The test was stopped before its end. Run it again.")
    if options.json:
        output.print_json(
            {"name": options.name, "findings": check.findings, "server": check.server, "meter": check.meter}
        )
        return 0
    meter = check.meter or {}
    serving = [f"It serves {check.server['model']}."] if check.server else []
    for line in ("✓ Connected", *check.findings, *serving, meter.get("problem"), *meter.get("doubts", ())):
        if line:
            output.say(line)
    return 0
