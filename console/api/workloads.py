from typing import Literal

import msgspec
from django.http import HttpRequest
from ninja import File, Form, UploadedFile
from pydantic import Field

from benchmarks.errors import blaming
from benchmarks.workloads.spec import Workload
from console.api.errors import found
from console.api.routing import Resource, Subject
from console.api.schemas import In, Json, Name, Out, Reading, Search, Text, stream_of, with_options
from console.core.database.models import finder
from console.workloads.models import StoredFile, StoredWorkload
from console.workloads.services import check_lengths_apply, store_file, with_data

router = Subject("Workloads")
_named = finder(StoredWorkload, "name", "There is no workload {!r}. /workloads lists them.")


@with_options(Workload, nullable=False)
class WorkloadChange(In):
    name: Name = ""
    prompt_tokens: Text = Field(Workload().prompt_tokens, description="256, 64..512 or lognormal:MEDIAN,LONGEST.")
    file: None = Field(None, description="Give null to drop its file.")


class NewWorkload(WorkloadChange):
    name: Name


class Upload(Reading):
    kind: Literal["trace", "prompts"]


class WorkloadOut(Out):
    name: str
    prompt_tokens: str
    output_tokens: str
    shared_prefix_tokens: int
    api: str
    turns: str
    think_time: str
    extra_body: str
    scale_to_tokens: int | None
    file: Json | None


@router.post("/workloads", response={201: WorkloadOut})
def add_workload(request: HttpRequest, body: NewWorkload) -> Json:
    """Store a workload."""
    return _saved(StoredWorkload(), body.given())


@router.post("/workloads/{path:name}/file", response=WorkloadOut)
def upload_file(request: HttpRequest, name: str, file: File[UploadedFile], how: Form[Upload]) -> Json:
    """Give a workload a trace, or your own prompts."""
    stored = found(_named, name)
    with blaming("file"):
        info, _, _ = store_file(stream_of(file), name=str(file.name), expect=how.kind, options=how.read_options())
    return _saved(stored, {"file": msgspec.to_builtins(info), "shared_prefix_tokens": 0})


@router.patch("/workloads/{path:name}", response=WorkloadOut)
def change_workload(request: HttpRequest, name: str, body: WorkloadChange) -> Json:
    """Change a workload."""
    return _saved(found(_named, name), body.given())


def _saved(stored: StoredWorkload, values: Json) -> Json:
    changed = [name for name, value in values.items() if getattr(stored, name) != value]
    for name, value in values.items():
        setattr(stored, name, value)
    stored.full_clean()
    with_data(stored.workload).check()
    check_lengths_apply(stored.workload, changed)
    stored.save()
    return _described(stored)


def _as_json(stored: StoredWorkload) -> Json:
    return {name: getattr(stored, name) for name in WorkloadOut.model_fields}


def _described(stored: StoredWorkload) -> Json:
    files = StoredFile.objects.filter(digest=(stored.file or {}).get("digest"))
    about = files.values_list("description", flat=True).first()
    return _as_json(stored) | {"about": about and {name: each for name, each in about.items() if name != "charts"}}


_workloads = Resource(router, "/workloads/{path:name}", WorkloadOut, _as_json, _named)
_workloads.lists("List the stored workloads.", StoredWorkload.objects.all, Search)
_workloads.reads("Read a workload.\n`about` describes its file, as `workload --json` does.", as_json=_described)
_workloads.deletes("Delete a workload.")
