import io
import json

import pytest

from benchmarks.errors import BadInput
from benchmarks.files.run_files import read_runs
from benchmarks.reports.summary import summarise
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load

EPOCH_S = 1_800_000_000


def imported(*values):
    text = "\n".join(each if isinstance(each, str) else json.dumps(each) for each in values)
    return read_runs(io.BytesIO(text.encode()))


def report_of(run, *slo):
    return summarise(run.records, load=run.load, slo=parse_slo(slo), conditions=run.conditions)


def aiperf(start_s, *, error=None, without=(), unit="ms", **metadata):
    times = {"request_start_ns": (EPOCH_S + start_s) * 10**9, "request_end_ns": (EPOCH_S + start_s + 1) * 10**9}
    durations = {"time_to_first_token": 100, "request_latency": 700, "inter_token_latency": 200}
    durations["inter_chunk_latency"] = [50, 500, 50]
    counts = {"input_sequence_length": 80, "output_sequence_length": 4, "usage_prompt_cache_read_tokens": 20}
    metrics = {key: {"value": value, "unit": unit} for key, value in durations.items() if key not in without}
    metrics |= {key: {"value": value, "unit": "tokens"} for key, value in counts.items()}
    about = {"benchmark_phase": "profiling", "x_correlation_id": str(start_s), "turn_index": 0} | times | metadata
    return {"metadata": about, "metrics": {} if error else metrics, "error": error}


def guidellm_request(start_s, **info):
    times = {"request_start_time": EPOCH_S + start_s, "request_end_time": EPOCH_S + start_s + 0.5}
    figures = {"time_to_first_token_ms": 200, "inter_token_latency_ms": 100, "prompt_tokens": 80, "output_tokens": 4}
    return times | figures | {"info": info}


def guidellm(strategy, **more):
    """Measured from 1 s to 5 s."""
    requests = {
        "successful": [guidellm_request(start_s) for start_s in (0, 1, 2, 3, 6)],
        "errored": [guidellm_request(2.5, error="Server error '503'")],
        "incomplete": [guidellm_request(4.75, error="Request was cancelled")],
        "total": None,
    }
    config = {"strategy": strategy, "backend": {"model": "m"}}
    return {"config": config, "start_time": EPOCH_S + 1, "end_time": EPOCH_S + 5, "requests": requests} | more


def test_aiperfs_gaps_are_its_chunks_and_its_itl_is_tpot():
    (run,) = imported(aiperf(5), aiperf(0, benchmark_phase="warmup"), aiperf(3))
    report = report_of(run)
    assert (run.origin, run.records["due_s"].tolist(), report["sessions"]) == ("AIPerf", [0, 2], None)
    assert [report[f"{each}_ms"]["max"] for each in ("ttft", "tpot", "itl")] == pytest.approx([100, 200, 500])
    assert (report["itl_ms"]["count"], report["prefix_cache"]["hit_rate"]) == (6, 0.25)
    assert run.notes == ["As in AIPerf, the 1 requests of the warm-up are left out."]


def test_aiperfs_errors_and_cancellations_fail_and_end_no_session_well():
    (run,) = imported(
        aiperf(0, x_correlation_id="a"),
        aiperf(1, x_correlation_id="a", turn_index=1),
        aiperf(3, x_correlation_id="b", error={"code": 503, "message": "busy"}, credit_issued_ns=(EPOCH_S + 2) * 10**9),
        aiperf(4, x_correlation_id="b", turn_index=1),
        aiperf(5, error={"code": 499}, was_cancelled=True),
        aiperf(6, without=["request_latency"]),
    )
    report = report_of(run)
    assert sorted(each["kind"] for each in report["errors"]) == ["cancelled", "http_503", "no_reply"]
    assert (report["sessions"]["started"], report["sessions"]["completed"], run.records["due_s"][2]) == (4, 1, 2)


def test_each_of_aiperfs_phases_is_a_run_and_a_broken_line_may_have_been_late():
    first, second = imported(aiperf(0, profiling_index=0), aiperf(9, profiling_index=1), '{"metadata": {"requ')
    assert (len(first.records), second.records["due_s"][0], first.skipped_rows) == (1, 0, 1)


def test_aiperf_without_streaming_has_no_ttft_to_pass():
    unstreamed = [aiperf(n, without=["time_to_first_token", "inter_chunk_latency"]) for n in range(40)]
    report = report_of(*imported(*unstreamed), "ttft:p50<=9s", "itl:p50<=9s", "e2e:p50<=9s")
    assert [each["verdict"] for each in report["objectives"]] == ["inconclusive", "inconclusive", "met"]


def test_each_guidellm_benchmark_is_a_run_over_its_own_window():
    strategies = [{"type_": "constant", "rate": 2}, {"type_": "concurrent", "streams": 8}]
    paced, closed = imported(json.dumps({"benchmarks": list(map(guidellm, strategies))}, indent=1))
    assert paced.load == Load(rate_rps=2, arrivals="constant", warmup_s=1, duration_s=4)
    assert (closed.knobs, closed.model, closed.origin) == ({"concurrency": 8}, "m", "GuideLLM")
    report = report_of(paced)
    assert report["requests"] == {"sent": 5, "ok": 3, "failed": 1, "unfinished": 1}
    assert (report["throughput_rps"], report["tpot_ms"]["p50"]) == pytest.approx((0.75, 100))
    assert (report["itl_ms"], report["max_itl_ms"]) == (None, None)


def test_a_guidellm_benchmark_with_no_load_counts_only_what_was_measured():
    (run,) = imported({"benchmarks": [guidellm({"type_": "throughput"})]})
    assert report_of(run)["requests"]["sent"] == 5


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"aiperf_version": "0.13.0", "request_throughput": {"avg": 8}}, "profile_export.jsonl"),
        ({"metadata": {"request_start_ns": 1}, "payload": {}}, "profile_export.jsonl"),
        ("Metric,avg,min,max\nRequest Latency (ms),1,1,1", "profile_export.jsonl"),
        (aiperf(0, unit="sec"), "another unit"),
        (aiperf(0, benchmark_phase="warmup"), "holds no requests"),
        ("Run Info,Run Info\nRun ID,Run Index", "benchmarks.json"),
        ({"benchmarks": []}, "holds no requests"),
        ({"benchmarks": [guidellm({}, request_totals={"errored": 9})]}, "only 1 of its 9 errored"),
        ({"benchmarks": [guidellm({}, scheduler_metrics={"requests_made": {"successful": 9}})]}, "5 of its 9"),
        ({"benchmarks": [guidellm({}, requests={"successful": [{}]})]}, "lacks its times"),
    ],
)
def test_a_result_without_all_its_requests_is_refused(value, message):
    with pytest.raises(BadInput, match=message):
        imported(value)


@pytest.mark.shared_data
@pytest.mark.parametrize("name", ["aiperf.jsonl", "guidellm.json"])
def test_the_oldest_layouts_import(shared, name):
    report = report_of(*read_runs(shared / "cases" / name))
    assert (report["requests"]["ok"], report["e2e_ms"]["p50"]) == (4, pytest.approx(300))
