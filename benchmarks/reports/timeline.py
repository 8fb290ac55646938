"""A run second by second. The live chart and the finished report draw the same points."""

import math
from collections import deque
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks.power.draw import watts_between
from benchmarks.power.log import PowerLog
from benchmarks.record_layout import GAP_BINS
from benchmarks.records import Floats, Records
from benchmarks.reports.conditions import Conditions
from benchmarks.reports.objectives import good_requests, hides_goodput, in_scope, latency_sample
from benchmarks.slo import METRIC_LABELS, POOLED, Objective, Slo
from benchmarks.stats.gaps import GapSample
from benchmarks.stats.quantiles import percentiles

ROLLING_S = 5  # One second seldom holds enough requests for a percentile.
_RANKS = [50, 95, 99]
_MAX_POINTS = 600
_GAP_BINS = GAP_BINS + 1  # All that an entry can name, and one for infinite gaps.

Point = dict[str, Any]


class Timeline:
    """`is_filling` says that the load began on an empty server, and `last_sent_s` when it ends."""

    def __init__(
        self, slo: Slo, *, rolling_steps: int = ROLLING_S, is_filling: bool = True, last_sent_s: float = math.inf
    ) -> None:
        self._slo, self._is_filling, self._last_sent_s = slo, is_filling, last_sent_s
        self._unranked = [each for each in slo if each.output_range or each.percentile not in _RANKS]
        self._recent_records = deque[Records](maxlen=rolling_steps if self._unranked else 0)
        self._recent = {metric: deque[Floats](maxlen=rolling_steps) for metric in METRIC_LABELS if metric != POOLED}
        self._recent_gaps = deque[tuple[Any, float]](maxlen=rolling_steps)
        self._time_s = 0.0

    def add(self, ended: Records, *, time_s: float, in_flight: int) -> Point:
        """`ended` are the requests that ended since the last point."""
        step_s, self._time_s = time_s - self._time_s, time_s
        whole_step = step_s >= 0.5  # The sliver at a run's end would draw a spike.
        shows_goodput = whole_step and not hides_goodput(ended, self._slo)
        in_step = ended["ended_s"] >= 0  # Load that goes on also brings those that ended between two trials.
        good = good_requests(ended, self._slo) & in_step
        point: Point = {
            "time_s": round(time_s, 2),
            "in_flight": in_flight,
            "ended": len(ended),
            "errors": int(ended.failed.sum()),
            "throughput_rps": round(int((ended.ok & in_step).sum()) / step_s, 2) if whole_step else None,
            "goodput_rps": round(int(good.sum()) / step_s, 2) if shows_goodput else None,
        }
        for metric, recent in self._recent.items():
            values_s = ended.latency_s(metric)
            recent.append(values_s[~np.isnan(values_s)] * 1000)
            values_ms = np.concatenate(recent)
            point[metric] = percentiles(values_ms, _RANKS).round(2).tolist() if len(values_ms) else None
        if self._unranked:
            self._recent_records.append(ended)
            point["objectives_ms"] = {each.label: self._rolling_ms(each) for each in self._unranked}
        # Until a slow reply has had time to end, and once the load has stopped, fewer end than the server is serving.
        self._is_filling &= time_s - step_s < point["e2e"][1] / 1000 if point["e2e"] else not point["errors"]
        is_steady = not self._is_filling and time_s - step_s / 2 <= self._last_sent_s
        return point | {POOLED: self._gap_percentiles_ms(ended), "is_steady": is_steady}

    def _rolling_ms(self, objective: Objective) -> float | None:
        recent = Records.join(list(self._recent_records))
        sample = latency_sample(recent.where(np.flatnonzero(in_scope(recent, objective))), objective.metric)
        return round(sample.percentile(objective.percentile / 100) * 1000, 2) if sample else None

    def _gap_percentiles_ms(self, ended: Records) -> list[float] | None:
        seen = ended.where(np.flatnonzero(ended.has_gaps))
        self._recent_gaps.append((np.bincount(*seen.gaps(), _GAP_BINS), seen["max_itl_s"].max(initial=0)))
        counts, longest_s = zip(*self._recent_gaps, strict=True)
        if not np.any(counts):
            return None
        sample = GapSample(np.sum(counts, axis=0)[:, None], longest_s=float(np.max(longest_s)))
        return list((sample.percentiles(_RANKS) * 1000).round(2).tolist())


def power_figures(log: PowerLog, watts: float | None, *, server_is_simulated: bool) -> Point:
    """What a meter adds to a point."""
    return {"watts": watts, "watts_simulated": log.is_simulated or server_is_simulated}


def with_power(points: list[Point], conditions: Conditions) -> list[Point]:
    if not (log := conditions.power):
        return points
    is_simulated, times_s = conditions.source == "simulated", [0.0, *(point["time_s"] for point in points)]
    return [
        point | power_figures(log, watts_between(log, *step_s), server_is_simulated=is_simulated)
        for point, step_s in zip(points, pairwise(times_s), strict=True)
    ]


def whole_timeline(records: Records, slo: Slo) -> list[Point]:
    if not len(records):
        return []
    ended_s = np.ascontiguousarray(records["ended_s"])
    order = np.argsort(ended_s, kind="stable")  # The fastest kind for what is nearly in order.
    ended_s = ended_s[order]
    step_s = max(1, math.ceil(ended_s[-1] / _MAX_POINTS))
    times_s = np.append(np.arange(step_s, ended_s[-1], step_s), ended_s[-1])
    ends, dues = np.searchsorted(ended_s, times_s, "right"), np.searchsorted(records["due_s"], times_s, "right")
    timeline = Timeline(slo, rolling_steps=math.ceil(ROLLING_S / step_s), last_sent_s=float(records["due_s"].max()))
    return [
        timeline.add(records.where(order[first:end]), time_s=float(time_s), in_flight=int(due - end))
        for time_s, first, end, due in zip(times_s, [0, *ends[:-1]], ends, dues, strict=True)
    ]
