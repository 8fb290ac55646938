import csv
import io
import json
from itertools import islice
from math import nan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.errors import BadInput
from benchmarks.files.options import ReadOptions
from benchmarks.files.record_files import export_records, gap_columns
from benchmarks.files.run_files import read_runs
from benchmarks.files.workload_files import read_workload_file
from benchmarks.records import Records
from benchmarks.reports.summary import summarise
from benchmarks.slo import parse_slo
from benchmarks.workloads.schedule import open_schedule
from benchmarks.workloads.spec import Load, Workload

KNOBS = {"concurrency": 4, "prefix_caching": True, "gpu_memory_utilization": 0.9}
FORMATS = pytest.mark.parametrize("format", ["csv", "jsonl"])
VLLM = {
    "model_id": "m",
    "request_rate": "inf",
    "max_concurrency": 1,
    "duration": 3.5,
    "input_lens": [10, 20, 30],
    "output_lens": [2, 0, 3],
    "ttfts": [0.25, 0.0, 0.5],
    "itls": [[0.75], [], [1.0, 1.0]],
    "latencies": [1.0, 0.0, 2.5],
    "start_times": [100.0, 101.0, 101.0],
    "queue_times": [0.0, 1.0, 1.0],
    "errors": ["", "Traceback:\n  here\nTimeoutError\n", ""],
}


def two_records(error="=1+1"):
    return Records.from_columns(
        labels=("", "timeout", error, "chat"),
        due_s=[0.5, 1.25],
        sent_s=[0.625, nan],
        ended_s=[2.5, 9.0],
        ttft_s=[0.25, nan],
        e2e_s=[2.0, nan],
        prompt_tokens=[101, 0],
        output_tokens=[8, 2],
        asked_prompt_tokens=[100, 200],
        asked_output_tokens=[10, 20],
        status=[0, 1],
        error=[0, 2],
        cohort=[3, 0],
        estimated=[False, True],
    )


def exported(records, format, **arguments):
    return b"".join(export_records(records, knobs=KNOBS, format=format, **arguments))


def runs_in(text):
    return read_runs(io.BytesIO(text.encode()))


def report_of(run, *slo):
    return summarise(run.records, load=run.load, slo=parse_slo(slo), conditions=run.conditions)


def session_records(**columns):
    """200 sessions of two turns, with a few stalls, and one failure."""
    rng, count = np.random.default_rng(1), 400
    gaps_s = [(0.02 * rng.lognormal(0, 0.3, 20) + (rng.random(20) < 0.003)).tolist() for _ in range(count)]
    return Records.from_columns(
        labels=("", "timeout"),
        due_s=np.arange(count) / 2,
        ttft_s=0.125,
        e2e_s=[nan, *(0.125 + sum(each) for each in gaps_s[1:])],
        status=np.arange(count) == 0,
        prompt_tokens=[100, 150] * 200,
        output_tokens=21,
        session=np.arange(count) // 2 + 1,
        turn=[1, 2] * 200,
        turns=2,
        reusable_tokens=[0, 121] * 200,
        **gap_columns(gaps_s, np.full(count, 0.125)) | columns,
    )


def test_csv_leaves_absent_values_empty_and_formulas_inert():
    assert exported(two_records(), "csv").decode().splitlines() == [
        "start_s,ttft_s,e2e_s,prompt_tokens,output_tokens,status,error,sent_s,cohort,ended_s,asked_prompt_tokens,"
        "asked_output_tokens,estimated,source,concurrency,prefix_caching,gpu_memory_utilization",
        "0.5,0.25,2.0,101,8,ok,,0.625,chat,2.5,100,10,false,measured,4,true,0.9",
        "1.25,,,,2,timeout,'=1+1,,,9.0,200,20,true,measured,4,true,0.9",
    ]


def test_json_lines_have_null_for_absent_values():
    failed = json.loads(exported(two_records(), "jsonl").splitlines()[1])
    assert (failed["e2e_s"], failed["cohort"], failed["error"], failed["concurrency"]) == (None, None, "=1+1", 4)


