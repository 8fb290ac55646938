"""`tailtuner settings export` and `load`."""

import json
from argparse import Namespace
from pathlib import Path, PurePath
from typing import BinaryIO

import msgspec

from benchmarks.files.document import read_text
from console.cli import output
from console.cli.terminal import STANDARD_STREAM, terminal
from console.settings_file.services import Change, export_yaml, load_yaml

_MARKS = {"added": ("+", "green"), "changed": ("~", "yellow"), "removed": ("-", "red")}


def export(options: Namespace) -> None:
    output.write(export_yaml(), options.output)


def load(options: Namespace) -> int:
    user, name = terminal(), options.file
    source, label = (user.standard_input(), "standard input") if name == STANDARD_STREAM else (user.source(name), name)
    text = read_text(source, label)

    def find_file(written: str) -> Path | BinaryIO | None:
        path = str(PurePath(name).parent / written)
        return user.source(path) if user.has_file(path) else None

    how = {"dry_run": options.dry_run, "prune": options.prune}
    changes = load_yaml(text, secrets=user.variables(), find_file=find_file, **how)
    if options.json:
        output.print_json({"dry_run": options.dry_run, "changes": msgspec.to_builtins(changes)})
    elif changes:
        _print_changes(changes, is_dry_run=options.dry_run)
    else:
        output.say("Nothing to change.")
    return 0


def _print_changes(changes: list[Change], *, is_dry_run: bool) -> None:
    for change in changes:
        mark, colour = _MARKS[change.action]
        output.say(f"{mark} {change.section}: {change.name}", colour)
        for name, (old, new) in change.fields.items():
            before = "" if change.action == "added" else f"{_written(old)} → "
            output.say(f"    {name}: {before}{_written(new)}")
        for warning in change.warnings:
            output.say(f"    {warning}", "yellow")
    count = f"{len(changes)} change{'s' * (len(changes) != 1)}"
    output.say(f"A dry run: {count} would be made." if is_dry_run else f"Made {count}.")


def _written(value: object) -> str:
    return "(default)" if value is None else json.dumps(value, ensure_ascii=False)
