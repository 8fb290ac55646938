"""Latency processes whose true percentiles are known from a very long run."""

from functools import cache

import numpy as np
from scipy.signal import lfilter

from benchmarks.stats.intervals import rate_interval
from benchmarks.stats.quantiles import Sample

LEVELS = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
_LONG_RUN = 4_000_000


def _sojourns(gaps, services):
    """Lindley's recursion for one server."""
    walk = np.cumsum(np.concatenate([[0], services[:-1] - gaps[1:]]))
    return walk - np.minimum.accumulate(walk) + services


def _queue(load, *, fixed=False):
    return lambda rng, n: _sojourns(rng.exponential(1 / load, n), np.ones(n) if fixed else rng.exponential(1, n))


PROCESSES = {
    "independent": lambda rng, n: rng.lognormal(0, 0.5, n),
    "M/M/1 at 50%": _queue(0.5),
    "M/M/1 at 80%": _queue(0.8),
    "M/M/1 at 90%": _queue(0.9),
    "M/D/1 at 80%": _queue(0.8, fixed=True),
    "queue plus varied lengths": lambda rng, n: _queue(0.8)(rng, n) + rng.lognormal(1.5, 0.5, n),
    "batches of 16": lambda rng, n: np.repeat(rng.lognormal(0, 0.3, n // 16), 16) + rng.normal(0, 0.01, n),
    "slow drift": lambda rng, n: np.exp(lfilter([0.5 * np.sqrt(1 - 0.99**2)], [1, -0.99], rng.normal(size=n))),
}


@cache
def _long_run(name):
    values = PROCESSES[name](np.random.default_rng(2026), _LONG_RUN)
    return values, {level: np.quantile(values, level) for level in LEVELS.values()}


def runs_of(name, count, runs):
    values, truth = _long_run(name)
    return [values[start : start + count] for start in np.linspace(1000, _LONG_RUN - count, runs, dtype=int)], truth


def verdict_rates(name, count, runs):
    """How often a limit equal to the true p99 is met or missed, and how often each 95% interval holds the truth."""
    samples, truth = runs_of(name, count, runs)
    outcomes = [
        {
            "met": sample.is_surely_within(0.99, truth[0.99], 0.05),
            "missed": sample.is_surely_beyond(0.99, truth[0.99], 0.05),
        }
        | {key: sample.lower_bound(p, 0.025) <= truth[p] <= sample.upper_bound(p, 0.025) for key, p in LEVELS.items()}
        for sample in map(Sample, samples)
    ]
    return {key: float(np.mean([outcome[key] for outcome in outcomes])) for key in outcomes[0]}


def goodput_coverage(runs, span_s=2500):
    """An M/M/1 queue at 80%, in which a tenth of the requests are late."""
    rng, count = np.random.default_rng(2026), int(runs * span_s)
    gaps = rng.exponential(1 / 0.8, count)
    sojourns = _sojourns(gaps, rng.exponential(1, count))
    good_at = (np.cumsum(gaps) + sojourns)[sojourns <= 5 * np.log(10)]
    windows = [(start, start + span_s) for start in np.arange(1, runs + 1) * span_s]
    intervals = (rate_interval(good_at[slice(*np.searchsorted(good_at, each))], *each) for each in windows)
    return float(np.mean([low <= 0.8 * 0.9 <= high for low, high in intervals]))
