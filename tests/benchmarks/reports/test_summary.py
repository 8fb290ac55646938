import numpy as np
import pytest

from benchmarks.reports.conditions import ClientState
from benchmarks.reports.timeline import whole_timeline
from benchmarks.reports.wording import headline
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load
from tests.support.measuring import codes, records_of, report_of

SLO = "e2e:p99<=1s"


def test_p99_needs_299_requests_to_be_met():
    few, enough = (report_of(records_of([0.5] * count), SLO) for count in (298, 299))
    assert (few["verdict"], few["within_slo"], codes(few)) == ("inconclusive", True, {"too_few_samples"})
    assert (enough["verdict"], codes(enough)) == ("met", set())


def test_a_few_requests_that_are_all_late_miss():
    report = report_of(records_of([2.0] * 5), SLO)
    assert (report["verdict"], codes(report)) == ("missed", {"too_few_samples"})
    assert "to be met" not in report["warnings"][0]["message"]


def test_failures_count_in_the_verdict_but_not_in_the_latencies():
    report = report_of(records_of(([0.5] * 9 + [np.nan]) * 50), SLO)
    assert (report["attainment"], report["e2e_ms"]["max"], report["e2e_ms"]["count"]) == (0.9, 500, 450)
    assert (report["verdict"], report["within_slo"]) == ("missed", False)


def test_rates_count_what_completed_in_the_window_and_attainment_what_was_due_in_it():
    records = records_of([1.5, 0.2, 1.5, 9.0], due_s=[0.0, 1.0, 1.2, 2.9])
    report = report_of(records, SLO, load=Load(rate_rps=1, warmup_s=1, duration_s=2))
    assert (report["throughput_rps"], report["goodput_rps"]) == (1.5, 0.5)
    assert (report["requests"]["sent"], report["attainment"], report["e2e_ms"]["max"]) == (3, 1 / 3, 9000)


def test_a_good_request_is_within_each_metrics_highest_percentile():
    records = records_of([0.3, 0.8, 0.8, 1.5], ttft_s=[0.1, 0.1, 0.7, 0.1])
    assert report_of(records, "e2e:p50<=400ms", SLO, "ttft:p95<=500ms")["attainment"] == 0.5


def test_of_two_limits_at_one_percentile_the_tighter_holds_where_both_apply():
    records = records_of([0.8, 0.8, 0.3], output_tokens=[10, 500, 10])
    for specs in (("e2e:p99<=500ms@..100", SLO), (SLO, "e2e:p99<=500ms@..100")):
        assert report_of(records, *specs)["attainment"] == 2 / 3


def test_an_objective_with_a_range_judges_only_those_lengths():
    report = report_of(records_of([0.5, 5.0] * 300, output_tokens=[10, 500] * 300), f"{SLO}@..100", "e2e:p99<=2s@101..")
    assert [each["verdict"] for each in report["objectives"]] == ["met", "missed"]
    assert (report["verdict"], report["attainment"]) == ("missed", 0.5)


def test_tpot_spreads_decoding_over_the_later_tokens_and_is_absent_for_one():
    assert report_of(records_of([2.0]))["tpot_ms"]["p50"] == pytest.approx(150)
    assert report_of(records_of([2.0], output_tokens=1))["tpot_ms"] is None


def test_percentiles_agree_with_numpy():
    e2e_s = np.random.default_rng(0).lognormal(size=777)
    figures = report_of(records_of(e2e_s))["e2e_ms"]
    assert [figures[name] for name in ("p50", "p95", "p99")] == pytest.approx(np.percentile(e2e_s, [50, 95, 99]) * 1000)


@pytest.mark.parametrize("e2e_s", [0.5, 5.0])
@pytest.mark.parametrize(("lag_s", "shortage"), [(0.3, ""), (0.0, "file descriptors")])
def test_a_limited_client_gives_no_verdict_either_way(e2e_s, lag_s, shortage):
    report = report_of(records_of([e2e_s] * 400, lag_s=lag_s), SLO, client=ClientState(shortage=shortage))
    assert (report["verdict"], report["within_slo"], codes(report)) == ("inconclusive", False, {"client_limited"})


def test_a_miss_that_only_our_own_lag_caused_is_not_a_miss():
    report = report_of(records_of([1.01] * 400, lag_s=0.02), SLO, client=ClientState())
    assert (report["verdict"], codes(report)) == ("inconclusive", {"client_limited"})


def test_a_queue_that_grows_all_run_is_flagged():
    assert "latency_rising" in codes(report_of(records_of(np.linspace(0.1, 0.9, 400)), SLO))


def test_an_overloaded_run_has_no_upper_bound_on_its_tail():
    report = report_of(records_of(np.linspace(0.1, 20, 1000)), "e2e:p95<=1s")
    (_, p50_high), (p95_low, p95_high) = (report["e2e_ms"]["intervals"][name] for name in ("p50", "p95"))
    assert (p95_high, report["objectives"][0]["upper_ms"], report["verdict"]) == (None, None, "missed")
    assert max(p50_high, p95_low) <= report["e2e_ms"]["max"]


def test_the_headline_leads_with_the_verdict_and_says_simulated():
    assert headline(report_of(records_of([0.5] * 300), SLO, source="simulated")).startswith(
        "✓ Meets SLO (simulated): p99 e2e 500 ms, limit 1,000 ms, goodput 9.87 req/s, 300 requests"
    )


def test_a_timeline_leaves_a_gap_where_nothing_ended():
    points = whole_timeline(records_of([0.5, 9.0, np.nan], due_s=[0.0, 0.1, 0.2]), parse_slo([SLO]))
    assert (points[0]["e2e"], points[0]["errors"], points[0]["goodput_rps"]) == ([500, 500, 500], 1, 1)
    assert (points[7]["e2e"], points[7]["in_flight"]) == (None, 1)


def test_an_slo_that_covers_no_request_is_not_within():
    assert report_of(records_of([0.5] * 400), f"{SLO}@500..")["within_slo"] is False
