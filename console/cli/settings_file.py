"""`tailtuner settings export` and `load`."""

import json
from argparse import Namespace
from pathlib import Path, PurePath
from typing import BinaryIO

import msgspec

from benchmarks.files.document import open_document
from console.cli import output
from console.cli.terminal import terminal
from console.declared.exporting import export_yaml
from console.declared.loading import load_yaml
from console.declared.parsing import Change

_MARKS = {"added": ("+", "green"), "changed": ("~", "yellow"), "removed": ("-", "red")}


def export(options: Namespace) -> int:
    output.write(export_yaml(), options.output)
    return 0


def load(options: Namespace) -> int:
    user, name = terminal(), options.file
    document = (
        open_document(user.standard_input(), "standard input")
        if name == "-"
        else open_document(user.source(name), name)
    )

    def find_file(written: str) -> Path | BinaryIO | None:
        path = str(PurePath(name).parent / written)
        return user.source(path) if user.has_file(path) else None

    how = {"dry_run": options.dry_run, "prune": options.prune}
    return print_changes(
        options, load_yaml(document.data.decode(), secrets=user.variables(), find_file=find_file, **how)
    )


def print_changes(options: Namespace, changes: list[Change]) -> int:
    if options.json:
        output.print_json({"dry_run": options.dry_run, "changes": msgspec.to_builtins(changes)})
        return 0
    for change in changes:
        mark, colour = _MARKS[change.action]
        output.say(f"{mark} {change.section}: {change.name}", colour)
        for name, (old, new) in change.fields.items():
            output.say(
                f"    {name}: {_written(new)}"
                if change.action == "added"
                else f"    {name}: {_written(old)} → {_written(new)}"
            )
    count = f"{len(changes)} change{'s' * (len(changes) != 1)}"
    output.say(
        "Nothing to change."
        if not changes
        else f"A dry run: {count} would be made."
        if options.dry_run
        else f"Made {count}."
    )
    return 0


def _written(value: object) -> str:
    return "(default)" if value is None else json.dumps(value, ensure_ascii=False)
