"""The user's side of a command: screen, files and environment. A remote console stands in for it, so commands use
nothing else, and one that is run for a remote user cannot touch the console's own files."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from benchmarks.errors import BadInput

# Exit statuses, which tell "too slow" from "could not measure".
COULD_NOT_MEASURE = 1
BAD_INPUT = 2
INTERRUPTED = 130  # Only before a job has begun; a job that is stopped ends as could-not-measure or inconclusive.
BY_VERDICT = {None: 0, "met": 0, "inconclusive": 98, "missed": 99}

STANDARD_STREAM = "-"  # In place of a file's name.

_PIPED_WIDTH = 200


class Line(msgspec.Struct, frozen=True, tag="line"):
    text: str
    style: str = ""


class Table(msgspec.Struct, frozen=True, tag="table"):
    headings: list[str]
    rows: list[list[str]]
    text_columns: int = 1


class Note(msgspec.Struct, frozen=True, tag="note"):
    """A line on standard error."""

    text: str


class Content(msgspec.Struct, frozen=True, tag="content"):
    """For a file, or with no name for standard output."""

    data: bytes
    name: str | None = None
    appends: bool = False


Piece = Line | Table | Note | Content


class Terminal:
    is_local = True  # Then the command runs its own job, in place of a worker.

    def show(self, piece: Piece) -> None:
        """Everything goes through Text, so no server's words are read as markup."""
        if isinstance(piece, Line):
            _console().print(Text(piece.text, style=piece.style), soft_wrap=True)
        elif isinstance(piece, Table):
            _console().print(_drawn(piece))
        elif isinstance(piece, Note):
            print(piece.text, file=sys.stderr)
        else:
            with opened_for_writing(piece.name, appends=piece.appends) as file:
                file.write(piece.data)

    def source(self, name: str) -> Path | BinaryIO:
        return Path(name)

    def has_file(self, name: str) -> bool:
        return Path(name).is_file()

    def standard_input(self) -> BinaryIO:
        return sys.stdin.buffer

    def variables(self) -> Mapping[str, str]:
        return os.environ

    def is_screen(self) -> bool:
        return sys.stdout.isatty()

    def check_writable(self, name: str) -> None:
        """Before the work, so that none is wasted and nothing is published."""
        if name == STANDARD_STREAM:
            return
        path = Path(name)
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BadInput(f"Cannot write {path}. Give a file's name, in a folder that exists and is yours.")


_LOCAL = Terminal()
_current = ContextVar("terminal", default=_LOCAL)


def terminal() -> Terminal:
    return _current.get()


@contextmanager
def using(other: Terminal) -> Iterator[None]:
    token = _current.set(other)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def opened_for_writing(name: str | None, *, appends: bool = False) -> Iterator[BinaryIO]:
    if not name or name == STANDARD_STREAM:
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    try:
        with Path(name).open("ab") if appends else Path(name).open("wb") as file:
            yield file
    except OSError as error:
        raise BadInput(f"Cannot write {name}: {error.strerror}. Choose another file.") from None


def _drawn(table: Table) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(table.headings):
        drawn.add_column(Text(heading), justify="left" if index < table.text_columns else "right", overflow="fold")
    for row in table.rows:
        drawn.add_row(*map(Text, row))
    return drawn


def _console() -> Console:
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=_PIPED_WIDTH)
