from typing import Literal

from django.db.models import Q
from django.http import HttpRequest
from ninja import Query
from pydantic import Field

from console.accounts.roles import current_actor
from console.api.errors import Refusal, found
from console.api.idempotency import Key, started_once
from console.api.jobs import JobOut, job_json
from console.api.routing import Resource, Subject
from console.api.schemas import In, Json, Name, Out, Page, Paging, Search, Text, with_options
from console.targets import services
from console.targets.models import Target
from console.targets.requests import LAUNCHER_OPTIONS, PLAIN_OPTIONS, TargetRequest
from console.targets.selectors import outage_warnings, setting_json, target_json, target_named

router = Subject("Targets")


@with_options(TargetRequest, without=LAUNCHER_OPTIONS, nullable=False)
class TargetChange(In):
    """Only an admin may give a launch command, a launcher, declared knobs or credentials."""

    name: Name = ""
    headers: dict[str, Text] = Field({}, description="Never given back.")


class NewTarget(TargetChange):
    name: Name


class TargetOut(Out):
    name: str
    kind: Literal["attached", "managed"]
    url: str | None
    command: str | None
    serving: bool | None
    engine: str
    knobs: Json
    has_credentials: bool


class TargetFilter(Search):
    kind: Literal["attached", "managed"] | None = None
    engine: str | None = None

    def filter_kind(self, value: str | None) -> Q:
        return Q(command__isnull=value == "attached")


@router.post("/targets", response={201: TargetOut})
def add_target(request: HttpRequest, body: NewTarget) -> Json:
    """Store a target."""
    return _saved(Target(), body)


@router.get("/targets/{path:name}/history", response=Page[Out])
def list_settings(request: HttpRequest, name: str, paging: Query[Paging]) -> Json:
    """List all the settings that a target has had, newest first."""
    return paging.page(found(target_named, name).history.all(), setting_json)


@router.post("/targets/{path:name}/check", response={202: JobOut})
def check_target(request: HttpRequest, name: str, key: Key = None) -> Json:
    """Test the connection to a target."""
    target = found(target_named, name)
    return job_json(started_once(request, lambda: services.start_check(target, created_by=current_actor().name)))


@router.post("/targets/{path:name}/stop", response={202: JobOut})
def stop_target(request: HttpRequest, name: str, key: Key = None) -> Json:
    """Stop the server that a rollout left serving.
    The answer's `warnings` say what else that breaks.
    """
    target, by = found(target_named, name), current_actor().name
    warnings = outage_warnings(target)
    job = started_once(request, lambda: services.start_upkeep(target, stops=True, created_by=by))
    return job_json(job) | {"warnings": warnings}


@router.patch("/targets/{path:name}", response=TargetOut)
def change_target(request: HttpRequest, name: str, body: TargetChange) -> Json:
    """Change a target.
    What is left out stays, except that a key never follows a new URL.
    """
    return _saved(found(target_named, name), body)


def _saved(target: Target, body: TargetChange) -> Json:
    given = {name: value for name, value in body.given().items() if value or name not in ("url", "launch")}
    for name, value in body.given("name", *PLAIN_OPTIONS).items():
        setattr(target, name, value)
    target.clean_fields()
    given.pop("name", None)
    if "headers" in given:
        given["headers"] = tuple(f"{name}: {value}" for name, value in body.headers.items())
    services.apply_request(target, TargetRequest.of(given))
    services.save_target(target)
    return _as_json(target)


def _as_json(target: Target) -> Json:
    stored = {name: getattr(target, name) for name in (*PLAIN_OPTIONS, "declared_knobs")}
    launch = {"launch": str(target.spec.command or "") or None, "has_credentials": target.has_credentials}
    return {name: None if value == "" else value for name, value in stored.items()} | launch | target_json(target)


def _remove(target: Target) -> None:
    if target.is_privileged and not current_actor().is_admin:
        raise Refusal("forbidden", "Only an admin may remove a target that has a launch command or credentials.")
    services.check_removal(target)
    target.delete()


_targets = Resource(router, "/targets/{path:name}", TargetOut, _as_json, target_named)
_targets.lists("List the targets.", Target.objects.select_related("server").all, TargetFilter)
_targets.reads("Read a target.")
_targets.deletes("Delete a target.\nIts runs stay.", _remove)
