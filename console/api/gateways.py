"""A gateway's own token and its callers' keys are secrets, so only its page makes them."""

from typing import Annotated, Literal

from django.http import HttpRequest
from ninja import FilterLookup, Query
from pydantic import Field

from benchmarks.errors import BadInput, blaming
from benchmarks.options import assignments
from console.accounts.roles import Role, current_actor
from console.api.errors import check_form, found
from console.api.idempotency import Key, done_once, started_once
from console.api.jobs import JobFilter, JobOut, job_json
from console.api.routing import Resource, Subject, needs
from console.api.runs import RunOut, run_json
from console.api.schemas import In, Json, Knobs, LoadIn, Name, Number, Out, Search, Texts, with_options
from console.core.database.models import finder
from console.gateways import captures, services, summaries
from console.gateways.forms import GatewayForm
from console.gateways.models import CallerKey, Gateway, Shift
from console.slos.models import StoredSlo
from console.targets.models import Target
from console.targets.selectors import target_named
from gateway.cache_settings import CacheSettings
from tuner.policies.settings import format_setting

router = Subject("Gateways")

_key_numbered = finder(CallerKey, "pk", "There is no caller's key {}. Read its gateway for those that there are.")
_shift_numbered = finder(Shift, "pk", "There is no shift {}. /shifts lists them.")
_FORM_FIELDS = {"stored_slo": "slo", "chosen": "policies", "instance_count": "instances"}


class GatewayIn(In):
    replicas: Texts = Field(description="Targets that serve the same model.")
    fallbacks: Texts = []
    slo: Name | None = Field(None, description="A stored SLO's name.")
    policies: Knobs = Field({}, examples=[{"limit": 48}])
    staging: Name | None = Field(None, description="The target that is tuned for its traffic.")
    instances: Number = 1


@with_options(CacheSettings)
class CacheIn(LoadIn):
    """A key that is left out stays, unless the URL changes."""


class ShiftIn(In):
    gateway: Name
    to: Texts = Field(min_length=1, description="The new replicas.")
    percents: list[float] | None = Field(
        None, description=f"Of traffic, at each step. By default {services.DEFAULT_PERCENTS}."
    )
    step_s: float = services.DEFAULT_STEP_S


class GatewayOut(Out):
    name: str
    replicas: list[str]
    fallbacks: list[str]
    slo: str | None
    policies: Json
    caller_keys: list[Json]


class ShiftOut(JobOut):
    shift: int
    gateway: str
    outcome: Literal["promoted", "rolled_back", "paused"] | None
    reason: str | None
    steps: list[Json]


class ShiftFilter(JobFilter):
    gateway: Annotated[str | None, FilterLookup("__name")] = None


@router.post("/gateways/{path:name}/run", response={201: RunOut})
def save_traffic(
    request: HttpRequest, name: str, hours: Annotated[int, Query(ge=1, le=24)] = 1, key: Key = None
) -> Json:
    """Store a gateway's latest traffic as a run."""
    gateway, by = found(services.gateway_named, name), current_actor().name
    return done_once(request, lambda: run_json(captures.save_as_run(gateway, hours=hours, created_by=by)))


@router.post("/gateways/{path:name}/tune", response={202: JobOut})
def tune_for_traffic(request: HttpRequest, name: str, key: Key = None) -> Json:
    """Tune a gateway's staging target for yesterday's traffic."""
    gateway, by = found(services.gateway_named, name), current_actor().name
    study = started_once(
        request, lambda: captures.tune_staging(gateway, captures.yesterdays_workload(gateway), created_by=by)
    )
    return job_json(study) | {"study": study.pk}


@router.put("/gateway-caches/{path:name}", response=GatewayOut)
@needs(Role.ADMIN)
def save_cache(request: HttpRequest, name: str, body: CacheIn) -> Json:
    """Replace the settings of a gateway's response cache."""
    return _as_json(services.save_cache(found(services.gateway_named, name), body.option_values()))


