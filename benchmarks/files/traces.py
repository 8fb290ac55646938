"""A table with a time and two token counts, as a trace."""

from array import array
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from benchmarks.files.document import shown
from benchmarks.files.names import KNOBS, RECORD_ROLES, TRACE_ROLES, roles_among
from benchmarks.files.numbers import decimal_mark, drop_uncounted, read_counts, read_numbers
from benchmarks.files.options import ReadOptions
from benchmarks.files.outcomes import read_outcomes
from benchmarks.files.sessions import in_turn_order, read_session_numbers, read_think_s, turn_numbers
from benchmarks.files.table import Numbers, Table, check_names, read_cohorts, read_labels
from benchmarks.files.times import holds_dates, read_arrivals_s, since_first_s
from benchmarks.records import Floats, Mask
from benchmarks.workloads.data import PREFIX_BLOCK_TOKENS, Trace
from benchmarks.workloads.lengths import MAX_TOKENS

_decode_blocks = msgspec.json.Decoder(list[int], strict=False).decode
_RECORDS = "tailtuner records"
_COUNT_ROLES = ("prompt_tokens", "output_tokens")
_FORMATS = {
    "timestamp contexttokens generatedtokens": "Azure",
    "timestamp requesttokens responsetokens": "BurstGPT",
    "timestamp inputlength outputlength": "Mooncake",
}
_USUAL_UNITS = {"BurstGPT": "s", "Mooncake": "ms", "AIPerf": "ms"}
_TYPES = {"start_s": "<f8", "think_s": "<f4", "block_ids": "<i8", "block_ends": "<i8"}
_TYPES |= dict.fromkeys((*_COUNT_ROLES, "kept_tokens"), "<i4") | dict.fromkeys(("cohort", "turn", "continues"), "<u2")
_IF_WHOLE = "That is AIPerf's layout; if it holds whole prompts, rename it to prompt_tokens."

Columns = dict[str, NDArray[Any]]  # Of a Trace.


def trace_format(table: Table) -> str:
    time, prompt, output = (role in table.columns and table.columns[role].meaning.key for role in TRACE_ROLES)
    if roles_among(table.names) >= {*RECORD_ROLES} and time == "start":
        return _RECORDS
    if prompt == "inputlength" and (session := table.columns.get("session")) and session.meaning.key == "sessionid":
        return "AIPerf"
    name = _FORMATS.get(f"{time} {prompt} {output}", "table")
    # Mooncake's names are ordinary ones, so in a CSV file they alone do not imply its milliseconds.
    return "table" if name == "Mooncake" and table.separator and "blocks" not in table.columns else name


