"""Parses the command line, and turns every ending into a message and an exit status."""

import io
import logging
import os
import sys
from argparse import Namespace

from benchmarks.errors import BadInput, TailtunerError
from console.accounts.roles import acting_as, command_line_actor
from console.cli.parsers import DJANGO_COMMANDS, function_named, parser
from console.cli.remote.offers import NEEDS_NO_CONSOLE, OFFERS, SERVICES, not_offered
from console.cli.terminal import BAD_INPUT, COULD_NOT_MEASURE, INTERRUPTED

_REMOTE_VARIABLES = ("TAILTUNER_URL", "TAILTUNER_TOKEN")
_WITH_SCHEDULER = {"services:up", "services:web", "services:beat", "maintenance:backup", "maintenance:restore"}
_UNDER_ANY_KEY = {"maintenance:backup", "maintenance:restore", "maintenance:adopt_key"}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A locale that lacks ✓ must not cost the result.
        sys.stdout.reconfigure(errors="replace")
    sys.exit(run(sys.argv[1:]))


@acting_as(command_line_actor())
def run(arguments: list[str]) -> int:
    try:
        return _run(arguments)
    except TailtunerError as error:
        print(f"tailtuner: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, BadInput) else COULD_NOT_MEASURE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return COULD_NOT_MEASURE
    except Exception as error:
        if "console.settings" not in sys.modules:  # Then there is no log to point to.
            raise
        from console.jobs.services import bug_report

        logging.getLogger(__name__).exception("A command crashed")
        print(f"tailtuner: {bug_report(error)}", file=sys.stderr)
        return COULD_NOT_MEASURE


def _run(arguments: list[str]) -> int:
    is_remote = any(os.environ.get(name, "").strip() for name in _REMOTE_VARIABLES)
    if arguments and arguments[0] in DJANGO_COMMANDS:
        if is_remote:
            raise not_offered(arguments)
        return _run_django(arguments)
    options = parser().parse_args(arguments)
    if is_remote and options.handler not in SERVICES | NEEDS_NO_CONSOLE:
        from console.cli.remote.client import run_remotely

        return run_remotely(arguments, options)
    for name in _REMOTE_VARIABLES:  # The commands that this one starts are meant for this machine too.
        os.environ.pop(name, None)
    if options.handler not in NEEDS_NO_CONSOLE:
        _get_ready(options.handler)
    return run_locally(options)


def run_locally(options: Namespace) -> int:
    """A command that waits for a job is the two functions that its offer names. One that gives no status gives 0."""
    offer = OFFERS.get(options.handler)
    if not (offer and offer.start) or offer.subject == "turn":  # A turn has several jobs, which its command follows.
        return function_named(options.handler)(options) or 0
    from console.cli.jobs import follow  # It needs Django.

    if (job := function_named(offer.start)(options)) and job.is_active:
        follow(job)
    return function_named(offer.report)(options, job) or 0


def _get_ready(handler: str) -> None:
    from console import bootstrap

    upgrade = handler not in ("maintenance:backup", "maintenance:adopt_key")
    bootstrap.ready(with_scheduler=handler in _WITH_SCHEDULER, upgrade=upgrade)
    if handler in SERVICES:
        bootstrap.check_release()
    if handler not in _UNDER_ANY_KEY:
        bootstrap.check_key(refuse=handler in SERVICES)


def _run_django(arguments: list[str]) -> int:
    from django.core.management import execute_from_command_line

    from console import bootstrap

    bootstrap.use_settings()
    if arguments == ["migrate"]:  # As a service starts. Django's takes no lock, and could stop halfway.
        _get_ready("services:web")
        print("The database is ready for this release.")
        return 0
    if arguments[0] not in ("makemigrations", "migrate", "showmigrations"):
        bootstrap.ready()
    elif arguments[0] == "migrate":
        bootstrap.check_upgradable()
    execute_from_command_line(["tailtuner", *arguments])
    return 0
