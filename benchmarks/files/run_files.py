"""Reads the runs in a file: results of `vllm bench serve`, or records as we export them."""

import heapq
import math
from dataclasses import replace
from itertools import chain, takewhile
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np

from benchmarks.engines.knobs import Knobs
from benchmarks.files.delimited import read_delimited
from benchmarks.files.document import Document, open_document
from benchmarks.files.json_rows import first_values, looks_like_json, read_json_table, value_slices
from benchmarks.files.names import RECORD_ROLES
from benchmarks.files.options import MAX_RUNS, MAX_SPAN_S, NO_OPTIONS, ReadOptions
from benchmarks.files.record_files import ImportedRun, read_record_runs
from benchmarks.files.table import well_formed
from benchmarks.records import Floats, Mask, Records
from benchmarks.server_info import MAX_MESSAGE_CHARS
from benchmarks.units import format_digits
from benchmarks.workloads.lengths import MAX_TOKENS
from benchmarks.workloads.spec import Load

_MAX_MESSAGES = 1_000
_NOTABLE_SHARE = 0.01
_BURST_GAP_S = 0.0002
_FEWEST_IN_BURST = 4
_REMEDY = "Run `vllm bench serve` again with --save-result --save-detailed."
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_SPAN_S)]
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class _VllmResult(msgspec.Struct, kw_only=True):
    """Older versions lack `start_times`, `latencies` and `queue_times`."""

    input_lens: list[_Tokens]
    output_lens: list[_Tokens]  # 0 for a failure.
    ttfts: list[_Seconds]  # These and the latencies count from the start time, so they leave out the queue time.
    itls: list[list[_Seconds]] | None = None
    latencies: list[_Seconds] | None = None
    start_times: list[Annotated[float, msgspec.Meta(ge=0, le=1e10)]] | None = None  # When sent, on a monotonic clock.
    queue_times: list[float] | None = None  # Waiting in the client for a place under --max-concurrency.
    errors: list[str | None] | None = None
    duration: _Seconds | None = None
    model_id: str | None = None
    request_rate: Annotated[float, msgspec.Meta(gt=0)] = math.inf
    burstiness: float = 1.0
    max_concurrency: Annotated[int, msgspec.Meta(ge=0, le=2**31)] | None = None


def read_runs(source: Path | BinaryIO, *, name: str = "", options: ReadOptions = NO_OPTIONS) -> list[ImportedRun]:
    document = open_document(source, name)
    if not looks_like_json(document):
        runs = read_record_runs(read_delimited(document, RECORD_ROLES), options)
    elif any(map(is_vllm_result, first_values(document))):
        runs = _read_vllm_runs(document)
    else:
        runs = read_record_runs(read_json_table(document, RECORD_ROLES), options)
    skips = [
        f"Skipped {skip['count']:,} of the file's rows, first at line {skip['first_line']}: {skip['reason']}."
        for skip in document.skipped()
    ]
    return [replace(run, notes=[*skips, *document.notes, *run.notes]) for run in runs]


def is_vllm_result(value: Any) -> bool:
    return isinstance(value, dict) and ("ttfts" in value or "request_throughput" in value)


def _read_vllm_runs(document: Document) -> list[ImportedRun]:
    """With --append-result, a file holds one result a line."""
    runs = []
    for line, value in chain.from_iterable(value_slices(document, long_lines=True)):
        runs.append(_run(_checked(document, value, line)))
        if len(runs) > MAX_RUNS:
            raise document.problem(f"it holds more than {MAX_RUNS:,} runs. Import a part of it.")
    return runs


def _checked(document: Document, value: Any, line: int) -> _VllmResult:
    if not is_vllm_result(value) or not value.get("ttfts"):
        raise document.problem(f"this result has totals, but no times for each request. {_REMEDY}", line=line)
    try:
        result = msgspec.convert(value, _VllmResult, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise document.problem(f"this result is damaged ({error}). {_REMEDY}", line=line) from None
    if result.latencies is None and result.itls is None:
        raise document.problem(f"this result has neither 'latencies' nor 'itls'. {_REMEDY}", line=line)
    document.check_rows(count := len(result.ttfts))
    for name, values in msgspec.structs.asdict(result).items():
        if isinstance(values, list) and len(values) != count:
            raise document.problem(f"'{name}' has {len(values):,} entries, but 'ttfts' {count:,}. {_REMEDY}", line=line)
    return result


def _run(result: _VllmResult) -> ImportedRun:
    notes: list[str] = []
    ttft_s = np.array(result.ttfts)
    e2e_s = np.array(result.latencies) if result.latencies else ttft_s + [sum(gaps) for gaps in result.itls or ()]
    messages = [_last_line(error or "") for error in result.errors or [""] * len(ttft_s)]
    failed = np.array([bool(message) for message in messages]) | (np.array(result.output_lens) == 0)
    due_s = _sent_s(result, e2e_s, notes)
    labels = {"": 0, "error": 1}
    errors = [labels.setdefault(m, len(labels)) if len(labels) < _MAX_MESSAGES else labels.get(m, 1) for m in messages]
    records = Records.from_columns(
        labels=tuple(labels),
        due_s=due_s,
        ended_s=due_s + e2e_s,
        ttft_s=np.where(failed & (ttft_s == 0), np.nan, ttft_s),
        e2e_s=np.where(failed, np.nan, e2e_s),
        prompt_tokens=result.input_lens,
        output_tokens=result.output_lens,
        burst_tokens=[_burst_tokens(gaps_s) for gaps_s in result.itls] if result.itls else 0,
        status=failed,
        error=errors,
    )
    load = _load(result)
    knobs: Knobs = {"concurrency": load.concurrency} if load.concurrency else {}
    return ImportedRun(
        records=records.where(np.argsort(due_s, kind="stable")),
        load=load,
        knobs={"rate": load.rate_rps} if load.rate_rps else knobs,
        model=well_formed(result.model_id or ""),
        origin="vllm bench serve",
        simulated=False,
        notes=[*notes, *_differences(result, float(records["ended_s"].max()), failed)],
    )


def _burst_tokens(gaps_s: list[float]) -> int:
    """A few may come together by chance, and the TPOT then stays as that tool gives it."""
    count = sum(1 for _ in takewhile(lambda gap_s: gap_s < _BURST_GAP_S, gaps_s))
    return count if count >= _FEWEST_IN_BURST else 0


def _last_line(error: str) -> str:
    """vLLM keeps whole tracebacks, whose last line names the cause."""
    line = well_formed(error).strip().rpartition("\n")[2]
    return "".join(filter(str.isprintable, line))[:MAX_MESSAGE_CHARS]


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
