"""A table with a time and two token counts, as a trace."""

import numpy as np

from benchmarks.files.labels import read_cohorts, read_labels, read_statuses
from benchmarks.files.names import KNOBS, RECORD_ROLES, TRACE_ROLES, roles_among
from benchmarks.files.numbers import decimal_mark, drop_uncounted, read_counts, read_numbers
from benchmarks.files.options import ReadOptions
from benchmarks.files.prefix_blocks import read_blocks
from benchmarks.files.table import Table
from benchmarks.files.times import holds_dates, read_arrivals_s, since_first_s
from benchmarks.records import Floats
from benchmarks.workloads.data import Trace

_RECORDS = "tailtuner records"
_COUNT_ROLES = ("prompt_tokens", "output_tokens")
_FORMATS = {
    ("timestamp", "contexttokens", "generatedtokens"): "Azure",
    ("timestamp", "requesttokens", "responsetokens"): "BurstGPT",
    ("timestamp", "inputlength", "outputlength"): "Mooncake",
}
_USUAL_UNITS = {"BurstGPT": "s", "Mooncake": "ms"}


def trace_format(table: Table) -> str:
    if roles_among(table.names) >= {*RECORD_ROLES} and table.columns["time"].meaning.key == "start":
        return _RECORDS
    time, prompt, output = (table.columns[role].meaning.key for role in TRACE_ROLES)
    name = _FORMATS.get((time, prompt, output), "table")
    # Mooncake's names are ordinary ones, so in a CSV file they alone do not imply its milliseconds.
    return "table" if name == "Mooncake" and table.separator and "blocks" not in table.columns else name


def read_trace(table: Table, options: ReadOptions) -> Trace:
    if not len(table):
        table.document.check_enough_kept(0)
    time = table.columns["time"]
    counts = [table.columns[role] for role in _COUNT_ROLES]
    mark = decimal_mark(table, measures=[] if holds_dates(time) else [time], counts=counts, options=options)
    times_s = read_arrivals_s(table, mark, options, usual_unit=_USUAL_UNITS.get(trace_format(table), ""))
    kept = np.ones(len(table), bool)
    table.drop(kept, np.isnan(times_s), time, "is not a time")
    if trace_format(table) == _RECORDS and (warmups := table.columns.get("warmup_s")):
        table.drop(kept, times_s < read_numbers(warmups, mark, {}), time, "is in the warm-up", damaged=False)
    tokens = {role: _offered_tokens(table, role, mark) for role in _COUNT_ROLES}
    for role in _COUNT_ROLES:
        drop_uncounted(table, kept, role, tokens[role])
    for role in reversed(_COUNT_ROLES):
        table.drop(kept, tokens[role] == 0, table.columns[role], "is 0, as for a failed request", damaged=False)
    table.document.check_enough_kept(int(kept.sum()))

    starts_s = since_first_s(table, times_s, kept)
    order = np.argsort(starts_s, kind="stable")
    rows = np.flatnonzero(kept)[order]
    cohort, cohorts = read_cohorts(table)
    block_ids, block_ends = read_blocks(table, rows, tokens["prompt_tokens"])
    _note_several_runs(table)
    return Trace(
        start_s=starts_s[order].astype("<f8").tobytes(),
        prompt_tokens=tokens["prompt_tokens"][rows].astype("<i4").tobytes(),
        output_tokens=tokens["output_tokens"][rows].astype("<i4").tobytes(),
        cohort=cohort[rows].astype("<u2").tobytes() if len(cohorts) > 1 else b"",
        cohorts=tuple(cohorts) if len(cohorts) > 1 else (),
        block_ids=block_ids,
        block_ends=block_ends,
    )


def _offered_tokens(table: Table, role: str, mark: str) -> Floats:
    """A request that failed was load all the same, with the lengths that it asked for."""
    counts = read_counts(table, table.columns[role], mark)
    if not (asked_column := table.columns.get(f"asked_{role}")):
        return counts
    asked, failed = read_counts(table, asked_column, mark), read_statuses(table)[0] != 0
    return np.where((failed | ~(counts > 0)) & (asked > 0), asked, counts)


def _note_several_runs(table: Table) -> None:
    if trace_format(table) != _RECORDS:
        return
    if varied := [name for name in KNOBS if np.ptp(read_labels(table, table.columns.get(name))[0])]:
        table.document.notes.append(
            f"The file holds several runs, which differ in {' and '.join(varied)}. They are replayed all at once."
        )
