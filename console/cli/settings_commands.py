"""The flags of `tailtuner settings`."""

from typing import Any

from console.cli.flags import add_actions, add_command, add_json


def add_settings(commands: Any) -> None:
    summary = "keep targets, SLOs, workloads, gateways, schedules and alert rules in a YAML file"
    actions = add_actions(commands, "settings", summary)
    export = add_command(
        actions,
        "export",
        "settings_file:export",
        "write them, with no secret",
        "tailtuner settings export > tailtuner.yaml",
    )
    export.add_argument("--output", metavar="FILE", help="default: standard output")
    load = add_command(
        actions,
        "load",
        "settings_file:load",
        "make the stored settings match a file: all of it, or none",
        "tailtuner settings load tailtuner.yaml --dry-run",
        "tailtuner settings load tailtuner.yaml",
    )
    load.add_argument("file", metavar="FILE", help="- for standard input")
    load.add_argument("--dry-run", action="store_true", help="show the difference, and change nothing")
    load.add_argument("--prune", action="store_true", help="also remove what the file's sections leave out")
    add_json(load)
