import time
from typing import Literal

from django.http import HttpRequest, HttpResponse
from ninja import Query
from pydantic import Field

from console.api.errors import found
from console.api.routing import Subject, gives_file
from console.api.schemas import In, Json, Out, Page, Search, Text, Texts, Verdict
from console.monitoring import services, tuning
from console.monitoring.models import Monitor
from console.monitoring.prometheus import export_rules
from console.monitoring.summaries import RANGES_S, chart_data, monitor_json
from console.slos.models import stored_slo_alone
from console.targets.selectors import target_named

router = Subject("Monitors")


class MonitorIn(In):
    """What is left out stays as it is."""

    slo: Texts | None = Field(None, description="Objectives, or one stored SLO's name.")
    source: Literal["scrape", "prometheus", "gateway"] | None = None
    prometheus_url: Text | None = None
    prometheus_token: Text | None = Field(None, description="Never given back.")
    selector: Text | None = Field(None, description="The labels of the server's series in Prometheus.")
    probe: bool | None = None
    rules: Texts | None = Field(None, examples=[["e2e:p95>2s over 5m for 2m"]])
    stages: Texts | None = Field(None, examples=[["queue<=300ms"]])
    composite: Text | None = None


class MonitorOut(Out):
    """As `tailtuner monitor status --json` prints it."""

    target: str
    verdict: Verdict
    problem: str | None
    settings: Json


@router.get("/monitors", response=Page[MonitorOut])
def list_monitors(request: HttpRequest, filters: Query[Search]) -> Json:
    """List the monitored targets, each with the verdict on its real traffic."""
    rows = Monitor.objects.select_related("status", "target").order_by("target__name")
    return filters.page(rows, monitor_json, target__name__icontains=filters.search)


@router.get("/monitors/{path:target}/history", response=Out)
def get_traffic(request: HttpRequest, target: str, over: Literal[tuple(RANGES_S)] = "1h") -> Json:  # type: ignore[valid-type]
    """Read the series that a monitor's charts draw."""
    return chart_data(found(services.monitor_named, target), RANGES_S[over], time.time())


@router.get("/monitors/{path:target}/rules", **gives_file("application/yaml"))
def get_rules(request: HttpRequest, target: str) -> HttpResponse:
    """Export a monitor's alerts as rules for Prometheus."""
    return HttpResponse(
        export_rules([found(services.monitor_named, target)]), content_type="application/yaml; charset=utf-8"
    )


@router.post("/monitors/{path:target}/workload", response=Out)
def store_live_workload(request: HttpRequest, target: str) -> Json:
    """Store a workload with the lengths of the last hour's requests, to tune for."""
    return {"workload": tuning.live_workload(found(services.monitor_named, target)).name}


@router.get("/monitors/{path:target}", response=MonitorOut)
def get_monitor(request: HttpRequest, target: str) -> Json:
    """Judge a target's recent traffic."""
    return monitor_json(found(services.monitor_named, target))


@router.patch("/monitors/{path:target}", response=MonitorOut)
def save_monitor(request: HttpRequest, target: str, body: MonitorIn) -> Json:
    """Monitor a target, or change how."""
    slo = stored_slo_alone(body.slo) or body.slo
    services.save_monitor(found(target_named, target), slo=slo, **body.model_dump(exclude={"slo"}))
    return get_monitor(request, target)


@router.delete("/monitors/{path:target}", response={204: None})
def delete_monitor(request: HttpRequest, target: str) -> None:
    """Stop monitoring a target, and delete its history of traffic."""
    found(services.monitor_named, target).delete()
