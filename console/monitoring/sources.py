"""One poll of a target: its probe, its counters and its outside stages. Nothing here touches the database."""

import contextlib
import time
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlencode

import msgspec

from benchmarks.endpoint import Endpoint
from benchmarks.errors import CannotMeasure
from benchmarks.http_client import ask_api
from benchmarks.monitoring.counters import Footprint, Reading
from benchmarks.monitoring.histograms import REPLIES, metric_names
from benchmarks.monitoring.samples import Series, find_series, query_for, samples_in_reply
from benchmarks.monitoring.scraping import fetch, read_samples, scrape
from benchmarks.prometheus import Sample
from benchmarks.servers.discovery import served_model
from console.monitoring.models import Monitor, Source

PROBE_TIMEOUT_S = 10.0


@dataclass(frozen=True, kw_only=True)
class PollPlan:
    monitor: Monitor  # With its target loaded.
    server: Endpoint | None
    prometheus: Endpoint | None
    probes: bool
    is_first: bool  # No reading so far can be continued.


@dataclass(kw_only=True)
class Poll:
    monitor_id: int
    at_s: float = 0.0
    reading: Reading | None = None
    problems: list[str] = field(default_factory=list)
    probe: Footprint | None = None
    probe_problem: str = ""


class _Usage(msgspec.Struct):
    prompt_tokens: int = 1


class _Completion(msgspec.Struct):
    choices: list[msgspec.Raw]
    usage: _Usage | None = None


def run_poll(plan: PollPlan) -> Poll:
    """The probe goes first, so that the same reading holds it."""
    poll, source = Poll(monitor_id=plan.monitor.pk), plan.monitor.source
    if plan.probes and plan.server:
        try:
            poll.probe = _probe(plan.server, plan.monitor.target.model)
        except CannotMeasure as error:
            poll.probe_problem = str(error)
    try:
        reading = _read(plan)
        if source != Source.GATEWAY and not any(each.key == "e2e" for each in reading.series.values()):
            remedy = "Check the labels." if source == Source.PROMETHEUS else "Check that its metrics are on."
            raise CannotMeasure(f"There is no histogram of request latency at {reading.origin}. {remedy}")
        poll.at_s = time.time()
        poll.reading = reading._replace(series=reading.series | _outside_series(plan, poll))
    except CannotMeasure as error:
        poll.at_s = time.time()
        poll.problems.append(str(error))
    return poll


def _read(plan: PollPlan) -> Reading:
    monitor, names, model = plan.monitor, metric_names(plan.monitor.target.engine), plan.monitor.target.model
    if monitor.source == Source.GATEWAY:
        with contextlib.suppress(CannotMeasure):  # Only for the engine's own state, which may stay unknown.
            if plan.server:
                return scrape(plan.server, names, model)
        return Reading("the gateway", {}, {})
    if monitor.source == Source.PROMETHEUS and plan.prometheus:
        samples = _query(plan.prometheus, query_for(names, monitor.selector))
        return read_samples(samples, names, model, origin=f"{plan.prometheus.url} for {{{monitor.selector}}}")
    if not plan.server:
        raise CannotMeasure("Its server is not running. A rollout starts it.")
    return scrape(plan.server, names, model, is_first=plan.is_first)


def _outside_series(plan: PollPlan, poll: Poll) -> dict[str, Series]:
    series: dict[str, Series] = {}
    for stage in plan.monitor.outside_stages:
        assert plan.prometheus
        try:
            found = find_series(_query(plan.prometheus, query_for(stage.names, stage.selector)), stage.names)
        except CannotMeasure as error:
            poll.problems.append(str(error))
            break  # Each of the others would wait as long.
        if not found:
            poll.problems.append(f"Prometheus has no histogram for the stage {stage}. Check its name and labels.")
        series |= found
    return series


def _query(prometheus: Endpoint, query: str) -> list[Sample]:
    body = fetch(prometheus, "/api/v1/query?" + urlencode({"query": query}))
    try:
        return samples_in_reply(body)
    except CannotMeasure as error:
        raise CannotMeasure(prometheus.redact(f"{prometheus.url} could not be read. {error}")) from None


def _probe(server: Endpoint, model: str) -> Footprint:
    request = {"model": model or served_model(server, "", ""), "prompt": "Hello", "max_tokens": 1}
    began_s = time.monotonic()
    body = fetch(server, "/completions", partial(ask_api, body=request, timeout_s=PROBE_TIMEOUT_S))
    took_s = time.monotonic() - began_s
    try:
        completion = msgspec.json.decode(body, type=_Completion)
    except ValueError:
        completion = _Completion([])
    if not completion.choices:
        raise CannotMeasure(f"{server.url} answered the probe with no completion.")
    lengths = {"prompt_tokens": (completion.usage or _Usage()).prompt_tokens, "output_tokens": 1}
    return dict.fromkeys(("e2e", "ttft", "prefill", REPLIES), took_s) | {"queue": 0, "decode": 0, "tpot": 0, **lengths}
