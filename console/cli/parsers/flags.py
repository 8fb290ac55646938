"""What commands are made of, and the flags that derive from a request's options."""

import argparse
import math
from argparse import RawDescriptionHelpFormatter
from datetime import date
from typing import Any, Literal, Self

from benchmarks.errors import BadInput
from benchmarks.files.options import ReadOptions
from benchmarks.options import Option, Upload, options_of
from benchmarks.units import parse_duration_s, parse_number
from console.cli.terminal import terminal
from console.runs.requests import SloRequest

_LAUNCHERS = {
    "ssh": ("over SSH", "Runs --launch on another machine, which needs python3."),
    "docker": ("in Docker", "Runs --launch in a container, here or over SSH."),
    "kubernetes": ("on Kubernetes", "Use these in place of --launch: the command is the Deployment's own."),
}


def duration(text: str) -> float:
    try:
        return parse_duration_s(text)
    except BadInput as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date. Write it as 2026-11-30.") from None


def add_cost_limit(parser: Any, help_text: str) -> None:
    def share(text: str) -> float:
        if not 0 <= (percent := parse_number(text.removesuffix("%"))) < math.inf:
            raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more. Write it as 20%.")
        return percent / 100

    parser.add_argument("--max-cost-rise", type=share, metavar="PERCENT", help=help_text)


def records_format(options: argparse.Namespace) -> Literal["csv", "jsonl"]:
    return options.format or ("jsonl" if (options.output or "").endswith((".jsonl", ".ndjson")) else "csv")


class Parser(argparse.ArgumentParser):
    """On a console, it must neither print nor exit."""

    def error(self, message: str) -> Any:
        if terminal().is_local:
            super().error(message)
        raise BadInput(f"The console cannot read this command ({message}). It may be of another release.")

    def print_help(self, file: Any = None) -> None:
        if not terminal().is_local:
            self.error("it gives no help")
        super().print_help(file)

    def examples(self, *lines: str) -> Self:
        self.epilog = "\n  ".join(["examples:", *lines])
        return self


class Commands:
    def __init__(self, parent: Parser, metavar: str) -> None:
        self._parsers = parent.add_subparsers(required=True, metavar=metavar)

    def add(self, name: str, handler: str, summary: str) -> Parser:
        about = summary[0].upper() + summary[1:] + "."
        parser = self._parsers.add_parser(
            name, help=summary, description=about, formatter_class=RawDescriptionHelpFormatter, allow_abbrev=False
        )
        parser.set_defaults(handler=handler)
        return parser

    def add_actions(self, name: str, summary: str) -> "Commands":
        """A command such as `user`, which then gets `add`, `list` and the like."""
        return Commands(self.add(name, "", summary), "ACTION")

    def add_named(self, command: str, example_name: str, summaries: dict[str, str]) -> dict[str, Parser]:
        """Actions on the thing that a name picks. Each has a handler such as `targets:stop`."""
        parsers = {action: self.add(action, f"{command}s:{action}", summary) for action, summary in summaries.items()}
        for action, parser in parsers.items():
            parser.examples(f"tailtuner {command} {action} {example_name}").add_argument(
                "name", help=f"which {command}"
            )
            add_json(parser)
        return parsers


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def add_flags(to: Any, kind: Any, *groups: str, without: tuple[str, ...] = ()) -> None:
    """The flags of those groups of a request's options. One that is not given is None: the request has the defaults."""
    for group in groups:
        for option in options_of(kind).values():
            if option.flag and option.group == group and option.name not in without:
                to.add_argument(option.flag, dest=option.name, default=None, help=option.help, **_shape_of(option))


def add_server(parser: Parser, kind: Any) -> None:
    server = parser.add_argument_group("server")
    add_flags(server.add_mutually_exclusive_group(), kind, "which server")
    add_flags(server, kind, "server")
    for group, (title, about) in _LAUNCHERS.items():
        add_flags(parser.add_argument_group(title, about), kind, group)
    add_flags(parser, kind, "idle")


def add_load(parser: Parser, kind: Any, *, without: tuple[str, ...] = ()) -> None:
    add_slo(parser)
    add_json(parser)
    add_flags(parser.add_argument_group("load"), kind, "series", "load", without=without)
    add_flags(parser.add_argument_group("workload"), kind, "workload")
    trace = parser.add_argument_group("trace", "With --concurrency or --rate, a trace gives only the lengths.")
    add_flags(trace, kind, "trace")
    add_reading(parser)
    add_flags(parser, kind, "workers")


def add_slo(parser: Parser) -> None:
    add_flags(parser, SloRequest, "slo")


def add_reading(parser: Parser) -> None:
    reading = parser.add_argument_group("reading a file", "Needed only when an error says that a file is ambiguous.")
    add_flags(reading, ReadOptions, "reading")


def _shape_of(option: Option) -> dict[str, Any]:
    if option.type is bool:
        return {"action": "store_true"}
    shape: dict[str, Any] = {"metavar": str(option.flag)[2:].upper().replace("-", "_")}
    if option.choices:
        shape = {"choices": list(option.choices)}
    elif option.container:
        shape |= {"action": "append"} | ({"metavar": "NAME=VALUE"} if option.container is dict else {})
    elif option.reads_file or option.type is Upload:
        shape["metavar"] = "FILE"
    else:
        shape |= {"type": duration, "metavar": "TIME"} if option.is_duration else {"type": option.type}
    return shape | ({"metavar": option.metavar} if option.metavar else {}) | dict(option.argparse)
