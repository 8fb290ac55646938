"""A target's recent latency against its limit, as the shapes of a small picture. Sizes are in per cent of it."""

from collections import defaultdict
from typing import NamedTuple

from benchmarks.monitoring.compliance import histogram_key
from benchmarks.slo import Objective
from benchmarks.units import MINUTE_S
from console.dashboard.glances import Glance
from console.monitoring.history import Slice, slices_by_monitor

SPAN_S = 30 * MINUTE_S
_LIMITS_SHOWN = (1.5, 3)  # The scale ends between so many times the limit.
_LOWEST = 3  # So that a quick minute does not look like a gap.


class Bar(NamedTuple):
    x: float
    width: float
    low: float  # The heights of the bounds of the percentile's bucket.
    high: float
    is_late: bool


class Sparkline(NamedTuple):
    objective: Objective
    bars: list[Bar]
    limit: float

    @property
    def paths(self) -> dict[str, str]:
        """SVG outlines by their classes. An element for each bar would take most of the page's time."""
        paths: dict[str, str] = defaultdict(str)
        for x, width, low, high, is_late in self.bars:
            for name, height in (("perhaps", high), ("surely", low)):
                paths[name + " late" * is_late] += f"M{x:.2f} 0h{width:.2f}V{height:.0f}H{x:.2f}z"
        return dict(paths)


def sparklines(rows: list[Glance], now_s: float) -> dict[int, Sparkline]:
    """By target, for those that are monitored."""
    watched = {each.target.monitor.pk: (each.target.pk, each.objective) for each in rows if each.objective}
    keys = {pk: histogram_key(objective) for pk, (_, objective) in watched.items()}
    slices = slices_by_monitor(keys, now_s - SPAN_S, step_s=MINUTE_S)
    return {target_id: _drawn(slices[pk], objective, now_s) for pk, (target_id, objective) in watched.items()}


def _drawn(slices: list[Slice], objective: Objective, now_s: float) -> Sparkline:
    key, (least_s, most_s) = histogram_key(objective), (each * objective.limit_s for each in _LIMITS_SHOWN)
    values = ((each, (each.after[key] - each.before[key]).percentile(objective.percentile)) for each in slices)
    seen = [(each, bounds) for each, bounds in values if bounds]
    top_s, bars = min(max([least_s, *(bounds.high or most_s for _, bounds in seen)]), most_s), []
    for each, (low_s, high_s) in seen:
        width_s = min(each.end_s - each.start_s, each.after.seen_s - each.before.seen_s)
        low, high = (100 * min(end_s / top_s, 1) for end_s in (low_s, high_s or top_s))
        x, width = 100 * (1 - (now_s - each.end_s + width_s) / SPAN_S), 100 * width_s / SPAN_S
        bars.append(Bar(x, width, max(low, _LOWEST), max(high, _LOWEST), low_s >= objective.limit_s))
    return Sparkline(objective, bars, round(100 * objective.limit_s / top_s))
