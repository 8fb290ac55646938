"""Reads the runs in a file: results of `vllm bench serve`, or records as we export them."""

from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from benchmarks.files.delimited import read_delimited
from benchmarks.files.document import open_document
from benchmarks.files.imported_run import ImportedRun
from benchmarks.files.json_table import read_json_table
from benchmarks.files.json_values import first_values, looks_like_json
from benchmarks.files.names import RECORD_ROLES
from benchmarks.files.options import NO_OPTIONS, ReadOptions
from benchmarks.files.record_tables import read_record_runs
from benchmarks.files.vllm_results import is_vllm_result, read_vllm_runs


def read_runs(source: Path | BinaryIO, *, name: str = "", options: ReadOptions = NO_OPTIONS) -> list[ImportedRun]:
    document = open_document(source, name)
    if not looks_like_json(document):
        runs = read_record_runs(read_delimited(document, RECORD_ROLES), options)
    elif any(map(is_vllm_result, first_values(document))):
        runs = read_vllm_runs(document)
    else:
        runs = read_record_runs(read_json_table(document, RECORD_ROLES), options)
    skips = [
        f"Skipped {skip['count']:,} of the file's rows, first at line {skip['first_line']}: {skip['reason']}."
        for skip in document.skipped()
    ]
    return [replace(run, notes=[*skips, *document.notes, *run.notes]) for run in runs]
