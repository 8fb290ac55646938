"""Traces and sets of prompts in the database."""

import hashlib
import zlib
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec
from django.utils import timezone

from benchmarks.errors import BadInput
from benchmarks.files.options import ReadOptions
from benchmarks.workloads.data import PromptSet, Trace, WorkloadData
from benchmarks.workloads.spec import FileInfo, Workload
from console.jobs.models import State
from console.rollouts.models import Decision, Outcome, Proposal, Rollout
from console.runs.models import Run
from console.schedules.models import Schedule
from console.studies.models import Study
from console.whatif.models import WhatIf
from console.workloads.models import FILE_FORMAT, StoredFile, StoredWorkload

_KEPT_UNUSED = timedelta(hours=1)


def store_file(
    source: Path | BinaryIO, *, name: str, expect: Literal["trace", "prompts"], options: ReadOptions
) -> tuple[FileInfo, WorkloadData, dict[str, Any]]:
    """Reads a file, and returns what names it, its content and its description."""
    from benchmarks.files.description import describe  # The readers load only for a command that has a file.
    from benchmarks.files.workload_files import read_workload_file

    file = read_workload_file(source, name=name, expect=expect, options=options)
    packed, description = msgspec.msgpack.encode(file.data), describe(file)
    digest = hashlib.sha256(packed).hexdigest()
    StoredFile.objects.update_or_create(
        digest=digest, defaults={"format": FILE_FORMAT, "data": zlib.compress(packed, 1), "description": description}
    )
    return FileInfo(name=name[:200], kind=expect, count=len(file.data), digest=digest), file.data, description


def with_data(workload: Workload) -> Workload:
    if workload.file is None or workload.data is not None:
        return workload
    stored = StoredFile.objects.filter(digest=workload.file.digest).first()
    if stored is None:
        raise BadInput(f"{workload.file.name} is no longer stored. Give the file again.", field="workload")
    stored.check_format()
    data = msgspec.msgpack.decode(zlib.decompress(stored.data), type=Trace | PromptSet)
    return msgspec.structs.replace(workload, data=data)


def forget_unused_files() -> None:
    """Prompts can be sensitive, so a file is kept only while a workload, or a job that could still run, needs it."""
    files = list(StoredWorkload.objects.values_list("file", flat=True))
    waiting = (model.objects.filter(ended_at=None) for model in (Run, WhatIf, Rollout))
    undecided = (Proposal.objects.filter(decision=Decision.OPEN), Rollout.objects.filter(outcome=Outcome.PAUSED))
    for jobs in (*waiting, *undecided, Study.objects.exclude(state=State.COMPLETED)):
        files += [snapshot.get("file") for snapshot in jobs.values_list("workload_snapshot", flat=True)]
    files += [job["workload"].get("file") for job in Schedule.objects.values_list("job_snapshot", flat=True)]
    needed = {file["digest"] for file in files if file}
    StoredFile.objects.filter(stored_at__lt=timezone.now() - _KEPT_UNUSED).exclude(digest__in=needed).delete()
