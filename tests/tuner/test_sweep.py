from benchmarks.workloads.spec import Load, Workload
from tests.support.simulating import report_of
from tuner.findings import find
from tuner.planning import plan_sweep
from tuner.searches import new_search
from tuner.searches.sweep import Knee, find_knee
from tuner.space import Dimension
from tuner.trials import Outcome


def point(rate_rps, p99_ms, within=None, *codes):
    warnings = [{"code": code} for code in codes]
    return {
        "goodput_rps": rate_rps,
        "throughput_rps": rate_rps,
        "e2e_ms": {"p99": p99_ms},
        "within_slo": within,
        "warnings": warnings,
    }


def test_the_knee_is_where_goodput_within_the_slo_stops_growing():
    assert find_knee([point(5, 1, True), point(9.9, 2, True), point(10, 4, True), point(12, 9, False)]) == Knee(
        1, passed=True
    )


def test_without_an_slo_it_is_the_most_throughput_for_the_latency():
    assert find_knee([point(5, 100), point(10, 110), point(12, 200)]) == Knee(1, passed=True)


def test_a_limited_client_is_not_the_servers_knee():
    assert find_knee([point(5, 1, True), point(10, 1, True), point(4, 9, False, "client_limited")]) == Knee(
        1, passed=False
    )


def test_a_load_that_was_not_judged_may_hide_the_knee():
    assert find_knee([point(5, 100), point(18, 110, None, "client_limited"), point(20, 900)]) == Knee(0, passed=False)


def test_there_is_no_knee_when_every_load_misses():
    assert find_knee([point(1, 9, False), None]) is None


def test_a_range_is_spread_by_ratio_or_evenly():
    assert Dimension(name="concurrency", low=1, high=16).spread(5, geometric=True) == [1, 2, 4, 8, 16]
    assert Dimension(name="rate", low=5.0, high=20.0).spread(4, geometric=False) == [5, 10, 15, 20]


def test_a_sweep_without_an_slo_goes_on_when_no_reply_ends_inside_a_window():
    loads = Dimension(name="concurrency", choices=(1, 2))
    plan = plan_sweep(slo=(), workload=Workload(), load=Load(duration_s=1), loads=loads, points=2, managed=False)
    search = new_search(plan)
    search.ask()
    search.tell(Outcome(report=report_of("200", concurrency=1, duration_s=1), start_s=0, took_s=2))
    findings = find(search, real_text=False, output_changing=set(), price_per_hour=None)
    assert (findings["best"], findings["nearest"], search.ask().knobs) == (None, None, {"concurrency": 2})