@FORMATS
def test_an_export_imports_as_the_same_run(format):
    content = exported(two_records(), format, source="simulated")
    (run,) = read_runs(io.BytesIO(content))
    assert (run.knobs, run.load, run.simulated, run.notes) == (KNOBS, Load(concurrency=4, requests=2), True, [])
    assert exported(run.records, format, source="simulated") == content


@FORMATS
@given(error=st.text("=+-@'\",; \t\néa1", min_size=1, max_size=8).filter(lambda text: text == text.rstrip()))
def test_any_message_stays_text_and_comes_back(format, error):
    content = exported(two_records(error), format)
    (run,) = read_runs(io.BytesIO(content))
    assert run.records.labels[run.records["error"][1]] == error
    if format == "csv":
        assert list(csv.DictReader(io.StringIO(content.decode())))[1]["error"][0] not in "=+-@ \t\n"


@FORMATS
def test_an_export_replays_a_failed_request_with_its_asked_lengths(format):
    file = read_workload_file(io.BytesIO(exported(two_records(), format)))
    trace = file.data
    assert (file.format, file.skipped, list(trace.starts_s)) == ("tailtuner records", [], [0, 0.75])
    assert (list(trace.prompts), list(trace.outputs)) == ([101, 200], [8, 20])
    assert [trace.cohort_of(0), trace.cohort_of(1)] == ["chat", ""]


@FORMATS
def test_an_export_keeps_gaps_sessions_and_cache_hits(format):
    records = session_records(cached_tokens=[0, 112] * 200, choices=[1, 2] * 200)
    content, slo = exported(records, format), ("itl:p90<=50ms", "max_itl:p99<=500ms")
    (run,) = read_runs(io.BytesIO(content))
    report = report_of(run, *slo)
    assert (report, run.notes) == (report_of(run._replace(records=records), *slo), [])
    assert [each["verdict"] for each in report["objectives"]] == ["met", "missed"]
    assert (report["itl_ms"]["count"], report["prefix_cache"]["hit_rate"]) == (399 * 20, 22_400 / 49_900)
    assert exported(run.records, format) == content


@FORMATS
def test_an_export_keeps_a_freeze_between_the_last_token_and_the_end_of_the_stream(format):
    (run,) = read_runs(io.BytesIO(exported(session_records(max_itl_s=3, stall_ended_s=3.6), format)))
    assert (len(run.records), report_of(run, "max_itl:p99<=1s")["verdict"]) == (400, "missed")


def test_new_columns_follow_the_released_ones_and_a_list_of_gaps_stays_text():
    header, first, *_ = csv.reader(io.StringIO(exported(session_records(), "csv").decode()))
    released = exported(two_records(), "csv", server_hit_rate=0.5).decode().splitlines()[0].split(",")
    assert header == [*released, "max_itl_s", "stall_ended_s", "gaps_s", "session", "turn", "turns", "reusable_tokens"]
    assert first[header.index("gaps_s")].startswith("[[0.0")


@FORMATS
def test_a_hit_rate_from_the_servers_metrics_comes_back(format):
    (run,) = read_runs(io.BytesIO(exported(session_records(), format, server_hit_rate=0.42)))
    assert report_of(run)["prefix_cache"]["hit_rate"] == 0.42


@FORMATS
def test_an_export_with_sessions_replays_them(format):
    trace = read_workload_file(io.BytesIO(exported(session_records().where(slice(2, 6)), format))).data
    assert (np.frombuffer(trace.turn, "<u2").tolist(), list(trace.prompts)) == ([1, 2, 1, 2], [100, 150] * 2)


def test_an_export_without_gaps_never_passes_an_objective_on_them():
    (run,) = read_runs(io.BytesIO(exported(session_records(gap_bins=0, max_itl_s=nan).where(slice(2, None)), "csv")))
    report = report_of(run, "itl:p50<=9s", "max_itl:p50<=9s")
    assert (report["itl_ms"], report["max_itl_ms"]) == (None, None)
    assert [each["verdict"] for each in report["objectives"]] == ["inconclusive"] * 2


