"""A run's records as CSV or JSON Lines: exported, and read back as runs. Rows with equal knobs are one run."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from benchmarks.engines.knobs import Knobs, Value
from benchmarks.errors import BadInput
from benchmarks.files.document import SLICE_ROWS, shown
from benchmarks.files.names import KNOBS, meaning_of
from benchmarks.files.numbers import decimal_mark, drop_uncounted, read_counts, read_numbers
from benchmarks.files.options import MAX_RUNS, MAX_SPAN_S, ReadOptions
from benchmarks.files.outcomes import read_outcomes
from benchmarks.files.table import Column, Numbers, Table, guarded, read_cohorts, read_labels
from benchmarks.files.times import holds_dates, read_arrivals_s, read_durations_s, since_first_s
from benchmarks.record_layout import ONE_OF_MANY
from benchmarks.records import UNTIMED, Floats, Mask, Records
from benchmarks.server_info import MAX_MESSAGE_CHARS
from benchmarks.workloads.spec import BURSTINESS_RANGE, MAX_DURATION_S, Load

_MOST_CONSTANT_VARIATION = 0.05
_STANDARD_ERRORS = 3  # Of n Poisson gaps, the variation is 1, with a standard error of about 1 / sqrt(n).
_COUNT_ROLES = ("prompt_tokens", "output_tokens", "asked_prompt_tokens", "asked_output_tokens", "burst_tokens")
_MAX_MESSAGES = 10_000
_LISTED_NAMES = 10
_NO_REPLY = "no_reply"
_DIGIT = re.compile(r"\d")
_NO_ONE_WINDOW = (
    "The rows do not fit one warm-up and duration, so all of them count, and rates span the first request to the last."
)
_INFERRED_ARRIVALS = "The file does not name the pattern of its arrivals, so that is inferred from their gaps."

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class ImportedRun:
    """A run that was measured elsewhere, or exported earlier."""

    records: Records  # In the order due.
    load: Load
    knobs: Knobs
    model: str  # Empty where the file does not say.
    origin: str
    simulated: bool
    notes: list[str]
    stopped_at_s: float | None = None
    skipped_rows: int = 0  # That could not be read, and may have been its requests.


class RunWindow(NamedTuple):
    """The columns that keep a run's window, each with one value on every row. None leaves a column out."""

    warmup_s: float | None = None
    run_duration_s: float | None = None
    stopped_at_s: float | None = None

    @classmethod
    def of(cls, load: Load, stopped_at_s: float | None) -> "RunWindow":
        return cls(load.warmup_s or None, load.duration_s if load.is_timed else None, stopped_at_s)

    def columns(self) -> dict[str, float]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    def applied_to(self, load: Load, due_s: Floats) -> Load:
        warmup_s = self.warmup_s or 0.0
        if self.run_duration_s and not load.replays_trace:
            return replace(load, warmup_s=warmup_s, duration_s=self.run_duration_s, requests=None)
        return replace(load, warmup_s=warmup_s, requests=int((due_s >= warmup_s).sum()))


def export_records(
    records: Records,
    *,
    knobs: Knobs,
    format: Literal["csv", "jsonl"],
    source: str = "measured",
    window: RunWindow | None = None,
) -> Iterator[bytes]:
    constants: Knobs = {"source": source, **knobs, **(window.columns() if window else {})}
    labels = list(records.labels)
    # Only where needed: a factsheet holds the hash of its run's file, which must stay as it was.
    bursts = ["burst_tokens"] * bool((records["burst_tokens"] > 0).any())
    names = [*_exported_columns(Records.empty(), labels), *constants, *bursts]
    if format == "csv":
        labels = [guarded(label) for label in labels]
        constants = {name: _csv_value(value) for name, value in constants.items()}
        yield _csv_lines([[guarded(name) for name in names]])
    for first in range(0, len(records), SLICE_ROWS):
        part = records.where(slice(first, first + SLICE_ROWS))
        columns = _exported_columns(part, labels)
        if format == "csv":
            columns["estimated"] = ["true" if estimated else "false" for estimated in columns["estimated"]]
        repeated = [[value] * len(part) for value in constants.values()]
        rows = zip(*columns.values(), *repeated, *(part[name].clip(0).tolist() for name in bursts), strict=True)
        if format == "csv":
            yield _csv_lines(rows)
        else:
            yield msgspec.json.Encoder().encode_lines([dict(zip(names, row, strict=True)) for row in rows])


