"""Parses the command line, and turns every ending into a message and an exit status."""

import argparse
import io
import logging
import os
import sys
from importlib import import_module
from importlib.metadata import version

from benchmarks.errors import BadInput, TailtunerError
from console import bootstrap
from console.accounts.actors import acting_as, command_line_actor
from console.cli import commands
from console.cli.exits import BAD_INPUT, COULD_NOT_MEASURE, INTERRUPTED

_DJANGO_COMMANDS = {
    "changepassword",
    "check",
    "createsuperuser",
    "makemigrations",
    "migrate",
    "shell",
    "showmigrations",
}
_SERVICES = {"up:up", "web:web", "workers:worker", "workers:beat"}
_WITH_SCHEDULER = {"up:up", "web:web", "workers:beat", "backups:backup", "backups:restore"}
_UNDER_ANY_KEY = {"backups:backup", "backups:restore", "backups:adopt_key"}


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A locale that lacks ✓ must not cost the result.
        sys.stdout.reconfigure(errors="replace")
    sys.exit(run(sys.argv[1:]))


@acting_as(command_line_actor())
def run(arguments: list[str]) -> int:
    try:
        if arguments and arguments[0] in _DJANGO_COMMANDS:
            return _run_django(arguments)
        options = _parser().parse_args(arguments)
        _get_ready(options.handler)
        module, _, function = options.handler.partition(":")
        return int(getattr(import_module(f"console.cli.{module}"), function)(options))
    except TailtunerError as error:
        print(f"tailtuner: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, BadInput) else COULD_NOT_MEASURE
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return COULD_NOT_MEASURE
    except Exception as error:
        from console.jobs.services import bug_report

        logging.getLogger(__name__).exception("A command crashed")
        print(f"tailtuner: {bug_report(error)}", file=sys.stderr)
        return COULD_NOT_MEASURE


def _get_ready(handler: str) -> None:
    bootstrap.ready(with_scheduler=handler in _WITH_SCHEDULER, upgrade=handler != "backups:backup")
    if handler in _SERVICES:
        bootstrap.check_release()
    if handler not in _UNDER_ANY_KEY:
        bootstrap.check_key(refuse=handler in _SERVICES)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tailtuner",
        description="Measure a vLLM server's tail latency, and find the settings with the most goodput within an SLO.",
        epilog="Exit status: 0 done (and met), 99 missed, 98 inconclusive, 2 bad input, 1 could not measure. "
        f"Django's own commands work too: {', '.join(sorted(_DJANGO_COMMANDS))}.",
    )
    parser.add_argument("--version", action="version", version=version("tailtuner"))
    commands.add_commands(parser.add_subparsers(required=True, metavar="COMMAND"))
    return parser


def _run_django(arguments: list[str]) -> int:
    from django.core.management import execute_from_command_line

    bootstrap.use_settings()
    if arguments[0] not in ("makemigrations", "migrate", "showmigrations"):
        bootstrap.ready()
    execute_from_command_line(["tailtuner", *arguments])
    return 0
