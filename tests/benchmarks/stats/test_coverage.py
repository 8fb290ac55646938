"""Shows by simulation that intervals cover, and that a setting right at its limit is seldom called met."""

import numpy as np
import pytest

from benchmarks.stats.intervals import difference
from benchmarks.stats.quantiles import Sample
from tests.support.queues import PROCESSES, goodput_coverage, runs_of, verdict_rates

RUNS = 200


@pytest.mark.slow
@pytest.mark.parametrize("count", [300, 2000])
@pytest.mark.parametrize("name", PROCESSES)
def test_a_setting_at_its_limit_is_seldom_judged_and_the_p99_interval_covers(name, count):
    rates = verdict_rates(name, count, RUNS)
    assert rates["met"] <= 0.05
    assert rates["missed"] <= 0.07  # 5%, and the error of so few runs.
    assert rates["p99"] >= 0.95
    assert min(rates["p50"], rates["p95"]) >= 0.90


def test_counting_a_queues_requests_as_independent_would_pass_it_far_too_often():
    runs, truth = runs_of("M/M/1 at 80%", 300, RUNS)
    assert np.mean([run.max() <= truth[0.99] for run in runs]) > 0.5


def test_a_setting_well_inside_its_limit_is_met():
    runs, truth = runs_of("M/M/1 at 50%", 2000, 50)
    assert np.mean([Sample(run).is_surely_within(0.99, 2.5 * truth[0.99], 0.05) for run in runs]) >= 0.95


def test_the_goodput_interval_covers():
    assert goodput_coverage(RUNS) >= 0.93


def test_equal_settings_seldom_differ_and_unequal_ones_do():
    def figure(run):
        sample = Sample(run)
        return sample.percentile(0.95), (sample.lower_bound(0.95, 0.025), sample.upper_bound(0.95, 0.025))

    runs, _ = runs_of("M/M/1 at 50%", 2000, 100)
    for factor, expected in ((1, 0.0), (3, 1.0)):
        differs = [
            difference(*figure(a), *figure(factor * b)).exceeds_noise
            for a, b in zip(runs[::2], runs[1::2], strict=True)
        ]
        assert np.mean(differs) == pytest.approx(expected, abs=0.05)
