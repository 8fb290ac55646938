"""Dates with a time of day, in the spellings of logs and spreadsheets. The machine's time zone plays no part."""

import math
import re
from array import array
from datetime import UTC, date, datetime

import numpy as np

from benchmarks.files.document import shown
from benchmarks.files.options import ReadOptions
from benchmarks.files.table import Column, Table
from benchmarks.records import Floats
from benchmarks.units import DAY_S

_EPOCH = datetime(1970, 1, 1)
_SHORTEST_ISO = len("20240131T1200")  # Anything shorter is a date alone.
_LONGEST_CELL = 80
_OFFSET = "an offset"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MOMENT = re.compile(
    r"(?:(?P<day>.*?)(?:\s|(?<=\d)[t_]|(?<=/\d{4}):))??"
    r"(?P<hour>\d{1,2}):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?\s*(?:(?P<half>[ap])\.?m\.?)?"
    r"\s*(?P<zone>[a-z]{1,5})?\s*(?P<offset>[-+]\d{1,2}(?::?\d\d)?)?(?:\s+utc)?(?P<year>\s+\d{4})?"
)
_SAY_WHICH = "Say which comes first, with --date-order dmy or --date-order mdy."


def read_moments_s(table: Table, column: Column, options: ReadOptions) -> Floats:
    """Seconds from a fixed moment; NaN where a cell holds no date and time."""
    try:
        return np.concatenate([_iso_moments_s(text, column) for text in column.slices])
    except (ValueError, TypeError):
        return _any_moments_s(table, column, options)


def _iso_moments_s(text: str, column: Column) -> Floats:
    """Five times as fast as the general way. It raises unless all cells have an offset, or none has."""
    cells = text.split("\n")
    if min(map(len, cells)) < _SHORTEST_ISO:
        raise ValueError
    first = datetime.fromisoformat(column.slices[0].partition("\n")[0])
    epoch = _EPOCH.replace(tzinfo=UTC) if first.tzinfo else _EPOCH
    return np.array([(moment - epoch).total_seconds() for moment in map(datetime.fromisoformat, cells)])


def _any_moments_s(table: Table, column: Column, options: ReadOptions) -> Floats:
    clocks_s, day_rows = array("d"), array("i")
    days: dict[str, int] = {}  # Each with the first row that has it, as are the zones.
    zones: dict[str, int] = {}
    for row, cell in enumerate(column):
        match = _MOMENT.fullmatch(cell.strip().lower()) if len(cell) <= _LONGEST_CELL else None
        if not match or not (match["day"] or match["second"]):  # 17:03 alone may be hours or minutes.
            clocks_s.append(math.nan)
            day_rows.append(row)
            continue
        day, hour, minute, second, half, zone, offset, year = match.groups("")
        clocks_s.append(_clock_s(int(hour), minute, second, half) - (_offset_s(offset) if offset else 0))
        day_rows.append(days.setdefault(day + year, row))
        zones.setdefault(_OFFSET if offset or zone in ("z", "utc", "gmt") else zone, row)
    if len(zones) > 1:
        first, second_row = list(zones.values())[:2]
        raise table.problem(
            column,
            second_row,
            f"gives its time zone in another way than {shown(column.cell(first))} on line {table.lines[first]}. "
            "Give every time an offset such as +01:00, or none.",
        )
    midnights_s = np.full(len(table), np.nan)
    midnights_s[list(days.values())] = _day_numbers(table, column, days, options) * DAY_S
    moments_s = midnights_s[np.asarray(day_rows)] + np.asarray(clocks_s)
    if list(days) == [""] and (jumps := np.abs(np.diff(moments_s)) > DAY_S / 2).any():
        raise table.problem(column, int(jumps.argmax()) + 1, "may be on another day than the row before. Add dates.")
    return moments_s


def _clock_s(hour: int, minute: str, second: str, half: str) -> float:
    if hour > (12 if half else 23):
        return math.nan
    if half:
        hour = hour % 12 + 12 * (half == "p")
    return hour * 3600 + int(minute) * 60 + float(second.replace(",", ".") or 0)


def _offset_s(offset: str) -> int:
    digits = offset[1:].replace(":", "")
    hours, minutes = (int(digits), 0) if len(digits) <= 2 else divmod(int(digits), 100)
    return (hours * 3600 + minutes * 60) * (-1 if offset[0] == "-" else 1)


def _day_numbers(table: Table, column: Column, days: dict[str, int], options: ReadOptions) -> Floats:
    if list(days) == [""]:
        return np.zeros(1)
    dmy, mdy = (np.array([_day_number(day, order) for day in days]) for order in ("dmy", "mdy"))
    if options.date_order:
        return dmy if options.date_order == "dmy" else mdy
    rows = np.array(list(days.values()), int)
    only_dmy, only_mdy = rows[np.isnan(mdy) & ~np.isnan(dmy)], rows[np.isnan(dmy) & ~np.isnan(mdy)]
    if len(only_dmy) and len(only_mdy):
        message = f"has the month first, but line {table.lines[only_dmy[0]]} has the day first. {_SAY_WHICH}"
        raise table.problem(column, int(only_mdy[0]), message, field="date_order")
    if len(only_mdy):
        return mdy
    shifts = (dmy - mdy)[~np.isnan(dmy)]
    if not len(only_dmy) and len(set(shifts.tolist())) > 1:  # Within one day, the order changes no gap.
        row = int(rows[~np.isnan(dmy)][(shifts != 0).argmax()])
        raise table.problem(column, row, f"could have the day or the month first. {_SAY_WHICH}", field="date_order")
    return dmy


def _day_number(text: str, order: str) -> float:
    numbers = re.findall(r"\d+", text)
    months = [_MONTHS.index(word[:3]) + 1 for word in re.findall(r"[a-z]+", text) if word[:3] in _MONTHS]
    if len(months) == 1 and len(numbers) == 2:
        day, year = numbers[::-1] if len(numbers[0]) == 4 else numbers
        month = str(months[0])
    elif months or len(numbers) != 3:
        return math.nan
    elif len(numbers[0]) == 4:
        year, month, day = numbers
    elif order == "dmy":
        day, month, year = numbers
    else:
        month, day, year = numbers
    try:
        return (date(int(year) + 2000 * (len(year) == 2), int(month), int(day)) - _EPOCH.date()).days
    except (ValueError, OverflowError):
        return math.nan
