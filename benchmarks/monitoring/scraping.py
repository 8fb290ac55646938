"""Takes a reading from a server's own /metrics."""

from collections.abc import Callable

import httpx

from benchmarks.endpoint import Endpoint
from benchmarks.engines.base import MetricNames
from benchmarks.errors import CannotMeasure
from benchmarks.http_client import Answer, ask, control_client, ignored_proxy_note
from benchmarks.monitoring.counters import Reading
from benchmarks.monitoring.samples import find_counts, find_kv_usage, find_series, samples_on_page
from benchmarks.prometheus import Sample
from benchmarks.server_info import error_text

_FIRST_PAGES = 12  # Each comes on a connection of its own, so a balancer soon shows that it has several replicas.
_EMULATORS_MARK = " Simulated.\n"  # Its help text.


def scrape(endpoint: Endpoint, names: MetricNames, model: str, *, is_first: bool = False) -> Reading:
    origin = f"{endpoint.url}/metrics"
    pages = (fetch(endpoint, "/metrics").decode(errors="replace") for _ in range(_FIRST_PAGES if is_first else 1))
    *earlier, reading = (read_page(page, names, model, origin=origin) for page in pages)
    return reading._replace(earlier=earlier)


def read_page(text: str, names: MetricNames, model: str, *, origin: str) -> Reading:
    reading = read_samples(samples_on_page(text, names), names, model, origin=origin)
    return reading._replace(simulated=_EMULATORS_MARK in text)


def read_samples(samples: list[Sample], names: MetricNames, model: str, *, origin: str) -> Reading:
    counts = find_counts(samples, names, model)
    gauges = {key: sum(found) for key in names.gauges if (found := [own[key] for own in counts.values() if key in own])}
    return Reading(origin, find_series(samples, names, model), gauges | find_kv_usage(samples, names, model), counts)


def fetch(endpoint: Endpoint, path: str, asking: Callable[[httpx.Client, str], Answer] = ask) -> bytes:
    where = endpoint.url + path.partition("?")[0]
    try:
        with control_client(endpoint) as client:
            answer = asking(client, path)
    except httpx.HTTPError as error:
        problem = f"{where} did not answer: {error or type(error).__name__}.{ignored_proxy_note(endpoint.url)}"
        raise CannotMeasure(endpoint.redact(problem)) from None
    if answer.status != 200:
        raise CannotMeasure(endpoint.redact(f"{where} answered {answer.status}: {error_text(answer.body)}"))
    return answer.body
