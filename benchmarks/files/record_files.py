"""A run's records as CSV or JSON Lines: exported, and read back as runs. Rows with equal knobs are one run."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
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
from benchmarks.record_layout import GAP_COUNT_BITS, MAX_GAP_COUNT, NOT_KNOWN, ONE_OF_MANY, gap_bin, pack_gaps
from benchmarks.records import ROW_DTYPE, UNTIMED, Floats, Mask, Records
from benchmarks.reports.conditions import Conditions
from benchmarks.server_info import MAX_MESSAGE_CHARS
from benchmarks.stats.gaps import gap_edge_s
from benchmarks.workloads.spec import BURSTINESS_RANGE, MAX_DURATION_S, Load

_MOST_CONSTANT_VARIATION = 0.05
_STANDARD_ERRORS = 3  # Of n Poisson gaps, the variation is 1, with a standard error of about 1 / sqrt(n).
_COUNT_ROLES = ("prompt_tokens", "output_tokens", "asked_prompt_tokens", "asked_output_tokens", "burst_tokens")
# Columns that a file has only if some request has a value: each with our own name for it, and the value for none.
_OPTIONAL_COUNTS = {name: (name, 0) for name in ("session", "turn", "turns")} | {
    "reusable_tokens": ("reusable_tokens", NOT_KNOWN),
    "cached_tokens": ("cached_tokens", NOT_KNOWN),
    "choice_count": ("choices", 1),
}
_GAP_ROLES = ("gaps", "max_itl", "stall_ended")
_HIT_RATE = "server_hit_rate"
_MOST_TURNS = 2**16 - 2
_MAX_MESSAGES = 10_000
_LISTED_NAMES = 10
_NO_REPLY = "no_reply"
_DIGIT = re.compile(r"\d")
_NEGATIVE = re.compile(r"(?<![eE])-\d|,\s*0\s*]\s*[],]")  # Or a count of 0.
_NO_ONE_WINDOW = (
    "The rows do not fit one warm-up and duration, so all of them count, and rates span the first request to the last."
)
_INFERRED_ARRIVALS = "The file does not name the pattern of its arrivals, so that is inferred from their gaps."

_decode_gaps = msgspec.json.Decoder(list[float | tuple[float, int]]).decode  # Constraints in it crash msgspec.

Columns = dict[str, NDArray[Any]]
Gaps = Sequence[float | tuple[float, int]]  # Of one request, in seconds: in their order, or each with a count.


class ImportedRun(NamedTuple):
    """A run that was measured elsewhere, or exported earlier."""

    records: Records  # In the order due.
    load: Load
    knobs: Knobs
    origin: str
    notes: list[str]
    model: str = ""  # Empty where the file does not say.
    simulated: bool = False
    server_hit_rate: float | None = None  # Of the prefix cache, by the server's metrics.
    stopped_at_s: float | None = None
    skipped_rows: int = 0  # That could not be read, and may have been its requests.

    @property
    def conditions(self) -> Conditions:
        rate = self.server_hit_rate
        return Conditions(
            source="simulated" if self.simulated else "measured",
            stopped_at_s=self.stopped_at_s,
            skipped_rows=self.skipped_rows,
            server_samples=[] if rate is None else [{"time_s": self.load.warmup_s, "prefix_hit_rate": rate}],
        )


class RunWindow(NamedTuple):
    """The columns that keep a run's window, each with one value on every row. None leaves a column out."""

    warmup_s: float | None = None
    run_duration_s: float | None = None
    stopped_at_s: float | None = None

    @classmethod
    def of(cls, load: Load, stopped_at_s: float | None) -> "RunWindow":
        return cls(load.warmup_s or None, load.duration_s if load.is_timed else None, stopped_at_s)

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
    server_hit_rate: float | None = None,
) -> Iterator[bytes]:
    constants: Knobs = {"source": source, **knobs}
    constants |= {name: value for name, value in (window or RunWindow())._asdict().items() if value is not None}
    labels = list(records.labels)
    # Only where needed: a factsheet holds the hash of its run's file, which must stay as it was.
    optional = [name for name, (_, present) in _optional_columns(records).items() if present.any()]
    has_rate = server_hit_rate is not None and bool({*optional} - {"burst_tokens"})
    names = [*_exported_columns(Records.empty(), labels), *constants, *optional, *[_HIT_RATE] * has_rate]
    if format == "csv":
        labels = [guarded(label) for label in labels]
        constants = {name: _csv_value(value) for name, value in constants.items()}
        yield _csv_lines([[guarded(name) for name in names]])
    for first in range(0, len(records), SLICE_ROWS):
        part = records.where(slice(first, first + SLICE_ROWS))
        columns = _exported_columns(part, labels)
        columns |= {name: [value] * len(part) for name, value in [*constants.items(), (_HIT_RATE, server_hit_rate)]}
        columns |= {name: _present(*each) for name, each in _optional_columns(part).items() if name in optional}
        columns["burst_tokens"] = part["burst_tokens"].clip(0).tolist()
        columns["gaps_s"] = [each and (each if format == "csv" else msgspec.Raw(each)) for each in _gap_cells(part)]
        if format == "csv":
            columns["estimated"] = ["true" if estimated else "false" for estimated in columns["estimated"]]
        rows = zip(*(columns[name] for name in names), strict=True)
        if format == "csv":
            yield _csv_lines(rows)
        else:
            yield msgspec.json.Encoder().encode_lines([dict(zip(names, row, strict=True)) for row in rows])


