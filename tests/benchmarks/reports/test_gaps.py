"""ITL, the longest gap, and stalls."""

import numpy as np
import pytest

from benchmarks.records import Records
from benchmarks.reports.comparison import compare_reports, judge_change
from benchmarks.reports.conditions import ClientState
from benchmarks.reports.objectives import verdict_on
from benchmarks.reports.tail import percentile_curves
from benchmarks.reports.timeline import whole_timeline
from benchmarks.reports.wording import headline, why_inconclusive
from benchmarks.slo import parse_slo
from tests.support.measuring import codes, records_of, report_of
from tests.support.stalling import engine_run, itl_rates, long_run, records_with, stall_causes, wrong_share

ITL = "itl:p99<=50ms"


def steady(count=400, gaps=50, gap_s=0.02):
    return np.full((count, gaps), gap_s)


def verdicts(records, *specs, **conditions):
    return [each["verdict"] for each in report_of(records, *specs, **conditions)["objectives"]]


def test_the_figures_are_those_of_all_gaps_pooled():
    gaps_s = np.random.default_rng(1).lognormal(-4, 0.6, (400, 50))
    records = records_with(gaps_s)
    report, expected_ms = report_of(records), np.percentile(gaps_s, [50, 95, 99]) * 1000
    itl = report["itl_ms"]
    assert [itl["p50"], itl["p95"], itl["p99"]] == pytest.approx(expected_ms, rel=0.01)
    assert (itl["count"], itl["mean"]) == (20_000, pytest.approx(gaps_s.mean() * 1000))
    assert itl["max"] == report["max_itl_ms"]["max"] == pytest.approx(gaps_s.max() * 1000)
    assert percentile_curves(records)["itl"]["ms"][60] == pytest.approx(expected_ms[2], rel=0.03)
    assert np.median([point["itl"][0] for point in whole_timeline(records, ())[5:]]) == pytest.approx(18.3, rel=0.03)


def test_no_percentile_exceeds_the_longest_gap():
    for gap_s in np.linspace(0.02, 0.0203, 4):
        assert report_of(records_with(steady(10, gap_s=gap_s)))["itl_ms"]["p99"] <= gap_s * 1000 + 1e-5


def test_a_freeze_in_every_reply_passes_tpot_and_itl_and_misses_the_longest_gap():
    gaps_s = steady(600, 400)
    gaps_s[:, 200] = 3
    records = records_with(gaps_s)
    passed, missed = report_of(records, "tpot:p99<=50ms", ITL), report_of(records, "max_itl:p99<=1s")
    assert (passed["verdict"], passed["attainment"], codes(passed)) == ("met", 1, {"stalls"})
    assert (passed["stalls"]["count"], passed["stalls"]["cause"]) == (600, "unknown")
    assert (missed["verdict"], missed["attainment"], codes(missed)) == ("missed", 0, set())
    assert missed["tail"]["metric"] == "max_itl"
    assert "decode" not in missed["tail"]["summary"]  # It would contradict the cause of the stalls.


def test_freezes_that_overlap_by_chance_are_no_pause_of_the_server():
    gaps_s = steady(600, 80)
    gaps_s[:, 40] = 3
    first_s = 1 + np.random.default_rng(1).exponential(1 / 30, 600).cumsum()
    assert report_of(records_with(gaps_s, first_s=first_s))["stalls"]["causes"].get("pause", 0) < 0.05


def test_a_new_freeze_is_a_regression_whatever_the_slo_limits():
    gaps_s, first_s = steady(), np.arange(400.0) + 1
    gaps_s[::20, 25] = 3
    before, after = (report_of(records_with(each, first_s=first_s), "ttft:p99<=1s") for each in (steady(), gaps_s))
    assert "longest gap rose" in " ".join(judge_change(before, after).sentences)


def test_late_gaps_miss_itl_and_make_no_request_bad():
    gaps_s = steady()
    gaps_s[:, ::10] = 0.2
    report = report_of(records_with(gaps_s), ITL)
    assert (report["verdict"], report["within_slo"], report["attainment"]) == ("missed", False, 1)
    assert (report["objectives"][0]["misses"], report["objectives"][0]["count"]) == (2000, 20_000)


def test_streams_that_share_a_few_steps_prove_little():
    together = report_of(records_with(steady(), first_s=np.linspace(1, 2, 400)), ITL)
    assert (together["verdict"], together["within_slo"], codes(together)) == ("inconclusive", True, {"too_few_samples"})
    assert "gaps" in why_inconclusive(together)
    assert verdicts(records_with(steady()), ITL) == ["met"]


def test_a_guards_looks_add_up_though_each_has_its_own_clock():
    look, (objective,) = records_with(steady(), first_s=np.linspace(1, 161, 400)), parse_slo([ITL])
    assert (verdict_on([look], objective), verdict_on([look, look], objective)) == ("inconclusive", "met")


def test_the_bin_that_holds_the_limit_decides_nothing():
    for most_s, other_s in ((0.0501, 0.0499), (0.0499, 0.0501)):
        gaps_s = steady(gaps=200, gap_s=most_s)
        gaps_s[:, 0] = other_s
        assert verdicts(records_with(gaps_s), "itl:p90<=50ms") == ["inconclusive"]


