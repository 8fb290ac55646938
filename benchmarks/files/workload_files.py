"""Reads a file of requests, and tells a trace from prompts."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Literal

from benchmarks.files.conversations import BODY_KEYS
from benchmarks.files.delimited import each_row, find_header, read_delimited
from benchmarks.files.document import HEAD_LINES, Document, open_document
from benchmarks.files.json_rows import Values, each_value, flattened, looks_like_json, read_json_table
from benchmarks.files.layouts import layout_of, plain_keys, plain_rows
from benchmarks.files.names import CHAT_KEYS, OUTCOME_ROLES, TEXT_KEYS, TRACE_ROLES, roles_among
from benchmarks.files.options import NO_OPTIONS, ReadOptions
from benchmarks.files.prompts import read_prompt_rows, read_text_prompts
from benchmarks.files.run_files import is_vllm_result
from benchmarks.files.table import Table
from benchmarks.files.traces import read_trace, trace_format
from benchmarks.records import Floats
from benchmarks.workloads.data import PromptSet, Trace

Kind = Literal["trace", "prompts"]

_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_FIGURES = re.compile(r'[\s"]*[-+]?\d[-+\d\s.:/TZe"]*')
_WEB_PAGE = re.compile(rb"\s*<(!doctype|html|\?xml)", re.IGNORECASE)
_LFS_POINTER = b"version https://git-lfs"
_SAMPLED_BYTES = 2_000
_SAMPLED_ROWS = 100
_PROMPT_KEYS = {*CHAT_KEYS, *TEXT_KEYS, *BODY_KEYS, "turns", "payloads"}
_COUNT = re.compile(r"[-+\d\s.,'’]*(e[-+]?\d+)?\s*(tok\w*)?", re.IGNORECASE)


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkloadFile:
    data: Trace | PromptSet
    format: str
    skipped: list[dict[str, Any]]  # Each has `reason`, `count` and `first_line`.
    notes: list[str]  # What was assumed.
    arrivals_s: Floats | None  # Of a trace's requests, in order, if they have a common clock.


def read_workload_file(
    source: Path | BinaryIO, *, name: str = "", expect: Kind | None = None, options: ReadOptions = NO_OPTIONS
) -> WorkloadFile:
    document = open_document(source, name)
    if _WEB_PAGE.match(document.data) or document.data.startswith(_LFS_POINTER):
        raise document.problem("it is a web page or a Git LFS pointer, not the data. Download the raw file.")
    header = find_header(document, TRACE_ROLES)
    # Broken JSON is read as JSON, so that the message is about that.
    in_json = looks_like_json(document) or (document.suffix in _JSON_SUFFIXES and header.known < 2)
    is_table = document.suffix in _TABLE_SUFFIXES or header.known == len(TRACE_ROLES)
    if not in_json and not is_table and not (header.known == 2 and header.line == 1):
        # Any text would pass for prompts, so whatever resembles a table is read as one, and fails as one.
        if expect == "prompts" or not (expect or header.known == 2 or _has_rows_of_figures(document)):
            return _file(document, read_text_prompts(document), "text prompts")
        return _trace_file(document, read_delimited(document, TRACE_ROLES), options)
    if not in_json and header.known < 2:
        header = max(header, find_header(document, ("text", "prompt_tokens")), key=lambda each: each.known)

    def values(document: Document, layout: str, *, long_lines: bool = True) -> Values:
        rows = each_value(document, long_lines=long_lines) if in_json else each_row(document, header)
        return plain_rows(document, rows, layout) if layout else rows

    scratch = Document(name=document.name, data=document.data)  # A sample counts no row as skipped.
    layout = layout_of(islice(values(scratch, ""), 2))
    sample = [value for _, value in islice(values(scratch, layout), _SAMPLED_ROWS)]
    del scratch
    if any(map(is_vllm_result, sample)):
        raise document.problem("it is a result of `vllm bench serve`, not a workload. Import it as a run.")
    has_prompts, names = _look_into(sample)
    roles = roles_among(names if in_json or layout or has_prompts else header.names)
    needed = [role for role in TRACE_ROLES if role != "time" or role in roles or "session" not in roles]
    has_trace = roles >= {*needed}
    if expect == "prompts" and has_trace and not has_prompts:
        raise document.problem("it is a trace, with token counts but no text. Give it as a trace (--trace).")
    if expect == "trace" and has_prompts and not has_trace:
        raise document.problem("it holds prompts, but a trace needs a time and two token counts. Give it as prompts.")
    if expect == "prompts" and not (in_json or has_prompts or is_table):
        return _file(document, read_text_prompts(document), "text prompts")
    if expect == "prompts" or (has_prompts and not has_trace):
        data = read_prompt_rows(document, values(document, layout, long_lines=bool(layout)), options)
        is_json = in_json and document.suffix != ".parquet"
        return _file(document, data, layout or ("JSON Lines prompts" if is_json else "table of prompts"))
    if has_prompts and not expect:
        document.notes.append("The file also holds the prompts' text. Give it as prompts (--prompts) to send that.")
    if in_json or layout:
        rows = values(document, layout, long_lines=bool(layout))
        return _trace_file(
            document, read_json_table(document, needed, ignored=OUTCOME_ROLES, values=rows), options, layout
        )
    return _trace_file(document, read_delimited(document, needed, ignored=OUTCOME_ROLES), options)


def _trace_file(document: Document, table: Table, options: ReadOptions, layout: str = "") -> WorkloadFile:
    document.data = b""  # The table has what is needed, and the rest may be hundreds of megabytes.
    trace, arrivals_s = read_trace(table, options)
    return _file(document, trace, layout or trace_format(table), arrivals_s)


def _file(document: Document, data: Trace | PromptSet, format: str, arrivals_s: Floats | None = None) -> WorkloadFile:
    return WorkloadFile(
        data=data, format=format, skipped=document.skipped(), notes=document.notes, arrivals_s=arrivals_s
    )


def _look_into(sample: list[Any]) -> tuple[bool, list[str]]:
    """Whether the rows hold prompts, and their keys that do not: `input` and `prompt` may be text or a count."""
    rows = [flattened(row) if isinstance(row, dict) else {"prompt": row} for row in sample]
    names = list(dict.fromkeys(name for row in rows for name in row))
    texts = [name for name in names if plain_keys({name: 0}).keys() & _PROMPT_KEYS and _holds_text(rows, name)]
    return bool(texts), [name for name in names if name not in texts and any(row.get(name) is not None for row in rows)]


def _holds_text(rows: list[dict[str, Any]], name: str) -> bool:
    cells = [row[name] for row in rows if row.get(name) is not None]
    return 2 * sum(not _COUNT.fullmatch(str(cell)) for cell in cells) > len(cells)


def _has_rows_of_figures(document: Document) -> bool:
    heads = (line[:_SAMPLED_BYTES].decode(errors="ignore").strip() for line in islice(document.lines(), HEAD_LINES))
    lines = [line for line in heads if line]
    return 3 * sum(map(_is_row_of_figures, lines)) >= len(lines)


def _is_row_of_figures(line: str) -> bool:
    cells, words = re.split(r"[,;\t|]", line), re.split(r"[\s=]+", line)
    if sum(bool(_FIGURES.fullmatch(cell)) for cell in cells) >= min(2, len(cells)):
        return True
    figures = sum(bool(_FIGURES.fullmatch(word)) for word in words)
    return figures >= len(TRACE_ROLES) and 2 * figures >= len(words)
