"""From counters that only grow, until a restart, to what happened between two readings."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from benchmarks.monitoring.failures import Counts, count_failures, never_falling, requests_inside
from benchmarks.monitoring.histograms import VITALS, Tally
from benchmarks.monitoring.replicas import Replica, count_replicas, replicas_in
from benchmarks.monitoring.samples import ENGINE_COUNTERS, Series

_FORMAT = b"\x01"
BRIDGED_INTERVALS = 20  # Over a longer gap, nobody can say when the requests came.

# Of a replica with no start time.
_REMEMBERED_INTERVALS = 240
_RESTART_INTERVALS = 1.5  # A restart takes long enough to miss a reading.
_CREDIBLE_REQUESTS = 500  # In one interval,
_CREDIBLE_SURGE = 4  # or so many times the most so far. More is the past of another replica.

Footprint = dict[str, float]  # What one request of our own added to each histogram, at most. Infinite if it failed.


class Reading(NamedTuple):
    origin: str
    series: dict[str, Series]
    gauges: dict[str, float]
    counts: Mapping[str, Counts] = {}  # By instance.
    earlier: Sequence["Reading"] = ()  # Taken a moment before, to meet the other replicas behind the address.
    simulated: bool = False


class Cursor(msgspec.Struct, frozen=True, kw_only=True):
    """The counters as they were last seen."""

    origin: str = ""
    at_s: float = 0.0
    seen: list[Replica] = []  # Not all of them are in each reading.
    replicas: int = 1  # At least so many have answered lately.
    busiest: float = 0.0  # The most requests that one of them finished in an interval.
    gauges: dict[str, float] = {}
    probes: list[tuple[float, Footprint]] = []  # Sent, and not yet taken out.

    def with_probe(self, footprint: Footprint, now_s: float) -> "Cursor":
        return replace(self, probes=[*self.probes[-BRIDGED_INTERVALS:], (now_s, footprint)])

    def without_suspects(self) -> "Cursor":
        """The next reading will not confirm that any request so far was abandoned."""
        seen = [replace(each, unexplained={k: min(n, 0) for k, n in each.unexplained.items()}) for each in self.seen]
        return replace(self, seen=seen)

    def encode(self) -> bytes:
        return _FORMAT + zlib.compress(msgspec.msgpack.encode(self), 1)

    @staticmethod
    def decode(data: bytes | memoryview) -> "Cursor":
        """One of another format costs one interval."""
        is_ours = bytes(data[:1]) == _FORMAT
        return msgspec.msgpack.decode(zlib.decompress(data[1:]), type=Cursor) if is_ours else Cursor()


def advance(cursor: Cursor, reading: Reading, *, now_s: float, interval_s: float) -> tuple[Tally, Cursor]:
    oldest_s, span_s = now_s - BRIDGED_INTERVALS * interval_s, now_s - cursor.at_s
    is_first = cursor.origin != reading.origin or not oldest_s <= cursor.at_s < now_s
    if is_first:
        cursor = Cursor(origin=reading.origin, at_s=now_s)
    forgotten_s = {True: oldest_s, False: now_s - _REMEMBERED_INTERVALS * interval_s}
    cursor = replace(cursor, seen=[each for each in cursor.seen if each.last_s >= forgotten_s[each.has_start_time]])
    tally, continued, instances = Tally(), False, set()
    for page in (*reading.earlier, reading):
        for replica in replicas_in(page.series, page.counts, now_s):
            grown, cursor = _advance_replica(cursor, replica, interval_s)
            tally, continued = tally + grown, continued or ("e2e" in grown.histograms and not grown.restarts)
            instances.add(replica.instance)
    lately = [each for each in cursor.seen if each.last_s >= oldest_s and each.instance in instances]
    moved = replace(cursor, at_s=now_s, gauges=reading.gauges, replicas=max(count_replicas(lately), 1))
    if is_first:
        return Tally(), replace(moved, busiest=0.0)
    seen_s = span_s if continued else min(span_s, interval_s) if "e2e" in tally.histograms else 0.0
    tally = replace(
        tally,
        seen_s=seen_s,
        restarts=min(tally.restarts, 1),
        backlog_growth=requests_inside(reading.gauges) - requests_inside(cursor.gauges) if continued else 0.0,
        waiting_s=seen_s if reading.gauges.get("waiting") else 0.0,
    )
    vitals = _timed(tally.vitals, reading.gauges, seen_s, interval_s)
    return _without_probes(replace(tally, vitals=vitals), moved, oldest_s)


def _timed(grown: dict[str, float], gauges: dict[str, float], seen_s: float, interval_s: float) -> dict[str, float]:
    """A counter covers the readings that were missed. A gauge says nothing of them."""
    stands_s = seen_s if seen_s <= _RESTART_INTERVALS * interval_s else interval_s
    vitals = grown | ({VITALS["preemptions"]: seen_s} if "preemptions" in grown else {})
    for key, value in gauges.items():
        vitals |= {key: value * stands_s, VITALS[key]: stands_s}
    return vitals


def _advance_replica(cursor: Cursor, now: Replica, interval_s: float) -> tuple[Tally, Cursor]:
    peers = [each for each in cursor.seen if each.instance == now.instance]
    last = max(filter(now.goes_on_from, peers), key=lambda each: each.finished, default=None)
    born_after_s, replaced = cursor.at_s, [last] if last else []
    if not now.has_start_time and last:
        each_interval = (now.finished - last.finished) / max((now.last_s - last.last_s) / interval_s, 1)
        credible = max(_CREDIBLE_REQUESTS, _CREDIBLE_SURGE * max(cursor.busiest, requests_inside(last.counts)))
        cursor = replace(cursor, busiest=max(cursor.busiest, min(each_interval, credible)))
        if each_interval > credible:
            last, replaced = None, []
    elif not now.has_start_time and len(peers) == 1 and now.last_s - peers[0].last_s > _RESTART_INTERVALS * interval_s:
        born_after_s, replaced = 0, peers
    if last and last.last_s < now.last_s - BRIDGED_INTERVALS * interval_s:
        last = None
    tally = Tally(histograms=now.grown(last, born_after_s=born_after_s))
    if "e2e" in tally.histograms:
        then, unexplained = (last.counts, last.unexplained) if last else ({}, {})
        counts = never_falling(then, now.counts)
        failures, unexplained = count_failures(then, counts, unexplained)
        histograms = failures.added_to(tally.histograms)
        tally = Tally(histograms=histograms, rejected=failures.rejected, left=failures.left, restarts=int(not last))
        known = (key for key in ENGINE_COUNTERS if key in now.counts and (key in then or not last))
        tally = replace(tally, vitals={key: counts[key] - then.get(key, 0) for key in known})
        now = replace(now, first_s=(last or now).first_s, counts=counts, unexplained=unexplained)
    return tally, replace(cursor, seen=[*(each for each in cursor.seen if each not in replaced), now])


def _without_probes(tally: Tally, cursor: Cursor, oldest_s: float) -> tuple[Tally, Cursor]:
    waiting = []
    for sent_s, footprint in (each for each in cursor.probes if each[0] >= oldest_s):
        if tally.failed if math.isinf(footprint["e2e"]) else tally["e2e"].succeeded:
            tally = tally.without({key: [value] for key, value in footprint.items()})
        else:
            waiting.append((sent_s, footprint))
    return tally, replace(cursor, probes=waiting)
