"""From counters that only grow, until a restart, to what happened between two readings."""

import zlib
from itertools import pairwise
from typing import NamedTuple

import msgspec

from benchmarks.monitoring.histograms import Histogram, Tally
from benchmarks.monitoring.samples import Series

_FORMAT = b"\x01"
BRIDGED_INTERVALS = 20  # Over a longer gap, nobody can say when the requests came.

Footprint = dict[str, float]  # What one request of our own added to each histogram, at most.


class Reading(NamedTuple):
    origin: str
    series: dict[str, Series]
    gauges: dict[str, float]


class Cursor(msgspec.Struct, frozen=True, kw_only=True):
    """The counters as they were last seen."""

    origin: str = ""
    at_s: float = 0.0
    series: dict[str, tuple[float, Series]] = {}  # With the time, as a replica may be absent from a reading.
    gauges: dict[str, float] = {}
    probes: list[tuple[float, Footprint]] = []  # Sent, and not yet taken out.

    def with_probe(self, footprint: Footprint, now_s: float) -> "Cursor":
        return msgspec.structs.replace(self, probes=[*self.probes[-BRIDGED_INTERVALS:], (now_s, footprint)])

    def encode(self) -> bytes:
        return _FORMAT + zlib.compress(msgspec.msgpack.encode(self), 1)

    @staticmethod
    def decode(data: bytes | memoryview) -> "Cursor":
        """One of another format costs one interval."""
        is_ours = bytes(data[:1]) == _FORMAT
        return msgspec.msgpack.decode(zlib.decompress(data[1:]), type=Cursor) if is_ours else Cursor()


def advance(cursor: Cursor, reading: Reading, *, now_s: float, interval_s: float) -> tuple[Tally, Cursor]:
    oldest_s = now_s - BRIDGED_INTERVALS * interval_s
    series = {identity: (now_s, each) for identity, each in reading.series.items()}
    moved = Cursor(origin=reading.origin, at_s=now_s, series=series, gauges=reading.gauges)
    if cursor.origin != reading.origin or not oldest_s <= cursor.at_s < now_s:
        return Tally(), moved
    known = {identity: each for identity, each in cursor.series.items() if each[0] >= oldest_s}
    histograms: dict[str, Histogram] = {}
    restarted = continued = False
    for identity, now in reading.series.items():
        grown = _growth(known[identity][1], now) if identity in known else None
        # A stranger with a past, such as another replica behind the same address, counts only from here on.
        is_newborn = identity in known if now.born_s is None else identity not in known and now.born_s >= cursor.at_s
        if now.key == "e2e":
            continued, restarted = continued or grown is not None, restarted or (grown is None and is_newborn)
        if grown is None and is_newborn:
            grown = _histogram(now.bounds, now.cumulative, now.total)
        if grown is not None:
            histograms[now.key] = histograms.get(now.key, Histogram()) + grown
    probes = [each for each in cursor.probes if each[0] >= oldest_s]
    while probes and histograms.get("e2e", Histogram()).count:
        footprint = probes.pop(0)[1]
        histograms = {
            key: each.without(footprint[key]) if key in footprint else each for key, each in histograms.items()
        }
    span_s = now_s - cursor.at_s
    seen_s = span_s if continued else min(span_s, interval_s) if "e2e" in histograms else 0.0
    tally = Tally(
        histograms=histograms,
        seen_s=seen_s,
        restarts=int(restarted),
        backlog_growth=sum(reading.gauges.values()) - sum(cursor.gauges.values()) if continued else 0.0,
        waiting_s=seen_s if reading.gauges.get("waiting") else 0.0,
    )
    return tally, msgspec.structs.replace(moved, series=known | series, probes=probes)


def _growth(then: Series, now: Series) -> Histogram | None:
    """None if the counters were reset."""
    if then.bounds != now.bounds or now.total < then.total:
        return None
    cumulative = tuple(a - b for a, b in zip(now.cumulative, then.cumulative, strict=True))
    if any(a > b for a, b in pairwise((0, *cumulative))):
        return None
    return _histogram(now.bounds, cumulative, now.total - then.total)


def _histogram(bounds: tuple[float, ...], cumulative: tuple[int, ...], total: float) -> Histogram:
    buckets = zip(pairwise((0.0, *bounds)), pairwise((0, *cumulative)), strict=True)
    return Histogram({bucket: upto - below for bucket, (below, upto) in buckets if upto > below}, total)
