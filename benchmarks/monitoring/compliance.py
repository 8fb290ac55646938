"""Traffic judged against an SLO. Every figure is a pair of bounds, since a limit may cut a bucket."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.monitoring.histograms import (
    FAILED,
    LATENCIES,
    LENGTHS,
    REPLIES,
    UNKNOWN,
    Histogram,
    Lateness,
    Tally,
    Window,
)
from benchmarks.records import Floats, Records
from benchmarks.reports.objectives import (
    ALPHA,
    INCONCLUSIVE,
    MET,
    MISSED,
    good_requests,
    in_scope,
    judged_sample,
    unknown_count,
)
from benchmarks.slo import POOLED, Objective, Slo
from benchmarks.stats.gaps import gap_edge_s, observations
from benchmarks.stats.quantiles import share_lower, share_upper
from benchmarks.units import DAY_S, HOUR_S, MINUTE_S

NOW_S = 5 * MINUTE_S
PERIOD_S = 30 * DAY_S
COVERAGE_TO_PASS = 0.8

_FEWEST_LATE = 5
_MOST_STOPPED_SHARE = 0.1  # Of the replies, by people who press Stop. More callers than that are giving up.
_STEPS = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.4, 8)
_BOUNDS = [round(step * 10.0**power, 9) for power in range(-3, 7) for step in _STEPS]
_RECORDED = (*(metric for metric in LATENCIES if metric != POOLED), "max_itl")  # One value a request.
_SUCCEEDS = Objective(metric="e2e", percentile=99, limit_s=sys.float_info.max)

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


def requests_under(tally: Tally, objective: Objective) -> Histogram:
    """It counts the requests that fall under the objective, and those of them that failed."""
    key = histogram_key(objective)
    if objective.metric != POOLED:
        return tally[key]
    return tally[f"max_{key}"] + tally["" if objective.output_range else REPLIES]  # A gateway's, and a server's.


def gaps_and_replies(tally: Tally, objective: Objective) -> tuple[Lateness, Lateness]:
    """Of an objective on ITL. A reply is late here only if it failed, and perhaps late if its gaps went unseen."""
    replies = requests_under(tally, objective)
    failed, unknown = (replies.counts.get(each, 0) for each in (FAILED, UNKNOWN))
    gaps = tally[histogram_key(objective)].lateness(objective.limit_s)
    return gaps, Lateness(replies.count, failed, failed + unknown)


def in_requests(slices: Sequence[tuple[Lateness, Lateness]]) -> list[Lateness]:
    """Slices of gaps and replies, as requests: a reply of the usual length weighs one, and so does a failure.

    Budgets, alerts and evidence then need no second unit, and a failure is not lost among thousands of gaps.
    """
    gaps, timed = sum(each.requests for each, _ in slices), sum(each.requests - each.perhaps_late for _, each in slices)
    weight = max(timed, 1) / max(gaps, 1)  # A reply's gaps are seen before it ends.
    return [
        Lateness(
            perhaps + weight * own.requests, surely + weight * own.surely_late, perhaps + weight * own.perhaps_late
        )
        for own, (_, surely, perhaps) in slices
    ]


def lateness(tally: Tally, objective: Objective) -> Lateness:
    """A few callers who left during their reply may have timed out, or pressed Stop in good time."""
    requests, surely, perhaps = counts = alerting_lateness(tally, objective)
    if not (left := min(tally.left, tally.failed)) or histogram_key(objective) != "e2e":
        return counts
    are_few = share_lower(left / requests, requests, ALPHA) <= _MOST_STOPPED_SHARE
    return Lateness(requests, surely - left, perhaps) if are_few else counts


def alerting_lateness(tally: Tally, objective: Objective) -> Lateness:
    """Every caller who left is late here, or those who time out could page nobody."""
    if objective.metric == POOLED:
        return in_requests([gaps_and_replies(tally, objective)])[0]
    return tally[histogram_key(objective)].lateness(objective.limit_s)


def late_share(tally: Tally, objective: Objective) -> Pair | None:
    requests, surely, perhaps = lateness(tally, objective)
    return (surely / requests, perhaps / requests) if requests else None


def verdict(window: Window, objective: Objective) -> str:
    if not (shares := late_share(window.tally, objective)):
        return INCONCLUSIVE
    requests = weighed(window.tally, objective).requests
    if share_lower(shares[0], requests, ALPHA) > objective.allowed_share:
        return MISSED
    is_within = share_upper(shares[1], requests, ALPHA) <= objective.allowed_share
    return MET if is_within and _was_seen(window, objective) else INCONCLUSIVE


def attainment(tally: Tally, slo: Slo) -> Pair | None:
    """The share of good requests. Histograms do not say whether those late by one metric are late by another."""
    slo = tuple(each for each in slo if each.metric != POOLED) or (_SUCCEEDS,)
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
    return False if can_tell and _was_seen(window, objective) else None


def is_burning(long: Window, short: Window, objective: Objective, burn: Burn) -> Finding:
    if short.span_s < burn.short_s:  # Three days' trend cannot be told from the first minutes.
        return False
    findings = [is_above(window, objective, burn.late_share(objective)) for window in (long, short)]
    if findings == [True, True]:
        return alerting_lateness(long.tally, objective).surely_late >= fewest_late(objective)
    return False if False in findings else None


def tally_records(records: Records, slo: Slo, watched: Iterable[Objective] = ()) -> Tally:
    """Of requests that each have a record. Each limit becomes a bound, so that no request is in doubt."""
    plain = (Objective(metric=metric, percentile=99, limit_s=1) for metric in (*_RECORDED, POOLED))
    objectives = [*slo, *watched, *plain]
    objectives += [replace(each, metric="max_itl") for each in objectives if each.metric == POOLED]
    histograms = {key: _bucketed(records[key][records.ok].astype(float), []) for key in LENGTHS}
    for key, objective in {histogram_key(each): each for each in objectives}.items():
        limits_s = [each.limit_s for each in objectives if histogram_key(each) == key]
        if objective.metric == POOLED:
            bins, counts = records.where(np.flatnonzero(records.has_gaps & in_scope(records, objective))).gaps()
            histograms[key] = _bucketed(gap_edge_s(bins + 0.5), limits_s, counts, gap_edge_s([bins, bins + 1]))
        else:
            sample = judged_sample([records], objective)
            histograms[key] = _bucketed(sample.values if sample else np.zeros(0), limits_s)
            histograms[key] += Histogram({UNKNOWN: unknown_count(records, objective)})
    return Tally(histograms=histograms, exact=len(records), good=int(good_requests(records, slo).sum()))


def tally_leavers(left_s: Iterable[Sequence[float | None]], watched: Sequence[Objective]) -> Tally:
    """Callers who left, each with its TTFT, its stay and its longest gap. One that was already late has failed."""
    limits_s = [
        min((each.limit_s for each in watched if histogram_key(each) == key), default=math.inf)
        for key in ("ttft", "e2e", "max_itl")
    ]
    waits_s = ((ttft_s or stay_s, stay_s, *gap_s) for ttft_s, stay_s, *gap_s in left_s)
    late = sum(any((s or 0) > limit_s for s, limit_s in zip(each, limits_s, strict=False)) for each in waits_s)
    return Tally(histograms=dict.fromkeys(_RECORDED, Histogram({FAILED: late})), exact=late) if late else Tally()


def weighed(tally: Tally, objective: Objective) -> Lateness:
    """As `lateness`, in independent observations."""
    counts, gaps = lateness(tally, objective), tally[histogram_key(objective)]
    if objective.metric != POOLED or not (gaps.mean and counts.requests):
        return counts
    count = observations(counts.requests, min(gaps.count, tally.seen_s / gaps.mean), objective.limit_s)
    return Lateness(*(each * count / counts.requests for each in counts))


def _was_seen(window: Window, objective: Objective) -> bool:
    """A server's gaps are left out for longer than its requests, when jobs of ours keep coming."""
    tally, share = window.tally, 1.0
    if objective.metric == POOLED and not tally.exact and (succeeded := tally["e2e"].succeeded):
        share = min(tally[REPLIES].succeeded / succeeded, 1.0)
    return window.coverage * share >= COVERAGE_TO_PASS


def _bucketed(values: Floats, limits: list[float], counts: ArrayLike = 1, ranges: Floats | None = None) -> Histogram:
    """Each value counts so often. One that is only known to be in a range gets a bucket that holds all of it."""
    finite, bounds = np.isfinite(values), np.array(sorted({0.0, *_BOUNDS, *limits, math.inf}))
    highs = np.maximum(np.searchsorted(bounds, values[finite] if ranges is None else ranges[1]), 1)
    lows = highs - 1 if ranges is None else np.searchsorted(bounds, ranges[0], "right") - 1
    counts = np.broadcast_to(counts, len(values))[finite]
    totals = np.bincount(lows * len(bounds) + highs, counts)
    buckets = {tuple(bounds[[*divmod(at, len(bounds))]].tolist()): int(totals[at]) for at in np.flatnonzero(totals)}
    return Histogram(buckets, float(values[finite] @ counts)) + Histogram({FAILED: int((~finite).sum())})
