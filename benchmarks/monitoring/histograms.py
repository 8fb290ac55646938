"""What a server's latency histograms can show. A bucket says only between which bounds a request fell."""

import math
from collections import Counter
from collections.abc import Container, Iterable
from typing import NamedTuple

import msgspec

from benchmarks.engines.base import MetricNames, merged
from benchmarks.engines.catalog import ENGINES
from benchmarks.errors import BadInput
from benchmarks.slo import Objective

SERVER_STAGES = ("queue", "prefill", "decode")
LENGTHS = ("prompt_tokens", "output_tokens")
LATENCIES = ("ttft", "tpot", "e2e")
Bucket = tuple[float, float]  # Above the first bound, and at most the second.
FAILED: Bucket = (math.inf, math.inf)  # Late by any limit, and part of no latency figure.

_ROUNDING = 1e-9


_NAMES = merged([engine.metrics.histograms for engine in ENGINES.values()])
LATENCY_NAMES = MetricNames(histograms={metric: _NAMES[metric] for metric in LATENCIES})  # Of any engine.


class Lateness(NamedTuple):
    """Those in the bucket that the limit cuts may be late or not."""

    requests: float
    surely_late: float
    perhaps_late: float  # The sure ones included.


class Bounds(NamedTuple):
    low: float
    high: float | None  # None: beyond the last bucket.


class Histogram(msgspec.Struct, frozen=True):
    """Each bucket carries its own bounds, so two add up even across a change of buckets."""

    counts: dict[Bucket, int] = {}  # Empty buckets are left out.
    total: float = 0.0  # The sum of the values, which makes the mean exact.

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(dict(Counter(self.counts) + Counter(other.counts)), self.total + other.total)

    def __sub__(self, other: "Histogram") -> "Histogram":
        left = {bucket: rest for bucket, n in self.counts.items() if (rest := n - other.counts.get(bucket, 0)) > 0}
        return Histogram(left, max(self.total - other.total, 0.0) if left else 0.0)

    @property
    def count(self) -> int:
        return sum(self.counts.values())

    @property
    def succeeded(self) -> int:
        return self.count - self.counts.get(FAILED, 0)

    @property
    def mean(self) -> float | None:
        return self.total / self.succeeded if self.succeeded else None

    def lateness(self, limit: float) -> Lateness:
        surely = sum(n for (low, _), n in self.counts.items() if low >= limit - _ROUNDING)
        perhaps = sum(n for (_, high), n in self.counts.items() if high > limit + _ROUNDING)
        return Lateness(self.count, surely, perhaps)

    def percentile(self, percentile: float) -> Bounds | None:
        """By nearest rank. It is never interpolated: nothing is known of where in its bucket a request fell."""
        if not self.succeeded:
            return None
        rank = max(1, math.ceil(self.succeeded * percentile / 100 - _ROUNDING))
        low, high = self._ranked(0, rank), self._ranked(1, rank)
        return Bounds(low, high if high < math.inf else None)

    def without(self, most: float) -> "Histogram":
        """Less one request that took `most` or a little under."""
        bucket = max((each for each in self.counts if each[0] < max(most, _ROUNDING)), default=None)
        return self - Histogram({bucket: 1}, min(most, bucket[1])) if bucket else self

    def _ranked(self, end: int, rank: int) -> float:
        for bound, count in sorted((bucket[end], count) for bucket, count in self.counts.items()):
            if (rank := rank - count) <= 0:
                return bound
        return math.inf


def metric_names(engine: str) -> MetricNames:
    """An engine that is not listed has none, so all its data is missing."""
    return ENGINES[engine].metrics if engine in ENGINES else MetricNames()


def can_show(objective: Objective, histograms: Container[str] = LATENCIES) -> bool:
    return objective.metric in histograms and not objective.output_range


def check_shown(objectives: Iterable[Objective], *, field: str = "slo") -> None:
    if unseen := next((each for each in objectives if not can_show(each)), None):
        raise BadInput(
            f"A server's metrics cannot show {unseen}. Use ttft, tpot or e2e, with no range of lengths.", field=field
        )
