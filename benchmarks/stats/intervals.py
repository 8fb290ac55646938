"""Confidence intervals of a rate and of a difference, which tell a change from noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import bdtrc, gammaincinv, stdtrit

from benchmarks.records import Floats

_SLICE_COUNTS = (4, 8)

Interval = Sequence[float | None]


class Difference(NamedTuple):
    change: float
    low: float  # The ends of its 95% interval; infinite where a figure's own interval is open.
    high: float

    @property
    def exceeds_noise(self) -> bool:
        return self.low > 0 or self.high < 0


def difference(before: float, before_interval: Interval, after: float, after_interval: Interval) -> Difference:
    """Combines two independent intervals side by side (Zou and Donner's MOVER), so they may be lopsided."""
    before_down, before_up = _margins(before, before_interval)
    after_down, after_up = _margins(after, after_interval)
    change = after - before
    return Difference(change, change - math.hypot(after_down, before_up), change + math.hypot(after_up, before_down))


def mean_of(figures: Sequence[tuple[float, Interval]]) -> tuple[float, Interval]:
    """Of independent figures, whose intervals are combined in the same way."""
    mean = sum(value for value, _ in figures) / len(figures)
    down, up = (math.hypot(*side) / len(figures) for side in zip(*(_margins(*each) for each in figures), strict=True))
    return mean, [mean - down, mean + up if math.isfinite(up) else None]


def share_is_lower(part: tuple[int, int], *, among: tuple[int, int], looks: int) -> bool:
    """Whether a group's (good, count) is below that of all by more than chance, as the worst of `looks` groups."""
    (good, count), (all_good, all_count) = part, among
    bad, all_bad = count - good, all_count - all_good
    # The chance that so many of the bad requests fall in a group of its size.
    return bool(bad and bdtrc(bad - 1, all_bad, count / all_count) * looks < 0.05)


def rate_interval(times_s: Floats, start_s: float, end_s: float) -> tuple[float, float]:
    """95%, by batch means. Long slices outlast a queue's memory; the wider of two slicings is taken."""
    span_s, count = end_s - start_s, len(times_s)
    if count < 4 * max(_SLICE_COUNTS):  # Too few to slice, so they are taken as Poisson.
        fewest = float(gammaincinv(count, 0.025)) if count else 0.0
        return fewest / span_s, float(gammaincinv(count + 1, 0.975)) / span_s
    margin = 1 / span_s
    for slices in _SLICE_COUNTS:
        rates = np.histogram(times_s, slices, (start_s, end_s))[0] * slices / span_s
        margin = max(margin, float(stdtrit(slices - 1, 0.975) * rates.std(ddof=1)) / math.sqrt(slices))
    return max(0.0, count / span_s - margin), count / span_s + margin


def _margins(value: float, interval: Interval) -> tuple[float, float]:
    low, high = interval
    return value - (low or 0.0), math.inf if high is None else high - value