def read_trace(table: Table, options: ReadOptions) -> tuple[Trace, Floats | None]:
    """Also when each request arrived, which the trace holds only for a session's first. None without a common clock."""
    if not len(table):
        table.document.check_enough_kept(0)
    if (sessions := read_session_numbers(table)) is None:
        check_names(table.document, table.names, TRACE_ROLES, line=table.lines[0])
    timed = ("time",) if sessions is None else ("time", "think", "reply_time")
    measures = [column for role in timed if (column := table.columns.get(role)) and not holds_dates(column)]
    mark = decimal_mark(table, measures=measures, counts=[table.columns[r] for r in _COUNT_ROLES], options=options)
    kept, times_s, prompts, outputs = _usable_rows(table, sessions, mark, options)
    (cohort, cohorts), runs = read_cohorts(table), _run_numbers(table)
    ids, sizes = _read_lists(table)
    block_tokens = _block_tokens(table, sizes[kept], prompts[kept], mark, options)
    arrivals_s: Floats | None
    columns: Columns
    if sessions is None:
        starts_s = since_first_s(table, times_s, kept)
        order = np.argsort(starts_s, kind="stable")
        rows, arrivals_s, columns = np.flatnonzero(kept)[order], starts_s[order], {"start_s": starts_s[order]}
        counts = sizes[rows]
    else:
        sessions = np.unique(sessions * (runs.max() + 1) + runs, return_inverse=True)[1]
        order = in_turn_order(table, sessions, times_s)
        rows, arrivals_s, columns = _timed_turns(table, sessions, order[kept[order]], times_s, mark, options)
        counts = sizes[rows]
        if trace_format(table) == "AIPerf" and not _repeats_blocks(ids, sizes, rows, columns["turn"]):
            _add_history(table, prompts, outputs, order, turn_numbers(table, sessions[order]))
            counts[columns["turn"] > 1] = 0  # Their ids are for the new tokens, which follow a unique history.
        columns |= _history(table, rows, columns["turn"], prompts[rows], outputs[rows], counts > 0, mark)
    columns |= {"prompt_tokens": prompts[rows], "output_tokens": outputs[rows]}
    if len(cohorts) > 1:
        columns["cohort"] = cohort[rows]
    if counts.any():
        columns["block_ends"] = ends = np.cumsum(counts)
        if not np.array_equal(ends, np.cumsum(sizes)) or not np.array_equal(rows, np.arange(len(table))):
            ids = ids[np.repeat((np.cumsum(sizes) - sizes)[rows] - ends + counts, counts) + np.arange(ends[-1])]
        columns["block_ids"] = ids
    packed = {name: values.astype(_TYPES[name], copy=False).tobytes() for name, values in columns.items()}
    return Trace(**packed, cohorts=tuple(cohorts) if len(cohorts) > 1 else (), block_tokens=block_tokens), arrivals_s


def _usable_rows(
    table: Table, sessions: Numbers | None, mark: str, options: ReadOptions
) -> tuple[Mask, Floats, Floats, Floats]:
    """Which rows can be replayed, and every row's time, prompt tokens and output tokens."""
    time, format = table.columns.get("time"), trace_format(table)
    kept, times_s = np.ones(len(table), bool), np.full(len(table), np.nan)
    if time:
        times_s = read_arrivals_s(table, mark, options, usual_unit=_USUAL_UNITS.get(format, ""))
        may_lack = sessions is not None and (format == "AIPerf" or "think" in table.columns)
        is_needed = not may_lack or np.array([bool(cell.strip()) for cell in time])
        table.drop(kept, np.isnan(times_s) & is_needed, time, "is not a time")
    if time and format == _RECORDS and (warmups := table.columns.get("warmup_s")):
        table.drop(kept, times_s < read_numbers(warmups, mark, {}), time, "is in the warm-up", damaged=False)
    prompts, outputs = (_offered_tokens(table, role, mark) for role in _COUNT_ROLES)
    if sessions is not None and (format == "AIPerf" or table.columns.keys() & {"prefix", "blocks"}):
        # Later turns are known to build on such a turn's prompt.
        if (silent := (outputs == 0) & (prompts > 0) & (np.bincount(sessions)[sessions] > 1)).any():
            table.document.notes.append(f"{silent.sum():,} of the turns have no output, and will ask for one token.")
        outputs[silent] = 1
    drop_uncounted(table, kept, "prompt_tokens", prompts)
    drop_uncounted(table, kept, "output_tokens", outputs)
    for role, tokens in (("output_tokens", outputs), ("prompt_tokens", prompts)):
        table.drop(kept, tokens == 0, table.columns[role], "is 0, as for a failed request", damaged=False)
    table.document.check_enough_kept(int(kept.sum()))
    return kept, times_s, prompts, outputs


