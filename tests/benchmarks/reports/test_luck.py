import numpy as np
import pytest

from benchmarks.stats.bursts import Arrivals
from tests.support.lucky_runs import met_rates


def arrivals(due_s, span_s):
    ones = np.ones(len(due_s))
    return Arrivals(due_s, ones, ones, span_s, 5.0, 1.0, 12.0)


def test_a_long_poisson_run_has_its_share_of_bursts_and_an_even_or_a_light_one_has_not():
    due_s = np.random.default_rng(1).exponential(0.2, 200_000).cumsum()
    assert np.abs(arrivals(due_s, due_s[-1]).bad_luck(0.99)).max() < 0.25
    assert arrivals(np.arange(5000) / 5, 1000).bad_luck(0.99).max() < -1.5
    assert arrivals(due_s[:5000] / 0.85, 1100).bad_luck(0.99).min() < -1


def test_a_run_that_is_short_beside_the_servers_memory_cannot_have_had_them():
    crowded = arrivals(np.arange(1000) / 10, 100)
    assert crowded.bad_luck(0.99)[-1] > 0
    assert crowded.bad_luck(0.99, memory_s=90).min() == -np.inf


@pytest.mark.slow
def test_a_run_that_had_its_bursts_is_met_with_a_margin_that_would_otherwise_not_do():
    plain, _, after_bursts, count = met_rates("a batch of 60", 600, 150, 1.4)
    assert count >= 10
    assert plain < 0.1 < 0.6 < after_bursts


@pytest.mark.slow
def test_a_batch_that_feeds_on_its_own_slowness_is_met_with_room_and_seldom_without():
    name = "shared steps on a line, wandering by 1%"
    assert met_rates(name, 600, 500)[2] <= 0.06
    plain, _, after_bursts, _ = met_rates(name, 1200, 150, 1.4)
    assert plain < 0.1 < 0.5 < after_bursts


@pytest.mark.slow
@pytest.mark.parametrize("name", ["M/M/1 at 80%", "a closed loop whose speed wanders by 5%"])
def test_a_limit_at_the_true_p99_is_seldom_met(name):
    assert met_rates(name, 600, 200)[1] <= 0.06
