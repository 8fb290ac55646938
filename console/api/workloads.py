from typing import Literal

import msgspec
from django.http import HttpRequest
from django.shortcuts import get_object_or_404
from ninja import File, Form, Query, UploadedFile
from pydantic import Field

from benchmarks.errors import blaming
from benchmarks.workloads.spec import Workload
from console.api.routing import Subject
from console.api.schemas import In, Json, Name, Out, Page, Reading, Search, Text, stream_of, with_options
from console.workloads.models import StoredFile, StoredWorkload
from console.workloads.services import check_lengths_apply, store_file, with_data

router = Subject("Workloads")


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


@router.get("/workloads", response=Page[WorkloadOut])
def list_workloads(request: HttpRequest, filters: Query[Search]) -> Json:
    """List the stored workloads."""
    return filters.page(StoredWorkload.objects.all(), _as_json, name__icontains=filters.search)


@router.post("/workloads", response={201: WorkloadOut})
def add_workload(request: HttpRequest, body: NewWorkload) -> Json:
    """Store a workload."""
    return _saved(StoredWorkload(), body.given())


@router.post("/workloads/{path:name}/file", response=WorkloadOut)
def upload_file(request: HttpRequest, name: str, file: File[UploadedFile], how: Form[Upload]) -> Json:
    """Give a workload a trace, or your own prompts."""
    stored = get_object_or_404(StoredWorkload, name=name)
    with blaming("file"):
        info, _, _ = store_file(stream_of(file), name=str(file.name), expect=how.kind, options=how.read_options())
    return _saved(stored, {"file": msgspec.to_builtins(info), "shared_prefix_tokens": 0})


@router.get("/workloads/{path:name}", response=WorkloadOut)
def get_workload(request: HttpRequest, name: str) -> Json:
    """Read a workload.
    `about` describes its file, as `tailtuner workload --json` does.
    """
    return _described(get_object_or_404(StoredWorkload, name=name))


@router.patch("/workloads/{path:name}", response=WorkloadOut)
def change_workload(request: HttpRequest, name: str, body: WorkloadChange) -> Json:
    """Change a workload."""
    return _saved(get_object_or_404(StoredWorkload, name=name), body.given())


@router.delete("/workloads/{path:name}", response={204: None})
def delete_workload(request: HttpRequest, name: str) -> None:
    """Delete a workload."""
    get_object_or_404(StoredWorkload, name=name).delete()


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
