"""What was seen of a server's traffic, as histograms. A bucket says only between which bounds a request fell."""

import math
import zlib
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec

from benchmarks.engines.base import MetricNames, merged
from benchmarks.engines.catalog import ENGINES
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.slo import POOLED, Objective

SERVER_STAGES = ("queue", "prefill", "decode")
LENGTHS = ("prompt_tokens", "output_tokens")
LATENCIES = ("ttft", "tpot", "e2e", POOLED)  # That a server's metrics can show.
# ITL's histogram counts gaps. This one counts the requests behind them, by their e2e, and those that failed.
REPLIES = f"{POOLED} replies"
# The engine's own state. Each is a ratio of two sums, so that any window has its mean. This names the divisors.
VITALS = {key: f"{key}_s" for key in ("running", "waiting", "kv_usage", "preemptions")}
VITALS["prefix_hits"] = "prefix_queries"

_ROUNDING = 1e-9
_METRICS = [engine.metrics for engine in ENGINES.values()]
_NAMES = merged([each.histograms for each in _METRICS])
_TALLY_FORMAT = b"\x01"

Bucket = tuple[float, float]  # Above the first bound, and at most the second.
FAILED: Bucket = (math.inf, math.inf)  # Late by any limit, and part of no latency figure.
UNKNOWN: Bucket = (0.0, math.inf)  # It succeeded, and this figure of it could not be measured.
LATENCY_NAMES = MetricNames(  # Of any engine.
    histograms={metric: _NAMES[metric] for metric in LATENCIES},
    gauges=merged([each.gauges for each in _METRICS]),
    outcomes=merged([each.outcomes for each in _METRICS]),
)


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
        measured = self.succeeded - self.counts.get(UNKNOWN, 0)
        return self.total / measured if measured else None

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

    def without(self, at_most: Iterable[float]) -> "Histogram":
        """Less one request for each value: the slowest that took no longer, or a failure for infinity."""
        values = sorted(max(each, _ROUNDING) for each in at_most)
        left = values[: bisect_left(values, math.inf)]
        taken, total = {FAILED: len(values) - len(left)}, 0.0
        for low, high in sorted(self.counts.keys() - {FAILED}, reverse=True):
            taken[low, high] = min(self.counts[low, high], len(left) - bisect_right(left, low))
            total += sum(min(left.pop(), high) for _ in range(taken[low, high]))
        return self - Histogram(taken, total)

    def without_quickest(self, count: int) -> "Histogram":
        taken: dict[Bucket, int] = {}
        for bucket in sorted(self.counts):
            taken[bucket] = min(self.counts[bucket], count - sum(taken.values()))
        return self - Histogram(taken)

    def _ranked(self, end: int, rank: int) -> float:
        for bound, count in sorted((bucket[end], count) for bucket, count in self.counts.items()):
            if (rank := rank - count) <= 0:
                return bound
        return math.inf


