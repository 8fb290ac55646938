import time
from typing import Literal

from django.http import HttpRequest, HttpResponse
from ninja import Query
from pydantic import Field

from console.api.errors import found
from console.api.routing import Resource, Subject, gives_file
from console.api.schemas import In, Json, Out, Text, Texts, Verdict, search_in
from console.monitoring import services, tuning
from console.monitoring.models import Monitor
from console.monitoring.prometheus import YAML, export_rules
from console.monitoring.services import monitor_named
from console.monitoring.summaries import RANGES_S, chart_data, monitor_json
from console.slos.models import stored_slo_alone
from console.targets.selectors import target_named

router = Subject("Monitors")


class MonitorIn(In):
    """What is left out stays as it is."""

    slo: Texts | None = Field(None, description="Objectives, or one stored SLO's name.")
    source: Literal["scrape", "prometheus", "gateway"] | None = None
    prometheus_url: Text | None = None
    prometheus_token: Text | None = Field(None, description="Its bearer token, a secret.")
    selector: Text | None = Field(None, description="The labels of the server's series in Prometheus.")
    probe: bool | None = None
    rules: Texts | None = Field(None, examples=[["e2e:p95>2s over 5m for 2m"]])
    stages: Texts | None = Field(None, examples=[["queue<=300ms"]])
    composite: Text | None = None


class RulesForm(In):
    format: Literal["rules", "prometheusrule"] = "rules"
    label: Texts = Field([], description="NAME=VALUE, for a Prometheus's ruleSelector to pick the PrometheusRule by.")


class MonitorOut(Out):
    """As `tailtuner monitor status --json` prints it."""

    target: str
    verdict: Verdict
    problem: str | None
    settings: Json


@router.get("/monitors/{path:target}/history", response=Out)
def get_traffic(request: HttpRequest, target: str, over: Literal[tuple(RANGES_S)] = "1h") -> Json:  # type: ignore[valid-type]
    """Read the series that a monitor's charts draw."""
    return chart_data(found(monitor_named, target), RANGES_S[over], time.time())


@router.get("/monitors/{path:target}/rules", **gives_file("application/yaml"))
def get_rules(request: HttpRequest, target: str, form: Query[RulesForm]) -> HttpResponse:
    """Export a monitor's alerts as rules for Prometheus, or as a PrometheusRule."""
    return HttpResponse(export_rules([found(monitor_named, target)], form.format, form.label), content_type=YAML)


@router.post("/monitors/{path:target}/workload", response=Out)
def store_live_workload(request: HttpRequest, target: str) -> Json:
    """Store a workload with the lengths of the last hour's requests, to tune for."""
    return {"workload": tuning.live_workload(found(monitor_named, target)).name}


@router.patch("/monitors/{path:target}", response=MonitorOut)
def save_monitor(request: HttpRequest, target: str, body: MonitorIn) -> Json:
    """Monitor a target, or change how."""
    slo = stored_slo_alone(body.slo) or body.slo
    services.save_monitor(found(target_named, target), slo=slo, **body.model_dump(exclude={"slo"}))
    return monitor_json(monitor_named(target))


_rows = Monitor.objects.select_related("status", "target").all
_monitors = Resource(router, "/monitors/{path:target}", MonitorOut, monitor_json, monitor_named)
_monitors.lists("List the monitored targets, each with the verdict on its traffic.", _rows, search_in("target__name"))
_monitors.reads("Judge a target's recent traffic.")
_monitors.deletes("Stop monitoring a target, and delete its history of traffic.")
