"""`tailtuner settings export` and `load`."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path

import msgspec

from benchmarks.errors import BadInput
from benchmarks.files.document import open_document
from console.cli import output
from console.declared.parsing import Change

_MARKS = {"added": ("+", "green"), "changed": ("~", "yellow"), "removed": ("-", "red")}


def export(options: Namespace) -> int:
    from console.declared.exporting import export_yaml

    return write_export(options, export_yaml())


def load(options: Namespace) -> int:
    from console.declared.loading import load_yaml

    text, folder = read_file(options), Path(options.file).absolute().parent
    changes = load_yaml(text, secrets=os.environ, dry_run=options.dry_run, prune=options.prune, folder=folder)
    return print_changes(options, changes)


def read_file(options: Namespace) -> str:
    source = sys.stdin.buffer if options.file == "-" else Path(options.file)
    return open_document(source, "standard input" if options.file == "-" else "").data.decode()


def write_export(options: Namespace, text: str) -> int:
    try:
        Path(options.output).write_text(text, encoding="utf-8") if options.output else sys.stdout.write(text)
    except OSError as error:
        raise BadInput(f"Cannot write {options.output}: {error.strerror}. Choose another --output.") from None
    return 0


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
