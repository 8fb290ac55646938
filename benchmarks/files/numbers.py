"""Numbers, with either decimal mark and any grouping of thousands."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from benchmarks.files.document import shown
from benchmarks.files.options import ReadOptions
from benchmarks.files.table import Column, Table
from benchmarks.records import Floats, Mask
from benchmarks.workloads.lengths import MAX_TOKENS

_OTHER_MARK = {".": ",", ",": "."}
_TOKEN_WORDS = dict.fromkeys(("token", "tokens", "tok", "toks"), 1.0)
_SAY_WHICH = 'Say which mark starts the decimals, with --decimal "." or --decimal ",".'


def _cell_pattern(number: str) -> re.Pattern[str]:
    return re.compile(rf"^[^\S\n]*+[-+]?(?:{number})[^\S\n]*+[^\W\d]*+[^\S\n]*+$", re.MULTILINE)


def _thousands(mark: str) -> str:
    return rf"[1-9]\d{{0,2}}(?:[{_OTHER_MARK[mark]} \xa0\u202f'’]\d{{3}})+"


_NUMBER = {
    mark: re.compile(rf"([-+]?)({_thousands(mark)}|\d*)(?:[{mark}](\d*))?(e[-+]?\d+)?\s*([^\W\d]*)") for mark in ".,"
}
# By the mark in them: cells such as 0.25 and 1.234.567, which can be read in one way only, and such as 1.234.
_DECIMALS = {
    mark: _cell_pattern(
        rf"(?![1-9]\d{{0,2}}[{mark}]\d{{3}}(?![\deE]))(?:{_thousands(mark)}|\d*)[{mark}]\d+(?:[eE][-+]?\d+)?"
    )
    for mark in ".,"
}
_MILLIONS = {mark: re.compile(rf"[{mark}]\d{{3}}[{mark}]\d{{3}}\b") for mark in ".,"}
_EITHER = {mark: _cell_pattern(rf"[1-9]\d{{0,2}}[{mark}]\d{{3}}") for mark in ".,"}
_NOT_WHOLE = {mark: _cell_pattern(rf"[1-9]\d{{0,2}}[{mark}](?!000)\d{{3}}") for mark in ".,"}

Cell = tuple[Column, int]


def decimal_mark(table: Table, *, measures: Sequence[Column], counts: Sequence[Column], options: ReadOptions) -> str:
    """One mark holds for a whole file, so any cell that can be read in one way only settles the others."""
    if not table.separator:
        return "."
    if options.decimal:
        return options.decimal
    columns = [*measures, *counts]
    point, comma = (_first(columns, _DECIMALS, mark) or _first(columns, _MILLIONS, _OTHER_MARK[mark]) for mark in ".,")
    if point and comma:
        other = f"line {table.lines[point[1]]} has {shown(point[0].cell(point[1]))}"
        raise table.problem(*comma, f"suggests a decimal comma, but {other}. {_SAY_WHICH}", field="decimal")
    if point or comma:
        return "." if point else ","
    if _first(counts, _NOT_WHOLE, ","):  # Tokens come whole, so this comma groups thousands.
        return "."
    grouped = _first(counts, _NOT_WHOLE, ".")
    if grouped and table.separator != ",":
        return ","
    doubtful = grouped or _first(columns, _EITHER, ",") or (table.separator != "," and _first(columns, _EITHER, "."))
    if doubtful:
        raise table.problem(*doubtful, f"could have decimals or thousands. {_SAY_WHICH}", field="decimal")
    return "."


def read_numbers(column: Column, mark: str, units: Mapping[str, float]) -> Floats:
    """NaN where a cell holds no finite number. `units` are the words that may follow a number, with their factors."""
    values = np.concatenate([_read_slice(text, mark, units) for text in column.slices])
    values[np.isinf(values)] = np.nan
    return values


def read_counts(table: Table, column: Column, mark: str) -> Floats:
    """NaN where a cell holds no token count."""
    values = read_numbers(column, mark, _TOKEN_WORDS)
    values[(values < 0) | (values != np.floor(values))] = np.nan
    if (too_many := values > MAX_TOKENS).any():
        message = f"is over the limit of {MAX_TOKENS:,} tokens. Correct or remove the row."
        raise table.problem(column, int(too_many.argmax()), message)
    return values


def drop_uncounted(table: Table, kept: Mask, role: str, counts: Floats) -> None:
    table.drop(kept, np.isnan(counts), table.columns[role], "is not a whole number of tokens")


def _first(columns: Sequence[Column], patterns: dict[str, re.Pattern[str]], mark: str) -> Cell | None:
    for column in columns:
        if (row := column.find(patterns[mark], holding=mark)) is not None:
            return column, row
    return None


def _read_slice(text: str, mark: str, units: Mapping[str, float]) -> Floats:
    other = _OTHER_MARK[mark]
    if other in text and len(_EITHER[other].findall(text)) == text.count(other):  # All of them group thousands.
        text = text.replace(other, "")
    if other not in text and "_" not in text:
        try:
            return np.array([float(cell or "nan") for cell in text.replace(",", ".").split("\n")])
        except ValueError:
            pass
    cells = unicodedata.normalize("NFKC", text).lower().replace("−", "-").split("\n")
    return np.array([_read_cell(cell.strip(), mark, units) for cell in cells])


def _read_cell(cell: str, mark: str, units: Mapping[str, float]) -> float:
    if cell.isdecimal():
        return float(cell)
    if not (match := _NUMBER[mark].fullmatch(cell)):
        return math.nan
    sign, whole, decimals, exponent, unit = match.groups("")
    if not (whole or decimals) or (unit and unit not in units):
        return math.nan
    digits = whole if whole.isdecimal() else "".join(filter(str.isdecimal, whole))
    return float(f"{sign}{digits}.{decimals}{exponent}") * units.get(unit, 1.0)
