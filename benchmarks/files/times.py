"""Times and durations in seconds, whatever unit or spelling the file uses. The machine's time zone plays no part."""

import math
import re
from array import array
from datetime import UTC, date, datetime

import numpy as np

from benchmarks.files.document import shown
from benchmarks.files.names import UNIT_WORDS, roles_among
from benchmarks.files.numbers import read_numbers
from benchmarks.files.options import MAX_SPAN_S, TIME_UNITS, ReadOptions
from benchmarks.files.table import Column, Table
from benchmarks.records import Floats, Mask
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
_SAY_WHICH_ORDER = "Say which comes first, with --date-order dmy or --date-order mdy."
_PER_SECOND = {"h": 1 / 3600, "min": 1 / 60, "s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_UNIX_TIMES_S = (1e9, 4e9)  # 2001 to 2096.
_SPREADSHEET_DAYS = (40_000, 60_000)  # 2009 to 2064.
_UNLIKELY_GAP_S = 100
_SAMPLED_CELLS = 200
_CLOCK = re.compile(r"\d:\d\d|\dT\d")
_DATE = re.compile(r"\d[-/]\w{1,9}[-/]\d|\d\.\d\d?\.\d")
_TYPED_UNIT = re.compile(rf"\d[^\S\n]*({'|'.join(UNIT_WORDS)})[^\S\n]*$", re.MULTILINE)
_SAY_WHICH_UNIT = "Give the unit with --time-unit s, ms, us or ns."


def holds_dates(column: Column) -> bool:
    cells = [cell for cell in column.slices[0].split("\n")[:_SAMPLED_CELLS] if any(map(str.isdigit, cell))]
    return 2 * sum(bool(_CLOCK.search(cell) or _DATE.search(cell)) for cell in cells) > len(cells)


def read_arrivals_s(table: Table, mark: str, options: ReadOptions, *, usual_unit: str = "") -> Floats:
    """NaN where unreadable. `usual_unit` is that of the file's format, where it has a known one."""
    column = table.columns["time"]
    is_dated = holds_dates(column)
    # A unit that was given for the latencies must not rescale the arrivals, and every rate with them.
    is_for_latencies = options.time_unit and "e2e" in roles_among(table.names) and _shows_its_unit(column, mark)
    if options.time_unit and (is_dated or is_for_latencies) and "ttft" not in table.columns:
        table.document.notes.append(f"Column {shown(column.name)} shows its own unit, so the one given was not used.")
    if is_dated:
        return _read_dated_s(table, column, options)
    if unit := (None if is_for_latencies else options.time_unit) or _stated_unit(column):
        return _read_in(column, mark, unit)
    values = read_numbers(column, mark, {})
    if np.isnan(values).all():
        return values
    return values / _PER_SECOND[_unstated_unit(table, column, values, usual_unit)]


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
            f"Correct the one that is wrong. If neither is, the unit is. {_SAY_WHICH_UNIT}",
        )
    # A float holds a Unix time to a quarter of a microsecond; rounding takes that noise out of the gaps.
    return np.round(kept_s - first_s, 6 if abs(last_s) > 1e6 else 9)


def _shows_its_unit(column: Column, mark: str) -> bool:
    """By its name, in its cells, or by the size of a Unix time."""
    return bool(_stated_unit(column) or _unix_unit(read_numbers(column, mark, {})))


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
    if usual_unit == "s" or (usual_unit and (whole or "session" in table.columns)):
        notes.append(f"Column {shown(column.name)} was read as {_UNIT_NAMES[usual_unit]}, as usual in this format.")
        return usual_unit
    gaps = np.diff(np.unique(readable))
    gap, last = float(np.median(gaps)) if len(gaps) else 0.0, int(np.nanargmax(values))
    if _SPREADSHEET_DAYS[0] < typical < _SPREADSHEET_DAYS[1] and not whole and np.ptp(readable) < MAX_SPAN_S / DAY_S:
        message = "may be a spreadsheet's day number. Format the column as date and time, or give --time-unit s."
        raise table.problem(column, last, message, field="time_unit")
    if usual_unit or gap >= _UNLIKELY_GAP_S:
        raise table.problem(column, last, f"could be seconds or milliseconds. {_SAY_WHICH_UNIT}", field="time_unit")
    notes.append(f"Column {shown(column.name)} names no unit, and was read as seconds. --time-unit changes that.")
    return "s"


def _read_dated_s(table: Table, column: Column, options: ReadOptions) -> Floats:
    """Seconds from a fixed moment; NaN where a cell holds no date and time."""
    days = table.columns.get("date")
    if days and holds_dates(days) and not _DATE.search(column.slices[0]) and not _CLOCK.search(days.slices[0]):
        halves = zip(days.slices, column.slices, strict=True)
        slices = ["\n".join(map(" ".join, zip(a.split("\n"), b.split("\n"), strict=True))) for a, b in halves]
        column = Column(column.name, column.meaning, slices)
    try:
        moments_s = np.concatenate([_iso_moments_s(text, column) for text in column.slices])
    except (ValueError, TypeError):
        moments_s = _any_moments_s(table, column, options)
    if np.isnan(moments_s).all():
        message = "is not a date with a time of day. Write times like 2024-01-31 18:17:03.250, or as seconds."
        raise table.problem(column, 0, message)
    if not np.nanmax(moments_s % 60) and (np.diff(moments_s) == 0).any():
        table.document.notes.append("The times have no seconds, so each minute's requests arrive at once.")
    return moments_s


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
        message = f"has the month first, but line {table.lines[only_dmy[0]]} has the day first. {_SAY_WHICH_ORDER}"
        raise table.problem(column, int(only_mdy[0]), message, field="date_order")
    if len(only_mdy):
        return mdy
    shifts = (dmy - mdy)[~np.isnan(dmy)]
    if not len(only_dmy) and len(set(shifts.tolist())) > 1:  # Within one day, the order changes no gap.
        row = int(rows[~np.isnan(dmy)][(shifts != 0).argmax()])
        raise table.problem(
            column, row, f"could have the day or the month first. {_SAY_WHICH_ORDER}", field="date_order"
        )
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
