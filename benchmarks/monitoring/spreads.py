"""How many requests fell between which bounds. Unlike a histogram, it adds up across a change of buckets."""

import math
from collections import Counter
from typing import NamedTuple

import msgspec

from benchmarks.monitoring.histograms import Lateness

Bucket = tuple[float, float]  # Above the first bound, and at most the second.
FAILED: Bucket = (math.inf, math.inf)  # Late by any limit, and part of no latency figure.

_ROUNDING = 1e-9


class Bounds(NamedTuple):
    low: float
    high: float | None  # None: beyond the last bucket.


class Spread(msgspec.Struct, frozen=True):
    counts: dict[Bucket, int] = {}  # Empty buckets are left out.
    total: float = 0.0  # The sum of the values, which makes the mean exact.

    def __add__(self, other: "Spread") -> "Spread":
        return Spread(dict(Counter(self.counts) + Counter(other.counts)), self.total + other.total)

    def __sub__(self, other: "Spread") -> "Spread":
        left = {bucket: rest for bucket, n in self.counts.items() if (rest := n - other.counts.get(bucket, 0)) > 0}
        return Spread(left, max(self.total - other.total, 0.0) if left else 0.0)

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

    def without(self, most: float) -> "Spread":
        """Less one request that took `most` or a little under."""
        bucket = max((each for each in self.counts if each[0] < max(most, _ROUNDING)), default=None)
        return self - Spread({bucket: 1}, min(most, bucket[1])) if bucket else self

    def _ranked(self, end: int, rank: int) -> float:
        for bound, count in sorted((bucket[end], count) for bucket, count in self.counts.items()):
            if (rank := rank - count) <= 0:
                return bound
        return math.inf
