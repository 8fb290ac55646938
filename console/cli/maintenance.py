"""`tailtuner backup`, `restore`, `adopt-key` and `expire`."""

import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import IO

from django.conf import settings
from django.db import connection

from benchmarks.errors import BadInput
from console.backups import tables
from console.backups.services import dump, restore_from
from console.cli import output
from console.cli.terminal import STANDARD_STREAM
from console.core.database import keys
from console.retention.services import all_rules, check_settings, count_due, expire


def backup(options: Namespace) -> None:
    piped = options.file == STANDARD_STREAM
    name = "standard output" if piped else options.file
    if piped and sys.stdout.isatty():
        raise BadInput("A backup cannot be shown in a terminal. Give a FILE, or redirect standard output.")
    try:
        if piped:
            rows = dump(sys.stdout.buffer)
            sys.stdout.buffer.flush()
        else:
            with _replacing(Path(options.file).resolve()) as file:
                rows = dump(file)
    except OSError as error:
        raise BadInput(f"Cannot write {name}: {error.strerror}. Give a file in a folder of yours with room.") from None
    print(f"Wrote {rows:,} rows to {name}.", file=sys.stderr)
    if not tables.in_use():
        print("This database is empty. If it should not be, check TAILTUNER_HOME and DATABASE_URL.", file=sys.stderr)
    reminder = f"Stored credentials need the secret key in {keys.key_source()}, which is not in it."
    print(keys.key_problem(may_write=False) or reminder, file=sys.stderr)


def restore(options: Namespace) -> None:
    piped = options.file == STANDARD_STREAM
    if piped and sys.stdin.isatty():
        raise BadInput("Nothing is piped in. Give a FILE, or redirect standard input.")
    try:
        file = sys.stdin.buffer if piped else Path(options.file).open("rb")  # noqa: SIM115
    except OSError as error:
        raise BadInput(f"Cannot read {options.file}: {error.strerror}. Give a file from tailtuner backup.") from None
    with file:
        restored = restore_from(file, replace=options.replace, ignore_key=options.ignore_key)
    lines = [f"Restored {restored.rows:,} rows, as they were at {restored.made_at:%Y-%m-%d %H:%M:%S} UTC."]
    if restored.ended_jobs:
        lines.append(f"Queued or running then, and not started again: {', '.join(restored.ended_jobs)}.")
    if restored.key_differs:
        lines.append("The backup was made under another secret key, so everyone must log in again.")
    if restored.unreadable:
        lines.append(f"This key cannot read the credentials of {', '.join(restored.unreadable)}. Enter them again.")
    print("\n".join(lines), file=sys.stderr)


def adopt_key(options: Namespace) -> None:
    keys.adopt_key()
    print(f"The database now goes with the key in {keys.key_source()}. Enter older credentials again.", file=sys.stderr)


def expire_now(options: Namespace) -> None:
    check_settings()
    outcome, apply = ("due", count_due) if options.dry_run else ("expired", expire)
    results = [(rule, rule.kept_for and rule.kept_for / timedelta(days=1), apply(rule)) for rule in all_rules()]
    if options.json:
        output.print_json({rule.name: {"days": days, "unit": rule.unit, outcome: n} for rule, days, n in results})
        return
    rows = (
        [rule.name, rule.variable, f"{days:g}" if days else "forever", f"{rule.unit}: {count:,}"]
        for rule, days, count in results
    )
    output.print_table(["What", "Setting", "Days kept", outcome.capitalize()], rows, text_columns=2)


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that only its owner can read. An earlier backup at `path` stays until the new one is whole."""
    if path.exists() and not path.is_file():
        raise BadInput(f"{path} is not a plain file. Give a file's name, or - for standard output.")
    database = str(connection.settings_dict["NAME"])
    in_use = (database, f"{database}-wal", f"{database}-shm", settings.HOME / "secret-key")
    if path.exists() and any(path == Path(each).resolve() for each in in_use):
        raise BadInput(f"{path} is part of what is being backed up. Give another file.")
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=".tailtuner-backup-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)
