"""The emulator's /metrics, under vLLM's names, and a modelled GPU's power, under dcgm-exporter's."""

import time
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from benchmarks.engines.catalog import VLLM
from benchmarks.monitoring.histograms import LENGTHS
from benchmarks.server_info import EMULATOR_OWNER
from tuner.engine.scheduler import Scheduler

# Invented, and fitted to no real card.
IDLE_WATTS = 60.0
STEPPING_EXTRA_WATTS = 240.0

_LABELS = f'{{gpu="0",UUID="GPU-simulated",modelName="{EMULATOR_OWNER}"}}'


class PowerModel:
    def __init__(self, clock_s: Callable[[], float] = time.monotonic) -> None:
        self._clock_s = clock_s
        self._watts, self._joules, self._counted_at = IDLE_WATTS, 0.0, clock_s()

    def set_stepping(self, is_stepping: bool) -> None:
        self._count()
        self._watts = IDLE_WATTS + STEPPING_EXTRA_WATTS * is_stepping

    def text(self) -> bytes:
        """Written by hand, because prometheus_client would add _total to the counter's name."""
        self._count()
        series = (
            ("DCGM_FI_DEV_POWER_USAGE", "gauge", "W", f"{self._watts:.6f}"),
            ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "counter", "mJ", f"{self._joules * 1000:.0f}"),
        )
        return "".join(
            f"# HELP {name} Simulated (in {unit}).\n# TYPE {name} {kind}\n{name}{_LABELS} {value}\n"
            for name, kind, unit, value in series
        ).encode()

    def _count(self) -> None:
        now = self._clock_s()
        self._joules, self._counted_at = self._joules + self._watts * (now - self._counted_at), now


class Metrics:
    def __init__(self, scheduler: Scheduler, power: PowerModel) -> None:
        self._scheduler, self._power, self._registry = scheduler, power, CollectorRegistry()
        self.finishing = 0  # In the step under way, though the scheduler has already let them go.
        context_tokens = scheduler.profile.context_tokens
        self._registry.register(self)
        lengths = [n for zeros in range(10) for step in (1, 2, 5) if (n := step * 10**zeros) <= context_tokens]
        self._histograms = {
            key: Histogram(VLLM.metrics.histograms[key][0], "Simulated.", buckets=bounds, registry=self._registry)
            for key, bounds in {**VLLM.metrics.usual_bounds, **dict.fromkeys(LENGTHS, lengths)}.items()
        }
        self._responses = Counter(
            "http_requests", "Simulated.", ["handler", "method", "status"], registry=self._registry
        )

    def count_response(self, route: str, status: int) -> None:
        self._responses.labels(route, "POST", f"{status // 100}xx").inc()

    def observe(self, **values: float) -> None:
        for key, value in values.items():
            self._histograms[key].observe(value)

    def collect(self) -> Iterator[Metric]:
        scheduler, counters = self._scheduler, self._scheduler.counters
        yield GaugeMetricFamily("vllm:num_requests_running", "Simulated.", len(scheduler.running) + self.finishing)
        yield GaugeMetricFamily("vllm:num_requests_waiting", "Simulated.", len(scheduler.waiting))
        yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "Simulated.", scheduler.kv_usage)
        cache = GaugeMetricFamily("vllm:cache_config_info", "Simulated.", labels=["block_size"])
        cache.add_metric([str(scheduler.profile.block_tokens)], 1)
        yield cache
        yield CounterMetricFamily("vllm:num_preemptions", "Simulated.", counters.preemptions)
        yield CounterMetricFamily("vllm:prefix_cache_queries", "Simulated.", counters.prefix_queries)
        yield CounterMetricFamily("vllm:prefix_cache_hits", "Simulated.", counters.prefix_hits)
        yield CounterMetricFamily("vllm:spec_decode_num_draft_tokens", "Simulated.", counters.draft_tokens)
        yield CounterMetricFamily("vllm:spec_decode_num_accepted_tokens", "Simulated.", int(counters.accepted_tokens))

    def text(self) -> bytes:
        return generate_latest(self._registry) + self._power.text()