@router.get("/gateways/{path:name}", response=GatewayOut)
def get_gateway(request: HttpRequest, name: str) -> Json:
    """Read a gateway, with a report on its recent traffic."""
    gateway = found(services.gateway_named, name)
    now = summaries.gateway_context(gateway)
    shown = ("host", "revision", "refusal", "limits")
    live = [{name: getattr(each, name) for name in shown} for each in now["instances"]]
    members = [each | {"target": each["target"].name} for each in now["replicas"]]
    return _as_json(gateway) | {"live_instances": live, "members": members, "report": now["report"]}


@router.put("/gateways/{path:name}", response=GatewayOut)
def save_gateway(request: HttpRequest, name: str, body: GatewayIn) -> Json:
    """Store a gateway, or replace its settings."""
    if not (slo := StoredSlo.objects.filter(name=body.slo).first()) and body.slo:
        raise BadInput(f"There is no stored SLO {body.slo!r}. Add it under /slos.", field="slo")
    values = {
        "name": name,
        "replicas": _targets(body.replicas, field="replicas"),
        "fallbacks": _targets(body.fallbacks, field="fallbacks"),
        "staging": next(iter(_targets([body.staging] if body.staging else [], field="staging")), None),
        "stored_slo": slo,
        "chosen": "\n".join(assignments(body.policies)),
        "instance_count": body.instances,
    }
    check_form(form := GatewayForm(values, instance=Gateway.objects.filter(name=name).first()), **_FORM_FIELDS)
    return _as_json(form.save())


@router.post("/shifts", response={202: ShiftOut})
def start_shift(request: HttpRequest, body: ShiftIn, key: Key = None) -> Json:
    """Move a gateway's traffic to new replicas, in steps."""

    def start() -> Shift:
        with blaming("gateway"):
            gateway = services.gateway_named(body.gateway)
        percents = services.parse_percents(",".join(map(str, body.percents or [])) or services.DEFAULT_PERCENTS)
        new, by = _targets(body.to, field="to"), current_actor().name
        return services.start_shift(gateway, new, percents=percents, step_s=body.step_s, created_by=by)

    return _shift_json(started_once(request, start))


@router.post("/shifts/{int:shift}/{decision}", response=ShiftOut)
def decide_shift(request: HttpRequest, shift: Number, decision: Literal["promote", "roll-back"]) -> Json:
    """Move all traffic at once: on after a pause, or back after a promotion."""
    chosen = found(_shift_numbered, shift)
    services.decide(chosen, to_new=decision == "promote", by=current_actor().name)
    return _shift_json(chosen)


def _targets(names: list[str], *, field: str) -> list[Target]:
    with blaming(field):
        return list(map(target_named, names))


def _as_json(gateway: Gateway) -> Json:
    keys = [{"key": each.pk, "name": each.name, "cohort": each.cohort} for each in gateway.caller_keys.all()]
    return {
        "name": gateway.name,
        "replicas": [each.name for each in gateway.targets()],
        "fallbacks": [each.name for each in gateway.targets(fallback=True)],
        "slo": gateway.stored_slo and gateway.stored_slo.name,
        "objectives": list(map(str, gateway.slo)),
        "policies": {name: format_setting(value) for name, value in gateway.policies.items()},
        "staging": gateway.staging and gateway.staging.name,
        "instances": gateway.instance_count,
        "cache": gateway.cache,
        "caller_keys": keys,
    }


def _shift_json(shift: Shift) -> Json:
    undecided = {"outcome": None, "reason": None} if shift.is_active else {}
    return job_json(shift) | summaries.shift_json(shift) | undecided


_gateways = Resource(router, "/gateways/{path:name}", GatewayOut, _as_json, services.gateway_named)
_gateways.lists("List the gateways.", Gateway.objects.select_related("stored_slo", "staging").all, Search)
_gateways.deletes("Delete a gateway, with its records.", services.remove_gateway, Role.ADMIN)
Resource(router, "/caller-keys/{int:key}", find=_key_numbered).deletes(
    "Remove a caller's key.\nA gateway with no key left passes on anyone's request, with that caller's own key.",
    role=Role.ADMIN,
)
_shifts = Resource(router, "/shifts/{int:shift}", ShiftOut, _shift_json, _shift_numbered)
_shifts.lists("List the shifts of traffic, newest first.", Shift.objects.select_related("gateway").all, ShiftFilter)
_shifts.reads("Read a shift, with what each step saw.")