def read_record_runs(table: Table, options: ReadOptions) -> list[ImportedRun]:
    if not len(table):
        table.document.check_enough_kept(0)
    measures = [table.columns[role] for role in ("time", "ttft", "e2e") if not holds_dates(table.columns[role])]
    counts = [table.columns[role] for role in _COUNT_ROLES if role in table.columns]
    mark = decimal_mark(table, measures=measures, counts=counts, options=options)
    ttft_s, e2e_s = (_read_latencies_s(table, role, mark, options) for role in ("ttft", "e2e"))
    tokens = {role: read_counts(table, table.columns[role], mark) for role in _COUNT_ROLES if role in table.columns}
    has_output = (tokens["output_tokens"] > 0) | (np.isnan(tokens["output_tokens"]) & (ttft_s != 0))
    columns, labels = _label_columns(table, is_unanswered=(e2e_s == 0) | ~has_output)
    kept, failed = np.ones(len(table), bool), columns["status"] != 0
    columns |= _time_columns(table, kept, failed, ttft_s, e2e_s, mark, options)
    columns |= _count_columns(table, kept, failed, tokens)
    table.document.check_enough_kept(int(kept.sum()))
    columns["burst_tokens"] = np.where((ttft_s == 0) & ~failed, UNTIMED, columns.get("burst_tokens", 0))
    since_first_s(table, columns["due_s"], kept)  # Refuses a time that is far from the others.
    columns["estimated"] = _holds(table, "estimated", ("true", "1", "yes"))
    simulated = _holds(table, "source", ("simulated",))
    windows = {name: read_numbers(table.columns[name], mark, {}) for name in RunWindow._fields if name in table.columns}
    _note_unknown_columns(table)

    runs = []
    for knobs, rows in _group_by_knobs(table, kept, mark):
        rows = rows[np.argsort(columns["due_s"][rows], kind="stable")]
        records = Records.from_columns(labels=labels, **{name: values[rows] for name, values in columns.items()})
        if not 0 <= (first_s := float(records["due_s"][0])) <= MAX_SPAN_S:  # A clock's times, not a run's.
            for name in ("due_s", "sent_s", "ended_s"):
                records.rows[name] -= first_s
        fitting = _window_of_rows(windows, rows, records["due_s"])
        window = fitting or RunWindow()
        runs.append(
            ImportedRun(
                records=records,
                load=window.applied_to(_load(knobs, records["due_s"]), records["due_s"]),
                knobs=knobs,
                model="",
                origin="records file",
                simulated=bool(simulated[rows].any()),
                notes=[
                    *_gaps_in(records),
                    *[_NO_ONE_WINDOW] * (not fitting),
                    *[_INFERRED_ARRIVALS] * ("rate" in knobs),
                ],
                stopped_at_s=window.stopped_at_s,
                skipped_rows=sum(skip["count"] for skip in table.document.skipped()),
            )
        )
    return runs


def _exported_columns(part: Records, labels: Sequence[str]) -> dict[str, list[Any]]:
    def seconds(name: str) -> list[Any]:
        return _present(part[name], np.isfinite(part[name]))

    def known_count(name: str) -> list[Any]:
        return _present(part[name], part[name] > 0)

    def texts(name: str, empty: str | None = None) -> list[Any]:
        return [labels[number] or empty for number in part[name].tolist()]

    return {
        "start_s": seconds("due_s"),
        "ttft_s": seconds("ttft_s"),
        "e2e_s": seconds("e2e_s"),
        "prompt_tokens": known_count("prompt_tokens"),
        "output_tokens": part["output_tokens"].tolist(),
        "status": texts("status", "ok"),
        "error": texts("error"),
        "sent_s": seconds("sent_s"),
        "cohort": texts("cohort"),
        "ended_s": seconds("ended_s"),
        "asked_prompt_tokens": known_count("asked_prompt_tokens"),
        "asked_output_tokens": known_count("asked_output_tokens"),
        "estimated": part["estimated"].tolist(),
    }


def _present(values: NDArray[Any], present: Mask) -> list[Any]:
    cells = values.astype(object)
    cells[~present] = None
    return cells.tolist()


def _csv_value(value: Value) -> Value:
    if isinstance(value, bool):
        return "true" if value else "false"
    return guarded(value) if isinstance(value, str) else value


