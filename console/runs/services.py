"""Starting runs."""

import secrets
from typing import Any

import msgspec

from benchmarks.errors import BadInput
from benchmarks.slo import Slo
from benchmarks.workloads.spec import Load, Workload
from console.jobs.queues import DEFAULT_QUEUE
from console.jobs.services import submit
from console.jobs.workers import workers_for
from console.runs.models import Run
from console.targets.models import Target
from console.workloads.services import with_data


def fresh_seed() -> int:
    return secrets.randbelow(10**9)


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


def start_run(
    *, target: Target, slo: Slo, workload: Workload, load: Load, created_by: str, inline: bool = False
) -> Run:
    fields = load_job_fields(target, slo, workload)
    check_run(target=target, workload=workload, load=load)
    if load.workers > 1:
        workers_for(target.queue or DEFAULT_QUEUE, load.workers)
    run = Run(
        **fields,
        load_snapshot=msgspec.to_builtins(load),
        knobs=target.spec.own_knobs or {},
        created_by=created_by,
        inline=inline,
    )
    submit(run)
    return run
