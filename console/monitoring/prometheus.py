"""What a Prometheus takes from tailtuner: its own /metrics, and monitors as rules.

What is not known has no sample, never a 0.
"""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from django.db.models import Count
from django.http import HttpRequest, HttpResponse
from django.utils.crypto import constant_time_compare, salted_hmac
from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from benchmarks.errors import BadInput
from benchmarks.monitoring.buckets import exact_flag
from benchmarks.monitoring.export import Exposed, Watched, prometheus_rules, rule_file
from benchmarks.monitoring.histograms import metric_names
from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED
from benchmarks.vllm_plugin import NO_LIMIT
from console.alerts import services as alerts
from console.alerts.messages import console_url
from console.alerts.models import Severity
from console.jobs.models import ACTIVE_STATES
from console.jobs.services import job_models
from console.jobs.workers import live_workers
from console.monitoring.models import Monitor, State, Status, silence_s
from console.rollouts.summaries import value_text
from console.targets.live_changes import last_state
from console.targets.models import Target
from console.targets.selectors import active_jobs

PATH = "/metrics"
YAML = "application/yaml; charset=utf-8"

_HELP = {
    "target_has_data": "1 while the target's real traffic is being seen.",
    "target_under_own_load": "1 while tailtuner loads the target, which leaves its traffic out.",
    "target_restarting": "1 while the target is silent because a job of tailtuner's is restarting it.",
    "target_verdict": "1 for the verdict on its recent traffic.",
    "target_p99_seconds": "The bounds of the bucket that holds the 99th percentile.",
    "target_goodput_rps": "Good requests a second.",
    "target_budget_left_ratio": "The least share of an error budget that any objective has left.",
    "target_demand_rps": "Arrivals a second, over 5 minutes.",
    "target_knee_rps": "The goodput that a study measured for one replica.",
    "target_replicas_needed": "Replicas that would each run at 80% of the knee.",
    "target_drifted": "1 while traffic differs from the workload that was tuned for.",
    "target_knob": "A knob in force that has a number.",
    "target_knob_info": "1 for each knob in force, with its value as text.",
    "benchmark_request_energy_joules": "The GPUs' energy for a request, in the latest run with the settings in force.",
    "benchmark_power_watts": "The GPUs' mean power in that run.",
    "benchmark_timestamp_seconds": "When that run ended.",
    "slo_limit_seconds": "An objective's limit.",
    "slo_attainment_ratio": "The share of requests, or for ITL of gaps, within the limit, over 30 days.",
    "slo_budget_left_ratio": "The share of the 30-day error budget that is left.",
    "slo_burn_rate": "The late share over the allowed share.",
    "stage_mean_seconds": "A stage's mean time, over 5 minutes.",
    "stage_over_budget": "1 while the stage surely overspends.",
    "alerts_firing": "Alerts that are firing.",
    "jobs": "Jobs that are queued or running.",
    "workers": "Workers that were heard from lately.",
}

Point = tuple[str, dict[str, str], float | None]
_DEFAULT_PORTS = {"http": 80, "https": 443}


def metrics_token() -> str:
    """It opens /metrics and nothing else."""
    given = os.environ.get("TAILTUNER_METRICS_TOKEN", "").strip()
    return given or salted_hmac("tailtuner.metrics", "", algorithm="sha256").hexdigest()


def metrics(request: HttpRequest) -> HttpResponse:
    return HttpResponse(generate_latest(_Collector()), content_type="text/plain; version=0.0.4; charset=utf-8")


