"""Columns of text: kept from running as formulas in a spreadsheet, and numbered when they are read."""

import re

import numpy as np
from numpy.typing import NDArray

from benchmarks.files.document import Document
from benchmarks.files.limits import MAX_COHORT_CHARS, MAX_COHORTS
from benchmarks.files.table import Column, Table

_RISKY_START = re.compile(r"[-=+@'\s＝＋－＠]")
_SUCCESS_WORDS = {"", "ok", "success", "succeeded", "successful", "completed", "done", "true", "200", "200.0"}

Numbers = NDArray[np.intp]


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


def read_statuses(table: Table) -> tuple[Numbers, list[str]]:
    """0 is a success. A row that has an error but no status failed too."""
    numbers, texts = read_labels(table, table.columns.get("status"))
    failed = np.array([text.lower() not in _SUCCESS_WORDS for text in texts])[numbers]
    unexplained = (numbers == 0) & (read_labels(table, table.columns.get("error"))[0] != 0)
    return np.where(unexplained, len(texts), numbers * failed), [*texts, "error"]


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
