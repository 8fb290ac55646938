"""What /metrics shows."""

from collections import defaultdict

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from benchmarks.record_layout import GAP_BINS, GAP_COUNT_BITS, MAX_GAP_COUNT
from benchmarks.stats.gaps import gap_edge_s
from gateway.records import Record
from tuner.policies.dispatcher import Dispatcher

_PREFIX = "tailtuner_gateway_"
_BOUNDS_S = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]
_LATENCIES = {
    "queue": "From arrival until the attempt that answered was sent",
    "ttft": "From arrival to the first token of a streamed reply",
    "e2e": "From arrival to the last token",
    "max_itl": "The longest gap between two chunks of a reply",
}
_READINGS = {  # Each one's kind, label and meaning.
    "limit": (GaugeMetricFamily, "set", "The admission limit"),
    "queued": (GaugeMetricFamily, "set", "Requests that wait"),
    "in_flight": (GaugeMetricFamily, "upstream", "Attempts at each upstream"),
    "attempts": (CounterMetricFamily, "set", "Requests sent upstream"),
    "hedges": (CounterMetricFamily, "set", "Second attempts for a late first token"),
    "retries": (CounterMetricFamily, "set", "Attempts after a failure"),
    "spilled": (CounterMetricFamily, "set", "Requests that the fallback took for a full or broken set"),
    "dropped": (CounterMetricFamily, "to", "Records and spans that could not be delivered"),
}


class Metrics:
    def __init__(self) -> None:
        self._current: list[Metric] = []  # Read from the proxy for each page.
        registry = self._registry = CollectorRegistry(auto_describe=False)
        self._requests = Counter(
            f"{_PREFIX}requests", "Requests that have ended", ["set", "cohort", "status"], registry=registry
        )
        self._degraded = Counter(f"{_PREFIX}degraded", "Replies that were degraded", ["set"], registry=registry)
        self._cache = Counter(f"{_PREFIX}cache", "What the response cache did", ["result"], registry=registry)
        self._cached = Counter(f"{_PREFIX}cached_tokens", "That replicas had cached", ["set"], registry=registry)
        self._gaps = defaultdict[str, list[int]](lambda: [0] * GAP_BINS)  # By set, and `gap_bin`.
        self._latencies = [
            Histogram(
                f"{_PREFIX}{name}_seconds", f"{text}, for successes", ["set"], registry=registry, buckets=_BOUNDS_S
            )
            for name, text in _LATENCIES.items()
        ]
        registry.register(self)

    def count(self, record: Record) -> None:
        self._requests.labels(record.set, record.cohort, record.status).inc()
        if record.degraded:
            self._degraded.labels(record.set).inc()
        if record.cache:
            self._cache.labels(record.cache).inc()
        if record.cached_tokens is not None:
            self._cached.labels(record.set).inc(record.cached_tokens)
        if record.status == "ok" and record.is_judged:
            for histogram, name in zip(self._latencies, _LATENCIES, strict=True):
                if (value_s := getattr(record, f"{name}_s")) is not None:
                    histogram.labels(record.set).observe(value_s)
            for entry in memoryview(record.itl_histogram).cast("I"):
                self._gaps[record.set][entry >> GAP_COUNT_BITS] += entry & MAX_GAP_COUNT

    def page(self, dispatchers: dict[str, Dispatcher], **readings: dict[str, int]) -> bytes:
        """What is not among the `readings` comes from the dispatchers."""
        readings["queued"] = {name: each.queue.length for name, each in dispatchers.items()}
        for tally in _READINGS.keys() - readings.keys():
            readings[tally] = {name: getattr(each.tally, tally) for name, each in dispatchers.items()}
        itl = HistogramMetricFamily(f"{_PREFIX}itl_seconds", "Gaps between two chunks, for successes", labels=["set"])
        for name, counts in self._gaps.items():
            gaps_s = gap_edge_s(np.arange(len(counts)) + 0.5)
            bounds = map(str, (*_BOUNDS_S, "+Inf"))
            buckets = [(bound, sum(counts[: int(gaps_s.searchsorted(float(bound)))])) for bound in bounds]
            itl.add_metric([name], buckets, float(gaps_s @ counts))
        self._current = [itl]
        for name, (kind, label, text) in _READINGS.items():
            self._current.append(family := kind(_PREFIX + name, text, labels=[label]))
            for key, value in readings[name].items():
                family.add_metric([key], value)
        return generate_latest(self._registry)

    def collect(self) -> list[Metric]:
        return self._current
