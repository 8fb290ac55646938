"""Reads a file of requests, and tells a trace from prompts."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Literal

from benchmarks.files.delimited import find_header, read_delimited
from benchmarks.files.document import HEAD_LINES, Document, open_document
from benchmarks.files.json_rows import first_values, flattened, looks_like_json, read_json_table
from benchmarks.files.names import OUTCOME_ROLES, TRACE_ROLES, roles_among
from benchmarks.files.options import NO_OPTIONS, ReadOptions
from benchmarks.files.prompts import is_prompt, read_json_prompts, read_text_prompts
from benchmarks.files.run_files import is_vllm_result
from benchmarks.files.traces import read_trace, trace_format
from benchmarks.workloads.data import PromptSet, Trace

Kind = Literal["trace", "prompts"]

_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_FIGURES = re.compile(r'[\s"]*[-+]?\d[-+\d\s.:/TZe"]*')
_WEB_PAGE = re.compile(rb"\s*<(!doctype|html|\?xml)", re.IGNORECASE)
_LFS_POINTER = b"version https://git-lfs"
_SAMPLED_BYTES = 2_000
_IS_A_TRACE = "it is a trace, with token counts but no text. Give it as a trace (--trace)."


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkloadFile:
    data: Trace | PromptSet
    format: str
    skipped: list[dict[str, Any]]  # Each has `reason`, `count` and `first_line`.
    notes: list[str]  # What was assumed.


def read_workload_file(
    source: Path | BinaryIO, *, name: str = "", expect: Kind | None = None, options: ReadOptions = NO_OPTIONS
) -> WorkloadFile:
    document = open_document(source, name)
    if _WEB_PAGE.match(document.data) or document.data.startswith(_LFS_POINTER):
        raise document.problem("it is a web page or a Git LFS pointer, not the data. Download the raw file.")
    in_json = looks_like_json(document)
    if not in_json and document.suffix in _JSON_SUFFIXES and find_header(document, TRACE_ROLES).known < 2:
        in_json = True  # So that the message is about the broken JSON.
    kind = _json_kind(document, expect) if in_json else _text_kind(document, expect)
    data: Trace | PromptSet
    if kind == "trace":
        table = (read_json_table if in_json else read_delimited)(document, TRACE_ROLES, ignored=OUTCOME_ROLES)
        document.data = b""  # The table has what is needed, and the rest may be hundreds of megabytes.
        data, format = read_trace(table, options), trace_format(table)
    elif in_json:
        data, format = read_json_prompts(document), "JSON Lines prompts"
    else:
        data, format = read_text_prompts(document), "text prompts"
    return WorkloadFile(data=data, format=format, skipped=document.skipped(), notes=document.notes)


def _json_kind(document: Document, expect: Kind | None) -> Kind:
    values = first_values(document)
    if any(map(is_vllm_result, values)):
        raise document.problem("it is a result of `vllm bench serve`, not a workload. Import it as a run.")
    has_prompts = any(map(is_prompt, values))
    names = [name for value in values if isinstance(value, dict) for name in flattened(value)]
    has_trace = roles_among([name for name in names if not has_prompts or name.lower() != "prompt"]) >= {*TRACE_ROLES}
    if expect == "prompts" and has_trace and not has_prompts:
        raise document.problem(_IS_A_TRACE)
    if expect == "trace" and has_prompts and not has_trace:
        raise document.problem("it holds prompts, but a trace needs a time and two token counts. Give it as prompts.")
    return expect or ("prompts" if has_prompts and not has_trace else "trace")


def _text_kind(document: Document, expect: Kind | None) -> Kind:
    """Any text would pass for prompts, so whatever resembles a table is read as one, and fails as one."""
    known = find_header(document, TRACE_ROLES).known
    if expect == "prompts" and known == len(TRACE_ROLES):
        raise document.problem(_IS_A_TRACE)
    if expect == "prompts" and document.suffix in _TABLE_SUFFIXES:
        raise document.problem("prompts are not read from a table. Save them as JSON Lines, or one a line as .txt.")
    resembles_table = known >= 2 or document.suffix in _TABLE_SUFFIXES or _has_rows_of_figures(document)
    return expect or ("trace" if resembles_table else "prompts")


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
