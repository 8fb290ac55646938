import re
from pathlib import Path

import msgspec
import numpy as np
import pytest

from benchmarks.errors import BadInput
from tests.support.simulating import trace_of
from tuner.engine.profiles import PROFILES, EngineSettings, textbook_profile
from tuner.experiments.file import parse_experiment
from tuner.experiments.findings import Findings
from tuner.experiments.overrides import Overrides
from tuner.experiments.runner import check_experiment, run_experiment
from tuner.experiments.theory import multi_bin_rps
from tuner.simulator.simulation import unwatched

SHIPPED = {path.stem: path.read_text() for path in (Path(__file__).parents[2] / "scenarios").glob("*.toml")}
SMALL = """format = 1
title = "T"
slo = "e2e:p90<=1s"
engine.token_ms = 10
traffic = { rate_rps = 5, requests = 600, output_tokens = "5..15" }
"""


def run(text, *, on_progress=unwatched, on_variant=None, **overrides):
    experiment = parse_experiment(text)
    return run_experiment(experiment, Overrides(**overrides), on_progress=on_progress, on_variant=on_variant)


def shipped(name, **lines):
    """With the lines that set these fields changed. A double underscore stands for a dot."""
    text = SHIPPED[name]
    for field, value in lines.items():
        field = field.replace("__", ".")
        text, count = re.subn(rf"^{field} = .*$", f"{field} = {value}", text, count=1, flags=re.MULTILINE)
        assert count
    return text


def column(findings, key):
    place = [each["key"] for each in findings.table["columns"]].index(key)
    return {row["variant"]: row["values"][place] for row in findings.table["rows"]}


def says(findings, pattern):
    return any(re.search(pattern, sentence) for sentence in findings.reading)


def codes(findings):
    return [warning["code"] for warning in findings.warnings]


@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_scenario_takes_a_trace_and_a_twin(name):
    trace = trace_of(np.arange(100), 10)
    check_experiment(
        parse_experiment(SHIPPED[name]), Overrides(trace=trace, profile=PROFILES["demo"], settings=EngineSettings())
    )


@pytest.mark.slow
def test_saturated_bins_match_the_closed_form_within_two_percent():
    rates_rps = [multi_bin_rps(batch=128, shortest_s=1, longest_s=20, bins=bins) for bins in (1, 2, 4, 8, 16, 32)]
    assert rates_rps == pytest.approx([6.45, 8.43, 9.97, 10.97, 11.55, 11.86], abs=0.006)
    findings = run(shipped("bins-saturated", duration_s=3000, policies__bins=[1, 4, 32]))
    simulated, theory = findings.charts[0]["series"]
    assert theory["reference"]
    assert simulated["y"] == pytest.approx(theory["y"], rel=0.02)
    assert theory["y"] == pytest.approx([6.45, 9.97, 11.86], abs=0.006)


def test_a_closed_form_is_left_out_where_it_does_not_apply():
    findings = run(shipped("bins-saturated", concurrency=8, policies__bins=[1, 4], duration_s=300, warmup_s=0))
    assert len(findings.charts[0]["series"]) == 1
    assert "no_theory" in codes(findings)


@pytest.mark.slow
def test_bins_raise_capacity_most_with_true_lengths_and_the_slos_disagree():
    findings = run(shipped("bins", replicas=4, rate_rps=45, duration_s=20, policies__bins=[1, 4]))
    capacity = column(findings, "capacity@per request")
    assert capacity["True lengths, K = 1"] < capacity["True lengths, K = 4"] < capacity["Continuous batching"]
    assert capacity["Predicted lengths, K = 4"] < capacity["True lengths, K = 4"]
    assert says(findings, r"Capacity \(per request\), from K = 1 to 4: up from .* in “True lengths”")
    assert says(findings, "The SLOs disagree on capacity")
    flat = findings.charts[0]["series"][-1]
    assert (flat["name"], flat["x"], len(set(flat["y"]))) == ("Continuous batching", [1, 4], 1)


def test_fan_out_follows_the_formula_until_calls_are_hedged():
    findings = run(shipped("fan-out", fan_out=[1, 10], traffic__requests=[6000, 1500], replicas=20))
    violations = column(findings, "violations")
    assert violations["No hedging, N = 10"] == pytest.approx(100 * (1 - 0.995**10), abs=1.5)
    assert violations["Hedging, N = 10"] < 0.5
    assert says(findings, "agree within the noise")
    assert [series["reference"] for series in findings.charts[1]["series"]] == [False, False, True]


