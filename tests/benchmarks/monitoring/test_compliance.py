import itertools
from collections import Counter
from random import Random

import numpy as np
import pytest

from benchmarks.errors import BadInput
from benchmarks.monitoring import compliance, wording
from benchmarks.monitoring.composite import compose
from benchmarks.monitoring.drift import lengths_like
from benchmarks.monitoring.histograms import Histogram, Tally, Window
from benchmarks.monitoring.rules import next_alarm, parse_rules
from benchmarks.monitoring.stages import parse_stages, serial_steps
from benchmarks.slo import parse_slo
from benchmarks.workloads.lengths import parse_lengths

(P99,) = parse_slo(["e2e:p99<=2s"])
FAST, CUT, SLOW = (0.5, 1.0), (1.5, 2.5), (2.5, 5.0)


def window(counts, span_s=300, seen=1.0):
    return Window(Tally(histograms={"e2e": Histogram(counts)}, seen_s=span_s * seen), span_s)


def binned(values, bounds):
    places = np.searchsorted(bounds, values)
    return Histogram(dict(Counter((float(bounds[i - 1]), float(bounds[i])) for i in places)), float(np.sum(values)))


@pytest.mark.parametrize(
    ("seen", "verdict"),
    [
        (window({FAST: 1000}), "met"),
        (window({FAST: 40}), "inconclusive"),
        (window({FAST: 1000}, seen=0.5), "inconclusive"),
        (window({FAST: 900, CUT: 100}), "inconclusive"),
        (window({}), "inconclusive"),
        (window({FAST: 900, SLOW: 100}, seen=0.1), "missed"),
    ],
)
def test_only_enough_requests_that_are_surely_in_time_pass(seen, verdict):
    assert compliance.verdict(seen, P99) == verdict


def test_the_budget_is_that_of_thirty_days():
    counts = {FAST: 9950, CUT: 25, SLOW: 25}
    assert compliance.budget_left(window(counts, compliance.PERIOD_S), P99) == pytest.approx((0.5, 0.75))
    assert compliance.budget_left(window(counts, compliance.PERIOD_S / 10), P99) == pytest.approx((0.95, 0.975))
    assert compliance.budget_left(window(counts, compliance.PERIOD_S, seen=0.1), P99) == pytest.approx((0.5, 0.75))
    assert compliance.budget_left(window({}), P99) is None


def test_each_burn_rate_is_its_share_of_the_budget():
    assert [each.rate * each.long_s / compliance.PERIOD_S for each in compliance.BURNS] == pytest.approx(
        [0.02, 0.05, 0.1, 0.1]
    )


def test_a_burn_takes_both_windows_and_more_than_a_stray_request():
    def burning(long, short, seen=1.0):
        return compliance.is_burning(window(long, 3600), window(short, seen=seen), P99, compliance.BURNS[0])

    bad, good = {FAST: 85, SLOW: 15}, {FAST: 86, SLOW: 14}
    assert [burning(bad, bad), burning(bad, good), burning(good, bad)] == [True, False, False]
    assert burning({SLOW: 1}, {SLOW: 1}) is False
    assert burning(bad, {}, seen=0) is None


def test_attainment_allows_for_any_overlap_of_the_late_requests():
    tally = Tally(
        histograms={"e2e": Histogram({FAST: 90, SLOW: 10}), "ttft": Histogram({FAST: 95, SLOW: 5})}, seen_s=10
    )
    assert compliance.goodput_rps(tally, parse_slo(["e2e:p99<=2s,e2e:p50<=0.1s,ttft:p99<=1s"])) == pytest.approx(
        (8.5, 9)
    )
    assert compliance.attainment(tally, parse_slo(["e2e:p99<=2s,tpot:p99<=1s"])) is None


def test_an_alarm_does_not_flap_and_missing_data_does_not_end_it():
    alarm, fired = None, ""
    for now_s, sign in enumerate("++-++?++++-+--+??????--?----"):
        alarm = next_alarm(alarm, {"+": True, "-": False, "?": None}[sign], now_s=now_s, for_s=3, clear_s=3)
        fired += "F" if alarm and alarm.is_firing else "."
    assert fired == "........." + "F" * 18 + "."


