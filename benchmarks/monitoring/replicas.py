"""One replica's counters, and which of those seen before it is. Behind one address, all are the same instance."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

import msgspec

from benchmarks.monitoring.failures import Counts
from benchmarks.monitoring.histograms import Histogram
from benchmarks.monitoring.samples import Series

_ROUNDING = 1e-9  # A sum over processes depends on their order.


class Replica(msgspec.Struct, frozen=True, kw_only=True):
    instance: str
    first_s: float
    last_s: float
    series: dict[str, Series]
    counts: dict[str, float]
    unexplained: dict[str, float] = {}  # See `count_failures`.

    @property
    def has_start_time(self) -> bool:
        """Metrics that several processes write have none: SGLang's, and vLLM's with several API servers."""
        return any(each.born_s is not None for each in self.series.values())

    @property
    def is_server(self) -> bool:
        """And not an outside stage."""
        return any(each.key == "e2e" for each in self.series.values())

    @property
    def finished(self) -> float:
        return self.counts["finished"]

    def goes_on_from(self, last: "Replica") -> bool:
        """With no start time, only the counters can tell: every bucket of each has kept what it had."""
        shared = self.series.keys() & last.series.keys()  # An identity holds the start time.
        return bool(shared) and (
            self.has_start_time or all(_growth(last.series[each], self.series[each]) is not None for each in shared)
        )

    def grown(self, last: "Replica | None", *, born_after_s: float) -> dict[str, Histogram]:
        """A stranger with a past counts only from here on."""
        histograms: dict[str, Histogram] = {}
        for identity, now in self.series.items():
            then = last.series.get(identity) if last else None
            if not then and (now.born_s or 0) >= born_after_s:
                then = msgspec.structs.replace(now, cumulative=(0,) * len(now.bounds), total=0.0)
            if then and (grown := _growth(then, now)) is not None:
                histograms[now.key] = histograms.get(now.key, Histogram()) + grown
        return histograms


def replicas_in(series: Mapping[str, Series], counts: Mapping[str, Counts], now_s: float) -> Iterable[Replica]:
    by_instance: dict[str, dict[str, Series]] = {}
    for identity, each in series.items():
        by_instance.setdefault(each.instance, {})[identity] = each
    for instance, own in by_instance.items():
        finished = {"finished": sum(each.cumulative[-1] for each in own.values() if each.key == "e2e")}
        own_counts = {**counts.get(instance, {}), **finished}
        yield Replica(instance=instance, first_s=now_s, last_s=now_s, series=own, counts=own_counts)


def count_replicas(seen: Sequence[Replica]) -> int:
    """Those that answered beside their instance's newest. One that it replaced never answers again."""
    newest_s = {each.instance: each.first_s for each in sorted(seen, key=lambda each: each.first_s)}
    return sum(each.is_server and each.last_s >= newest_s[each.instance] for each in seen)


def _growth(then: Series, now: Series) -> Histogram | None:
    """None if the counters were reset."""
    if then.bounds != now.bounds or now.total < then.total * (1 - _ROUNDING):
        return None
    cumulative = [0, *(a - b for a, b in zip(now.cumulative, then.cumulative, strict=True))]
    if any(a > b for a, b in pairwise(cumulative)):
        return None
    buckets = zip(pairwise((0.0, *now.bounds)), pairwise(cumulative), strict=True)
    counts = {bucket: upto - below for bucket, (below, upto) in buckets if upto > below}
    return Histogram(counts, max(now.total - then.total, 0.0))
