"""Reads a file of requests, and tells a trace from prompts."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from benchmarks.files.conversations import BODY_KEYS
from benchmarks.files.delimited import Header, each_row, find_header, read_delimited
from benchmarks.files.document import HEAD_LINES, Document, open_document
from benchmarks.files.json_rows import Values, each_value, flattened, looks_like_json, read_json_table
from benchmarks.files.layouts import decoded, layout_of, plain, plain_rows
from benchmarks.files.names import CHAT_KEYS, OUTCOME_ROLES, TEXT_KEYS, TRACE_ROLES, roles_among
from benchmarks.files.options import NO_OPTIONS, ReadOptions
from benchmarks.files.prompts import TURN_KEYS, read_prompt_rows, read_text_prompts
from benchmarks.files.run_files import results_tool
from benchmarks.files.traces import read_trace, trace_format
from benchmarks.records import Floats
from benchmarks.workloads.data import PREFIX_BLOCK_TOKENS, PromptSet, Trace

Kind = Literal["trace", "prompts"]

_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_FIGURES = re.compile(r'[\s"]*[-+]?\d[-+\d\s.:/TZe"]*')
_WEB_PAGE = re.compile(rb"\s*<(!doctype|html|\?xml)", re.IGNORECASE)
_LFS_POINTER = b"version https://git-lfs"
_SAMPLED_BYTES = 2_000
_FORMAT_1 = "start_s prompt_tokens output_tokens cohort cohorts block_ids block_ends"
_SAMPLED_ROWS = 100
_COUNT = re.compile(r"[-+\d\s.,'’]*(e[-+]?\d+)?\s*(tok\w*)?", re.IGNORECASE)


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkloadFile:
    data: Trace | PromptSet
    format: str
    skipped: list[dict[str, Any]]  # Each has `reason`, `count` and `first_line`.
    notes: list[str]  # What was assumed.
    arrivals_s: Floats | None  # Of a trace's requests, in order, if they have a common clock.

    def packed(self) -> bytes:
        """As format 1 stored it where that can hold it, so that its digest stays and old runs still compare."""
        data = self.data
        if isinstance(data, Trace) and not data.turn and data.block_tokens == PREFIX_BLOCK_TOKENS:
            return msgspec.msgpack.encode({"type": "trace"} | {name: getattr(data, name) for name in _FORMAT_1.split()})
        return msgspec.msgpack.encode(data)


def read_workload_file(
    source: Path | BinaryIO, *, name: str = "", expect: Kind | None = None, options: ReadOptions = NO_OPTIONS
) -> WorkloadFile:
    document = open_document(source, name)
    if _WEB_PAGE.match(document.data) or document.data.startswith(_LFS_POINTER):
        raise document.problem("it is a web page or a Git LFS pointer, not the data. Download the raw file.")
    header = None if looks_like_json(document) else find_header(document, TRACE_ROLES)
    if header and header.known < 2:
        header = max(header, find_header(document, ("text", "prompt_tokens")), key=lambda each: each.known)
        header = None if document.suffix in _JSON_SUFFIXES else header  # So that the message is about the broken JSON.
    is_text, arrivals_s = header and _is_plain_text(document, header, expect), None
    layout, needed = ("", ()) if is_text else _survey(document, header, expect)
    data: Trace | PromptSet
    if is_text:
        data, format = read_text_prompts(document), "text prompts"
    elif not needed:
        data = read_prompt_rows(document, _values(document, header, layout), options)
        format = layout or ("table of prompts" if header or document.suffix == ".parquet" else "JSON Lines prompts")
    else:
        if header and not layout:
            table = read_delimited(document, needed, ignored=OUTCOME_ROLES)
        else:
            table = read_json_table(document, needed, ignored=OUTCOME_ROLES, values=_values(document, header, layout))
        document.data = b""  # The table has what is needed, and the rest may be hundreds of megabytes.
        (data, arrivals_s), format = read_trace(table, options), layout or trace_format(table)
    skipped = document.skipped()
    return WorkloadFile(data=data, format=format, skipped=skipped, notes=document.notes, arrivals_s=arrivals_s)


def _is_plain_text(document: Document, header: Header, expect: Kind | None) -> bool:
    """Any text would pass for prompts, so whatever resembles a table is read as one, and fails as one."""
    known = len(roles_among(header.names) & {*TRACE_ROLES})
    if document.suffix in _TABLE_SUFFIXES or known == len(TRACE_ROLES) or (known == 2 and header.line == 1):
        return False
    return expect == "prompts" or not (expect or known == 2 or _has_rows_of_figures(document))


def _values(document: Document, header: Header | None, layout: str) -> Values:
    rows = each_row(document, header) if header else each_value(document, long_lines=bool(layout))
    return plain_rows(document, rows, layout) if layout else rows


def _survey(document: Document, header: Header | None, expect: Kind | None) -> tuple[str, tuple[str, ...]]:
    """The tool whose layout it has, if any, and the roles that it needs as a trace: none if it is prompts."""
    scratch = Document(name=document.name, data=document.data)  # A sample counts no row as skipped.
    first = list(islice(each_row(scratch, header) if header else each_value(scratch, long_lines=True), 2))
    if tool := next(filter(None, (results_tool(value) for _, value in first)), ""):
        raise document.problem(f"it is a result of {tool}, not a workload. Import it as a run.")
    sample = islice(_values(scratch, header, name := layout_of(first)), _SAMPLED_ROWS)
    rows = [flattened(row) if isinstance(row, dict) else {"prompt": row} for _, row in sample]
    keys = [key for row in rows for key, cell in row.items() if cell is not None or not name]
    texts = {key for key in set(keys) if _holds_text(key, [row[key] for row in rows if row.get(key) is not None])}
    roles = roles_among([key for key in (header.names if header and not name else keys) if key not in texts])
    needed = TRACE_ROLES[1:] if "session" in roles and "time" not in roles else TRACE_ROLES
    has_trace = roles >= {*needed}
    if expect == "prompts" and has_trace and not texts:
        raise document.problem("it is a trace, with token counts but no text. Give it as a trace (--trace).")
    if expect == "trace" and texts and not has_trace:
        raise document.problem("it holds prompts, but a trace needs a time and two token counts. Give it as prompts.")
    if texts and has_trace and not expect:
        document.notes.append("The file also holds the prompts' text. Give it as prompts (--prompts) to send that.")
    return name, () if expect == "prompts" or (texts and not has_trace) else needed


def _holds_text(key: str, cells: list[Any]) -> bool:
    """`input` and `prompt` may be text or a count."""
    if plain(key) in (*BODY_KEYS, *TURN_KEYS):
        return any(isinstance(decoded(cell), dict | list) for cell in cells)
    is_prompt_key = plain(key) in (*CHAT_KEYS, *TEXT_KEYS)
    return is_prompt_key and 2 * sum(not _COUNT.fullmatch(str(cell)) for cell in cells) > len(cells)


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
