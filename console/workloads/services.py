"""Traces and sets of prompts in the database."""

import hashlib
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from benchmarks.errors import BadInput
from benchmarks.files.options import ReadOptions
from benchmarks.options import changed_in
from benchmarks.workloads.data import PromptSet, Trace, WorkloadData
from benchmarks.workloads.spec import FileInfo, Workload
from console.workloads.models import FILE_FORMAT, StoredFile, StoredWorkload


def store_file(
    source: Path | BinaryIO, *, name: str, expect: Literal["trace", "prompts"], options: ReadOptions
) -> tuple[FileInfo, WorkloadData, dict[str, Any]]:
    """Reads a file, and returns what names it, its content and its description."""
    from benchmarks.files.description import describe  # The readers load only for a command that has a file.
    from benchmarks.files.workload_files import read_workload_file

    file = read_workload_file(source, name=name, expect=expect, options=options)
    packed, description = file.packed(), describe(file) | {"read_with": changed_in(options)}
    digest = hashlib.sha256(packed).hexdigest()
    StoredFile.objects.update_or_create(
        digest=digest, defaults={"format": FILE_FORMAT, "data": zlib.compress(packed, 1), "description": description}
    )
    info = FileInfo(
        name=name[:200], kind=expect, count=len(file.data), digest=digest, has_sessions=file.data.has_sessions
    )
    return info, file.data, description


def reading_notes(about: dict[str, Any]) -> list[str]:
    """What reading a file skipped or assumed, from its description."""
    skips = (
        f"Skipped {each['count']:,} row{'s' * (each['count'] > 1)}, from line {each['first_line']}: {each['reason']}"
        for each in about["skipped_reasons"]
    )
    return [*skips, *about["notes"]]


def read_with(file: FileInfo) -> dict[str, Any]:
    """The reading options that it was given."""
    about = StoredFile.objects.filter(digest=file.digest).values_list("description", flat=True).first() or {}
    return dict(about.get("read_with", {}))


def check_already_read(file: FileInfo, options: ReadOptions, *, remedy: str) -> None:
    """Only what was read from a file is stored, so it cannot be read in another way."""
    earlier = read_with(file)
    for name, value in changed_in(options).items():
        if earlier.get(name) != value:
            raise BadInput(
                f"The original of {file.name} is not kept, so it cannot be read again with the "
                f"{name.replace('_', ' ')} {value!r}. {remedy}",
                field=name,
            )


def check_lengths_apply(workload: Workload, given: Collection[str]) -> None:
    for name in ("prompt_tokens", "output_tokens") if workload.is_trace else ("prompt_tokens",):
        if workload.file and name in given:
            raise BadInput(f"{workload.file.name} sets the lengths itself. Leave out {name}.", field=name)


def with_data(workload: Workload) -> Workload:
    if workload.file is None or workload.data is not None:
        return workload
    stored = StoredFile.objects.filter(digest=workload.file.digest).first()
    if stored is None:
        raise BadInput(f"{workload.file.name} is no longer stored. Give the file again.", field="workload")
    stored.check_format()
    data = msgspec.msgpack.decode(zlib.decompress(stored.data), type=Trace | PromptSet)
    return msgspec.structs.replace(workload, data=data)


def workload_named(name: str) -> Workload:
    if stored := StoredWorkload.objects.filter(name=name).first():
        return stored.workload
    names = ", ".join(StoredWorkload.objects.values_list("name", flat=True)[:20]) or "none yet"
    raise BadInput(f"There is no workload {name!r} (stored: {names}). Add it in the console.", field="workload")
