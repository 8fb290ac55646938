from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from ninja import Query
from pydantic import Field

from console.api.errors import check_form
from console.api.routing import Subject, warn
from console.api.schemas import In, Json, Name, Out, Page, Search, Texts
from console.core.removal import removal_warnings
from console.slos.forms import SloForm
from console.slos.models import StoredSlo

router = Subject("SLOs")


class SloChange(In):
    name: Name = ""
    objectives: Texts = []


class NewSlo(In):
    name: Name
    objectives: Texts = Field(examples=[["e2e:p99<=2s", "ttft:p95<=300ms"]])


class SloOut(Out):
    name: str
    objectives: list[str]


@router.get("/slos", response=Page[SloOut])
def list_slos(request: HttpRequest, filters: Query[Search]) -> Json:
    """List the stored SLOs."""
    return filters.page(StoredSlo.objects.all(), _as_json, name__icontains=filters.search)


@router.post("/slos", response={201: SloOut})
def add_slo(request: HttpRequest, body: NewSlo) -> Json:
    """Store an SLO."""
    return _saved(StoredSlo(), body)


@router.get("/slos/{path:name}", response=SloOut)
def get_slo(request: HttpRequest, name: str) -> Json:
    """Read an SLO."""
    return _as_json(get_object_or_404(StoredSlo, name=name))


@router.patch("/slos/{path:name}", response=SloOut)
def change_slo(request: HttpRequest, name: str, body: SloChange) -> Json:
    """Change an SLO.
    Earlier runs keep the one that they had.
    """
    return _saved(get_object_or_404(StoredSlo, name=name), body)


@router.delete("/slos/{path:name}", response={204: None})
def delete_slo(request: HttpRequest, response: HttpResponse, name: str) -> None:
    """Delete an SLO.
    The header `Tailtuner-Warning` names the monitors and gateways that followed it.
    """
    warn(response, removal_warnings(slo := get_object_or_404(StoredSlo, name=name)))
    slo.delete()


def _saved(slo: StoredSlo, body: In) -> Json:
    values = _as_json(slo) | body.given()
    form = SloForm(values | {"objectives": "\n".join(values["objectives"])}, instance=slo)
    check_form(form)
    return _as_json(form.save())


def _as_json(slo: StoredSlo) -> Json:
    return {"name": slo.name, "objectives": slo.objectives.splitlines()}
