"""From words to options. Nothing here needs Django, so --help is instant."""

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from typing import Any

from console.cli.parsers import administration, choices, jobs, operations
from console.cli.parsers.flags import Commands, Parser

# In the order in which --help lists them.
_COMMANDS = (
    administration.add_up,
    jobs.add_bench,
    jobs.add_sweep,
    jobs.add_tune,
    choices.add_choose,
    jobs.add_simulate,
    jobs.add_factsheet,
    jobs.add_rollout,
    operations.add_gateway,
    operations.add_preview,
    operations.add_shift,
    operations.add_monitor,
    operations.add_schedule,
    operations.add_alerts,
    operations.add_receivers,
    operations.add_target,
    administration.add_plugin,
    jobs.add_workload,
    administration.add_settings,
    jobs.add_stored_runs,
    administration.add_users,
    administration.add_token,
    administration.add_team_services,
    administration.add_maintenance,
)
DJANGO_COMMANDS = ("changepassword", "check", "createsuperuser", "makemigrations", "migrate", "shell", "showmigrations")


@functools.cache
def parser() -> Parser:
    top = Parser(
        prog="tailtuner",
        description="Measure a vLLM server's tail latency, and find the settings with the most goodput within an SLO.",
        epilog="Exit status: 0 done (and met), 99 missed, 98 inconclusive, 2 bad input, 1 could not measure. "
        "With TAILTUNER_URL and TAILTUNER_TOKEN set, commands run on that console. "
        f"Django's own commands work too: {', '.join(DJANGO_COMMANDS)}.",
    )
    top.add_argument("--version", action="version", version=version("tailtuner"))
    commands = Commands(top, "COMMAND")
    for add in _COMMANDS:
        add(commands)
    return top


def function_named(handler: str) -> Callable[..., Any]:
    module, _, function = handler.partition(":")
    return getattr(import_module(f"console.cli.{module}"), function)
