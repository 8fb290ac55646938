import pytest

from benchmarks.reports.server_state import summarise_samples
from benchmarks.servers.metrics import parse_metrics
from benchmarks.workloads.spec import Workload
from tests.support.emulators import running_emulator
from tests.support.measuring import measured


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
