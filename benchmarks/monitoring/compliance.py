"""Traffic judged against an SLO. Every figure is a pair of bounds, since a limit may cut a bucket."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.monitoring.histograms import FAILED, LATENCIES, LENGTHS, UNKNOWN, Histogram, Lateness, Tally, Window
from benchmarks.records import Floats, Records
from benchmarks.reports.objectives import (
    ALPHA,
    INCONCLUSIVE,
    MET,
    MISSED,
    good_requests,
    judged_latencies_s,
    unknown_count,
)
from benchmarks.slo import Objective, Slo
from benchmarks.stats.quantiles import share_lower, share_upper
from benchmarks.units import DAY_S, HOUR_S, MINUTE_S

NOW_S = 5 * MINUTE_S
PERIOD_S = 30 * DAY_S
COVERAGE_TO_PASS = 0.8

_FEWEST_LATE = 5
_MOST_STOPPED_SHARE = 0.1  # Of the replies, by people who press Stop. More callers than that are giving up.
_STEPS = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.4, 8)
_BOUNDS = [round(step * 10.0**power, 9) for power in range(-3, 7) for step in _STEPS]

Pair = tuple[float, float]
Finding = bool | None  # None: too little was seen to say.


class Burn(NamedTuple):
    severity: str
    long_s: int
    short_s: int
    rate: float
    most_lost: float  # Of the requests that are promised on time.

    def late_share(self, objective: Objective) -> float:
        """At which it fires. A low percentile allows so many late requests that even an outage is below the rate."""
        allowed = objective.allowed_share
        return min(self.rate * allowed, allowed + self.most_lost * (1 - allowed))


BURNS = (
    Burn("page", HOUR_S, NOW_S, 14.4, 0.25),
    Burn("page", 6 * HOUR_S, 30 * MINUTE_S, 6, 0.2),
    Burn("ticket", DAY_S, 2 * HOUR_S, 3, 0.125),
    Burn("ticket", 3 * DAY_S, 6 * HOUR_S, 1, 0),
)


BURN_WINDOWS_S = sorted({window_s for burn in BURNS for window_s in (burn.long_s, burn.short_s)})


def histogram_key(objective: Objective) -> str:
    return f"{objective.metric}@{objective.output_range}" if objective.output_range else objective.metric


def lateness(tally: Tally, objective: Objective) -> Lateness:
    """A few callers who left during their reply may have timed out, or pressed Stop in good time."""
    requests, surely, perhaps = counts = alerting_lateness(tally, objective)
    if not (left := min(tally.left, tally.failed)) or histogram_key(objective) != "e2e":
        return counts
    are_few = share_lower(left / requests, requests, ALPHA) <= _MOST_STOPPED_SHARE
    return Lateness(requests, surely - left, perhaps) if are_few else counts


def alerting_lateness(tally: Tally, objective: Objective) -> Lateness:
    """Every caller who left is late here, or those who time out could page nobody."""
    return tally[histogram_key(objective)].lateness(objective.limit_s)


def late_share(tally: Tally, objective: Objective) -> Pair | None:
    requests, surely, perhaps = lateness(tally, objective)
    return (surely / requests, perhaps / requests) if requests else None


def verdict(window: Window, objective: Objective) -> str:
    if not (shares := late_share(window.tally, objective)):
        return INCONCLUSIVE
    requests = window.tally[histogram_key(objective)].count
    if share_lower(shares[0], requests, ALPHA) > objective.allowed_share:
        return MISSED
    is_within = share_upper(shares[1], requests, ALPHA) <= objective.allowed_share
    return MET if is_within and window.coverage >= COVERAGE_TO_PASS else INCONCLUSIVE


def attainment(tally: Tally, slo: Slo) -> Pair | None:
    """The share of good requests. Histograms do not say whether those late by one metric are late by another."""
    if tally.exact and tally.exact == tally.requests:
        unknown = sum(tally[key].counts.get(UNKNOWN, 0) for key in set(map(histogram_key, slo)))
        return tally.good / tally.exact, min(tally.good + unknown, tally["e2e"].succeeded) / tally.exact
    strictest = {histogram_key(each): each for each in sorted(slo, key=lambda each: (each.percentile, -each.limit_s))}
    shares = [share for each in strictest.values() if (share := late_share(tally, each))]
    if not shares or len(shares) < len(strictest):
        return None
    return max(0.0, 1 - sum(perhaps for _, perhaps in shares)), 1 - max(surely for surely, _ in shares)


def goodput_rps(tally: Tally, slo: Slo) -> Pair | None:
    share, rate_rps = attainment(tally, slo), tally.rate_rps
    if rate_rps == 0:
        return 0.0, 0.0
    return (share[0] * rate_rps, share[1] * rate_rps) if share and rate_rps else None


def burn_rate(tally: Tally, objective: Objective) -> Pair | None:
    shares = late_share(tally, objective)
    return shares and (shares[0] / objective.allowed_share, shares[1] / objective.allowed_share)


def budget_left(period: Window, objective: Objective) -> Pair | None:
    """A young monitor has the budget of 30 days at its rate so far. Time that went unseen earns none."""
    rates, elapsed = burn_rate(period.tally, objective), min(period.span_s / PERIOD_S, 1.0)
    return rates and (1 - rates[1] * elapsed, 1 - rates[0] * elapsed)


def fewest_late(objective: Objective) -> int:
    """In a burn alert's long window, so that a few slow requests in a quiet night page nobody."""
    return max(_FEWEST_LATE, round(100 * objective.allowed_share))


