"""Reads the runs in a file: the results of `vllm bench serve`, AIPerf or GuideLLM, or records as we export them."""

import heapq
import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np

from benchmarks.errors import BadInput
from benchmarks.files import tool_results
from benchmarks.files.delimited import read_delimited
from benchmarks.files.document import Document, open_document
from benchmarks.files.json_rows import each_value, looks_like_json, read_json_table
from benchmarks.files.names import RECORD_ROLES
from benchmarks.files.options import MAX_RUNS, MAX_SPAN_S, NO_OPTIONS, ReadOptions
from benchmarks.files.record_files import ImportedRun, read_record_runs
from benchmarks.files.tool_results import AIPERF, GUIDELLM, REMEDIES, VLLM, ClockS
from benchmarks.records import Floats, Mask
from benchmarks.units import format_digits
from benchmarks.workloads.lengths import MAX_TOKENS
from benchmarks.workloads.spec import Load

_NOTABLE_SHARE = 0.01
_SAMPLED_ROWS = 20
_SUMMARY_TABLES = {AIPERF: re.compile(rb"Metric\W+(avg|Value)\b"), GUIDELLM: re.compile(rb"Run Info\W")}
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_SPAN_S)]
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class _VllmResult(msgspec.Struct, kw_only=True):
    """Older versions lack `start_times`, `latencies` and `queue_times`."""

    input_lens: list[_Tokens]
    output_lens: list[_Tokens]  # 0 for a failure.
    ttfts: list[_Seconds]  # These and the latencies count from the start time, so they leave out the queue time.
    itls: list[list[_Seconds]] | None = None
    latencies: list[_Seconds] | None = None
    start_times: list[ClockS] | None = None  # When sent, on a monotonic clock.
    queue_times: list[float] | None = None  # Waiting in the client for a place under --max-concurrency.
    errors: list[str | None] | None = None
    duration: _Seconds | None = None
    model_id: str | None = None
    request_rate: Annotated[float, msgspec.Meta(gt=0)] = math.inf
    burstiness: float = 1.0
    max_concurrency: Annotated[int, msgspec.Meta(ge=0, le=2**31)] | None = None


def read_runs(source: Path | BinaryIO, *, name: str = "", options: ReadOptions = NO_OPTIONS) -> list[ImportedRun]:
    document = open_document(source, name)
    runs = list(islice(_runs_in(document, options), MAX_RUNS + 1))
    if len(runs) > MAX_RUNS:
        raise document.problem(f"it holds more than {MAX_RUNS:,} runs. Import a part of it.")
    document.check_enough_kept(sum(len(run.records) for run in runs))
    skips = [
        f"Skipped {skip['count']:,} of the file's rows, first at line {skip['first_line']}: {skip['reason']}."
        for skip in document.skipped()
    ]
    skipped_rows = sum(skip["count"] for skip in document.skipped())
    return [run._replace(notes=[*skips, *document.notes, *run.notes], skipped_rows=skipped_rows) for run in runs]


def results_tool(value: Any) -> str:
    """The tool that wrote this JSON value, if it is one's result."""
    keys = value if isinstance(value, dict) else {}
    is_record = isinstance(keys.get("metadata"), dict) and "request_start_ns" in keys["metadata"]
    if is_record or "aiperf_version" in keys or isinstance(keys.get("request_throughput"), dict):
        return AIPERF
    return VLLM if "ttfts" in keys or "request_throughput" in keys else GUIDELLM if "benchmarks" in keys else ""


def _runs_in(document: Document, options: ReadOptions) -> Iterator[ImportedRun]:
    if not looks_like_json(document):
        if tool := next((tool for tool, head in _SUMMARY_TABLES.items() if head.match(document.data)), ""):
            raise _only_totals(document, tool)
        return read_record_runs(read_delimited(document, RECORD_ROLES), options)
    sample = each_value(Document(name=document.name, data=document.data), long_lines=True)  # It counts no skips.
    first: Any = next((value for _, value in islice(sample, _SAMPLED_ROWS) if results_tool(value)), {})
    if not (tool := results_tool(first)):
        return read_record_runs(read_json_table(document, RECORD_ROLES), options)
    if tool == AIPERF and "metrics" not in first:
        raise _only_totals(document, tool)
    readers = {AIPERF: tool_results.read_aiperf_runs, GUIDELLM: tool_results.read_guidellm_runs, VLLM: _read_vllm_runs}
    return readers[tool](document)


def _only_totals(document: Document, tool: str, line: int | None = None) -> BadInput:
    return document.problem(f"this result of {tool} has no times for each request. {REMEDIES[tool]}", line=line)


