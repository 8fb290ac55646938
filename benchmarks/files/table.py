"""The columns that we know, as text, whether they came from CSV or from JSON, and the labels in them."""

import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from benchmarks.errors import BadInput
from benchmarks.files.document import Document, shown
from benchmarks.files.names import ROLE_HINTS, Meaning, roles_among
from benchmarks.files.options import MAX_COHORT_CHARS, MAX_COHORTS
from benchmarks.records import Mask

_LISTED_NAMES = 12
_RISKY_START = re.compile(r"[-=+@'\s＝＋－＠]")

Numbers = NDArray[np.intp]


@dataclass(slots=True)
class Column:
    name: str
    meaning: Meaning
    # One cell a line. That takes a tenth of the memory of a list, and one pattern can search many cells at once.
    slices: list[str] = field(default_factory=list)

    def extend(self, cells: Sequence[str]) -> None:
        text = "\n".join(cells)
        if text.count("\n") >= len(cells):
            text = "\n".join(cell.replace("\n", "\0") for cell in cells)
        self.slices.append(text)

    def __iter__(self) -> Iterator[str]:
        for text in self.slices:
            yield from text.split("\n")

    def cell(self, row: int) -> str:
        return next(islice(self, row, None)).strip()

    def find(self, pattern: re.Pattern[str], *, holding: str = "") -> int | None:
        """The first row that matches. Slices that lack the text `holding` are passed over."""
        row = 0
        for text in self.slices:
            if holding in text and (match := pattern.search(text)):
                return row + text.count("\n", 0, match.start())
            row += text.count("\n") + 1
        return None


@dataclass(slots=True, kw_only=True)
class Table:
    document: Document
    names: list[str]  # Of all the file's columns, known or not.
    separator: str  # Empty for JSON.
    lines: "array[int]" = field(default_factory=lambda: array("i"))
    columns: dict[str, Column] = field(default_factory=dict)  # By role.

    def __len__(self) -> int:
        return len(self.lines)

    def assign(self, columns: list[Column], needed: Sequence[str]) -> None:
        """Gives each role the column whose name fits it best."""
        for column in sorted(columns, key=lambda column: column.meaning.rank):
            chosen = self.columns.setdefault(column.meaning.role, column)
            if chosen is column or chosen.slices == column.slices:
                continue
            if chosen.meaning == column.meaning:
                raise self.document.problem("two columns have this name. Remove or rename one.", column=column.name)
            if column.meaning.role in needed:
                self.document.notes.append(f"Column {shown(chosen.name)} was used, not {shown(column.name)}.")
        if "time" not in self.columns and "date" in self.columns:
            self.columns["time"] = self.columns.pop("date")

    def problem(self, column: Column, row: int, message: str, *, field: str | None = None) -> BadInput:
        message = f"{shown(column.cell(row))} {message}"
        return self.document.problem(message, line=self.lines[row], column=column.name, field=field)

    def drop(self, kept: Mask, bad: Mask, column: Column, fault: str, *, damaged: bool = True) -> None:
        """Takes the `bad` rows out of `kept`. A row is counted once, under its first fault."""
        if len(rows := np.flatnonzero(kept & bad)):
            self.document.skip(
                f"column {shown(column.name)} {fault}",
                line=self.lines[rows[0]],
                count=len(rows),
                detail=f"it holds {shown(column.cell(int(rows[0])))}",
                damaged=damaged,
            )
            kept[rows] = False


def check_names(document: Document, names: list[str], needed: Sequence[str], *, line: int) -> None:
    roles = roles_among(names)
    if missing := [ROLE_HINTS[role] for role in needed if role not in roles]:
        listed = ", ".join(map(shown, names[:_LISTED_NAMES])) + (" and more" if len(names) > _LISTED_NAMES else "")
        raise document.problem(
            f"no column is named for {', or for '.join(missing)}. Found {listed or 'no names'}. "
            "Rename the columns, or add a header that names them.",
            line=line,
        )


def guarded(text: str) -> str:
    """A spreadsheet takes a cell that starts with an apostrophe for text."""
    return "'" + text if _RISKY_START.match(text) else text


def read_labels(table: Table, column: Column | None) -> tuple[Numbers, list[str]]:
    """Each row's index into the distinct texts, of which the first is always the empty one."""
    if column is None:
        return np.zeros(len(table), np.intp), [""]
    cells: dict[str, int] = {}
    numbers = np.concatenate([_numbered(text.split("\n"), cells) for text in column.slices])
    texts = {"": 0}
    merged = np.array([texts.setdefault(_text(cell, table), len(texts)) for cell in cells], np.intp)
    return merged[numbers], list(texts)


def read_cohorts(table: Table) -> tuple[Numbers, list[str]]:
    numbers, names = read_labels(table, table.columns.get("cohort"))
    for number, name in enumerate(names[: MAX_COHORTS + 2]):
        if number > MAX_COHORTS or len(name) > MAX_COHORT_CHARS:
            check_cohort(table.document, name, count=number, line=table.lines[int((numbers == number).argmax())])
    return numbers, names


def check_cohort(document: Document, name: str, *, count: int, line: int) -> None:
    if count > MAX_COHORTS:
        message = f"there are more than {MAX_COHORTS:,} cohorts. Merge some, or remove the column."
        raise document.problem(message, line=line, column="cohort")
    if len(name) > MAX_COHORT_CHARS:
        message = f"the name is longer than {MAX_COHORT_CHARS} characters. Shorten it."
        raise document.problem(message, line=line, column="cohort")


def well_formed(text: str) -> str:
    """JSON can spell half a surrogate pair, which nothing can store or send."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _numbered(cells: list[str], numbers: dict[str, int]) -> Numbers:
    for cell in dict.fromkeys(cells):
        numbers.setdefault(cell, len(numbers))
    return np.fromiter(map(numbers.__getitem__, cells), np.intp, len(cells))


def _text(cell: str, table: Table) -> str:
    text = well_formed(cell.replace("\0", "\n"))
    if not table.separator:
        return text
    return text[1:] if text.startswith("'") and _RISKY_START.match(text, 1) else text.strip()
