"""The emulator's /metrics, under vLLM's names, and a modelled GPU's power, under dcgm-exporter's."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from benchmarks.engines.catalog import VLLM
from benchmarks.monitoring.buckets import FAMILIES, Buckets
from benchmarks.monitoring.histograms import LENGTHS
from benchmarks.server_info import EMULATOR_OWNER
from tuner.engine.scheduler import Counters, Scheduler

# Invented, and fitted to no real card.
IDLE_WATTS = 60.0
STEPPING_EXTRA_WATTS = 240.0


class PowerModel:
    """Of each of the cards that step together."""

    def __init__(self, clock_s: Callable[[], float] = time.monotonic, *, cards: Iterable[int] = (0,)) -> None:
        self._clock_s, self._cards = clock_s, cards
        self._watts, self._joules, self._counted_at = IDLE_WATTS, 0.0, clock_s()

    def set_stepping(self, is_stepping: bool) -> None:
        self._count()
        self._watts = IDLE_WATTS + STEPPING_EXTRA_WATTS * is_stepping

    def text(self, *others: "PowerModel") -> bytes:
        """Written by hand, because prometheus_client would add _total to the counter's name."""
        power, energy = "DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
        watts = [f"# HELP {power} Simulated (in W).\n# TYPE {power} gauge\n"]
        millijoules = [f"# HELP {energy} Simulated (in mJ).\n# TYPE {energy} counter\n"]
        for model in (self, *others):
            model._count()
            for card in model._cards:
                labels = f'{{gpu="{card}",UUID="GPU-simulated{card or ""}",modelName="{EMULATOR_OWNER}"}}'
                watts.append(f"{power}{labels} {model._watts:.6f}\n")
                millijoules.append(f"{energy}{labels} {model._joules * 1000:.0f}\n")
        return "".join(watts + millijoules).encode()

    def _count(self) -> None:
        now = self._clock_s()
        self._joules, self._counted_at = self._joules + self._watts * (now - self._counted_at), now


class Metrics:
    """Of all the replicas together."""

    def __init__(self, power: Mapping[Scheduler, PowerModel], buckets: Buckets) -> None:
        self._schedulers, self._power, self._registry = list(power), power.values(), CollectorRegistry()
        self.finishing = 0  # In the step under way, though the scheduler has already let them go.
        context_tokens = self._schedulers[0].profile.context_tokens
        self._registry.register(self)
        lengths = [n for zeros in range(10) for step in (1, 2, 5) if (n := step * 10**zeros) <= context_tokens]
        latencies = {key: buckets.get(FAMILIES[key], usual) for key, usual in VLLM.metrics.usual_bounds.items()}
        self._histograms = {
            key: Histogram(VLLM.metrics.histograms[key][0], "Simulated.", buckets=bounds, registry=self._registry)
            for key, bounds in {**latencies, **dict.fromkeys(LENGTHS, lengths)}.items()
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
        replicas = self._schedulers
        counters = Counters(*map(sum, zip(*(astuple(each.counters) for each in replicas), strict=True)))
        running = sum(len(each.running) for each in replicas) + self.finishing
        yield GaugeMetricFamily("vllm:num_requests_running", "Simulated.", running)
        yield GaugeMetricFamily("vllm:num_requests_waiting", "Simulated.", sum(len(each.waiting) for each in replicas))
        yield GaugeMetricFamily("vllm:kv_cache_usage_perc", "Simulated.", max(each.kv_usage for each in replicas))
        cache = GaugeMetricFamily("vllm:cache_config_info", "Simulated.", labels=["block_size"])
        cache.add_metric([str(replicas[0].profile.block_tokens)], 1)
        yield cache
        yield CounterMetricFamily("vllm:num_preemptions", "Simulated.", counters.preemptions)
        yield CounterMetricFamily("vllm:prefix_cache_queries", "Simulated.", counters.prefix_queries)
        yield CounterMetricFamily("vllm:prefix_cache_hits", "Simulated.", counters.prefix_hits)
        yield CounterMetricFamily("vllm:spec_decode_num_draft_tokens", "Simulated.", counters.draft_tokens)
        yield CounterMetricFamily("vllm:spec_decode_num_accepted_tokens", "Simulated.", int(counters.accepted_tokens))

    def text(self) -> bytes:
        return generate_latest(self._registry) + PowerModel.text(*self._power)
