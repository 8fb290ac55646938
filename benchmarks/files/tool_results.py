"""What AIPerf and GuideLLM save of each request, and the records that any such tool's requests make."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from benchmarks.files.document import Document
from benchmarks.files.json_rows import each_value
from benchmarks.files.options import MAX_SPAN_S
from benchmarks.files.record_files import ImportedRun, gap_columns, with_turns
from benchmarks.files.table import well_formed
from benchmarks.record_layout import NOT_KNOWN, ONE_OF_MANY, UNFINISHED
from benchmarks.records import UNTIMED, Records
from benchmarks.server_info import MAX_MESSAGE_CHARS
from benchmarks.workloads.lengths import MAX_TOKENS
from benchmarks.workloads.spec import Load

AIPERF, GUIDELLM, VLLM = "AIPerf", "GuideLLM", "vllm bench serve"
REMEDIES = {
    AIPERF: "Import profile_export.jsonl, which AIPerf writes beside it unless --export-level is summary.",
    GUIDELLM: "Import the benchmarks.json of a run that kept every request, with no sample size.",
    VLLM: "Run `vllm bench serve` again with --save-result --save-detailed.",
}
_MAX_LABELS = 1_000
_BURST_GAP_S = 0.0002
_FEWEST_IN_BURST = 4

Seconds = Annotated[float, msgspec.Meta(ge=0, le=MAX_SPAN_S)]
Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
ClockS = Annotated[float, msgspec.Meta(ge=0, le=1e10)]
_ClockNs = Annotated[float, msgspec.Meta(ge=0, le=1e19)]
_Ms = Annotated[float, msgspec.Meta(ge=0, le=MAX_SPAN_S * 1000)]
_TurnIndex = Annotated[int, msgspec.Meta(ge=0, lt=2**16 - 2)]
_Result = TypeVar("_Result")


class Request(NamedTuple):
    sent_s: float
    took_s: float
    ttft_s: float | None
    prompt_tokens: int | None
    output_tokens: int | None
    status: str = ""
    error: str = ""
    gaps_s: Sequence[float] = ()
    cached_tokens: int | None = None
    session: str | None = None
    turn_index: int | None = None


def converted(document: Document, value: Any, kind: type[_Result], tool: str, line: int) -> _Result:
    try:
        return msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise document.problem(f"this result is damaged ({error}). {REMEDIES[tool]}", line=line) from None


def imported_run(requests: list[Request], load: Load, tool: str, **known: Any) -> ImportedRun:
    knobs = {"rate": load.rate_rps} if load.rate_rps else {"concurrency": load.concurrency} if load.concurrency else {}
    return ImportedRun(records=_records(requests), load=load, knobs=dict(knobs), origin=tool, **known)


def _records(requests: list[Request]) -> Records:
    given = Request(*zip(*sorted(requests, key=lambda each: each.sent_s), strict=True))._asdict()
    labels, sessions = {"": 0, ONE_OF_MANY: 1}, dict.fromkeys(given["session"] if any(given["turn_index"]) else ())
    numbers = {name: number for number, name in enumerate(sessions, 1) if name}

    def floats(name: str, absent: float = np.nan) -> np.ndarray:
        return np.nan_to_num(np.array(given[name], float), nan=absent)

    def label(text: str) -> int:
        text = "".join(filter(str.isprintable, well_formed(text)))[:MAX_MESSAGE_CHARS]
        return labels.setdefault(text, len(labels)) if len(labels) < _MAX_LABELS else labels.get(text, 1)

    status, errors = (np.array(list(map(label, given[name]))) for name in ("status", "error"))
    ttft_s, tokens = floats("ttft_s"), floats("output_tokens")
    records = Records.from_columns(
        labels=tuple(labels),
        due_s=floats("sent_s"),
        ended_s=floats("sent_s") + floats("took_s"),
        ttft_s=ttft_s,
        e2e_s=np.where(status, np.nan, floats("took_s")),
        prompt_tokens=floats("prompt_tokens", 0),
        output_tokens=np.where(np.isnan(tokens), [len(each) + bool(each) for each in given["gaps_s"]], tokens),
        estimated=np.isnan(tokens) & (status == 0),
        burst_tokens=np.where(np.isnan(ttft_s) & (status == 0), UNTIMED, list(map(_burst_tokens, given["gaps_s"]))),
        status=status,
        error=errors,
        cached_tokens=floats("cached_tokens", NOT_KNOWN),
        session=[numbers.get(name, 0) for name in given["session"]],
        turn=floats("turn_index", 0) + 1,
        **gap_columns(given["gaps_s"], ttft_s),
    )
    return with_turns(records)


def _burst_tokens(gaps_s: Sequence[float]) -> int:
    """A few may come together by chance, and the TPOT then stays as the tool gives it."""
    count = sum(1 for _ in takewhile(lambda gap_s: gap_s < _BURST_GAP_S, gaps_s))
    return count if count >= _FEWEST_IN_BURST else 0


class _Duration(msgspec.Struct):
    value: _Ms
    unit: Literal["ms"]


class _Durations(msgspec.Struct):
    value: list[_Ms]
    unit: Literal["ms"]


class _Count(msgspec.Struct):
    value: Tokens


class _AiperfMetrics(msgspec.Struct):
    """Its `inter_token_latency` is a request's mean, which is our TPOT."""

    request_latency: _Duration | None = None
    time_to_first_token: _Duration | None = None
    inter_chunk_latency: _Durations | None = None
    input_sequence_length: _Count | None = None
    output_sequence_length: _Count | None = None
    usage_prompt_cache_read_tokens: _Count | None = None