def test_calls_that_queue_behind_each_other_are_said_to_break_the_formula():
    text = "settings.max_num_seqs = 1\nsweep.fan_out = [1, 4]\n"
    findings = run(SMALL + text + 'show.charts = [{ figure = "violations", theory = "fan-out" }]')
    assert says(findings, "part by more than the noise at N = 4")


@pytest.mark.slow
def test_a_retry_storm_outlasts_its_cause_unless_retries_are_bounded():
    findings = run(shipped("retry-storm", replicas=1, rate_rps=17, duration_s=120))
    assert says(findings, "stay high for the remaining 80 s in “Retries”; are back to normal")
    assert says(findings, "broken as simulated, though inconclusive at 95% confidence, in .*“Breaker”")
    assert column(findings, "attempts")["Retries"] > 2.5 > 1.1 > column(findings, "attempts")["Budget"]


def test_no_storm_is_reported_when_abandoned_work_is_cancelled():
    findings = run(shipped("retry-storm", replicas=1, rate_rps=17, duration_s=80, cancels="true"))
    assert says(findings, "back to normal")
    assert not says(findings, "stay high")


@pytest.mark.slow
def test_a_queue_policy_moves_the_wait_from_chats_to_reports():
    findings = run(shipped("head-of-line", duration_s=900, rate_rps=9.5))
    assert says(findings, r"p95 TTFT \(chat\): .* in “First come”; lower in “Priority”")
    reports = column(findings, "ttft_p95@report")
    assert reports["Priority"] > reports["First come"]


def test_with_no_queue_the_reading_finds_no_difference():
    findings = run(shipped("head-of-line", duration_s=300, rate_rps=1))
    assert says(findings, r"\(chat\): .* no difference beyond the noise in “Priority”")
    assert not says(findings, "lower|higher")


def test_shedding_keeps_goodput_under_overload_and_the_reading_owns_up_to_the_refusals():
    findings = run(shipped("overload", duration_s=30, traffic__scale=[0.5, 2]))
    goodput = column(findings, "goodput")
    assert goodput["No shedding, load = 2"] < 5 < 70 < goodput["Shed by queue delay, load = 2"]
    assert says(findings, "Goodput at load = 2: .* higher in “Shed by queue delay”")
    assert says(findings, "Latencies leave out")


def test_round_robin_loses_a_slow_replicas_whole_share():
    violations = column(run(shipped("slow-replica", duration_s=30, fleet__faults__slowness=[5])), "violations")
    assert violations["Round robin, slowness = 5"] == pytest.approx(100 / 8, abs=0.2)
    assert violations["Latency EWMA, slowness = 5"] < violations["Least loaded, slowness = 5"] < 5


def test_another_seed_is_not_read_as_a_difference():
    names = ", ".join(f'{{ name = "{seed}", seed = {seed} }}' for seed in range(8))
    findings = run(SMALL + f"settings.max_num_seqs = 1\nvariants = [{names}]")
    assert max(column(findings, "e2e_p99").values()) > 1.1 * min(column(findings, "e2e_p99").values())
    assert not says(findings, "lower|higher")


def test_the_table_holds_the_figures_of_each_variants_own_report():
    reports = {}
    text = (
        'settings.max_num_seqs = 1\nsweep.traffic.scale = [1, 1.9]\nshow.columns = ["e2e_p99", "violations", "goodput"]'
    )
    findings = run(
        SMALL + text, on_variant=lambda name, scenario, result: reports.update({name: result.report(scenario)})
    )
    for row in findings.table["rows"]:
        report = reports[row["variant"]]
        expected = [report["e2e_ms"]["p99"], 100 * (1 - report["attainment"]), report["goodput_rps"]]
        assert row["values"] == pytest.approx(expected)
    assert [line["y"] for chart in findings.charts for line in chart["slo_lines"]] == pytest.approx([10, 1000])
    assert msgspec.json.decode(msgspec.json.encode(findings), type=Findings) == findings


