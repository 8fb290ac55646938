"""Monitors as Prometheus rules."""

import json
from collections.abc import Iterable
from urllib.parse import urlsplit

from benchmarks.errors import BadInput
from benchmarks.monitoring.export import Exposed, Watched, rule_file
from benchmarks.monitoring.histograms import metric_names
from console.monitoring.models import Monitor

_PORTS = {"http": 80, "https": 443}


def export_rules(monitors: Iterable[Monitor]) -> str:
    return rule_file([_watched(monitor) for monitor in monitors])


def bounds_of(monitor: Monitor) -> dict[str, list[float]]:
    """Of the server's buckets, as last seen."""
    usual = metric_names(monitor.target.engine).usual_bounds
    return {key: list(bounds) for key, bounds in {**usual, **monitor.status.remembered.bounds}.items()}


def _watched(monitor: Monitor) -> Watched:
    target, names, bounds = monitor.target, metric_names(monitor.target.engine).histograms, bounds_of(monitor)
    address = urlsplit(monitor.server_url)
    instance = address.netloc + ("" if address.port or not address.netloc else f":{_PORTS[address.scheme]}")
    if not (monitor.selector or instance or target.serve_at):
        raise BadInput(f"{target} has no address yet, so its series cannot be named. Give its monitor their labels.")
    histograms = {key: Exposed(names[key][0], each) for key, each in bounds.items() if key in names}
    if "e2e" not in histograms:
        raise BadInput(f"The metrics of {target.engine} have no histogram of latency, so {target} has no rules.")
    selector = monitor.selector or f"instance={json.dumps(instance or target.serve_at)}"
    return Watched(target.pk, target.name, selector, monitor.slo, monitor.plain_rules, histograms)