def is_above(window: Window, objective: Objective, share: float | None = None) -> Finding:
    """Whether more requests were late than that share, or than the objective allows."""
    tally, (requests, late, _) = window.tally, alerting_lateness(window.tally, objective)
    if requests and late / requests > (share or objective.allowed_share) + 1e-12:
        return True
    is_idle = not tally.requests and tally.waiting_s < 1e-6
    can_tell = requests or is_idle or (objective.output_range and tally.exact)
    return False if can_tell and window.coverage >= COVERAGE_TO_PASS else None


def is_burning(long: Window, short: Window, objective: Objective, burn: Burn) -> Finding:
    if short.span_s < burn.short_s:  # Three days' trend cannot be told from the first minutes.
        return False
    findings = [is_above(window, objective, burn.late_share(objective)) for window in (long, short)]
    if findings == [True, True]:
        return alerting_lateness(long.tally, objective).surely_late >= fewest_late(objective)
    return False if False in findings else None


def tally_records(records: Records, slo: Slo, watched: Iterable[Objective] = ()) -> Tally:
    """Of requests that each have a record. Each limit becomes a bound, so that no request is in doubt."""
    plain = (Objective(metric=metric, percentile=99, limit_s=1) for metric in LATENCIES)
    objectives = [*slo, *watched, *plain]
    histograms = {key: _bucketed(records[key][records.ok].astype(float), []) for key in LENGTHS}
    for key, objective in {histogram_key(each): each for each in objectives}.items():
        limits_s = [each.limit_s for each in objectives if histogram_key(each) == key]
        histograms[key] = _bucketed(judged_latencies_s(records, objective), limits_s)
        histograms[key] += Histogram({UNKNOWN: unknown_count(records, objective)})
    return Tally(histograms=histograms, exact=len(records), good=int(good_requests(records, slo).sum()))


def tally_leavers(left_s: Iterable[tuple[float | None, float]], watched: Sequence[Objective]) -> Tally:
    """Callers who left, each with its TTFT and its stay. One that was already late has failed, like any other."""
    limits_s = [
        min((each.limit_s for each in watched if histogram_key(each) == key), default=math.inf)
        for key in ("ttft", "e2e")
    ]
    late = sum((ttft_s or stay_s) > limits_s[0] or stay_s > limits_s[1] for ttft_s, stay_s in left_s)
    failed = Histogram({FAILED: late})
    return Tally(histograms=dict.fromkeys(LATENCIES, failed), exact=late) if late else Tally()


def _bucketed(values: Floats, limits: list[float]) -> Histogram:
    finite, bounds = values[np.isfinite(values)], sorted({0.0, *_BOUNDS, *limits, math.inf})
    places, counts = np.unique(np.maximum(np.searchsorted(bounds, finite), 1), return_counts=True)
    histogram = {(bounds[place - 1], bounds[place]): int(count) for place, count in zip(places, counts, strict=True)}
    failed = len(values) - len(finite)
    return Histogram(histogram | ({FAILED: failed} if failed else {}), float(finite.sum()))
