from typing import Annotated

from django.http import HttpRequest
from ninja import FilterLookup, FilterSchema, Query
from pydantic import Field

from console.accounts.roles import Role
from console.api.routing import Subject
from console.api.schemas import Json, Moment, Out, Page, Paging
from console.audit.models import Entry

router = Subject("Audit log", least=Role.ADMIN)


class EntryOut(Out):
    entry: int
    at: str
    actor: str
    via: str
    address: str
    action: str
    kind: str
    subject: str
    changes: Json = Field(description="From a field's name to its value before and after.")


class EntryFilter(FilterSchema):
    actor: str | None = None
    action: str | None = None
    kind: str | None = None
    subject: Annotated[str | None, FilterLookup("__icontains")] = Field(None, description="A part of its name.")
    since: Annotated[Moment | None, FilterLookup("at__gte")] = None
    until: Annotated[Moment | None, FilterLookup("at__lt")] = None


@router.get("/audit", response=Page[EntryOut])
def list_entries(request: HttpRequest, paging: Query[Paging], filters: Query[EntryFilter]) -> Json:
    """List who changed what, newest first."""
    return paging.page(filters.filter(Entry.objects.all()), _as_json)


def _as_json(entry: Entry) -> Json:
    plain = {name: getattr(entry, name) for name in EntryOut.model_fields if name not in ("entry", "at")}
    return {"entry": entry.pk, "at": entry.at.isoformat()} | plain
