from django.http import HttpRequest
from ninja import Query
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


class EntryFilter(Paging):
    actor: str | None = None
    action: str | None = None
    kind: str | None = None
    subject: str | None = Field(None, description="A part of its name.")
    since: Moment | None = None
    until: Moment | None = None


@router.get("/audit", response=Page[EntryOut])
def list_entries(request: HttpRequest, filters: Query[EntryFilter]) -> Json:
    """List who changed what, newest first."""
    lookups = {"subject__icontains": filters.subject, "at__gte": filters.since, "at__lt": filters.until}
    same = filters.model_dump(include={"actor", "action", "kind"})
    return filters.page(Entry.objects.all(), _as_json, **same, **lookups)


def _as_json(entry: Entry) -> Json:
    plain = {name: getattr(entry, name) for name in EntryOut.model_fields if name not in ("entry", "at")}
    return {"entry": entry.pk, "at": entry.at.isoformat()} | plain