def token_middleware(get_response: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    """Lets a Prometheus in, and tells one that is refused why, instead of showing it the login page."""

    def admit(request: HttpRequest) -> HttpResponse:
        if request.path != PATH:
            return get_response(request)
        if constant_time_compare(request.headers.get("authorization", ""), f"Bearer {metrics_token()}"):
            return metrics(request)
        if (response := get_response(request)).status_code != 302:
            return response
        refusal = "Send the bearer token that this prints: tailtuner monitor token\n"
        return HttpResponse(refusal, status=401, content_type="text/plain", headers={"WWW-Authenticate": "Bearer"})

    return admit


class _Collector:
    def collect(self) -> Iterator[Metric]:
        families = {name: GaugeMetricFamily(f"tailtuner_{name}", text) for name, text in _HELP.items()}
        for name, labels, value in _points():
            if value is not None:
                families[name].add_sample(f"tailtuner_{name}", labels, float(value))
        yield from families.values()


def _points() -> Iterator[Point]:
    now_s, jobs = time.time(), active_jobs()
    for status in Status.objects.select_related("monitor__target__server").defer("totals", "cursor", "memory"):
        target, assessment = status.monitor.target, status.as_shown(now_s)
        is_busy = any(not job.is_queued for job in jobs[target.pk])  # It may be trying other knobs.
        limits = (("slo_limit_seconds", {"objective": str(each)}, each.limit_s) for each in status.monitor.slo)
        for name, labels, value in (*_of_target(assessment), *limits, *(() if is_busy else _of_knobs(target, now_s))):
            yield name, _own_labels(target, assessment) | labels, value
        yield from _of_energy(target, assessment["energy"]) if assessment["energy"] else ()
    firing = dict(alerts.firing().order_by().values_list("severity").annotate(Count("pk")))
    for severity in Severity.values:
        yield "alerts_firing", {"severity": severity}, firing.get(severity, 0)
    for kind, model in job_models().items():
        states = list(model._default_manager.filter(state__in=ACTIVE_STATES).values_list("state", flat=True))
        for state in ACTIVE_STATES:
            yield "jobs", {"kind": kind, "state": state.value}, states.count(state)
    yield "workers", {}, len(live_workers())


def _of_target(assessment: dict[str, Any]) -> Iterator[Point]:
    yield "target_has_data", {}, assessment["state"] == State.WATCHING
    yield "target_under_own_load", {}, assessment["state"] == State.OWN_LOAD
    yield "target_restarting", {}, assessment.get("restarting")
    yield "target_knee_rps", {}, (assessment["tuning"] or {}).get("knee_rps")
    yield from _bounded("target_budget_left_ratio", {}, (assessment["period"] or {}).get("budget_left"))
    for each in (assessment["period"] or {}).get("objectives", []):
        yield from _bounded("slo_attainment_ratio", {"objective": each["spec"]}, each["attainment"])
        yield from _bounded("slo_budget_left_ratio", {"objective": each["spec"]}, each["budget_left"])
    if not (now := assessment["now"]):
        return
    for verdict in (MET, MISSED, INCONCLUSIVE):
        yield "target_verdict", {"verdict": verdict}, now["verdict"] == verdict
    yield from _bounded("target_p99_seconds", {"metric": now["metric"]}, now["p99_s"])
    yield from _bounded("target_goodput_rps", {}, now["goodput_rps"])
    yield "target_demand_rps", {}, now["demand_rps"]
    yield "target_replicas_needed", {}, now["replicas_needed"]
    yield "target_drifted", {}, None if now["drifts"] is None else bool(now["drifts"])
    for each in now["objectives"]:
        for window, rates in each["burn_rates"].items():
            yield from _bounded("slo_burn_rate", {"objective": each["spec"], "window": window}, rates)
    for stage in now["stages"]:
        yield "stage_mean_seconds", {"stage": stage["name"]}, stage["mean_s"]
        yield "stage_over_budget", {"stage": stage["name"]}, stage["over_share"] and stage["verdict"] == MISSED


def _of_knobs(target: Target, now_s: float) -> Iterator[Point]:
    """The settings in force, under what a worker has just read of its live knobs."""
    spec, server = target.spec, getattr(target, "server", None)
    knobs: dict[str, Any] = dict(spec.own_knobs or spec.knobs) if server or target.has_owners else {}
    if server and server.live and not server.live.get("unread") and now_s - server.live.get("read_s", 0) <= silence_s():
        state = last_state(server)
        knobs |= {name: state.lasting.get(name) for name in state.limits}
    for name, value in ((name, value) for name, value in knobs.items() if value is not None):
        yield "target_knob_info", {"knob": name, "value": value_text(value)}, 1
        yield "target_knob", {"knob": name}, value if type(value) in (int, float) and value != NO_LIMIT else None


def _of_energy(target: Target, energy: dict[str, Any]) -> Iterator[Point]:
    own = _own_labels(target, energy) | {"run": str(energy["run"]), "load": energy["load"]}
    yield from _bounded("benchmark_request_energy_joules", own, energy["joules_per_request"])
    yield from _bounded("benchmark_power_watts", own, energy["mean_watts"])
    yield "benchmark_timestamp_seconds", own, energy["at_s"]


def _own_labels(target: Target, figures: dict[str, Any]) -> dict[str, str]:
    return {"target": target.name} | ({"simulated": "true"} if figures["simulated"] else {})


def _bounded(name: str, labels: dict[str, str], bounds: Sequence[float | None] | None) -> Iterator[Point]:
    for end, value in zip(("low", "high"), bounds or (), strict=False):
        yield name, labels | {"bound": end}, value


def export_rules(monitors: Iterable[Monitor], kind: str = "rules", labels: Sequence[str] = ()) -> str:
    watched = [_watched(monitor) for monitor in monitors]
    if kind == "rules" and labels:
        raise BadInput("A rule file has no labels of its own. Leave them out, or ask for the format prometheusrule.")
    return rule_file(watched) if kind == "rules" else prometheus_rules(watched, labels)


def buckets_flag(monitor: Monitor) -> str:
    return exact_flag(monitor.target.engine, monitor.limits, bounds_of(monitor))


def bounds_of(monitor: Monitor) -> dict[str, Sequence[float]]:
    """Of the server's buckets, as last seen."""
    return {**metric_names(monitor.target.engine).usual_bounds, **monitor.status.remembered.bounds}


def _watched(monitor: Monitor) -> Watched:
    target, names, bounds = monitor.target, metric_names(monitor.target.engine), bounds_of(monitor)
    address = urlsplit(monitor.server_url)
    instance = address.netloc + ("" if address.port or not address.netloc else f":{_DEFAULT_PORTS[address.scheme]}")
    if not (monitor.selector or instance or target.serve_at):
        raise BadInput(f"{target} has no address yet, so its series cannot be named. Give its monitor their labels.")
    histograms = {
        key: Exposed(each[0], bounds[key], each[1:], names.usual_bounds.get(key, ()))
        for key, each in names.histograms.items()
        if key in bounds
    }
    if "e2e" not in histograms:
        raise BadInput(f"The metrics of {target.engine} have no histogram of latency, so {target} has no rules.")
    selector = monitor.selector or f"instance={json.dumps(instance or target.serve_at)}"
    counts = {**names.gauges, **names.outcomes}
    link, flag = console_url() + monitor.get_absolute_url(), buckets_flag(monitor)
    return Watched(target.pk, target.name, selector, monitor.slo, monitor.plain_rules, histograms, counts, link, flag)
