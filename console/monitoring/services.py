"""Setting a monitor up and changing it. Pages, commands and files all come through here."""

from collections.abc import Sequence
from typing import Any

from django.conf import settings
from django.db import transaction

from benchmarks.addresses import check_host
from benchmarks.endpoint import check_api_key, normalise_url
from benchmarks.errors import BadInput, blaming
from benchmarks.monitoring.histograms import check_shown
from benchmarks.monitoring.rules import parse_rules
from benchmarks.monitoring.stages import check_budgets, parse_selector, parse_stages
from benchmarks.slo import parse_slo
from console.core.secrets import Secrets
from console.monitoring.models import Monitor, Source, Status
from console.slos.models import StoredSlo
from console.targets.models import Target
from console.targets.selectors import target_named

_MOST_LINES = 20
_LONGEST_LINE = 500


def save_monitor(
    target: Target,
    *,
    slo: StoredSlo | Sequence[str] | None = None,
    source: str | None = None,
    prometheus_url: str | None = None,
    prometheus_token: str | None = None,
    selector: str | None = None,
    probe: bool | None = None,
    rules: Sequence[str] | None = None,
    stages: Sequence[str] | None = None,
    composite: str | None = None,
) -> Monitor:
    """Makes the target's monitor, or changes it and keeps its history. What is None stays as it is."""
    monitor = Monitor.objects.filter(target=target).first() or Monitor(target=target)
    if slo is not None:
        monitor.stored_slo = slo if isinstance(slo, StoredSlo) else None
        with blaming("slo"):
            objectives = slo.slo if isinstance(slo, StoredSlo) else parse_slo(_bounded(slo))
            monitor.objectives = _lines(objectives)
    if prometheus_url is not None:
        with blaming("prometheus_url"):
            _set_prometheus(monitor, prometheus_url)
    if prometheus_token is not None:
        with blaming("prometheus_token"):
            monitor.sealed_secrets = Secrets(api_key=check_api_key(prometheus_token)).seal()
    if selector is not None:
        with blaming("selector"):
            monitor.selector = parse_selector(*_bounded([selector]), field="selector")
    for field, lines, parse in (("rules", rules, parse_rules), ("stages", stages, parse_stages)):
        if lines is not None:
            with blaming(field):
                setattr(monitor, field, _lines(parse(_bounded(lines))))
    if composite is not None:
        with blaming("composite"):
            monitor.composite = _lines(parse_slo(_bounded([composite])))
    monitor.source = monitor.source if source is None else source
    monitor.probe = monitor.probe if probe is None else probe
    _check_source(monitor)
    _check_objectives(monitor)
    _check_stages(monitor)
    with transaction.atomic():
        monitor.save()
        status, _ = Status.objects.select_for_update().get_or_create(monitor=monitor)
        status.due_s, status.remembered.tuning_s = 0, 0  # Both are looked at again at once.
        status.save()
    return monitor


def monitor_named(name: str) -> Monitor:
    if not (monitor := Monitor.objects.filter(target=target_named(name)).first()):
        raise BadInput(f"{name} is not monitored. Start with: tailtuner monitor set NAME --slo 'e2e:p99<=2s'")
    return monitor


def settings_of(monitor: Monitor) -> dict[str, Any]:
    """As `save_monitor` takes them, less the token."""
    plain = {name: getattr(monitor, name) for name in ("source", "prometheus_url", "selector", "probe")}
    lines = {"rules": monitor.rules.splitlines(), "stages": monitor.stages.splitlines()}
    return {"slo": monitor.objectives.splitlines(), **plain, **lines, "composite": monitor.composite}


def _bounded(lines: Sequence[str]) -> Sequence[str]:
    if any(len(line) > _LONGEST_LINE for line in lines):
        raise BadInput(f"A line is over {_LONGEST_LINE} characters long. Shorten it.")
    return lines


def _lines(items: Sequence[object]) -> str:
    if len(items) > _MOST_LINES:
        raise BadInput(f"That is {len(items)}, and a monitor takes {_MOST_LINES}. Leave some out.")
    return "\n".join(map(str, items))


def _set_prometheus(monitor: Monitor, text: str) -> None:
    url = normalise_url(*_bounded([text.strip().rstrip("/").removesuffix("/api/v1")])) if text.strip() else ""
    if url != monitor.prometheus_url:
        if url:
            check_host(url)
        monitor.prometheus_url, monitor.sealed_secrets = url, ""  # A token goes only where it was given for.


def _check_source(monitor: Monitor) -> None:
    if monitor.source not in Source.values:
        raise BadInput(f"{monitor.source!r} is no source. Use one of: {', '.join(Source.values)}.", field="source")
    if not monitor.prometheus_url and (monitor.source == Source.PROMETHEUS or monitor.outside_stages):
        what = "Outside stages are" if monitor.outside_stages else "The traffic is"
        raise BadInput(f"{what} to be read from Prometheus. Give its URL.", field="prometheus_url")
    if monitor.source == Source.PROMETHEUS and not monitor.selector:
        raise BadInput(
            'Without labels, every server in Prometheus would count. Give this one\'s, such as job="chat".',
            field="selector",
        )


def _check_objectives(monitor: Monitor) -> None:
    if not monitor.slo:
        raise BadInput("A monitor needs an SLO. Give at least one objective, such as e2e:p99<=2s.", field="slo")
    if monitor.source != Source.GATEWAY:
        check_shown(monitor.slo)
        check_shown((rule.objective for rule in monitor.plain_rules), field="rules")
    shortest_s = 2 * settings.MONITOR_INTERVAL_S
    if brief := next((rule for rule in monitor.plain_rules if rule.over_s < shortest_s), None):
        raise BadInput(f"{brief} looks over less than two readings. Give it {shortest_s:g}s or more.", field="rules")


def _check_stages(monitor: Monitor) -> None:
    whole = monitor.composite_objective
    if whole and ("\n" in monitor.composite or whole.metric not in ("e2e", "ttft") or whole.output_range):
        raise BadInput("A composite SLO is one objective on e2e or ttft, such as e2e:p99<=3s.", field="composite")
    if whole and not monitor.outside_stages:
        raise BadInput("A composite SLO covers the server and its outside stages. Add one.", field="stages")
    with blaming("stages"):
        if whole:
            check_budgets(monitor.stage_list, whole)
        if monitor.main_objective.metric in ("e2e", "ttft"):
            check_budgets([each for each in monitor.stage_list if not each.metric], monitor.main_objective)
