"""Starting studies."""

import msgspec

from benchmarks.engines.knobs import Knobs
from benchmarks.slo import Slo
from benchmarks.workloads.spec import Load, Workload
from console.jobs.services import submit
from console.runs.services import load_job_fields
from console.studies.models import Study
from console.targets.models import Target
from tuner.plan import ClimbSettings
from tuner.planning import plan_study
from tuner.space import Space


def start_study(
    *,
    target: Target,
    slo: Slo,
    workload: Workload,
    load: Load,
    space: Space,
    start: Knobs,
    strategy: str,
    budget_s: float,
    climb: ClimbSettings,
    created_by: str,
    inline: bool = False,
) -> Study:
    fields = load_job_fields(target, slo, workload)
    plan = plan_study(
        slo=slo,
        workload=workload,
        load=load,
        space=space,
        start=start,
        own_knobs=target.spec.own_knobs,
        strategy=strategy,
        budget_s=budget_s,
        climb=climb,
    )
    study = Study(**fields, plan_snapshot=msgspec.to_builtins(plan), created_by=created_by, inline=inline)
    submit(study)
    return study