def test_failures_count_against_itl_by_their_share_of_requests():
    records = records_with(steady(), status=np.arange(400) % 20 == 0)
    records.rows["gap_bins"][::20] = 0
    report = report_of(records, ITL)
    (objective,) = report["objectives"]
    assert (report["verdict"], objective["misses"] / objective["count"]) == ("missed", 0.05)
    assert report["itl_ms"]["count"] == 380 * 50


def test_a_reply_cut_off_in_a_stall_is_late():
    gaps_s = steady(10)
    gaps_s[0, -1] = 2
    report = report_of(records_with(gaps_s, status=[2, 2] + [0] * 8), "max_itl:p99<=1s", ITL, stopped_at_s=20)
    assert [(each["misses"], each["count"]) for each in report["objectives"]] == [(1, 9), (1, 500)]
    assert report["verdict"] == "inconclusive"


def test_a_range_of_lengths_judges_only_those_replies():
    records = Records.join([records_with(steady()), records_with(steady(gaps=10, gap_s=0.2))])
    assert verdicts(records, f"{ITL}@20..", f"{ITL}@..19") == ["met", "missed"]


@pytest.mark.parametrize("records", [records_of([0.5] * 400), records_with(steady(gap_s=1e-6), ttft_s=1)])
def test_gaps_that_were_not_stored_or_came_through_a_buffer_are_not_measured(records):
    report = report_of(records, ITL, "max_itl:p99<=1s")
    assert [each["verdict"] for each in report["objectives"]] == ["inconclusive"] * 2
    assert (report["itl_ms"], report["max_itl_ms"], report["stalls"], report["within_slo"]) == (None, None, None, False)
    assert "ITL not measured" in headline(report)


def test_a_longer_itl_is_worse_but_not_than_a_run_stored_without_it():
    before, after = (report_of(records_with(steady(gap_s=each)), "itl:p99<=1s") for each in (0.02, 0.2))
    assert "p99 ITL rose" in " ".join(judge_change(before, after).sentences)
    stored = {key: value for key, value in report_of(records_of([0.5] * 400)).items() if "itl" not in key}
    rows = {row["label"]: row["cells"] for row in compare_reports([stored, after])}
    assert (rows["p99 ITL"][0]["value"], rows["p99 ITL"][1]["reading"]) == (None, "")
    assert "p99 ITL" not in [row["label"] for row in compare_reports([stored, stored])]


def test_a_short_baseline_does_not_excuse_a_longer_tail_of_gaps():
    gaps_s, first_s = steady(), np.linspace(1, 61, 400)
    gaps_s[:, 25] = 0.15
    before, after = (report_of(records_with(each, first_s=first_s), "itl:p99<=400ms") for each in (steady(), gaps_s))
    assert (after["verdict"], judge_change(before, before).verdict) == ("met", "met")
    assert judge_change(before, after).verdict == "inconclusive"


def test_a_pause_of_the_load_generator_is_not_blamed_on_the_server():
    gaps_s = steady()
    gaps_s[:100, 5] = 0.52
    records, client = records_with(gaps_s, gap_lag_s=gaps_s[:, 5] - 0.02), ClientState()
    report = report_of(records, "max_itl:p99<=200ms", client=client)
    assert (report["verdict"], codes(report), report["stalls"]["cause"]) == (
        "inconclusive",
        {"client_limited"},
        "client",
    )
    assert verdicts(records, "max_itl:p99<=10ms", client=client) == ["missed"]
    assert codes(report_of(records, "ttft:p99<=1s", client=client)) == {"gaps_delayed"}


def test_several_choices_do_not_flatter_tpot():
    assert report_of(records_with(steady(10), output_tokens=153, choices=3))["tpot_ms"]["p50"] == pytest.approx(20)


@pytest.mark.parametrize("name", ["Poisson prefills", "bursts of 20 steps"])
def test_itl_at_its_limit_is_seldom_judged_where_a_count_of_gaps_would_pass_it(name):
    rates = itl_rates(records := long_run(name, 32, 20_000), 2000, 20)
    assert itl_rates(records, 600, 20)["met"] <= 0.1
    assert max(rates["met"], rates["missed"]) <= 0.1  # 5%, and the error of so few runs.
    assert rates["naive"] >= 0.2
    assert min(rates["power"], rates["p99"]) >= 0.9


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("long prompts, in chunks", "prefill"),
        ("a full KV cache", "preemption"),
        ("pauses of 300 ms, long prompts in small chunks", "pause"),
    ],
)
def test_stalls_are_put_down_to_their_true_cause(name, cause):
    found, truth = stall_causes(name, 400)
    assert found["cause"] == cause == max(truth, key=truth.get)
    assert wrong_share(found, truth) <= 0.15


def test_a_simulation_names_prefill_and_its_remedy_works():
    scenario, result = engine_run(rate_rps=6, requests=200)
    stalls = result.report(scenario)["stalls"]
    assert (stalls["cause"], "max_num_batched_tokens" in stalls["summary"]) == ("prefill", True)
    scenario, result = engine_run(rate_rps=6, requests=200, max_num_batched_tokens=512)
    assert result.report(scenario)["stalls"]["count"] == 0