class _AiperfMetadata(msgspec.Struct):
    request_start_ns: _ClockNs
    request_end_ns: _ClockNs
    credit_issued_ns: _ClockNs | None = None
    benchmark_phase: str = ""
    profiling_index: int | None = None
    was_cancelled: bool = False
    x_correlation_id: str | None = None
    turn_index: _TurnIndex | None = None


class _AiperfRecord(msgspec.Struct):
    metadata: _AiperfMetadata
    metrics: _AiperfMetrics
    error: dict[str, Any] | None = None


def read_aiperf_runs(document: Document) -> Iterator[ImportedRun]:
    """Each profiling phase is a run."""
    phases: dict[int | None, list[Request]] = defaultdict(list)
    warmups = 0
    for line, value in each_value(document):
        record = converted(document, value, _AiperfRecord, AIPERF, line)
        if record.metadata.benchmark_phase == "warmup":
            warmups += 1
        else:
            phases[record.metadata.profiling_index].append(_aiperf_request(record))
    document.check_enough_kept(sum(map(len, phases.values())))
    for requests in phases.values():
        notes = [f"As in AIPerf, {warmups:,} requests of the warm-up are left out."] * bool(warmups)
        if cancelled := sum(each.status == "cancelled" for each in requests):
            notes.append(f"AIPerf cancelled {cancelled:,} requests, which count as failed, as they do there.")
        requests = _from(min(each.sent_s for each in requests), requests, document)
        yield imported_run(requests, Load(requests=len(requests)), AIPERF, notes=notes)


def _aiperf_request(record: _AiperfRecord) -> Request:
    about, error = record.metadata, record.error
    found = {name: each.value for name, each in msgspec.structs.asdict(record.metrics).items() if each}
    status = "" if "request_latency" in found else "no_reply"
    if about.was_cancelled or error is not None:
        code = (error or {}).get("code")
        status = "cancelled" if about.was_cancelled else f"http_{code}" if code in range(400, 600) else "error"
    sent_ns = (status and about.credit_issued_ns) or about.request_start_ns  # A failure's start may be when it ended.
    return Request(
        sent_s=sent_ns / 1e9,
        took_s=max(about.request_end_ns - sent_ns, 0) / 1e9 if status else found["request_latency"] / 1000,
        ttft_s=found["time_to_first_token"] / 1000 if "time_to_first_token" in found else None,
        prompt_tokens=found.get("input_sequence_length"),
        output_tokens=found.get("output_sequence_length"),
        status=status,
        error=str((error or {}).get("message", "")),
        gaps_s=[gap_ms / 1000 for gap_ms in found.get("inter_chunk_latency", ())],
        cached_tokens=found.get("usage_prompt_cache_read_tokens"),
        session=about.x_correlation_id,
        turn_index=about.turn_index,
    )


class _GuidellmInfo(msgspec.Struct):
    error: str | None = None
    conversation_id: str | None = None
    turn_index: _TurnIndex | None = None


class _GuidellmRequest(msgspec.Struct):
    """Its `inter_token_latency_ms` is a request's mean, which is our TPOT. It keeps no gaps."""

    request_start_time: ClockS | None = None
    request_end_time: ClockS | None = None
    start_time: ClockS | None = None  # These three are where older versions have them.
    end_time: ClockS | None = None
    error: str | None = None
    time_to_first_token_ms: _Ms | None = None
    prompt_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    cached_tokens: Tokens | None = None
    info: _GuidellmInfo = msgspec.field(default_factory=_GuidellmInfo)


