"""Which rows of a table are the turns of one session, in which order, and how long after each other."""

from dataclasses import replace

import numpy as np

from benchmarks.files.document import shown
from benchmarks.files.numbers import read_numbers
from benchmarks.files.options import MAX_SPAN_S, MAX_TURNS, ReadOptions
from benchmarks.files.outcomes import NOTHING
from benchmarks.files.table import Numbers, Table, read_labels
from benchmarks.files.times import read_arrivals_s, read_durations_s
from benchmarks.records import Floats

_USUAL_UNITS = {"delay": "ms", "elapsedtime": "s"}  # AIPerf's and BurstGPT's.


def read_session_numbers(table: Table) -> Numbers | None:
    """A row without an id is a session by itself. None if no row has one."""
    numbers, ids = read_labels(table, table.columns.get("session"))
    is_alone = np.array([each.lower() in NOTHING for each in ids])[numbers]
    return None if is_alone.all() else np.where(is_alone, len(ids) + np.arange(len(table)), numbers)


def in_turn_order(table: Table, sessions: Numbers, times_s: Floats) -> Numbers:
    """The rows, session by session: by the turn's number, then by time if all have one, then as in the file."""
    numbers = read_numbers(table.columns["turn"], ".", {}) if "turn" in table.columns else np.zeros(len(table))
    keys = (np.where(np.bincount(sessions, np.isnan(key))[sessions], 0, key) for key in (times_s, numbers))
    return np.lexsort((*keys, sessions))


def turn_numbers(table: Table, sessions: Numbers) -> Numbers:
    """From 1, for rows that are in turn order."""
    places = np.arange(len(sessions))
    turns: Numbers = places - np.maximum.accumulate(np.where(np.diff(sessions, prepend=-1), places, 0)) + 1
    if turns.max() > MAX_TURNS:
        message = f"a session has over {MAX_TURNS:,} turns. Remove the column, if it does not name conversations."
        raise table.document.problem(message, column=table.columns["session"].name)
    return turns


def read_think_s(
    table: Table, rows: Numbers, turns: Numbers, times_s: Floats, mark: str, options: ReadOptions, usual_unit: str
) -> Floats:
    """As stated, or else from the end of the reply before, or else from its start. NaN where the file does not say."""
    stated_s, ends_s = _spans_s(table, "think", mark, options)[rows], _spans_s(table, "ended", mark, options)
    if end := table.columns.get("end_time"):
        ends_s = read_arrivals_s(replace(table, columns={"time": end}), mark, options, usual_unit=usual_unit)
    for role in ("reply_time", "e2e"):
        ends_s = np.where(np.isnan(ends_s), times_s + _spans_s(table, role, mark, options), ends_s)
    since_end_s, since_start_s = (times_s[rows] - np.roll(each[rows], 1) for each in (ends_s, times_s))
    think_s = np.where(np.isnan(stated_s), since_end_s, stated_s)
    if count := ((turns > 1) & np.isnan(think_s) & ~np.isnan(since_start_s)).sum():
        table.document.notes.append(
            f"For {count:,} of the turns, the file does not say when the reply before ended. Their think time is the "
            "whole time since the turn before, so they replay later than they were recorded."
        )
    return np.where(turns > 1, np.where(np.isnan(think_s), since_start_s, think_s).clip(0, MAX_SPAN_S).round(6), np.nan)


def _spans_s(table: Table, role: str, mark: str, options: ReadOptions) -> Floats:
    column = table.columns.get(role)
    if not column or not (column.meaning.unit or column.meaning.key in _USUAL_UNITS or role == "think"):
        return np.full(len(table), np.nan)
    if not column.meaning.unit and (unit := _USUAL_UNITS.get(column.meaning.key)):
        table.document.notes.append(f"Column {shown(column.name)} was read in {unit}, unless a cell names a unit.")
        options = ReadOptions(time_unit=unit)
    spans_s = read_durations_s(table, column, mark, options)
    if role == "think" and (bad := np.isnan(spans_s) & [c.strip().lower() not in NOTHING for c in column]).any():
        raise table.problem(column, int(bad.argmax()), "is not a think time. Write a number, or leave it empty.")
    return spans_s
