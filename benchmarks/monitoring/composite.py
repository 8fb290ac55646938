"""The late share of a whole request, from the histograms of its steps, which say nothing of how they go together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.monitoring.compliance import Pair
from benchmarks.monitoring.histograms import Histogram
from benchmarks.records import Floats

_TICKS = 600  # The limit is cut into so many, and every time is rounded outward to one.

Step = Sequence[tuple[Histogram, int]]  # Dependencies that are called at the same time, and how often each.


class Composite(NamedTuple):
    late_share: Pair  # However the steps are correlated.
    if_independent: Pair


def compose(steps: Sequence[Step], limit_s: float) -> Composite | None:
    """The steps follow one another, and each lasts as long as its slowest call."""
    if not all(histogram.count for step in steps for histogram, _ in step):
        return None
    least, most = (
        [[(_beyond(histogram, end, limit_s), calls) for histogram, calls in step] for step in steps] for end in (0, 1)
    )
    # If each step keeps to its part of the limit, the whole does; if each passes its part, the whole does too.
    at_most = _least_sum([np.sum([calls * share for share, calls in step], axis=0) for step in most])
    at_least = 1 - _least_sum([1 - np.max([share for share, _ in step], axis=0) for step in least])
    independent = (_independently(least, first_tick=1), _independently(most, first_tick=0))
    return Composite((max(at_least, 0.0), min(at_most, 1.0)), independent)


def _beyond(histogram: Histogram, end: int, limit_s: float) -> Floats:
    """For each tick, the share of calls that surely (end 0) or perhaps (end 1) took longer."""
    ticks = np.minimum(np.array([bucket[end] for bucket in histogram.counts]) / limit_s * _TICKS, _TICKS + 1)
    rounded = np.ceil(ticks - 1e-6) if end else np.floor(ticks + 1e-6)
    counts, each_tick = np.array(list(histogram.counts.values())), np.arange(_TICKS + 1)[:, None]
    return np.asarray((rounded > each_tick if end else rounded >= each_tick) @ counts / histogram.count)


def _least_sum(costs: Sequence[Floats]) -> float:
    """Over every way to share the ticks out among the steps."""
    best = costs[0]
    for cost in costs[1:]:
        joined, changes = np.full(_TICKS + 1, np.inf), np.flatnonzero(np.diff(cost))
        for tick in {0, _TICKS, *changes, *(changes + 1)}:  # Between these, the cost stands still.
            joined[tick:] = np.minimum(joined[tick:], cost[tick] + best[: _TICKS + 1 - tick])
        best = joined
    return float(best[-1])


def _independently(steps: Sequence[Sequence[tuple[Floats, int]]], *, first_tick: int) -> float:
    """A bucket's lower bound is itself exceeded, so its shares are read one tick on."""
    masses = np.ones(1)
    for step in steps:
        within = np.prod([(1 - share[first_tick:]) ** calls for share, calls in step], axis=0)
        masses = np.convolve(masses, np.diff(within, prepend=0))[: len(within)]
    return float(np.clip(1 - masses.sum(), 0, 1))
