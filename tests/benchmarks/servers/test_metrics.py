from unittest.mock import Mock

import pytest

from benchmarks.engines.catalog import SGLANG
from benchmarks.errors import CannotMeasure
from benchmarks.monitoring.scraping import read_page
from benchmarks.reports.server_state import summarise_samples
from benchmarks.servers.metrics import parse_metrics
from benchmarks.workloads.spec import Load, Workload
from tests.support.emulators import running_emulator
from tests.support.measuring import measured
from tuner.searches.auto.hints import Evidence


def test_engines_add_up_and_old_names_are_not_counted_twice():
    text = """vllm:num_requests_waiting{engine="0",model_name="m"} 2
vllm:num_requests_waiting{engine="1",model_name="m"} 3
vllm:num_requests_waiting{engine="0",model_name="other"} 50
vllm:num_requests_waiting_by_reason{model_name="m"} 5
vllm:kv_cache_usage_perc{engine="0"} 0.2
vllm:kv_cache_usage_perc{engine="1"} 0.4
vllm:gpu_cache_usage_perc{engine="0"} 0.9
vllm:gpu_prefix_cache_hits_total 7
vllm:num_requests_running NaN
vllm:num_preemptions_total{broken"""
    assert parse_metrics(text, "m") == pytest.approx({"waiting": 5, "kv_usage": 0.3, "prefix_hits": 7})


def gauges(name, *series):
    return "".join(f"{name}{{{labels}}} {value}\n" for labels, value in series)


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ([('tp_rank="0",moe_ep_rank="0"', 8), ('tp_rank="1",moe_ep_rank="1"', 8)], {"running": 8}),
        ([('tp_rank="0",pp_rank="0"', 8), ('tp_rank="0",pp_rank="1"', 7)], {"running": 8}),
        ([('pid="71"', 0), ('pid="72"', 8)], {"running": 8}),
        ([('priority=""', 8), ('priority="1"', 5), ('priority="2"', 3)], {"running": 8}),
        (
            [(f'dp_rank="{dp}",tp_rank="{tp}"', 5 + dp) for dp in (0, 1) for tp in (0, 1)],
            {"running": 11, "engine_running": 6},
        ),
        ([('dp_rank="0",tp_rank="0"', 5), ('dp_rank="1",tp_rank="1"', 6)], {"running": 11}),
    ],
)
def test_a_request_counts_once_however_many_processes_report_it(series, expected):
    page = gauges("sglang:num_running_reqs", *series)
    assert parse_metrics(page) == expected
    assert read_page(page, SGLANG.metrics, "", origin="").gauges == {"running": expected["running"]}


def test_ranks_that_report_nothing_do_not_dilute_a_share_and_priorities_of_a_counter_add_up():
    page = gauges("sglang:token_usage", ('tp_rank="0"', 0.96), ('tp_rank="1"', 0))
    page += gauges("sglang:prompt_tokens_total", ('priority=""', 10), ('priority="1"', 5))
    page += gauges("sglang:num_retracted_requests_total", ('tp_rank="0"', 3), ('tp_rank="1"', 3))
    assert parse_metrics(page) == {"kv_usage": 0.96, "prefix_queries": 15, "preemptions": 3}


@pytest.mark.parametrize(("busiest", "usage", "is_full"), [(20, 0.1, False), (64, 0.99, True)])
def test_the_search_holds_each_engine_against_its_own_limits(busiest, usage, is_full):
    page = gauges("vllm:num_requests_running", *((f'engine="{n}"', 20 if n else busiest) for n in range(4)))
    page += gauges("vllm:kv_cache_usage_perc", *((f'engine="{n}"', 0.1 if n else usage) for n in range(4)))
    metrics = summarise_samples([parse_metrics(page) | {"time_s": 1}], 0, 2)
    trial = Mock(report={"server_metrics": metrics}, knobs={}, failed=False)
    trial.proposal.load = Load(concurrency=200)
    evidence = Evidence(trial, {"max_num_seqs": 64})
    assert (metrics["running_max"], evidence.batch_is_capped, evidence.is_short_of_cache) == (
        60 + busiest,
        is_full,
        is_full,
    )


def test_an_oversize_page_is_refused_unparsed_and_costs_a_run_only_its_sample(monkeypatch):
    monkeypatch.setattr("benchmarks.prometheus.text_string_to_metric_families", pytest.fail)
    page = "sglang:num_running_reqs 1\n" * 100_001
    with pytest.raises(CannotMeasure, match="100,001 samples"):
        read_page(page, SGLANG.metrics, "", origin="")
    assert parse_metrics(page) == {}


def test_counters_cover_the_window_and_survive_a_reset():
    samples = [{"time_s": time_s, "preemptions": count} for time_s, count in enumerate([0, 50, 53, 2, 6, 90])]
    summary = summarise_samples(samples, 1, 4)
    assert (summary["preemptions"], summary["running_max"], summary["prefix_hit_rate"]) == (9, None, None)


@pytest.mark.slow
def test_a_run_stores_the_queue_the_cache_hits_and_the_acceptance():
    workload = Workload(prompt_tokens="200", output_tokens="16", shared_prefix_tokens=96)
    with running_emulator("--max-num-seqs", "2", "-sc", '{"num_speculative_tokens":1}') as url:
        report, _ = measured(url, workload=workload, concurrency=10, duration_s=2.5)
    state = report["server_metrics"]
    assert (state["running_max"], state["waiting_max"] >= 6, state["preemptions"]) == (2, True, 0)
    assert (state["prefix_hit_rate"], state["spec_acceptance"]) == pytest.approx((0.48, 0.3), abs=0.05)
    assert report["tail"]["stage"] == "queue"


@pytest.mark.shared_data
def test_real_scrapes_new_and_old(shared):
    new = parse_metrics((shared / "captures/vllm/metrics-queue.http").read_text(), "smol")
    old = parse_metrics((shared / "data/metrics/vllm_0.4_opt125m.txt").read_text())
    assert (new["running"], new["waiting"]) == (2, 4)
    assert {"running", "waiting", "kv_usage"} <= old.keys()