@pytest.mark.parametrize("text", ["p95 above 2 s over 5 minutes, for 2 minutes", "E2E:p95>2000ms", "e2e p95 > 2 page"])
def test_a_rule_is_read_as_people_write_it(text):
    (rule,) = parse_rules([text])
    assert (str(rule), parse_rules([str(rule)])) == ("e2e:p95>2s over 5m for 2m page", (rule,))


@pytest.mark.parametrize("text", ["p95", "x:p95>2s", "p95>2s over 25h", "p95>2s over 0", "p200>1s", "p95>2s for ever"])
def test_a_bad_rule_is_refused(text):
    with pytest.raises(BadInput):
        parse_rules([text])


def test_stages_are_stored_as_they_are_read():
    lines = ["queue <= 0.3 s", 'search<=200ms from s_bucket{job="a b"} x4', "web from w beside search", "rank from r"]
    stages = parse_stages(lines)
    assert parse_stages(map(str, stages)) == stages
    assert [[each.name for each in step] for step in serial_steps(stages)] == [["queue"], ["search", "web"], ["rank"]]
    assert (stages[1].metric, stages[1].objective(99).percentile) == ("s", 99.75)


@pytest.mark.parametrize(
    "text",
    ["search<=1s", "queue from q", "a from b{c}", 'a from b{c="d"} or x{e="f"}', "a from b beside c", "queue<=0"],
)
def test_a_bad_stage_is_refused(text):
    with pytest.raises(BadInput):
        parse_stages([text])


@pytest.mark.parametrize(("correlation", "limit_s"), list(itertools.product([0, 0.7, 1], [0.7, 1.5, 3, 6])))
def test_a_composite_brackets_the_true_late_share(correlation, limit_s):
    rng, bounds = np.random.default_rng(1), np.array([0, *np.geomspace(0.01, 50, 60), np.inf])
    common = rng.normal(size=20_000)
    server, rank, *searches = (
        median_s * np.exp(0.6 * (correlation**0.5 * common + (1 - correlation) ** 0.5 * rng.normal(size=20_000)))
        for median_s in (0.6, 0.2, 0.1, 0.1, 0.1, 0.1)
    )
    steps = [[(binned(server, bounds), 1)], [(binned(np.ravel(searches), bounds), 4), (binned(rank, bounds), 1)]]
    truth, composed = np.mean(server + np.max([rank, *searches], axis=0) > limit_s), compose(steps, limit_s)
    assert composed.late_share[0] <= truth <= composed.late_share[1]
    assert composed.late_share[1] - composed.late_share[0] < 0.75
    if not correlation:
        assert composed.if_independent[0] - 0.002 <= truth <= composed.if_independent[1] + 0.002
        assert composed.if_independent[1] - composed.if_independent[0] < 0.15


def test_a_composite_is_exact_where_the_buckets_decide_it_and_absent_without_a_stage():
    steps = [[(Histogram({FAST: 10}), 1)], [(Histogram({(1.0, 2.0): 10}), 3)]]
    assert [compose(steps, limit_s) for limit_s in (3, 1.5, 2)] == [((0, 0),) * 2, ((1, 1),) * 2, ((0, 1),) * 2]
    assert compose([*steps, [(Histogram(), 1)]], 3) is None


def test_a_proposed_workload_has_the_live_mean():
    tokens = np.random.default_rng(1).lognormal(np.log(300), 0.8, 5000)
    bounds = [0, *(step * 10**zeros for zeros in range(6) for step in (1, 2, 5))]
    drawn = itertools.islice(parse_lengths(lengths_like(binned(tokens, bounds)), field="").drawn(Random(1)), 20_000)
    assert np.mean(list(drawn)) == pytest.approx(tokens.mean(), rel=0.06)
    assert lengths_like(Histogram({(100, 200): 4}, 512)) == "128"


def test_a_range_is_rounded_outward():
    assert wording.format_shares((0.98996, 0.99994)) == "98.99% to 100%"
    assert wording.format_shares((0.99996, 0.99996)) == "99.99%"
    assert [wording.format_latency(each) for each in ((0, 0.3), (1, 1.5), (60, None), None)] == [
        "up to 300 ms",
        "1 s to 1.5 s",
        "over 60 s",
        "no data",
    ]