def gap_columns(gaps_s: Iterable[Gaps], ttft_s: Floats) -> dict[str, Any]:
    packed, longest_s, ended_s = [], np.full(len(ttft_s), np.nan), ttft_s.copy()
    for row, gaps in enumerate(gaps_s):
        bins, elapsed_s, longest = Counter[int](), 0.0, (np.nan, np.nan)
        for each in gaps:
            gap_s, count = each if isinstance(each, tuple) else (each, 1)
            bins[gap_bin(min(gap_s, MAX_SPAN_S))] += count
            elapsed_s += np.nan if isinstance(each, tuple) else gap_s  # Counts have lost their order.
            longest = longest if longest[0] >= gap_s else (gap_s, elapsed_s)
        packed.append(pack_gaps(bins))
        longest_s[row], ended_s[row] = longest[0], ttft_s[row] + longest[1]
    sizes = [len(each) // 4 for each in packed]
    return {"gaps": b"".join(packed), "gap_bins": sizes, "max_itl_s": longest_s, "stall_ended_s": ended_s}


def _with_turns(records: Records) -> Records:
    """Fills in what a file does not say. A session is taken to be complete unless one of its turns was lost."""
    rows, order = records.rows, np.argsort(records.rows["session"], kind="stable")
    _, firsts, places = np.unique(rows["session"][order], return_index=True, return_inverse=True)
    if not rows["turn"].any():
        rows["turn"][order] = np.minimum(np.arange(len(rows)) - firsts[places] + 1, _MOST_TURNS)
    if not rows["turns"].any():
        last, lost = (np.maximum.reduceat(each[order], firsts) for each in (rows["turn"], rows["status"] != 0))
        rows["turns"][order] = (last + lost)[places]
        rows["session"] *= (rows["turn"][rows["session"] > 0] > 1).any()  # Tools give each lone request an id too.
    rows[["turn", "turns"]][rows["session"] == 0] = 0
    return records


def read_record_runs(table: Table, options: ReadOptions) -> Iterator[ImportedRun]:
    if not len(table):
        table.document.check_enough_kept(0)
    timed = (table.columns[role] for role in ("time", "ttft", "e2e", "max_itl") if role in table.columns)
    measures = [column for column in timed if not holds_dates(column)]
    counts = [table.columns[role] for role in _COUNT_ROLES if role in table.columns]
    mark = decimal_mark(table, measures=measures, counts=counts, options=options)
    ttft_s, e2e_s = (_read_latencies_s(table, role, mark, options) for role in ("ttft", "e2e"))
    tokens = {role: read_counts(table, table.columns[role], mark) for role in _COUNT_ROLES if role in table.columns}
    has_output = (tokens["output_tokens"] > 0) | (np.isnan(tokens["output_tokens"]) & (ttft_s != 0))
    columns, labels = _label_columns(table, is_unanswered=(e2e_s == 0) | ~has_output)
    kept, failed = np.ones(len(table), bool), columns["status"] != 0
    columns |= _time_columns(table, kept, failed, ttft_s, e2e_s, mark, options)
    columns |= _count_columns(table, kept, failed, tokens) | _optional_counts(table, mark)
    gaps = _read_gaps(table, kept, columns, mark, options)
    table.document.check_enough_kept(int(kept.sum()))
    columns["burst_tokens"] = np.where((ttft_s == 0) & ~failed, UNTIMED, columns.get("burst_tokens", 0))
    since_first_s(table, columns["due_s"], kept)  # Refuses a time that is far from the others.
    columns["estimated"] = _holds(table, "estimated", ("true", "1", "yes"))
    simulated = _holds(table, "source", ("simulated",))
    windows = {name: read_numbers(table.columns[name], mark, {}) for name in RunWindow._fields if name in table.columns}
    hit_rates = read_numbers(each, mark, {}) if (each := table.columns.get(_HIT_RATE)) else kept * np.nan
    _note_unknown_columns(table)
    whole = Records.from_columns(labels=labels, **dict[str, Any](gaps | columns))
    for knobs, rows in _group_by_knobs(table, kept, mark):
        rows = rows[np.argsort(columns["due_s"][rows], kind="stable")]
        records = _with_turns(whole.where(rows))
        earliest_s = -MAX_SPAN_S if "run_duration_s" in windows else 0  # A trial may inherit requests.
        if not earliest_s <= (first_s := float(records["due_s"][0])) <= MAX_SPAN_S:  # A clock's times, not a run's.
            for name in ("due_s", "sent_s", "ended_s"):
                records.rows[name] -= first_s
        fitting = _window_of_rows(windows, rows, records["due_s"])
        window = fitting or RunWindow()
        yield ImportedRun(
            records=records,
            load=window.applied_to(_load(knobs, records["due_s"]), records["due_s"]),
            knobs=knobs,
            origin="records file",
            notes=[*_omissions(records), *[_NO_ONE_WINDOW] * (not fitting), *[_INFERRED_ARRIVALS] * ("rate" in knobs)],
            simulated=bool(simulated[rows].any()),
            server_hit_rate=rate if 0 <= (rate := float(hit_rates[rows[0]])) <= 1 else None,
            stopped_at_s=window.stopped_at_s,
        )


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


def _optional_columns(part: Records) -> dict[str, tuple[NDArray[Any], Mask]]:
    """Each with the rows that have a value."""
    return {
        "burst_tokens": (part["burst_tokens"], part["burst_tokens"] > 0),
        **{name: (part[name], np.isfinite(part[name])) for name in ("max_itl_s", "stall_ended_s")},
        "gaps_s": (part["gap_bins"], part["gap_bins"] > 0),
        **{name: (part[own], part[own] > absent) for name, (own, absent) in _OPTIONAL_COUNTS.items()},
    }


def _gap_cells(part: Records) -> list[str | None]:
    """Pairs of a bin's middle and a count. A spreadsheet leaves what begins with a bracket as it is."""
    entries, places = np.unique(part.own_gap_table(), return_inverse=True)
    pairs = zip(gap_edge_s((entries >> GAP_COUNT_BITS) + 0.5).tolist(), (entries & MAX_GAP_COUNT).tolist(), strict=True)
    texts = np.array([f"[{gap_s:.4g},{count}]" for gap_s, count in pairs], object)[places].tolist()
    spans = pairwise([0, *accumulate(part["gap_bins"].tolist())])
    return [f"[{','.join(texts[a:b])}]" if b > a else None for a, b in spans]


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


def _optional_counts(table: Table, mark: str) -> Columns:
    columns = {"session": read_labels(table, table.columns.get("session"))[0]}
    for role, (name, absent) in _OPTIONAL_COUNTS.items():
        if name != "session" and (column := table.columns.get(role)):
            counts = read_counts(table, column, mark)
            counts += name == "turn" and (counts[columns["session"] > 0] == 0).any()  # Some count from 0.
            if (too_many := counts > np.iinfo(ROW_DTYPE[name]).max - 1).any():
                raise table.problem(column, int(too_many.argmax()), "is too large. Correct or remove the row.")
            columns[name] = np.nan_to_num(counts, nan=absent)
    return columns


def _read_gaps(table: Table, kept: Mask, columns: Columns, mark: str, options: ReadOptions) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for role, column in ((role, table.columns[role]) for role in _GAP_ROLES if role in table.columns):
        left_out = f"Column {shown(column.name)} was left out:"
        if not any(map(_DIGIT.search, column.slices)):
            continue
        if role == "gaps" and not any("[" in text for text in column.slices):
            table.document.notes.append(f"{left_out} ITL takes each request's gaps, as in [21, 19, 340], not a mean.")
        elif not (column.meaning.unit or options.time_unit):
            table.document.notes.append(f"{left_out} it has no unit. End its name with _s or _ms.")
        elif role == "gaps":
            (unit_s,) = read_durations_s(table, Column(column.name, column.meaning, ["1"]), mark, options).tolist()
            found = gap_columns(_gap_lists(table, column, unit_s), columns["ttft_s"])
        else:
            values_s = read_durations_s(table, column, mark, options).clip(max=MAX_SPAN_S)
            is_given = (values_s > 0) | ((values_s == 0) & (np.asarray(found.get("gap_bins", 0)) > 0))
            found[f"{role}_s"] = np.where(is_given, values_s, found.get(f"{role}_s", np.nan))
    if "max_itl_s" in found and "stall_ended" not in table.columns:  # Ours may be a wait after the last token.
        column = table.columns.get("max_itl") or table.columns["gaps"]
        table.drop(kept, found["max_itl_s"] > columns["e2e_s"], column, "is longer than the whole request")
    return found


def _gap_lists(table: Table, column: Column, unit_s: float) -> Iterator[Gaps]:
    for row, cell in enumerate(column):
        try:
            gaps = _decode_gaps(cell.replace("\0", " ")) if _DIGIT.search(cell) else []
            if _NEGATIVE.search(cell):
                raise ValueError
        except ValueError:
            raise table.problem(column, row, "is not a list of gaps. Write it like [21, 19, 340].") from None
        yield [(gap[0] * unit_s, gap[1]) if isinstance(gap, tuple) else gap * unit_s for gap in gaps]


def _omissions(records: Records) -> Iterator[str]:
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
    """With the pattern of arrivals that fits these times. It stays Poisson unless they rule that out."""
    concurrency = int(knobs["concurrency"]) if "concurrency" in knobs else None
    if "rate" not in knobs:
        return Load(concurrency=concurrency)
    load, gaps_s = Load(rate_rps=float(knobs["rate"]), max_in_flight=concurrency), np.diff(due_s)
    if len(gaps_s) < 2 or not gaps_s.mean():
        return load
    variation = float(gaps_s.std() / gaps_s.mean())
    if variation <= _MOST_CONSTANT_VARIATION:
        return replace(load, arrivals="constant")
    if abs(variation - 1) <= _STANDARD_ERRORS / math.sqrt(len(gaps_s)):
        return load
    return replace(load, arrivals="gamma", burstiness=float(f"{np.clip(variation**-2, *BURSTINESS_RANGE):.2g}"))
