import msgspec
from django.http import HttpRequest, HttpResponse
from pydantic import Field

from console.accounts.roles import Role
from console.api.routing import Subject, gives_file
from console.api.schemas import In, Json, Out
from console.settings_file.services import export_yaml, load_yaml

router = Subject("Settings as code", least=Role.ADMIN)


class Loading(In):
    yaml: str
    secrets: dict[str, str] = Field({}, description="The values of the variables that the file names.")
    dry_run: bool = False
    prune: bool = Field(False, description="Also remove what the file's sections leave out.")


class Loaded(Out):
    dry_run: bool
    changes: list[Json]


@router.get("/settings", **gives_file("application/yaml"))
def export_settings(request: HttpRequest) -> HttpResponse:
    """Export the settings as YAML, with no secret."""
    return HttpResponse(export_yaml(), content_type="application/yaml; charset=utf-8")


@router.post("/settings", response=Loaded)
def load_settings(request: HttpRequest, body: Loading) -> Json:
    """Make the stored settings match a file: all of it, or none."""
    changes = load_yaml(body.yaml, secrets=body.secrets, dry_run=body.dry_run, prune=body.prune)
    return {"dry_run": body.dry_run, "changes": msgspec.to_builtins(changes)}
