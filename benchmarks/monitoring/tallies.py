"""What was seen of a server's traffic. Tallies are stored as running totals, so any window is one subtraction."""

import zlib
from typing import NamedTuple

import msgspec

from benchmarks.errors import CannotMeasure
from benchmarks.monitoring.histograms import Histogram

_FORMAT = b"\x01"


class Tally(msgspec.Struct, frozen=True, kw_only=True):
    histograms: dict[str, Histogram] = {}  # By metric or stage.
    seen_s: float = 0.0
    own_load_s: float = 0.0  # Left out, since tailtuner was loading the server. Not part of `seen_s`.
    restarts: int = 0
    backlog_growth: float = 0.0  # Of the requests inside the server.
    waiting_s: float = 0.0  # In which any request waited in the queue.
    exact: int = 0  # Requests that came with a record of their own,
    good: int = 0  # and those of them that were good.

    def __add__(self, other: "Tally") -> "Tally":
        histograms = self.histograms | {key: self[key] + histogram for key, histogram in other.histograms.items()}
        return Tally(histograms=histograms, **{name: getattr(self, name) + getattr(other, name) for name in _NUMBERS})

    def __sub__(self, other: "Tally") -> "Tally":
        histograms = {key: histogram - other[key] for key, histogram in self.histograms.items()}
        return Tally(histograms=histograms, **{name: getattr(self, name) - getattr(other, name) for name in _NUMBERS})

    def __getitem__(self, key: str) -> Histogram:
        return self.histograms.get(key, _NOTHING)

    @property
    def requests(self) -> int:
        return self["e2e"].count

    @property
    def rate_rps(self) -> float | None:
        """Of requests that ended."""
        return self.requests / self.seen_s if self.seen_s > 0 else None

    @property
    def demand_rps(self) -> float | None:
        """Of requests that arrived, which an overloaded server's own rate understates."""
        return max(self.requests + self.backlog_growth, 0) / self.seen_s if self.seen_s > 0 else None

    def encode(self) -> bytes:
        """In columns, which compress well, since most bounds occur in several."""
        columns = {key: (each.total, *_columns(each)) for key, each in self.histograms.items()}
        return _FORMAT + zlib.compress(msgspec.msgpack.encode((columns, [getattr(self, name) for name in _NUMBERS])))

    @staticmethod
    def decode(data: bytes | memoryview) -> "Tally":
        if not data:
            return Tally()
        if bytes(data[:1]) != _FORMAT:
            raise CannotMeasure("A later release of tailtuner stored this traffic. Upgrade this one.")
        columns, numbers = msgspec.msgpack.decode(zlib.decompress(data[1:]))
        histograms = {
            key: Histogram(dict(zip(zip(lows, highs, strict=True), counts, strict=True)), total)
            for key, (total, lows, highs, counts) in columns.items()
        }
        return Tally(histograms=histograms, **dict(zip(_NUMBERS, numbers, strict=False)))


class Window(NamedTuple):
    tally: Tally
    span_s: float  # Less than was asked for, while monitoring is younger than that.

    @property
    def coverage(self) -> float:
        return min(self.tally.seen_s / self.span_s, 1.0) if self.span_s > 0 else 0.0


def _columns(histogram: Histogram) -> tuple[list[float], list[float], list[int]]:
    buckets = sorted(histogram.counts)
    return [low for low, _ in buckets], [high for _, high in buckets], [histogram.counts[each] for each in buckets]


_NOTHING = Histogram()
_NUMBERS = Tally.__struct_fields__[1:]  # Stored in this order, so a new one goes last.
