from typing import Annotated, Literal

from django.http import HttpRequest
from ninja import FilterLookup, FilterSchema, Query
from pydantic import Field

from benchmarks.errors import blaming
from console.alerts import services
from console.alerts.models import KINDS, Alert
from console.alerts.summaries import alert_json, silence_json
from console.api.errors import found
from console.api.routing import Subject
from console.api.schemas import In, Json, Moment, Name, Number, Out, Page, Paging
from console.core.names import check_choice
from console.targets.selectors import target_named

router = Subject("Alerts")

Severity = Literal["page", "ticket", "info"]


class AlertOut(Out):
    alert: int
    state: Literal["firing", "resolved", "notice"]
    target: str | None
    kind: str
    severity: Severity
    title: str
    fired_at: str
    silenced_until: str | None


class AlertFilter(FilterSchema):
    firing: Annotated[bool | None, FilterLookup("resolved_at__isnull")] = None
    target: Annotated[str | None, FilterLookup(["target_name", "target__name"])] = None  # Its name then, or now.
    kind: str | None = None
    severity: Severity | None = None
    since: Annotated[Moment | None, FilterLookup("fired_at__gte")] = None


class SilenceIn(In):
    """With no alert, target or kind, it covers everything."""

    duration_s: float
    alert: Number | None = None
    target: Name | None = None
    kind: str = Field("", max_length=60)
    reason: str = Field("", max_length=300)


class SilenceOut(Out):
    silence: int
    ends_at: str


@router.get("/alerts", response=Page[AlertOut])
def list_alerts(request: HttpRequest, paging: Query[Paging], filters: Query[AlertFilter]) -> Json:
    """List alerts, newest first."""
    if filters.kind:
        check_choice(filters.kind, KINDS, field="kind")
    rows, in_force = Alert.objects.prefetch_related("deliveries__receiver"), services.silences_in_force()
    return paging.page(filters.filter(rows), lambda alert: alert_json(alert, in_force))


@router.get("/alerts/{int:alert}", response=AlertOut)
def get_alert(request: HttpRequest, alert: Number) -> Json:
    """Read an alert, with its deliveries."""
    return alert_json(found(services.alert_numbered, alert), services.silences_in_force())


@router.get("/silences", response=Page[SilenceOut])
def list_silences(request: HttpRequest, paging: Query[Paging]) -> Json:
    """List the silences in force."""
    return paging.page(services.silences_in_force(), silence_json)


@router.post("/silences", response={201: SilenceOut})
def add_silence(request: HttpRequest, body: SilenceIn) -> Json:
    """Hold messages back for a time."""
    with blaming("alert"):
        alert = None if body.alert is None else services.alert_numbered(body.alert)
    with blaming("target"):
        target = None if body.target is None else target_named(body.target)
    return silence_json(services.add_silence(**body.given("duration_s", "kind", "reason"), alert=alert, target=target))


@router.delete("/silences/{int:silence}", response={204: None})
def end_silence(request: HttpRequest, silence: Number) -> None:
    """End a silence."""
    found(services.end_silence, silence)
