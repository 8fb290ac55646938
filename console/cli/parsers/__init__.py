"""From words to options. Nothing here needs Django, so --help is instant."""

import argparse
import functools
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version
from typing import Any

from benchmarks.errors import BadInput
from console.cli.parsers.administration import (
    add_adopt_key,
    add_backup,
    add_beat,
    add_expire,
    add_login_link,
    add_restore,
    add_settings,
    add_token,
    add_up,
    add_user,
    add_web,
    add_worker,
)
from console.cli.parsers.jobs import (
    add_bench,
    add_compare,
    add_export,
    add_factsheet,
    add_import,
    add_rollout,
    add_runs,
    add_simulate,
    add_sweep,
    add_tune,
    add_workload,
)
from console.cli.parsers.operations import (
    add_alerts,
    add_gateway,
    add_monitor,
    add_receivers,
    add_schedule,
    add_shift,
    add_target,
)
from console.cli.terminal import terminal

_COMMANDS = (
    add_up,
    add_bench,
    add_sweep,
    add_tune,
    add_simulate,
    add_factsheet,
    add_rollout,
    add_gateway,
    add_shift,
    add_monitor,
    add_schedule,
    add_alerts,
    add_receivers,
    add_target,
    add_workload,
    add_settings,
    add_runs,
    add_compare,
    add_export,
    add_import,
    add_user,
    add_login_link,
    add_token,
    add_web,
    add_worker,
    add_beat,
    add_backup,
    add_restore,
    add_expire,
    add_adopt_key,
)


DJANGO_COMMANDS = ("changepassword", "check", "createsuperuser", "makemigrations", "migrate", "shell", "showmigrations")


class _Parser(argparse.ArgumentParser):
    """On a console, it must neither print nor exit."""

    def error(self, message: str) -> Any:
        if terminal().is_local:
            super().error(message)
        raise BadInput(f"The console cannot read this command ({message}). It may be of another release.")

    def print_help(self, file: Any = None) -> None:
        if not terminal().is_local:
            self.error("it gives no help")
        super().print_help(file)


@functools.cache
def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="tailtuner",
        description="Measure a vLLM server's tail latency, and find the settings with the most goodput within an SLO.",
        epilog="Exit status: 0 done (and met), 99 missed, 98 inconclusive, 2 bad input, 1 could not measure. "
        "With TAILTUNER_URL and TAILTUNER_TOKEN set, commands drive that console. "
        f"Django's own commands work too: {', '.join(DJANGO_COMMANDS)}.",
    )
    top.add_argument("--version", action="version", version=version("tailtuner"))
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    for add in _COMMANDS:
        add(commands)
    return top


def function_named(handler: str) -> Callable[..., Any]:
    module, _, function = handler.partition(":")
    return getattr(import_module(f"console.cli.{module}"), function)
