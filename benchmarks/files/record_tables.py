"""A table of records as runs: rows with equal knobs are one run."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.engines.knobs import Knobs, Value
from benchmarks.errors import BadInput
from benchmarks.files.arrival_pattern import with_arrivals_of
from benchmarks.files.document import shown
from benchmarks.files.imported_run import ImportedRun
from benchmarks.files.labels import Numbers, read_cohorts, read_labels, read_statuses
from benchmarks.files.limits import MAX_RUNS, MAX_SPAN_S
from benchmarks.files.names import KNOBS, meaning_of
from benchmarks.files.numbers import decimal_mark, drop_uncounted, read_counts, read_numbers
from benchmarks.files.options import ReadOptions
from benchmarks.files.table import Column, Table
from benchmarks.files.times import holds_dates, read_arrivals_s, read_durations_s, since_first_s
from benchmarks.files.window_columns import RunWindow, read_window_columns, window_of_rows
from benchmarks.record_layout import ONE_OF_MANY
from benchmarks.records import Floats, Mask, Records
from benchmarks.server_errors import MAX_MESSAGE_CHARS
from benchmarks.workloads.spec import Load

_COUNT_ROLES = ("prompt_tokens", "output_tokens", "asked_prompt_tokens", "asked_output_tokens")
_MAX_MESSAGES = 10_000
_LISTED_NAMES = 10
_NO_ONE_WINDOW = (
    "The rows do not fit one warm-up and duration, so all of them count, and rates span the first request to the last."
)
_INFERRED_ARRIVALS = "The file does not name the pattern of its arrivals, so that is inferred from their gaps."

Columns = dict[str, NDArray[Any]]


def read_record_runs(table: Table, options: ReadOptions) -> list[ImportedRun]:
    if not len(table):
        table.document.check_enough_kept(0)
    measures = [table.columns[role] for role in ("time", "ttft", "e2e") if not holds_dates(table.columns[role])]
    counts = [table.columns[role] for role in _COUNT_ROLES if role in table.columns]
    mark = decimal_mark(table, measures=measures, counts=counts, options=options)
    columns, labels = _label_columns(table)
    kept, failed = np.ones(len(table), bool), columns["status"] != 0
    columns |= _time_columns(table, kept, failed, mark, options) | _count_columns(table, kept, failed, mark)
    table.document.check_enough_kept(int(kept.sum()))
    since_first_s(table, columns["due_s"], kept)  # Refuses a time that is far from the others.
    columns["estimated"] = _holds(table, "estimated", ("true", "1", "yes"))
    simulated = _holds(table, "source", ("simulated",))
    windows = read_window_columns(table, mark)
    _note_unknown_columns(table)

    runs = []
    for knobs, rows in _group_by_knobs(table, kept, mark):
        rows = rows[np.argsort(columns["due_s"][rows], kind="stable")]
        records = Records.from_columns(labels=labels, **{name: values[rows] for name, values in columns.items()})
        if not 0 <= (first_s := float(records["due_s"][0])) <= MAX_SPAN_S:  # A clock's times, not a run's.
            for name in ("due_s", "sent_s", "ended_s"):
                records.rows[name] -= first_s
        fitting = window_of_rows(windows, rows, records["due_s"])
        window = fitting or RunWindow()
        runs.append(
            ImportedRun(
                records=records,
                load=window.applied_to(_load(knobs, records["due_s"]), records["due_s"]),
                knobs=knobs,
                model="",
                origin="records file",
                simulated=bool(simulated[rows].any()),
                notes=[_NO_ONE_WINDOW] * (not fitting) + [_INFERRED_ARRIVALS] * ("rate" in knobs),
                stopped_at_s=window.stopped_at_s,
            )
        )
    return runs


def _label_columns(table: Table) -> tuple[Columns, tuple[str, ...]]:
    read = {
        "status": read_statuses(table),
        "error": read_labels(table, table.columns.get("error")),
        "cohort": read_cohorts(table),
    }
    columns: Columns = {}
    numbers = {"": 0}
    for name, (indexes, texts) in read.items():
        texts[_MAX_MESSAGES:] = [ONE_OF_MANY] * len(texts[_MAX_MESSAGES:])
        renumbered = np.array([numbers.setdefault(text[:MAX_MESSAGE_CHARS], len(numbers)) for text in texts])
        columns[name] = renumbered[indexes]
    return columns, tuple(numbers)


def _time_columns(table: Table, kept: Mask, failed: Mask, mark: str, options: ReadOptions) -> Columns:
    due_s = read_arrivals_s(table, mark, options)
    table.drop(kept, np.isnan(due_s), table.columns["time"], "is not a time")
    ttft_s, e2e_s = (read_durations_s(table, table.columns[role], mark, options) for role in ("ttft", "e2e"))
    for role, values_s in (("ttft", ttft_s), ("e2e", e2e_s)):
        values_s[(values_s < 0) | (values_s > MAX_SPAN_S)] = np.nan
        table.drop(kept, np.isnan(values_s) & ~failed, table.columns[role], "is not a duration")
    table.drop(kept, (ttft_s > e2e_s) & ~failed, table.columns["ttft"], "is longer than the whole request")
    columns = {"due_s": due_s, "ttft_s": ttft_s, "e2e_s": np.where(failed, np.nan, e2e_s)}
    columns["ended_s"] = due_s + np.nan_to_num(np.fmax(e2e_s, ttft_s))
    if (sent := table.columns.get("sent")) and not holds_dates(sent):
        columns["sent_s"] = read_durations_s(table, sent, mark, options)
    if (ended := table.columns.get("ended")) and not holds_dates(ended):
        ended_s = read_durations_s(table, ended, mark, options)
        columns["ended_s"] = np.where((ended_s >= due_s) & (ended_s - due_s < MAX_SPAN_S), ended_s, columns["ended_s"])
    return columns


def _count_columns(table: Table, kept: Mask, failed: Mask, mark: str) -> Columns:
    counts = {role: read_counts(table, table.columns[role], mark) for role in _COUNT_ROLES if role in table.columns}
    # We leave the count empty for a user's own prompt that the server never counted.
    empty = np.fromiter((not cell.strip() for cell in table.columns["prompt_tokens"]), bool, len(table))
    for role, excused in (("prompt_tokens", failed | empty), ("output_tokens", failed)):
        drop_uncounted(table, kept, role, np.where(excused, 0.0, counts[role]))
    return {role: np.nan_to_num(values) for role, values in counts.items()}


def _holds(table: Table, role: str, words: tuple[str, ...]) -> Mask:
    numbers, texts = read_labels(table, table.columns.get(role))
    return np.array([text.lower() in words for text in texts])[numbers]


def _note_unknown_columns(table: Table) -> None:
    if unknown := [shown(name) for name in table.names if name and not meaning_of(name)]:
        table.document.notes.append(f"Columns that are not knobs were ignored: {', '.join(unknown[:_LISTED_NAMES])}.")


def _group_by_knobs(table: Table, kept: Mask, mark: str) -> list[tuple[Knobs, Numbers]]:
    """In the order in which the runs first appear."""
    rows = np.flatnonzero(kept)
    settings = {name: _knob_values(table, name, rows, mark) for name in KNOBS if name in table.columns}
    groups = np.zeros(len(rows), np.intp)
    for numbers, values in settings.values():
        groups = np.unique(groups * len(values) + numbers, return_inverse=True)[1]
    _check_run_count(table, int(groups.max()) + 1)
    runs = []
    for first in sorted(np.unique(groups, return_index=True)[1]):
        chosen = {name: values[numbers[first]] for name, (numbers, values) in settings.items()}
        runs.append(({name: v for name, v in chosen.items() if v is not None}, rows[groups == groups[first]]))
    return runs


def _knob_values(table: Table, name: str, rows: Numbers, mark: str) -> tuple[Numbers, list[Value | None]]:
    """Each row's index into the distinct values. 8 and 8.0 are one value, and an empty cell is None."""
    column, knob = table.columns[name], KNOBS[name]
    numbers, texts = read_labels(table, column)
    used = np.unique(numbers[rows])
    _check_run_count(table, len(used))
    values: dict[Value | None, int] = {}
    merged = np.zeros(len(texts), np.intp)
    for number in used:
        text: object = texts[number]
        if text and knob.kind in ("int", "float"):
            parsed = read_numbers(Column(name, column.meaning, [str(text)]), mark, {})[0]
            text = text if np.isnan(parsed) else f"{parsed:.17g}"
        try:
            merged[number] = values.setdefault(knob.parse(text) if text else None, len(values))
        except BadInput as error:
            line = table.lines[int((numbers == number).argmax())]
            raise table.document.problem(str(error), line=line, column=column.name) from None
    return merged[numbers[rows]], list(values)


def _check_run_count(table: Table, count: int) -> None:
    if count > MAX_RUNS:
        raise table.document.problem(f"its knobs divide it into more than {MAX_RUNS:,} runs. Import a part of it.")


def _load(knobs: Knobs, due_s: Floats) -> Load:
    concurrency = int(knobs["concurrency"]) if "concurrency" in knobs else None
    if "rate" in knobs:
        return with_arrivals_of(due_s, Load(rate_rps=float(knobs["rate"]), max_in_flight=concurrency))
    return Load(concurrency=concurrency)
