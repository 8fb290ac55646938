"""The emulator's /metrics, under vLLM's and dcgm-exporter's names."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from emulator.power import PowerModel
from tuner.engine.scheduler import Scheduler

_BUCKETS_S = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8, 1, 1.5, 2, 3, 5, 10, 20, 60)
_STAGES = ("request_queue_time", "request_prefill_time", "request_decode_time")
_TOTALS = ("time_to_first_token", "e2e_request_latency")


class Metrics:
    def __init__(self, scheduler: Scheduler, power: PowerModel) -> None:
        self._scheduler, self._power, self._registry = scheduler, power, CollectorRegistry()
        self._registry.register(self)
        self._histograms = [
            Histogram(f"vllm:{name}_seconds", "Simulated.", buckets=_BUCKETS_S, registry=self._registry)
            for name in (*_STAGES, *_TOTALS)
        ]

    def observe(self, *, queue_s: float, prefill_s: float, decode_s: float) -> None:
        values_s = (queue_s, prefill_s, decode_s, queue_s + prefill_s, queue_s + prefill_s + decode_s)
        for histogram, value_s in zip(self._histograms, values_s, strict=True):
            histogram.observe(value_s)

    def collect(self) -> Iterator[Metric]:
        scheduler, counters = self._scheduler, self._scheduler.counters
        yield GaugeMetricFamily("vllm:num_requests_running", "Simulated.", len(scheduler.running))
        yield GaugeMetricFamily("vllm:num_requests_waiting", "Simulated.", len(scheduler.waiting))
        yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "Simulated.", scheduler.kv_usage)
        yield CounterMetricFamily("vllm:num_preemptions", "Simulated.", counters.preemptions)
        yield CounterMetricFamily("vllm:prefix_cache_queries", "Simulated.", counters.prefix_queries)
        yield CounterMetricFamily("vllm:prefix_cache_hits", "Simulated.", counters.prefix_hits)
        yield CounterMetricFamily("vllm:spec_decode_num_draft_tokens", "Simulated.", counters.draft_tokens)
        yield CounterMetricFamily("vllm:spec_decode_num_accepted_tokens", "Simulated.", int(counters.accepted_tokens))

    def text(self) -> bytes:
        return generate_latest(self._registry) + self._power.text()