@pytest.mark.parametrize(
    ("column", "cells", "longest_ms", "gaps", "note"),
    [
        ("Longest gap (ms)", ["300", ""], 300, None, ""),
        ("itls_ms", ['"[20, 300, 20]"', "None"], 300, 3, ""),
        ("itl_ms", ["113", "113"], None, None, "not a mean"),
        ("max_itl", ["300", "300"], None, None, "has no unit"),
        ("max_itl_s", ["0.3", "300"], 300, None, "is longer than the whole request"),
    ],
)
def test_a_users_own_table_may_give_gaps(column, cells, longest_ms, gaps, note):
    (run,) = runs_in(f"start_s,ttft_s,e2e_s,in,out,{column}\n" + "".join(f"0,0.1,0.44,9,4,{each}\n" for each in cells))
    longest, pooled = (report_of(run)[key] or {} for key in ("max_itl_ms", "itl_ms"))
    assert (longest.get("max"), pooled.get("count")) == (pytest.approx(longest_ms), gaps)
    assert note in " ".join(run.notes)


@pytest.mark.parametrize("turns", [(",", ","), (",1", ",0")], ids=["in the order sent", "from 0"])
def test_a_users_own_table_may_give_sessions(turns):
    header = "start_s,ttft_s,e2e_s,in,out,session_id,turn\n"
    (run,) = runs_in(f"{header}2,0.1,1,9,4,a{turns[0]}\n0,0.1,1,9,4,a{turns[1]}\n1,0.1,1,9,4,,\n")
    assert [run.records[name].tolist() for name in ("turn", "turns")] == [[1, 0, 2], [2, 0, 2]]


def test_rows_with_equal_knobs_are_one_run():
    first, second = runs_in(
        "id;rate;start_s;TTFT (ms);e2e_s;prompt_tokens;output_tokens\n"
        "a;8;1;100;0,5;3;4\nb;2,5;0;200;0,5;3;4\nc;8,0;0;300;0,5;3;4\nd;8;2;900;0,5;3;4\n"
    )
    assert (first.load, second.knobs) == (Load(rate_rps=8, requests=2), {"rate": 2.5})
    assert first.records["ttft_s"].tolist() == [0.3, 0.1]
    assert first.notes == [
        "Skipped 1 of the file's rows, first at line 5: column 'TTFT (ms)' is longer than the whole request.",
        "Columns that are not knobs were ignored: 'id'.",
        "The file does not name the pattern of its arrivals, so that is inferred from their gaps.",
    ]


@pytest.mark.parametrize(
    ("name", "first", "second"), [("start_s", 0, 2), ("timestamp", 1_700_000_000, 1_700_000_002), ("start", 0, 2000)]
)
def test_a_unit_given_for_the_latencies_leaves_a_time_that_shows_its_own(name, first, second):
    text = f"{name},ttft,e2e,in,out\n{first},100,500,3,4\n{second},100,500,3,4\n"
    (run,) = read_runs(io.BytesIO(text.encode()), options=ReadOptions(time_unit="ms"))
    assert (run.records["due_s"].tolist(), run.records["e2e_s"].tolist()) == ([0, 2], [0.5, 0.5])
    trace = read_workload_file(io.BytesIO(text.encode()), options=ReadOptions(time_unit="ms")).data
    assert list(trace.starts_s) == [0, 2]


@pytest.mark.parametrize("rows", [("1,1,5", "2,1,9"), ("1,1,5", "7,1,5"), ("0,3,5", "1,3,5"), ("1,1,5", "2,,")])
def test_rows_that_do_not_fit_one_window_all_count(rows):
    header = "start_s,warmup_s,run_duration_s,ttft_s,e2e_s,prompt_tokens,output_tokens,rate\n"
    (run,) = runs_in(header + "".join(f"{row},0.1,0.5,3,4,1\n" for row in rows))
    assert run.load == Load(rate_rps=1, requests=2)
    assert "do not fit one warm-up and duration" in run.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start_s,prompt_tokens,output_tokens\n0,1,1\n", "time to the first token"),
        ("start_s,ttft,e2e,in,out\n0,1,2,1,1\n", "line 2, column 'ttft'.*no unit"),
        ("start_s,ttft_s,e2e_s,in,out,concurrency\n0,1,2,1,1,many\n", "line 2, column 'concurrency'"),
        ('{"request_throughput": 7.1, "completed": 96}', "--save-detailed"),
        ('start_s,ttft_s,e2e_s,in,out,itls_s\n0,1,2,1,3,"[0.1 0.2]"\n', "line 2, column 'itls_s'.*not a list of gaps"),
        ('start_s,ttft_s,e2e_s,in,out,itls_s\n0,1,2,1,3,"[0.1, -2]"\n', "not a list of gaps"),
        (json.dumps(VLLM | {"errors": [""]}), "'errors' has 1 entries"),
    ],
)
def test_a_file_that_is_not_a_run_is_refused(text, message):
    with pytest.raises(BadInput, match=message):
        runs_in(text)


