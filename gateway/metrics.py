"""What /metrics shows."""

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gateway.records import HIT, Record
from tuner.policies.dispatcher import Dispatcher

_PREFIX = "tailtuner_gateway_"
_BOUNDS_S = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]
_LATENCIES = {
    "queue": "From arrival until the attempt that answered was sent",
    "ttft": "From arrival to the first token of a streamed reply",
    "e2e": "From arrival to the last token",
}
_TALLIES = {
    "attempts": "Requests sent upstream",
    "hedges": "Second attempts for a late first token",
    "retries": "Attempts after a failure",
    "spilled": "Requests that the fallback took for a full or broken set",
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
        if record.status == "ok" and record.cache != HIT:
            for histogram, value_s in zip(self._latencies, (record.queue_s, record.ttft_s, record.e2e_s), strict=True):
                if value_s is not None:
                    histogram.labels(record.set).observe(value_s)

    def page(
        self,
        dispatchers: dict[str, Dispatcher],
        *,
        limits: dict[str, int],
        busy: dict[str, int],
        dropped: dict[str, int],
    ) -> bytes:
        queued = {name: each.queue.length for name, each in dispatchers.items()}
        self._current = [
            _family("limit", "The admission limit", "set", limits),
            _family("queued", "Requests that wait", "set", queued),
            _family("in_flight", "Attempts at each upstream", "upstream", busy),
        ]
        for tally, text in _TALLIES.items():
            counts = {name: getattr(each.tally, tally) for name, each in dispatchers.items()}
            self._current.append(_family(tally, text, "set", counts, CounterMetricFamily))
        text = "Records and spans that could not be delivered"
        self._current.append(_family("dropped", text, "to", dropped, CounterMetricFamily))
        return generate_latest(self._registry)

    def collect(self) -> list[Metric]:
        return self._current


def _family(
    name: str,
    text: str,
    label: str,
    values: dict[str, int],
    kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
) -> Metric:
    family = kind(_PREFIX + name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
