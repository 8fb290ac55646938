"""Resolving what was asked of a job, and starting runs."""

from collections.abc import Callable
from typing import Any, Literal, Unpack

import msgspec

from benchmarks.errors import BadInput
from benchmarks.options import options_of
from benchmarks.slo import Slo
from benchmarks.workloads.presets import PRESETS
from benchmarks.workloads.spec import Load, Workload
from console.jobs.queues import DEFAULT_QUEUE
from console.jobs.services import Owner, submit
from console.jobs.workers import workers_for
from console.runs.models import Run
from console.runs.requests import LoadRequest, ServerLoadRequest
from console.slos.models import slo_named
from console.targets.launchers import refresh_launch
from console.targets.models import Target
from console.targets.services import target_for_job
from console.workloads.services import (
    check_already_read,
    check_lengths_apply,
    reading_notes,
    store_file,
    with_data,
    workload_named,
)

Notify = Callable[[str], None]  # Hears what reading a file skipped or assumed.


def resolve(
    request: ServerLoadRequest,
    *,
    target: Target | None = None,
    workload: Workload | None = None,
    notify: Notify | None = None,
) -> dict[str, Any]:
    """The arguments of the service that starts or schedules it, with every default applied.

    A way in that holds the target or the workload already gives it in place of its name.
    """
    slo = slo_named(request.slo)
    target = target_for_job(request.target, request.server, stored=target)
    workload = workload or resolve_workload(request, notify)
    return {"target": target, "slo": slo, "workload": workload} | request.plan(target.spec.engine, workload)


def resolve_workload(request: LoadRequest, notify: Notify | None = None, *, has_other_file: bool = False) -> Workload:
    """`has_other_file`: the request's options for reading may be meant for that one."""
    if request.trace and request.prompts:
        raise BadInput("A trace has lengths and no text, so it cannot be combined with --prompts. Give one of them.")
    if request.workload and request.preset:
        raise BadInput("Give a stored --workload or a --preset, not both.")
    workload = workload_named(request.workload) if request.workload else PRESETS.get(request.preset or "", Workload())
    shape = {name: value for name, value in request.given.items() if name in options_of(Workload)}
    workload = msgspec.structs.replace(workload, **shape)
    if upload := request.trace or request.prompts:
        expect: Literal["trace", "prompts"] = "trace" if request.trace else "prompts"
        file, data, about = store_file(upload.source, name=upload.name, expect=expect, options=request.reading)
        workload = msgspec.structs.replace(workload, file=file, data=data)
        if notify:
            for note in reading_notes(about):
                notify(note)
    elif workload.file and not has_other_file:
        check_already_read(workload.file, request.reading, remedy="Give the file itself, with --trace.")
    check_lengths_apply(workload, shape)
    workload = with_data(workload)  # The default warm-up depends on a file's sessions.
    workload.check()
    return workload


def load_job_fields(target: Target, slo: Slo, workload: Workload) -> dict[str, Any]:
    workload.check()
    return target.job_fields() | {
        "slo_specs": list(map(str, slo)),
        "workload_snapshot": msgspec.to_builtins(msgspec.structs.replace(workload, data=None)),
        "simulated": target.spec.is_emulator,
    }


def check_run(*, target: Target, workload: Workload, load: Load) -> None:
    workload.check()
    load.check(with_data(workload))
    if load.workers > 1 and target.command:
        raise BadInput(
            "A launched server listens on its own machine only, so other workers cannot reach it. Give a URL.",
            field="workers",
        )


def start_run(*, target: Target, slo: Slo, workload: Workload, load: Load, **owner: Unpack[Owner]) -> Run:
    refresh_launch(target)
    fields = load_job_fields(target, slo, workload)
    check_run(target=target, workload=workload, load=load)
    if load.workers > 1:
        workers_for(target.queue or DEFAULT_QUEUE, load.workers)
    return submit(Run(**fields, load_snapshot=msgspec.to_builtins(load), knobs=target.spec.own_knobs or {}, **owner))