def _timed_turns(
    table: Table, sessions: Numbers, rows: Numbers, times_s: Floats, mark: str, options: ReadOptions
) -> tuple[Numbers, Floats | None, Columns]:
    """`rows` again, by when their session begins, with their arrivals."""
    earliest_s, notes = np.full(sessions.max() + 1, np.nan), table.document.notes
    np.fmin.at(earliest_s, sessions, times_s)
    has_clock = np.nan_to_num(earliest_s).any() or (len(earliest_s) == 1 and not np.isnan(earliest_s[0]))
    if not has_clock:
        notes.append(
            "The sessions have no common clock, so a replay starts them together. --concurrency or --rate paces them."
        )
    else:
        since_first_s(table, times_s, ~np.isnan(times_s))  # Refuses a span that is too long.
        kept = np.bincount(rows, minlength=len(table)) > 0
        table.drop(kept, np.isnan(earliest_s)[sessions], table.columns["time"], "is blank in all its session's turns")
        table.document.check_enough_kept(len(rows := rows[kept[rows]]))
    turns, unit = turn_numbers(table, sessions[rows]), _USUAL_UNITS.get(trace_format(table), "")
    think_s = np.nan_to_num(read_think_s(table, rows, turns, times_s, mark, options, unit))
    firsts, waited_s = np.arange(len(rows)) - turns + 1, np.cumsum(think_s)
    waited_s, starts_s = waited_s - waited_s[firsts], times_s[rows[firsts]] if has_clock else np.zeros(len(rows))
    if (is_blank := np.isnan(starts_s)).any():
        np.fmin.at(earliest_s, sessions[rows], times_s[rows] - waited_s)
        starts_s[is_blank] = earliest_s[sessions[rows[is_blank]]]
        count = (is_blank & (turns == 1)).sum()
        notes.append(f"For {count:,} of the sessions, the first turn has no time. It is estimated from the others'.")
    arrivals_s = np.where(np.isnan(times_s[rows]), starts_s + waited_s, times_s[rows])
    order = np.argsort(starts_s, kind="stable")
    columns = {"start_s": (starts_s - starts_s.min()).round(6), "turn": turns, "think_s": think_s}
    arrivals_s = np.sort(arrivals_s - arrivals_s.min()).round(6)
    return rows[order], arrivals_s if has_clock else None, {name: each[order] for name, each in columns.items()}


def _repeats_blocks(ids: Numbers, sizes: Numbers, rows: Numbers, turns: Numbers) -> bool:
    """Whether most later turns begin with the block that the turn before began with, as whole prompts do."""
    rows, is_later = rows[sizes[rows] > 0], turns[sizes[rows] > 0][1:] > 1
    return bool(2 * (is_later & (np.diff(ids[(np.cumsum(sizes) - sizes)[rows]]) == 0)).sum() > (turns > 1).sum())


def _add_history(table: Table, prompts: Floats, outputs: Floats, order: Numbers, turns: Numbers) -> None:
    """A skipped turn's tokens stay in it."""
    added = np.nan_to_num(prompts[order]) + np.nan_to_num(outputs[order])
    before = np.cumsum(added) - added
    prompts[order] += before - before[np.arange(len(order)) - turns + 1]
    column = table.columns["prompt_tokens"]
    if np.nanmax(prompts) > MAX_TOKENS:
        message = f"makes a prompt of over {MAX_TOKENS:,} tokens with the turns before it. {_IF_WHOLE}"
        raise table.problem(column, int(np.nanargmax(prompts)), message)
    if turns.max() > 1:
        table.document.notes.append(f"Column {shown(column.name)} was read as each turn's new tokens. {_IF_WHOLE}")


