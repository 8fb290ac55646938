"""What AIPerf and GuideLLM save of each request, as the rows of a records file."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from benchmarks.engines.knobs import Knobs
from benchmarks.files.document import Document
from benchmarks.files.json_rows import Values, each_value, read_json_table
from benchmarks.files.names import RECORD_ROLES
from benchmarks.files.options import NO_OPTIONS
from benchmarks.files.record_files import ImportedRun, read_record_runs
from benchmarks.files.table import well_formed
from benchmarks.record_layout import BURST_GAP_S, UNFINISHED
from benchmarks.workloads.spec import Load

AIPERF, GUIDELLM, VLLM = "AIPerf", "GuideLLM", "vllm bench serve"
REMEDIES = {
    AIPERF: "Import profile_export.jsonl, which AIPerf writes unless --export-level is summary.",
    GUIDELLM: "Import the benchmarks.json of a run that kept every request, with no sample size.",
    VLLM: "Run `vllm bench serve` again with --save-result --save-detailed.",
}
_FEWEST_IN_BURST = 4
_AIPERF_COLUMNS = {  # Its `inter_token_latency` is a request's mean, which is our TPOT. So is GuideLLM's.
    "time_to_first_token": "ttft_ms",
    "request_latency": "e2e_ms",
    "inter_chunk_latency": "gaps_ms",
    "input_sequence_length": "prompt_tokens",
    "output_sequence_length": "output_tokens",
    "usage_prompt_cache_read_tokens": "cached_tokens",
}

ClockS = Annotated[float, msgspec.Meta(ge=0, le=1e10)]
_Result = TypeVar("_Result")


class _AiperfMetric(msgspec.Struct):
    value: float | list[float]
    unit: str


class _AiperfMetadata(msgspec.Struct):
    request_start_ns: float
    request_end_ns: float
    credit_issued_ns: float | None = None
    benchmark_phase: str = ""
    profiling_index: int | None = None
    was_cancelled: bool = False
    x_correlation_id: str | None = None
    turn_index: int | None = None


class _AiperfRecord(msgspec.Struct):
    metadata: _AiperfMetadata
    metrics: dict[str, Any]
    error: dict[str, Any] | None = None


class _GuidellmRequest(msgspec.Struct):
    request_start_time: ClockS | None = None
    request_end_time: ClockS | None = None
    start_time: ClockS | None = None  # These three are where older versions have them.
    end_time: ClockS | None = None
    error: str | None = None
    time_to_first_token_ms: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    info: dict[str, Any] = {}


class _GuidellmPart(msgspec.Struct):
    """A benchmark, or a part of one. Which part has what depends on the version."""

    strategy: "_GuidellmPart | None" = None
    type_: str = ""
    rate: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None
    streams: Annotated[int, msgspec.Meta(gt=0, le=2**31)] | None = None
    backend: dict[str, Any] = {}
    requests_made: dict[str, int | None] = {}
    request_totals: dict[str, int | None] = {}


class _GuidellmBenchmark(_GuidellmPart):
    requests: dict[str, list[_GuidellmRequest] | None] = {}
    start_time: ClockS | None = None  # After the warm-up,
    end_time: ClockS | None = None  # and before the cool-down.
    config: _GuidellmPart | None = None
    args: _GuidellmPart | None = None
    metrics: _GuidellmPart | None = None
    scheduler_metrics: _GuidellmPart | None = None


def converted(document: Document, value: Any, kind: type[_Result], tool: str, line: int) -> _Result:
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise document.problem(f"this result is damaged ({error}). {REMEDIES[tool]}", line=line) from None


def run_of_rows(document: Document, rows: Values, load: Load, tool: str, notes: list[str], model: str) -> ImportedRun:
    (run,) = read_record_runs(read_json_table(document, RECORD_ROLES, values=rows), NO_OPTIONS)
    knobs: Knobs = {"concurrency": load.concurrency} if load.concurrency else {}
    knobs = {"rate": load.rate_rps} if load.rate_rps else knobs
    return run._replace(load=load, knobs=knobs, origin=tool, notes=run.notes + notes, model=well_formed(model))


def burst_tokens(gaps: list[float], per_second: int = 1) -> int:
    """A few may come together by chance, and the TPOT then stays as the tool gives it."""
    count = sum(1 for _ in takewhile(lambda gap: gap < BURST_GAP_S * per_second, gaps))
    return count if count >= _FEWEST_IN_BURST else 0


def read_aiperf_runs(document: Document) -> Iterator[ImportedRun]:
    """Each profiling phase is a run."""
    phases, warmups = defaultdict[int | None, list[tuple[int, dict[str, Any]]]](list), 0
    for line, value in each_value(document):
        record = converted(document, value, _AiperfRecord, AIPERF, line)
        if record.metadata.benchmark_phase == "warmup":
            warmups += 1
        else:
            phases[record.metadata.profiling_index].append((line, _aiperf_row(document, record, line)))
    for rows in phases.values():
        notes = [f"As in AIPerf, the {warmups:,} requests of the warm-up are left out."] * bool(warmups)
        if cancelled := sum(row["status"] == "cancelled" for _, row in rows):
            notes.append(f"AIPerf cancelled {cancelled:,} requests, which count as failed, as they do there.")
        yield run_of_rows(document, rows, Load(requests=len(rows)), AIPERF, notes, "")


def _aiperf_row(document: Document, record: _AiperfRecord, line: int) -> dict[str, Any]:
    about, error, row = record.metadata, record.error or {}, dict[str, Any].fromkeys(_AIPERF_COLUMNS.values())
    for name, column in ((name, column) for name, column in _AIPERF_COLUMNS.items() if name in record.metrics):
        metric = converted(document, record.metrics[name], _AiperfMetric, AIPERF, line)
        if not column.endswith(f"_{metric.unit}") or isinstance(metric.value, list) != (column == "gaps_ms"):
            raise document.problem(f"'{name}' has another unit or form than AIPerf gives it. Correct it.", line=line)
        row[column] = metric.value
    code, sent_ns = error.get("code"), about.request_start_ns
    failure = f"http_{code}" if code in range(400, 600) else "error" * bool(error)
    if status := "cancelled" if about.was_cancelled else failure:  # Its start may be when it failed.
        sent_ns = about.credit_issued_ns or sent_ns
        row["e2e_ms"] = (about.request_end_ns - sent_ns) / 1e6
    row |= {"start_s": sent_ns / 1e9, "status": status, "error": error.get("message")}
    row |= {"session": about.x_correlation_id, "turn": about.turn_index}
    return row | {"burst_tokens": burst_tokens(row["gaps_ms"] or [], 1000)}


def read_guidellm_runs(document: Document) -> Iterator[ImportedRun]:
    for line, value in each_value(document, long_lines=True):
        found = value.get("benchmarks") if isinstance(value, dict) else None
        for number, each in enumerate(converted(document, found, list[_GuidellmBenchmark], GUIDELLM, line), 1):
            rows = list(_guidellm_rows(document, each, number))
            first_s = min((row["start_s"] for row in rows), default=np.inf)
            start_s, end_s = each.start_time or first_s, each.end_time or np.inf
            if not (count := sum(start_s <= row["start_s"] <= end_s for row in rows)):
                raise document.problem(f"benchmark {number} measured no request. Run it for longer.")
            config, zero_s = each.config or each.args or each, min(first_s, start_s)
            load = replace(_guidellm_load(config.strategy or config), requests=count, warmup_s=start_s - zero_s)
            if each.end_time and not load.replays_trace:
                load = replace(load, duration_s=end_s - start_s, requests=None)
            notes = ["GuideLLM keeps no gaps, so ITL is not measured: what it calls ITL is the TPOT here."]
            if outside := len(rows) - count:
                notes.append(f"Its warm-up and cool-down are left out: {outside:,} of its {len(rows):,} requests.")
            moved = ((line, row | {"start_s": row["start_s"] - zero_s}) for row in rows)
            run = run_of_rows(document, moved, load, GUIDELLM, notes, str(config.backend.get("model") or ""))
            # Only now, since a session's later turns show that it did not end with the window.
            yield run._replace(records=run.records.where(np.flatnonzero(run.records["due_s"] <= end_s - zero_s)))


def _guidellm_rows(document: Document, benchmark: _GuidellmBenchmark, number: int) -> Iterator[dict[str, Any]]:
    made = (benchmark.scheduler_metrics or benchmark).requests_made | {"incomplete": 0}  # Some were never sent.
    totals = (made, benchmark.request_totals, (benchmark.metrics or benchmark).request_totals)
    for kind, status in (("successful", "ok"), ("errored", "error"), ("incomplete", UNFINISHED)):
        kept, total = benchmark.requests.get(kind) or [], max(each.get(kind) or 0 for each in totals)
        if len(kept) < total:  # It samples each outcome apart, which misstates the rates and the share that failed.
            message = f"benchmark {number} keeps only {len(kept):,} of its {total:,} {kind} requests."
            raise document.problem(f"{message} {REMEDIES[GUIDELLM]}")
        for each in kept:
            sent_s, ended_s = each.request_start_time or each.start_time, each.request_end_time or each.end_time
            if not (sent_s and ended_s):
                raise document.problem(f"a request of benchmark {number} lacks its times. {REMEDIES[GUIDELLM]}")
            row = {name: getattr(each, name) for name in ("prompt_tokens", "output_tokens", "cached_tokens")}
            row |= {"start_s": sent_s, "ttft_ms": each.time_to_first_token_ms, "e2e_s": ended_s - sent_s}
            row |= {"status": status, "error": each.info.get("error") or each.error}
            yield row | {"session": each.info.get("conversation_id"), "turn": each.info.get("turn_index")}


def _guidellm_load(strategy: _GuidellmPart) -> Load:
    if strategy.rate:
        return Load(rate_rps=strategy.rate, arrivals="constant" if strategy.type_ == "constant" else "poisson")
    return Load(concurrency=1 if strategy.type_ == "synchronous" else strategy.streams)