def test_a_trace_and_a_twin_replace_the_files_own_but_not_what_the_variants_compare():
    scenarios = []
    findings = run(
        SMALL + "sweep = { settings.max_num_seqs = [1, 2], traffic.rate_rps = [1, 2] }",
        trace=trace_of(np.arange(20), 10),
        speed=2,
        profile=textbook_profile(0.02),
        settings=EngineSettings(max_num_batched_tokens=99),
        on_variant=lambda name, scenario, result: scenarios.append(scenario),
    )
    assert [(each.settings.max_num_seqs, each.settings.max_num_batched_tokens) for each in scenarios] == [
        (1, 99),
        (2, 99),
    ]
    assert scenarios[0].load.speed == 2
    assert list(column(findings, "e2e_p99").values()) == pytest.approx([200, 200])
    assert {"replaced", "too_few_samples"} <= set(codes(findings))


def test_a_trace_without_cohorts_is_shared_out_by_length():
    findings = run(SHIPPED["head-of-line"], trace=trace_of(np.arange(100) * 9, 5, prompts=9))
    assert "cohorts_by_length" in codes(findings)
    assert column(findings, "ttft_p95@report")["Priority"] is not None


def test_a_trace_with_other_cohorts_gives_no_data_and_says_why():
    findings = run(SHIPPED["head-of-line"], trace=trace_of([0, 1], 5, cohorts=["a", "b"]))
    assert "missing_cohorts" in codes(findings)
    assert says(findings, r"\(chat\): no data")


@pytest.mark.parametrize("name", SHIPPED)
def test_a_trace_of_one_request_is_read_without_a_crash(name):
    assert not says(run(SHIPPED[name], trace=trace_of([0], 5)), "nan|inf|None")


def test_a_request_too_long_for_the_engine_is_refused_before_anything_runs():
    with pytest.raises(BadInput, match="clip_to_context"):
        check_experiment(
            parse_experiment(SMALL), Overrides(trace=trace_of([0], 5, prompts=9000), profile=PROFILES["demo"])
        )


@pytest.mark.parametrize("finished", [0, 1])
def test_a_stopped_experiment_gives_what_it_finished(finished):
    findings = run(
        SMALL + "sweep.fan_out = [1, 2]", on_progress=lambda label, share: label == f"fan_out = {finished + 1}"
    )
    assert findings.stopped
    assert len(findings.table["rows"]) == finished
    assert findings.reading[0] == f"Stopped after {finished} of 2 variants."


WITH_A_FAULT = """format = 1
title = "T"
slo = "e2e:p99<=0.4s"
engine.token_ms = 10
traffic = { rate_rps = 20, duration_s = 160, output_tokens = "5..15" }
show = { read = ["violations"] }
[[variants]]
name = "Sound"
[[variants]]
name = "Faulty"
fleet.faults = [{ from_s = 30, to_s = %s, slowness = 8 }]
"""


def test_what_a_passing_fault_does_is_no_noise():
    assert says(run(WITH_A_FAULT % 40), r"Violations: 0% in “Sound”; higher in “Faulty” \([56]\.\d+%\)")


def test_a_wide_gap_that_cannot_be_proved_is_not_called_no_difference():
    findings = run(WITH_A_FAULT % 30.4)
    assert says(findings, "a gap that one run cannot tell from chance in “Faulty”")
    assert not says(findings, "no difference")


def test_a_stopped_sweep_speaks_only_of_the_loads_that_ran():
    ran = []
    sweep = 'variants = [{ name = "A" }, { name = "B", fleet.replicas = 2 }]\nsweep.traffic.rate_rps = [1, 2, 500]'
    findings = run(SMALL + sweep, on_variant=lambda *_: ran.append(1), on_progress=lambda *_: len(ran) == 2)
    assert findings.reading[:3] == [
        "Stopped after 2 of 6 variants.",
        "Not run: “A” (rate_rps = 500) and “B”.",
        "The SLO is met in “A” (rate_rps = 1, 2).",
    ]


def test_a_scenario_plays_sessions_and_shows_their_gaps():
    traffic = '{ rate_rps = 2, requests = 90, output_tokens = 5, turns = 3, think_time = "1s" }'
    text = re.sub("traffic = .*", f'traffic = {traffic}\nshow.columns = ["itl_p99", "max_itl_max"]', SMALL)
    played = []
    findings = run(text, on_variant=lambda name, scenario, result: played.append(result.records))
    assert played[0]["turn"].max() == 3
    assert findings.table["rows"][0]["values"] == pytest.approx([10, 10], rel=0.02)