def _csv_lines(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode()


def _read_latencies_s(table: Table, role: str, mark: str, options: ReadOptions) -> Floats:
    """0 where the cell says that there is none, as do a blank, NaN, "timeout", 0 and -1. NaN where it is damaged."""
    column = table.columns[role]
    values_s = read_durations_s(table, column, mark, options)
    if np.isnan(values_s).any():
        values_s[np.fromiter((not _DIGIT.search(cell) for cell in column), bool, len(table))] = 0
    return np.where(values_s > MAX_SPAN_S, np.nan, np.maximum(values_s, 0))


def _label_columns(table: Table, *, is_unanswered: Mask) -> tuple[Columns, tuple[str, ...]]:
    found = read_outcomes(table)
    no_reply = is_unanswered & (found.statuses == 0) & ~found.is_stated_success
    read = {
        "status": (np.where(no_reply, 1, found.statuses + (found.statuses > 0)), ["", _NO_REPLY, *found.kinds[1:]]),
        "error": (found.errors, found.messages),
        "cohort": read_cohorts(table),
    }
    columns: Columns = {}
    numbers = {"": 0}
    for name, (indexes, texts) in read.items():
        texts[_MAX_MESSAGES:] = [ONE_OF_MANY] * len(texts[_MAX_MESSAGES:])
        renumbered = np.array([numbers.setdefault(text[:MAX_MESSAGE_CHARS], len(numbers)) for text in texts])
        columns[name] = renumbered[indexes]
    return columns, tuple(numbers)


def _time_columns(
    table: Table, kept: Mask, failed: Mask, ttft_s: Floats, e2e_s: Floats, mark: str, options: ReadOptions
) -> Columns:
    due_s = read_arrivals_s(table, mark, options)
    table.drop(kept, np.isnan(due_s), table.columns["time"], "is not a time")
    table.drop(kept, np.isnan(ttft_s) & ~failed, table.columns["ttft"], "is not a duration")
    table.drop(kept, ~(e2e_s > 0) & ~failed, table.columns["e2e"], "is not a duration")
    table.drop(kept, (ttft_s > e2e_s) & ~failed, table.columns["ttft"], "is longer than the whole request")
    columns = {"due_s": due_s, "ttft_s": np.where(ttft_s > 0, ttft_s, np.nan), "e2e_s": np.where(failed, np.nan, e2e_s)}
    columns["ended_s"] = due_s + np.nan_to_num(np.fmax(e2e_s, ttft_s))
    if (sent := table.columns.get("sent")) and not holds_dates(sent):
        columns["sent_s"] = read_durations_s(table, sent, mark, options)
    if (ended := table.columns.get("ended")) and not holds_dates(ended):
        ended_s = read_durations_s(table, ended, mark, options)
        columns["ended_s"] = np.where((ended_s >= due_s) & (ended_s - due_s < MAX_SPAN_S), ended_s, columns["ended_s"])
    return columns


def _count_columns(table: Table, kept: Mask, failed: Mask, counts: Columns) -> Columns:
    # We leave the count empty for a user's own prompt that the server never counted.
    empty = np.fromiter((not cell.strip() for cell in table.columns["prompt_tokens"]), bool, len(table))
    for role, excused in (("prompt_tokens", failed | empty), ("output_tokens", failed)):
        drop_uncounted(table, kept, role, np.where(excused, 0.0, counts[role]))
    return {role: np.nan_to_num(values) for role, values in counts.items()}


def _gaps_in(records: Records) -> Iterator[str]:
    if count := int((records["status"] == records.labels.index(_NO_REPLY)).sum()):
        yield f"{count:,} requests have no latency or no output, and count as failed ({_NO_REPLY})."
    if count := int(records.unmeasured("ttft").sum()):
        yield f"{count:,} requests have no TTFT, so they cannot count as within a TTFT or TPOT limit."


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


def _window_of_rows(columns: dict[str, Floats], rows: Numbers, due_s: Floats) -> RunWindow | None:
    """None if the rows disagree on their window or do not fit it, as when two exports were joined."""
    values = {}
    for name, column in columns.items():
        value, *others = np.unique(column[rows]).tolist()
        if others or value < 0 or value > 2 * MAX_DURATION_S:
            return None
        if not np.isnan(value):
            values[name] = value
    window = RunWindow(**values)
    into_window_s = due_s[-1] - (window.warmup_s or 0.0)
    return window if 0 <= into_window_s <= (window.run_duration_s or np.inf) or not values else None


def _load(knobs: Knobs, due_s: Floats) -> Load:
    concurrency = int(knobs["concurrency"]) if "concurrency" in knobs else None
    if "rate" in knobs:
        return _with_arrivals_of(due_s, Load(rate_rps=float(knobs["rate"]), max_in_flight=concurrency))
    return Load(concurrency=concurrency)


def _with_arrivals_of(due_s: Floats, load: Load) -> Load:
    """The load with the pattern that fits these times. It stays Poisson unless they rule that out."""
    gaps_s = np.diff(due_s)
    if len(gaps_s) < 2 or not gaps_s.mean():
        return load
    variation = float(gaps_s.std() / gaps_s.mean())
    if variation <= _MOST_CONSTANT_VARIATION:
        return replace(load, arrivals="constant")
    if abs(variation - 1) <= _STANDARD_ERRORS / math.sqrt(len(gaps_s)):
        return load
    return replace(load, arrivals="gamma", burstiness=float(f"{np.clip(variation**-2, *BURSTINESS_RANGE):.2g}"))