class _GuidellmPart(msgspec.Struct):
    """What is read of a benchmark's other parts. Which of them has each depends on the version."""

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


class _GuidellmReport(msgspec.Struct):
    benchmarks: list[_GuidellmBenchmark]


def read_guidellm_runs(document: Document) -> Iterator[ImportedRun]:
    for line, value in each_value(document, long_lines=True):
        for number, each in enumerate(converted(document, value, _GuidellmReport, GUIDELLM, line).benchmarks, 1):
            _check_unsampled(document, each, number)
            yield _guidellm_run(document, each, number)


def _check_unsampled(document: Document, benchmark: _GuidellmBenchmark, number: int) -> None:
    """It samples each outcome apart, so a sample misstates the rates and the share that failed."""
    made = (benchmark.scheduler_metrics or benchmark).requests_made | {"incomplete": 0}  # Some were never sent.
    for kind in ("successful", "errored", "incomplete"):
        total = max(made.get(kind) or 0, (benchmark.metrics or benchmark).request_totals.get(kind) or 0)
        total, kept = max(total, benchmark.request_totals.get(kind) or 0), len(benchmark.requests.get(kind) or ())
        if kept < total:
            message = f"benchmark {number} keeps only {kept:,} of its {total:,} {kind} requests, which would mislead."
            raise document.problem(f"{message} {REMEDIES[GUIDELLM]}")


def _guidellm_run(document: Document, benchmark: _GuidellmBenchmark, number: int) -> ImportedRun:
    requests, config = [], benchmark.config or benchmark.args or benchmark
    for kind, status in (("successful", ""), ("errored", "error"), ("incomplete", UNFINISHED)):
        for each in benchmark.requests.get(kind) or ():
            sent_s, ended_s = each.request_start_time or each.start_time, each.request_end_time or each.end_time
            if not (sent_s and ended_s and sent_s <= ended_s):
                raise document.problem(f"a request of benchmark {number} lacks its times. {REMEDIES[GUIDELLM]}")
            ttft_s = each.time_to_first_token_ms and each.time_to_first_token_ms / 1000
            message = (each.info.error or each.error or "") if status == "error" else ""
            counts = (each.prompt_tokens, each.output_tokens)
            turn = (each.cached_tokens, each.info.conversation_id, each.info.turn_index)
            requests.append(Request(sent_s, ended_s - sent_s, ttft_s, *counts, status, message, (), *turn))
    first_s = min((each.sent_s for each in requests), default=np.inf)
    start_s, end_s = benchmark.start_time or first_s, benchmark.end_time or np.inf
    if not (count := sum(start_s <= each.sent_s <= end_s for each in requests)):
        raise document.problem(f"benchmark {number} measured no request. Run it for longer.")
    strategy, zero_s = config.strategy or config, min(first_s, start_s)
    load = Load(concurrency=1 if strategy.type_ == "synchronous" else strategy.streams, requests=count)
    if strategy.rate:
        load = replace(load, rate_rps=strategy.rate, arrivals="constant" if strategy.type_ == "constant" else "poisson")
    if benchmark.end_time and not load.replays_trace:
        load = replace(load, duration_s=end_s - start_s, requests=None)
    notes = ["GuideLLM keeps no gaps, so ITL is not measured: what it calls ITL is the TPOT here."]
    if outside := len(requests) - count:
        notes.append(f"{outside:,} requests were sent in its warm-up or cool-down, and do not count.")
    model = well_formed(str(config.backend.get("model") or ""))
    load = replace(load, warmup_s=start_s - zero_s)
    run = imported_run(_from(zero_s, requests, document), load, GUIDELLM, model=model, notes=notes)
    # Only now, since a session's later turns show that it did not end with the window.
    return run._replace(records=run.records.where(np.flatnonzero(run.records["due_s"] <= end_s - zero_s)))


def _from(zero_s: float, requests: list[Request], document: Document) -> list[Request]:
    document.check_rows(len(requests))
    if max(each.sent_s + each.took_s for each in requests) - zero_s > MAX_SPAN_S:
        raise document.problem("its requests are over 400 days apart, so a time is damaged. Export it again.")
    return [each._replace(sent_s=each.sent_s - zero_s) for each in requests]