def _read_vllm_runs(document: Document) -> Iterator[ImportedRun]:
    """With --append-result, a file holds one result a line."""
    for line, value in each_value(document, long_lines=True):
        if results_tool(value) != VLLM or not value.get("ttfts"):
            raise _only_totals(document, VLLM, line)
        result, remedy = tool_results.converted(document, value, _VllmResult, VLLM, line), REMEDIES[VLLM]
        if result.latencies is None and result.itls is None:
            raise document.problem(f"this result has neither 'latencies' nor 'itls'. {remedy}", line=line)
        document.check_rows(count := len(result.ttfts))
        for name, values in msgspec.structs.asdict(result).items():
            if isinstance(values, list) and len(values) != count:
                raise document.problem(
                    f"'{name}' has {len(values):,} entries, but 'ttfts' {count:,}. {remedy}", line=line
                )
        yield _run(document, result, line)


def _run(document: Document, result: _VllmResult, line: int) -> ImportedRun:
    notes: list[str] = []
    gaps_s = result.itls or [[]] * len(result.ttfts)
    e2e_s = np.array(result.latencies or np.add(result.ttfts, list(map(sum, gaps_s))))
    # vLLM keeps whole tracebacks, whose last line names the cause.
    causes = ((each or "").strip().rpartition("\n")[2] for each in result.errors or [""] * len(e2e_s))
    errors = ["".join(filter(str.isprintable, each)) for each in causes]
    failed, sent_s = (np.array(errors) != "") | (np.array(result.output_lens) == 0), _sent_s(result, e2e_s, notes)
    notes += _differences(result, float((sent_s + e2e_s).max()), failed)
    columns: dict[str, list[Any]] = {"start_s": sent_s.tolist(), "ttft_s": result.ttfts, "e2e_s": e2e_s.tolist()}
    columns |= {"prompt_tokens": result.input_lens, "output_tokens": result.output_lens, "error": errors}
    columns |= {"gaps_s": gaps_s, "burst_tokens": list(map(tool_results.burst_tokens, gaps_s))}
    columns["status"] = np.where(failed, "error", "ok").tolist()
    rows = ((line, dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True))
    return tool_results.run_of_rows(document, rows, _load(result), VLLM, notes, result.model_id or "")


def _sent_s(result: _VllmResult, e2e_s: Floats, notes: list[str]) -> Floats:
    if result.start_times and any(result.start_times):
        starts_s = np.array(result.start_times)
        return np.maximum(starts_s - starts_s[starts_s > 0].min(), 0)  # A request that never left has 0.
    notes.append(
        "This version of vllm bench serve saved no start times, so they are estimated from its load and duration. "
        "The latencies are as measured; the timeline is not."
    )
    free_at_s, sent_s = [0.0] * min(result.max_concurrency or len(e2e_s), len(e2e_s)), np.zeros(len(e2e_s))
    for row, took_s in enumerate(e2e_s):
        sent_s[row] = max(heapq.heappop(free_at_s), row / result.request_rate)
        heapq.heappush(free_at_s, sent_s[row] + took_s)
    later = sent_s > 0
    if result.duration and later.any():  # Stretched until the last request ends when the run did.
        sent_s *= max(float(((result.duration - e2e_s[later]) / sent_s[later]).min()), 0)
    return sent_s


def _load(result: _VllmResult) -> Load:
    requests, limit, shape = len(result.ttfts), result.max_concurrency or None, result.burstiness
    if math.isinf(result.request_rate):
        return Load(requests=requests, concurrency=limit)
    load = Load(requests=requests, rate_rps=result.request_rate, max_in_flight=limit)
    if math.isinf(shape):
        return msgspec.structs.replace(load, arrivals="constant")
    return msgspec.structs.replace(load, arrivals="gamma", burstiness=shape) if 0 < shape != 1 else load


def _differences(result: _VllmResult, span_s: float, failed: Mask) -> list[str]:
    notes = []
    if result.max_concurrency and math.isfinite(result.request_rate):
        waits_s = np.array(result.queue_times or [np.nan] * len(failed))[~failed]
        longest = f" (up to {format_digits(waits_s.max(), 3)} s)" if len(waits_s) and np.isfinite(waits_s).all() else ""
        notes.append(
            f"As in vllm bench serve, latencies leave out the wait for a place under --max-concurrency{longest}. "
            "tailtuner's own runs count that wait."
        )
    if result.duration and abs(result.duration - span_s) > _NOTABLE_SHARE * result.duration:
        notes.append(
            f"vllm bench serve divides by {format_digits(result.duration, 4)} s, "
            f"but the requests span {format_digits(span_s, 4)} s, "
            "so its throughput differs from the one here."
        )
    return notes