def _history(
    table: Table, rows: Numbers, turns: Numbers, prompts: Floats, outputs: Floats, has_blocks: Mask, mark: str
) -> Columns:
    """What each turn keeps of an earlier one. Where it has blocks, they say so instead."""
    back = np.nan_to_num(read_numbers(c, mark, {})[rows], nan=1) if (c := table.columns.get("turns_back")) else 1
    earlier = np.arange(len(rows)) - np.minimum(np.maximum(back, 1), turns - 1).astype(int)
    whole, is_later = (prompts + outputs)[earlier], (turns > 1) & ~has_blocks
    kept = np.where(prompts >= whole, whole, np.where(prompts >= prompts[earlier], prompts[earlier], 0))
    if column := table.columns.get("prefix") or table.columns.get("reusable_tokens"):
        stated = read_counts(table, column, mark)[rows]
        kept = np.where(np.isnan(stated), kept, np.minimum(stated, np.minimum(whole, prompts)))
    elif is_later.any() and trace_format(table) != "AIPerf":
        table.document.notes.append(
            "The file does not say what its turns share. Each is taken to begin with the prompt and the reply before "
            "it, where it is long enough to."
        )
    return {"continues": np.where(is_later & (kept > 0), turns[earlier], 0), "kept_tokens": kept * is_later}


def _offered_tokens(table: Table, role: str, mark: str) -> Floats:
    """A request that failed was load all the same, with the lengths that it asked for."""
    counts = read_counts(table, table.columns[role], mark)
    if not (asked_column := table.columns.get(f"asked_{role}")):
        return counts
    asked, failed = read_counts(table, asked_column, mark), read_outcomes(table).statuses != 0
    return np.where((failed | ~(counts > 0)) & (asked > 0), asked, counts)


def _run_numbers(table: Table) -> Numbers:
    """Each run of an export numbers its sessions from 1."""
    knobs = KNOBS if trace_format(table) == _RECORDS else ()
    varied = {name: labels for name in knobs if np.ptp(labels := read_labels(table, table.columns.get(name))[0])}
    if not varied:
        return np.zeros(len(table), np.intp)
    table.document.notes.append(
        f"The file holds several runs, which differ in {' and '.join(varied)}. They are replayed all at once."
    )
    return np.unique(list(varied.values()), axis=1, return_inverse=True)[1].ravel()


def _block_tokens(table: Table, sizes: Numbers, prompts: Floats, mark: str, options: ReadOptions) -> int:
    """A prompt has an id for each whole block, and may have one for the rest."""
    sizes, prompts = sizes[sizes > 0], prompts[sizes > 0]
    if not len(sizes):
        return PREFIX_BLOCK_TOKENS
    column, given = table.columns["blocks"], options.block_tokens
    if given is None and (stated := table.columns.get("block_size")):
        values = read_counts(table, stated, mark)
        if len(values := np.unique(values[values > 0])) > 1:
            raise table.document.problem("its blocks differ in size. Split the file by size.", column=stated.name)
        given = int(values[0]) if len(values) else None
    least = int((prompts // (sizes + 1)).max()) + 1
    most = int(((prompts - 1)[sizes > 1] // (sizes - 1)[sizes > 1]).min(initial=MAX_TOKENS))
    fitting = [least] if least == most else [2**n for n in range(21) if least <= 2**n <= most]
    size = given if given is not None else fitting[0] if len(fitting) == 1 else PREFIX_BLOCK_TOKENS
    if (
        not 0 < size <= MAX_TOKENS
        or 2 * (sizes > prompts // size + 1).sum() > len(sizes)
        or (given is None and least <= most < MAX_TOKENS and size not in fitting)
    ):
        hint = f"{least:,} to {most:,} would fit" if least <= most else "no size fits every row"
        message = f"the ids do not stand for blocks of {size:,} tokens ({hint}). Give the size with --block-tokens."
        raise table.document.problem(message, column=column.name, field="block_tokens")
    if given is None and fitting != [PREFIX_BLOCK_TOKENS]:
        table.document.notes.append(f"Each id was read as a block of {size:,} tokens. --block-tokens changes that.")
    return size


def _read_lists(table: Table) -> tuple[Numbers, Numbers]:
    """The ids in Mooncake's `hash_ids`, which tell the blocks that prompts share, and how many each row has."""
    if not (column := table.columns.get("blocks")):
        return np.zeros(0, np.intp), np.zeros(len(table), np.intp)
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
