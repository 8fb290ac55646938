import numpy as np
import pytest

from benchmarks.records import Records
from benchmarks.reports.conditions import ClientState
from benchmarks.reports.objectives import verdict_on
from benchmarks.reports.timeline import whole_timeline
from benchmarks.reports.wording import headline, is_doubtful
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


@pytest.mark.parametrize(
    ("e2e_s", "lag_s", "shortage"), [(5.0, 0.3, ""), (0.5, 0.0, "file descriptors"), (5.0, 0.0, "file descriptors")]
)
def test_a_limited_client_gives_no_verdict_either_way(e2e_s, lag_s, shortage):
    report = report_of(records_of([e2e_s] * 400, lag_s=lag_s), SLO, client=ClientState(shortage=shortage))
    assert (report["verdict"], report["within_slo"], codes(report)) == ("inconclusive", False, {"client_limited"})


def delayed_report(due_s, sent_s, *specs, load=None):
    """The server answers each request 100 ms after it is sent."""
    lag_s = sent_s - due_s
    records = records_of(lag_s + 0.1, due_s=due_s, sent_s=sent_s, lag_s=lag_s, ttft_s=lag_s + 0.02)
    return report_of(records, *specs, load=load, client=ClientState())


@pytest.mark.parametrize("load", [Load(rate_rps=10, requests=449), Load(concurrency=1, requests=449)])
def test_a_delay_that_the_latencies_include_leaves_the_slo_met_but_makes_no_baseline(load):
    due_s = np.arange(449) / 10
    sent_s = due_s + np.where(np.arange(449) % 20, 0, 0.022)
    report = delayed_report(due_s, sent_s, "e2e:p99<=2s", "ttft:p99<=200ms", load=load)
    assert (report["verdict"], report["within_slo"], codes(report)) == ("met", True, {"client_delayed"})
    assert is_doubtful(report)


def test_a_pause_that_bunches_the_requests_leaves_the_slo_met():
    due_s = np.sort(np.random.default_rng(0).uniform(0, 30, 1500))
    report = delayed_report(due_s, np.where((due_s > 10) & (due_s < 10.6), 10.6, due_s), "e2e:p99<=5s")
    assert (report["verdict"], codes(report)) == ("met", {"client_delayed"})


@pytest.mark.parametrize(
    ("due_s", "sent_s", "load"),
    [
        pytest.param(np.arange(600) / 100, np.arange(600) / 90, None, id="a lower rate"),
        pytest.param(
            np.arange(600) // 50 * 2.0, np.arange(600) // 50 * 2 + np.arange(600) % 50 / 100, None, id="bursts"
        ),
        pytest.param(
            np.arange(600) * 0.3, np.arange(600) * 0.3 + 0.2, Load(concurrency=1, requests=600), id="idle users"
        ),
    ],
)
def test_a_delay_that_eased_the_load_gives_no_verdict(due_s, sent_s, load):
    report = delayed_report(due_s, sent_s, "e2e:p99<=60s", load=load)
    assert (report["verdict"], report["within_slo"]) == ("inconclusive", False)
    assert "lighter or smoother" in report["warnings"][0]["message"]


def stopped_records(waited_s):
    """Of 100 good requests, one failure, and one that was cut off after each of those times."""
    count = len(waited_s)
    due_s = np.append(np.arange(101) / 100, 10 - np.array(waited_s))
    return Records.from_columns(
        labels=("", "http_500", "unfinished"),
        due_s=due_s,
        ended_s=np.append(due_s[:101] + 0.5, [10] * count),
        ttft_s=[0.1] * 100 + [np.nan] * (1 + count),
        e2e_s=[0.5] * 100 + [np.nan] * (1 + count),
        output_tokens=[11] * 100 + [0] * (1 + count),
        asked_output_tokens=11,
        status=[0] * 100 + [1] + [2] * count,
    )


@pytest.mark.parametrize("spec", [SLO, "ttft:p99<=1s", "e2e_per_token:p99<=100ms"])
def test_requests_that_a_stop_cut_off_did_not_fail_and_are_late_only_if_over_the_limit(spec):
    records = stopped_records([3.0, 2.0, 0.3, 0.2, 0.1])
    report = report_of(records, spec, stopped_at_s=10)
    assert report["requests"] == {"sent": 106, "ok": 100, "failed": 1, "unfinished": 5}
    assert [error["kind"] for error in report["errors"]] == ["http_500"]
    assert (report["objectives"][0]["misses"], report["attainment"]) == (3, 100 / 103)
    assert headline(report).endswith("106 requests, 1 failed, 5 cut off by the stop")
    assert sum(point["errors"] for point in whole_timeline(records, parse_slo([spec]))) == 1


def test_records_that_were_cut_off_give_no_verdict_even_if_the_stop_is_not_known():
    records, objective = stopped_records([0.1]), parse_slo(["e2e:p50<=1s"])[0]
    assert report_of(records, str(objective))["verdict"] == verdict_on([records], objective) == "inconclusive"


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
