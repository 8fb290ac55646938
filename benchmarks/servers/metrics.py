"""A server's /metrics: sampled while a run goes on, and watched until it has drained."""

import contextlib
import math
import re
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import chain

import httpx

from benchmarks.deadlines import in_background, polling
from benchmarks.endpoint import Endpoint
from benchmarks.engines.base import merged
from benchmarks.engines.catalog import ENGINES
from benchmarks.errors import CannotMeasure
from benchmarks.http_client import ask, control_client
from benchmarks.prometheus import Sample, per_engine, samples_named

_NAMES = merged([engine.metrics.sampled for engine in ENGINES.values()])  # A few releases export two at once.
_SHARES = {"kv_usage", "prefix_hit_rate", "acceptance_rate"}  # Averaged over a server's engines; the rest add up.
_BLOCK_SIZE = re.compile(rb'\nvllm:cache_config_info\{.*?\bblock_size="([1-9]\d{0,8})"')
_FIRST_INTERVAL_S = 1.0
# A scrape stalls vLLM's API process for some milliseconds, which must stay well under 1% of the time.
_INTERVAL_S = 2.0
_FIRST_SAMPLES = 10
_MAX_SAMPLES = 600
_SCRAPE_TIMEOUT_S = 2.0
_LAST_SAMPLE_WAIT_S = 0.3
_DRAIN_POLL_S = 0.1
_STEADY_S = 1.5  # A count that has not fallen for this long is someone else's traffic.


def parse_metrics(text: str, model: str = "") -> dict[str, float]:
    """What the server does not export is absent."""
    series: dict[str, list[Sample]] = {}
    with contextlib.suppress(CannotMeasure):  # A page that is too large.
        for sample in samples_named(text, chain.from_iterable(_NAMES.values())):
            if math.isfinite(sample.value):
                series.setdefault(sample.name, []).append(sample)
    quantities, engines = {}, {}
    for quantity, names in _NAMES.items():
        if found := next((series[name] for name in names if name in series), None):
            own = [each for each in found if each.labels.get("model_name", "") == model]
            engines[quantity] = per_engine(own or found)
            values = [each.value for each in engines[quantity]]
            quantities[quantity] = sum(values) / (len(values) if quantity in _SHARES else 1)
    if len(engines.get("running", ())) > 1:  # Data-parallel engines each have their own batch limit and cache.
        limited = {"kv_usage"} if _share_a_batch(series) else {"kv_usage", "running"}
        quantities |= {f"engine_{key}": max(each.value for each in engines[key]) for key in limited & engines.keys()}
    return quantities


def _share_a_batch(series: dict[str, list[Sample]]) -> bool:
    """With data-parallel attention, SGLang's engines are the ranks of one group, and divide its limit among them."""
    running = chain.from_iterable(series.get(name, ()) for name in _NAMES["running"])
    return len(per_engine([each for each in running if each.labels.get("tp_rank", "0") == "0"])) == 1


class MetricsSampler:
    """A server without metrics, or one that stops answering, costs these samples and nothing else."""

    def __init__(self, endpoint: Endpoint, *, model: str) -> None:
        self._client, self._model = control_client(endpoint), model
        self._samples: list[dict[str, float]] = []
        self._interval_s = _INTERVAL_S
        self._offered = True
        self.cache_block_tokens: int | None = None
        self._take(lambda: 0.0)  # The counters as they stood before the load.

    @property
    def samples(self) -> list[dict[str, float]]:
        return list(self._samples)

    def sampling(self, clock_s: Callable[[], float]) -> contextlib.AbstractContextManager[None]:
        return in_background(partial(self._keep_taking, clock_s), patience_s=_LAST_SAMPLE_WAIT_S)

    def _keep_taking(self, clock_s: Callable[[], float], done: threading.Event) -> None:
        with contextlib.closing(self._client):
            while self._offered and not done.is_set():
                done.wait(_FIRST_INTERVAL_S if len(self._samples) < _FIRST_SAMPLES else self._interval_s)
                self._take(clock_s)
                if len(self._samples) > _MAX_SAMPLES:
                    self._samples, self._interval_s = self._samples[::2], self._interval_s * 2

    def _take(self, clock_s: Callable[[], float]) -> None:
        try:
            answer = ask(self._client, "/metrics", timeout_s=_SCRAPE_TIMEOUT_S)
        except httpx.HTTPError:
            return
        if not self._samples and (block_size := _BLOCK_SIZE.search(answer.body)):
            self.cache_block_tokens = int(block_size[1])
        if quantities := parse_metrics(answer.body.decode(errors="replace"), self._model):
            self._samples.append(quantities | {"time_s": round(clock_s(), 2)})
        elif not self._samples and answer.status < 500:
            self._offered = False


def wait_until_drained(endpoint: Endpoint, model: str, *, timeout_s: float) -> None:
    """Requests that we hung up on can go on for a moment, and would be charged to the next trial."""
    fewest, steady_at = math.inf, 0.0
    with control_client(endpoint) as client, contextlib.suppress(httpx.HTTPError):
        for _ in polling(lambda: False, pause_s=_DRAIN_POLL_S, timeout_s=timeout_s):
            metrics = parse_metrics(ask(client, "/metrics").body.decode(errors="replace"), model)
            if (count := metrics.get("running", 0) + metrics.get("waiting", 0)) < fewest:
                fewest, steady_at = count, time.monotonic() + _STEADY_S
            if not count or time.monotonic() > steady_at:
                return