class Tally(msgspec.Struct, frozen=True, kw_only=True):
    """Tallies are stored as running totals, so any window is one subtraction."""

    histograms: dict[str, Histogram] = {}  # By metric or stage.
    seen_s: float = 0.0
    own_load_s: float = 0.0  # Left out, since tailtuner was loading the server. Not part of `seen_s`.
    restarts: int = 0
    backlog_growth: float = 0.0  # Of the requests inside the server.
    waiting_s: float = 0.0  # In which any request waited in the queue.
    exact: int = 0  # Requests that came with a record of their own,
    good: int = 0  # and those of them that were good.
    rejected: int = 0  # As the caller's own error, by a server's metrics. They are in no histogram.
    left: int = 0  # Those of the failed whose caller left during the reply, after a time that nobody knows.
    vitals: dict[str, float] = {}  # See VITALS. Our own load is in them.

    def __add__(self, other: "Tally") -> "Tally":
        histograms = self.histograms | {key: self[key] + histogram for key, histogram in other.histograms.items()}
        return Tally(histograms=histograms, **self._numbers_with(other, 1))

    def __sub__(self, other: "Tally") -> "Tally":
        histograms = {key: histogram - other[key] for key, histogram in self.histograms.items()}
        return Tally(histograms=histograms, **self._numbers_with(other, -1))

    def _numbers_with(self, other: "Tally", sign: int) -> dict[str, Any]:
        numbers = {name: getattr(self, name) + sign * getattr(other, name) for name in _NUMBERS if name != "vitals"}
        vitals = {key: self.vitals.get(key, 0) + sign * amount for key, amount in other.vitals.items()}
        return numbers | {"vitals": self.vitals | vitals}

    def __getitem__(self, key: str) -> Histogram:
        return self.histograms.get(key, _NOTHING)

    @property
    def requests(self) -> int:
        return self["e2e"].count

    @property
    def failed(self) -> int:
        return self["e2e"].counts.get(FAILED, 0)

    @property
    def rate_rps(self) -> float | None:
        """Of requests that ended."""
        return self.requests / self.seen_s if self.seen_s > 0 else None

    @property
    def demand_rps(self) -> float | None:
        """Of requests that arrived, which an overloaded server's own rate understates."""
        return max(self.requests + self.backlog_growth, 0) / self.seen_s if self.seen_s > 0 else None

    def vital(self, key: str) -> float | None:
        """A gauge's mean, preemptions a second, or the share of prompt tokens that were cached."""
        divisor = self.vitals.get(VITALS[key], 0)
        return self.vitals[key] / divisor if divisor > 0 and key in self.vitals else None

    def without(self, at_most: Mapping[str, Iterable[float]]) -> "Tally":
        """Less the requests that added those values to each histogram, at most."""
        histograms = {key: each.without(at_most.get(key, ())) for key, each in self.histograms.items()}
        return msgspec.structs.replace(self, histograms=histograms)

    def encode(self) -> bytes:
        """In columns, which compress well, since most bounds occur in several."""
        columns = {key: (each.total, *_columns(each)) for key, each in self.histograms.items()}
        numbers = [getattr(self, name) for name in _NUMBERS]
        return _TALLY_FORMAT + zlib.compress(msgspec.msgpack.encode((columns, numbers)))

    @staticmethod
    def decode(data: bytes | memoryview, only: str = "") -> "Tally":
        """With `only`, it has no other histogram, which is several times quicker."""
        if not data:
            return Tally()
        if bytes(data[:1]) != _TALLY_FORMAT:
            raise CannotMeasure("A later release of tailtuner stored this traffic. Upgrade this one.")
        columns, numbers = msgspec.msgpack.decode(zlib.decompress(data[1:]))
        histograms = {
            key: Histogram(dict(zip(zip(lows, highs, strict=True), counts, strict=True)), total)
            for key, (total, lows, highs, counts) in columns.items()
            if only in ("", key)
        }
        return Tally(histograms=histograms, **dict(zip(_NUMBERS, numbers, strict=False)))


_NOTHING = Histogram()
_NUMBERS = Tally.__struct_fields__[1:]  # Stored in this order, so a new one goes last.


class Window(NamedTuple):
    tally: Tally
    span_s: float  # Less than was asked for, while monitoring is younger than that.

    @property
    def coverage(self) -> float:
        return min(self.tally.seen_s / self.span_s, 1.0) if self.span_s > 0 else 0.0


def metric_names(engine: str) -> MetricNames:
    """An engine that is not listed has none, so all its data is missing."""
    return ENGINES[engine].metrics if engine in ENGINES else MetricNames()


def can_show(objective: Objective, histograms: Container[str] = LATENCIES) -> bool:
    return objective.metric in histograms and not objective.output_range


def check_shown(objectives: Iterable[Objective], *, field: str = "slo") -> None:
    if unseen := next((each for each in objectives if not can_show(each)), None):
        raise BadInput(
            f"A server's metrics cannot show {unseen}: that takes a record of each request, as a gateway keeps. "
            "Use ttft, tpot, itl or e2e, with no range of lengths.",
            field=field,
        )


def _columns(histogram: Histogram) -> tuple[list[float], list[float], list[int]]:
    buckets = sorted(histogram.counts)
    return [low for low, _ in buckets], [high for _, high in buckets], [histogram.counts[each] for each in buckets]
