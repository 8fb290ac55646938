"""Parses the command line, and turns every ending into a message and an exit status."""

import argparse
import logging
import os
import sys
from importlib import import_module
from importlib.metadata import version

from benchmarks.errors import BadInput, TailtunerError
from console import bootstrap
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


def main() -> None:
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    try:
        if arguments and arguments[0] in _DJANGO_COMMANDS:
            return _run_django(arguments)
        options = _parser().parse_args(arguments)
        bootstrap.ready(with_scheduler=options.handler == "up:up")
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
