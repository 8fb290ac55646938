from django.http import HttpRequest
from pydantic import Field

from console.api.errors import check_form, found
from console.api.routing import Resource, Subject
from console.api.schemas import In, Json, Name, Out, Search, Texts
from console.core.database.models import finder
from console.slos.forms import SloForm
from console.slos.models import StoredSlo

router = Subject("SLOs")
_slo_named = finder(StoredSlo, "name", "There is no stored SLO {!r}. Add it under /slos.")


class SloChange(In):
    name: Name = ""
    objectives: Texts = []


class NewSlo(In):
    name: Name
    objectives: Texts = Field(examples=[["e2e:p99<=2s", "ttft:p95<=300ms"]])


class SloOut(Out):
    name: str
    objectives: list[str]


@router.post("/slos", response={201: SloOut})
def add_slo(request: HttpRequest, body: NewSlo) -> Json:
    """Store an SLO."""
    return _saved(StoredSlo(), body)


@router.patch("/slos/{path:name}", response=SloOut)
def change_slo(request: HttpRequest, name: str, body: SloChange) -> Json:
    """Change an SLO.
    Earlier runs keep the one that they had.
    """
    return _saved(found(_slo_named, name), body)


def _saved(slo: StoredSlo, body: In) -> Json:
    values = _as_json(slo) | body.given()
    form = SloForm(values | {"objectives": "\n".join(values["objectives"])}, instance=slo)
    check_form(form)
    return _as_json(form.save())


def _as_json(slo: StoredSlo) -> Json:
    return {"name": slo.name, "objectives": slo.objectives.splitlines()}


_slos = Resource(router, "/slos/{path:name}", SloOut, _as_json, _slo_named)
_slos.lists("List the stored SLOs.", StoredSlo.objects.all, Search)
_slos.reads("Read an SLO.")
_slos.deletes("Delete an SLO.")
