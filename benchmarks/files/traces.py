"""A table with a time and two token counts, as a trace."""

from array import array

import msgspec
import numpy as np
from numpy.typing import NDArray

from benchmarks.files.document import shown
from benchmarks.files.names import KNOBS, RECORD_ROLES, TRACE_ROLES, roles_among
from benchmarks.files.numbers import decimal_mark, drop_uncounted, read_counts, read_numbers
from benchmarks.files.options import ReadOptions
from benchmarks.files.outcomes import read_outcomes
from benchmarks.files.table import Column, Table, read_cohorts, read_labels
from benchmarks.files.times import holds_dates, read_arrivals_s, since_first_s
from benchmarks.records import Floats
from benchmarks.workloads.data import PREFIX_BLOCK_TOKENS, Trace

_decode_blocks = msgspec.json.Decoder(list[int], strict=False).decode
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
    block_ids, block_ends = _read_blocks(table, rows, tokens["prompt_tokens"])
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
    asked, failed = read_counts(table, asked_column, mark), read_outcomes(table).statuses != 0
    return np.where((failed | ~(counts > 0)) & (asked > 0), asked, counts)


def _note_several_runs(table: Table) -> None:
    if trace_format(table) != _RECORDS:
        return
    if varied := [name for name in KNOBS if np.ptp(read_labels(table, table.columns.get(name))[0])]:
        table.document.notes.append(
            f"The file holds several runs, which differ in {' and '.join(varied)}. They are replayed all at once."
        )


def _read_blocks(table: Table, rows: NDArray[np.intp], prompt_tokens: Floats) -> tuple[bytes, bytes]:
    """`block_ids` and `block_ends` for these rows, from Mooncake's `hash_ids`, which tell the blocks they share."""
    if not (column := table.columns.get("blocks")):
        return b"", b""
    ids, sizes = _read_lists(table, column)
    if not sizes[rows].any():
        return b"", b""
    overfull = sizes[rows] > prompt_tokens[rows] // PREFIX_BLOCK_TOKENS + 1
    if 2 * overfull.sum() > len(rows):
        table.document.notes.append(
            f"Column {shown(column.name)} was left out: its blocks are shorter than {PREFIX_BLOCK_TOKENS} tokens. "
            "The prompts will share no prefix."
        )
        return b"", b""
    ends = np.cumsum(sizes[rows])
    if not np.array_equal(rows, np.arange(len(table))):
        ids = ids[np.repeat(np.cumsum(sizes)[rows] - ends, sizes[rows]) + np.arange(ends[-1])]
    return ids.astype("<i8", copy=False).tobytes(), ends.astype("<i8").tobytes()


def _read_lists(table: Table, column: Column) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    ids, sizes = array("q"), array("q")
    for row, cell in enumerate(column):
        try:
            blocks = _decode_blocks(cell) if cell else []
            try:
                ids.fromlist(blocks)
            except OverflowError:  # Real hashes are unsigned, or longer; only their equality matters.
                ids.fromlist([(block + 2**63) % 2**64 - 2**63 for block in blocks])
        except ValueError:
            raise table.problem(column, row, "is not a list of block numbers. Write it like [0, 1, 2].") from None
        sizes.append(len(blocks))
    return np.asarray(ids), np.asarray(sizes)