@pytest.mark.parametrize("absent", [(), ("latencies", "start_times", "queue_times")], ids=["current", "older"])
def test_a_vllm_result_is_a_run(absent):
    (run,) = runs_in(json.dumps({key: value for key, value in VLLM.items() if key not in absent}))
    report = report_of(run)
    assert (run.model, run.origin, run.load) == ("m", "vllm bench serve", Load(concurrency=1, requests=3))
    assert run.records["due_s"].tolist() == [0, 1, 1]
    assert (report["e2e_ms"]["mean"], report["throughput_rps"]) == (1750, 2 / 3.5)
    assert report["errors"] == [{"kind": "error", "count": 1, "example": "TimeoutError"}]
    assert len(run.notes) == bool(absent)
    assert (report["itl_ms"]["count"], report["max_itl_ms"]["mean"]) == (3, 875)


def test_appended_vllm_results_are_a_run_each():
    _, paced = runs_in(json.dumps(VLLM) + "\n" + json.dumps(VLLM | {"request_rate": 2.0, "burstiness": 0.5}))
    assert paced.load == Load(rate_rps=2, arrivals="gamma", burstiness=0.5, max_in_flight=1, requests=3)
    assert "leave out the wait for a place under --max-concurrency (up to 1 s)" in paced.notes[0]


@pytest.mark.shared_data
def test_a_real_vllm_result_keeps_its_own_figures(shared):
    path = shared / "captures/vllm/bench-serve-result.json"
    own, report = json.loads(path.read_text()), report_of(*read_runs(path))
    figures = [report["e2e_ms"][name] for name in ("mean", "p50", "p99")]
    assert figures == pytest.approx([own["mean_e2el_ms"], own["median_e2el_ms"], own["p99_e2el_ms"]], rel=1e-9)
    # vLLM's clock also runs from before the first request is sent until after the last connection is closed.
    assert report["throughput_rps"] == pytest.approx(own["request_throughput"], rel=2e-4)
    assert report["output_tokens"] == own["total_output_tokens"]
    for name, own_ms in zip(("p50", "p99"), np.percentile(np.concatenate(own["itls"]), [50, 99]) * 1000, strict=True):
        assert report["itl_ms"][name] == pytest.approx(own_ms, abs=0.005 * (own_ms + 5))


@pytest.mark.shared_data
def test_a_real_sweep_is_a_run_for_each_setting(shared):
    runs = read_runs(shared / "captures/vllm/sweep.csv")
    assert sum(len(run.records) for run in runs) == 1145
    assert (runs[0].knobs, runs[0].load) == ({"max_num_seqs": 1, "concurrency": 1}, Load(concurrency=1, requests=12))


@pytest.mark.parametrize(
    ("arrivals", "burstiness"), [("poisson", 0.25), ("constant", 0.25), ("gamma", 0.1), ("gamma", 4)]
)
def test_an_open_run_imports_with_the_pattern_that_its_arrivals_had(arrivals, burstiness):
    sent = Load(rate_rps=20, arrivals=arrivals, burstiness=burstiness, requests=2000)
    rows = (f"{due_s},0.1,0.5,8,4,20" for due_s, _ in islice(open_schedule(Workload(), sent), 2000))
    [run] = runs_in("\n".join(["start_s,ttft_s,e2e_s,prompt_tokens,output_tokens,rate", *rows]))
    assert (run.load.arrivals, run.load.burstiness) == (arrivals, pytest.approx(burstiness, rel=0.3))
    assert "inferred from their gaps" in run.notes[0]
