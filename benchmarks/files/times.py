"""Times and durations in seconds, whatever unit the file uses."""

import re

import numpy as np

from benchmarks.files.dates import read_moments_s
from benchmarks.files.document import shown
from benchmarks.files.limits import MAX_SPAN_S
from benchmarks.files.names import UNIT_WORDS, roles_among
from benchmarks.files.numbers import read_numbers
from benchmarks.files.options import TIME_UNITS, ReadOptions
from benchmarks.files.table import Column, Table
from benchmarks.records import Floats, Mask
from benchmarks.units import DAY_S

_PER_SECOND = {"h": 1 / 3600, "min": 1 / 60, "s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_UNIX_TIMES_S = (1e9, 4e9)  # 2001 to 2096.
_SPREADSHEET_DAYS = (40_000, 60_000)  # 2009 to 2064.
_UNLIKELY_GAP_S = 100
_SAMPLED_CELLS = 200
_CLOCK = re.compile(r"\d:\d\d|\dT\d")
_DATE = re.compile(r"\d[-/]\w{1,9}[-/]\d|\d\.\d\d?\.\d")
_TYPED_UNIT = re.compile(rf"\d[^\S\n]*({'|'.join(UNIT_WORDS)})[^\S\n]*$", re.MULTILINE)
_SAY_WHICH = "Give the unit with --time-unit s, ms, us or ns."


def holds_dates(column: Column) -> bool:
    cells = [cell for cell in column.slices[0].split("\n")[:_SAMPLED_CELLS] if any(map(str.isdigit, cell))]
    return 2 * sum(bool(_CLOCK.search(cell) or _DATE.search(cell)) for cell in cells) > len(cells)


def read_arrivals_s(table: Table, mark: str, options: ReadOptions, *, usual_unit: str = "") -> Floats:
    """NaN where unreadable. `usual_unit` is that of the file's format, where it has a known one."""
    column = table.columns["time"]
    if holds_dates(column):
        return _read_dated_s(table, column, options)
    # A unit that was given for the latencies must not rescale the arrivals, and every rate with them.
    is_for_latencies = options.time_unit and "e2e" in roles_among(table.names) and _shows_its_unit(column, mark)
    if unit := (None if is_for_latencies else options.time_unit) or _stated_unit(column):
        return _read_in(column, mark, unit)
    values = read_numbers(column, mark, {})
    if np.isnan(values).all():
        return values
    return values / _PER_SECOND[_unstated_unit(table, column, values, usual_unit)]


def _shows_its_unit(column: Column, mark: str) -> bool:
    """By its name, in its cells, or by the size of a Unix time."""
    return bool(_stated_unit(column) or _unix_unit(read_numbers(column, mark, {})))


def read_durations_s(table: Table, column: Column, mark: str, options: ReadOptions) -> Floats:
    if not (unit := _stated_unit(column) or options.time_unit):
        message = "has no unit. End the column's name with _s or _ms, or give --time-unit."
        raise table.problem(column, 0, message, field="time_unit")
    return _read_in(column, mark, unit)


def since_first_s(table: Table, times_s: Floats, kept: Mask) -> Floats:
    """The kept rows' times, from the earliest of them."""
    rows, kept_s = np.flatnonzero(kept), times_s[kept]
    first_s, last_s = float(kept_s.min()), float(kept_s.max())
    if last_s - first_s > MAX_SPAN_S:
        raise table.problem(
            table.columns["time"],
            int(rows[kept_s.argmax()]),
            f"is more than {MAX_SPAN_S // DAY_S} days after line {table.lines[rows[kept_s.argmin()]]}. "
            f"Correct the one that is wrong. If neither is, the unit is. {_SAY_WHICH}",
        )
    # A float holds a Unix time to a quarter of a microsecond; rounding takes that noise out of the gaps.
    return np.round(kept_s - first_s, 6 if abs(last_s) > 1e6 else 9)


def _read_dated_s(table: Table, column: Column, options: ReadOptions) -> Floats:
    days = table.columns.get("date")
    if days and holds_dates(days) and not _DATE.search(column.slices[0]) and not _CLOCK.search(days.slices[0]):
        halves = zip(days.slices, column.slices, strict=True)
        slices = ["\n".join(map(" ".join, zip(a.split("\n"), b.split("\n"), strict=True))) for a, b in halves]
        column = Column(column.name, column.meaning, slices)
    moments_s = read_moments_s(table, column, options)
    if np.isnan(moments_s).all():
        message = "is not a date with a time of day. Write times like 2024-01-31 18:17:03.250, or as seconds."
        raise table.problem(column, 0, message)
    if not np.nanmax(moments_s % 60) and (np.diff(moments_s) == 0).any():
        table.document.notes.append("The times have no seconds, so each minute's requests arrive at once.")
    return moments_s


def _stated_unit(column: Column) -> str:
    if column.meaning.unit:
        return column.meaning.unit
    typed = _TYPED_UNIT.search(column.slices[0].replace("µ", "μ"))
    return UNIT_WORDS[typed[1]] if typed else ""


def _read_in(column: Column, mark: str, unit: str) -> Floats:
    factors = {word: _PER_SECOND[unit] / _PER_SECOND[typed] for word, typed in UNIT_WORDS.items()}
    return read_numbers(column, mark, factors) / _PER_SECOND[unit]


def _unix_unit(values: Floats) -> str:
    typical = 0.0 if np.isnan(values).all() else float(np.nanmedian(values))
    return next(
        (unit for unit in TIME_UNITS if _UNIX_TIMES_S[0] <= typical / _PER_SECOND[unit] <= _UNIX_TIMES_S[1]), ""
    )


def _unstated_unit(table: Table, column: Column, values: Floats, usual_unit: str) -> str:
    readable = values[~np.isnan(values)]
    typical, notes = float(np.median(readable)), table.document.notes
    if unit := _unix_unit(readable):
        notes.append(f"Column {shown(column.name)} was read as Unix time in {_UNIT_NAMES[unit]}.")
        return unit
    whole = bool((readable == np.floor(readable)).all())
    if usual_unit == "s" or (usual_unit and whole):
        notes.append(f"Column {shown(column.name)} was read as {_UNIT_NAMES[usual_unit]}, as usual in this format.")
        return usual_unit
    gaps = np.diff(np.unique(readable))
    gap, last = float(np.median(gaps)) if len(gaps) else 0.0, int(np.nanargmax(values))
    if _SPREADSHEET_DAYS[0] < typical < _SPREADSHEET_DAYS[1] and not whole and np.ptp(readable) < MAX_SPAN_S / DAY_S:
        message = "may be a spreadsheet's day number. Format the column as date and time, or give --time-unit s."
        raise table.problem(column, last, message, field="time_unit")
    if usual_unit or gap >= _UNLIKELY_GAP_S:
        raise table.problem(column, last, f"could be seconds or milliseconds. {_SAY_WHICH}", field="time_unit")
    notes.append(f"Column {shown(column.name)} names no unit, and was read as seconds. --time-unit changes that.")
    return "s"
