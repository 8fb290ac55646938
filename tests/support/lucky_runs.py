"""Runs whose latencies follow from known arrivals, for the verdict that allows for their luck."""

from functools import cache
from heapq import heappop, heappush

import numpy as np
from scipy.signal import lfilter

from benchmarks.records import Records
from benchmarks.reports.conditions import find_window
from benchmarks.reports.luck import allowance
from benchmarks.reports.objectives import MET, judge
from benchmarks.slo import Objective
from benchmarks.workloads.spec import Load
from tests.support.queues import _sojourns

_LONG_RUN, _EDGE = 1_500_000, 300  # Requests. They arrive at 1 a second.


def _wander(rng, spread, requests):
    kept = 1 - 1 / requests
    return np.exp(lfilter([spread * np.sqrt(1 - kept**2)], [1, -kept], rng.normal(size=_LONG_RUN)))


def _queue(load, *, fixed=False):
    def latencies(rng, due_s, work):
        return _sojourns(np.diff(due_s, prepend=0), load * (np.ones(len(work)) if fixed else work))

    return latencies


def _batch(spread, requests):
    """About 60 are served side by side, and each token is slower the more have come."""

    def latencies(rng, due_s, work):
        totals, ends_s = np.append(0, work.cumsum()), (due_s - 60, due_s + 30)
        crowd = np.diff([totals[np.searchsorted(due_s, each)] for each in ends_s], axis=0)[0] / 90
        return work * (0.4 + 0.6 * crowd**2) * _wander(rng, spread, requests) * 60

    return latencies


def _shared_steps(power, spread, requests):
    """About 60 share each step, which grows with them. So a slow spell or a burst feeds on itself."""

    def latencies(rng, due_s, work):
        slowness, tokens, ends_s = _wander(rng, spread, requests).tolist(), (1000 * work).tolist(), np.zeros(len(work))
        now_s, steps, running = 0.0, 0.0, []
        for row, next_s in enumerate([*due_s.tolist(), np.inf]):
            while running:
                step_s = 0.06 * (0.3 + 0.7 * (len(running) / 60) ** power) * slowness[row - 1]
                if (end_s := now_s + (running[0][0] - steps) * step_s) > next_s:
                    steps += (next_s - now_s) / step_s
                    break
                steps, ended = heappop(running)
                now_s = ends_s[ended] = end_s
            if row < len(tokens):
                now_s = next_s
                heappush(running, (steps + tokens[row], row))
        return ends_s - due_s

    return latencies


# Each with its latencies, the spread of the work, and the metric.
PROCESSES = {
    "M/M/1 at 50%": (_queue(0.5), 1.0, "e2e"),
    "M/M/1 at 80%": (_queue(0.8), 1.0, "e2e"),
    "M/M/1 at 90%": (_queue(0.9), 1.0, "e2e"),
    "M/D/1 at 80%": (_queue(0.8, fixed=True), 0.01, "e2e"),
    "a batch of 60": (_batch(0.005, 300), 0.3, "e2e_per_token"),
    "a batch of 60 whose speed wanders by 10%": (_batch(0.1, 300), 0.3, "e2e_per_token"),
    "shared steps on a line, wandering by 1%": (_shared_steps(1, 0.01, 300), 0.3, "tpot"),
    "shared steps on a concave curve, wandering by 5%": (_shared_steps(0.7, 0.05, 300), 0.3, "tpot"),
    "slow drift alone": (lambda rng, due_s, work: _wander(rng, 0.5, 100), 0.3, "e2e"),
    "a closed loop whose speed wanders by 5%": (
        lambda rng, due_s, work: 60 * work * _wander(rng, 0.05, 300),
        0.3,
        "e2e_per_token",
    ),
}


@cache
def _long_run(name):
    (latencies, spread, metric), rng = PROCESSES[name], np.random.default_rng(2027)
    due_s = np.arange(float(_LONG_RUN)) if "closed" in name else rng.exponential(1, _LONG_RUN).cumsum()
    tokens = np.ceil(1000 * rng.gamma(spread**-2, spread**2, _LONG_RUN))
    e2e_s = latencies(rng, due_s, tokens / 1000)
    return due_s, tokens, e2e_s, float(np.quantile(e2e_s / {"e2e": 1, "tpot": tokens - 1}.get(metric, tokens), 0.99))


def met_rates(name, span_s, runs, limit_share=1.0):
    """At a limit of that share of the true p99: the share of runs that are `met` without the allowance, with it, and
    with it among those that had their bursts, as a study's proof has; and how many did."""
    due_s, tokens, e2e_s, p99_s = _long_run(name)
    objective = Objective(metric=PROCESSES[name][2], percentile=99, limit_s=limit_share * p99_s)
    load = Load(**{"concurrency": 60} if "closed" in name else {"rate_rps": 1.0}, duration_s=span_s, warmup_s=_EDGE)
    outcomes = []
    for start_s in np.linspace(1000, 0.99 * _LONG_RUN - span_s, runs):
        rows = slice(*np.searchsorted(due_s, [start_s, start_s + span_s + 2 * _EDGE]))
        lengths = {"prompt_tokens": tokens[rows], "output_tokens": tokens[rows]}
        records = Records.from_columns(due_s=due_s[rows] - start_s, ttft_s=0.0, e2e_s=e2e_s[rows], **lengths)
        factor = allowance(records, window := find_window(records, load), load, objective)
        plain = judge(window.due, objective)["verdict"] == MET
        outcomes.append(
            (
                plain,
                plain or (factor and judge(window.due, objective, allowance=factor)["verdict"] == MET) or False,
                bool(factor),
            )
        )
    plain, allowed, had_bursts = np.array(outcomes).T
    return plain.mean(), allowed.mean(), allowed[had_bursts].mean() if had_bursts.any() else 0.0, int(had_bursts.sum())
