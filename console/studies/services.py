"""Starting studies and sweeps."""

import msgspec

from benchmarks.engines.knobs import Knobs
from benchmarks.slo import Slo
from benchmarks.workloads.spec import Load, Workload
from console.jobs.services import submit
from console.runs.services import load_job_fields
from console.studies.models import Study
from console.targets.models import Target
from console.workloads.files import with_data
from tuner.plan import ClimbSettings, StudyPlan
from tuner.planning import plan_study, plan_sweep
from tuner.space import Dimension, Space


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
        workload=with_data(workload),
        load=load,
        space=space,
        start=start,
        own_knobs=target.spec.own_knobs,
        strategy=strategy,
        budget_s=budget_s,
        climb=climb,
    )
    return _submitted(Study(**fields, created_by=created_by, inline=inline), plan)


def start_sweep(
    *,
    target: Target,
    slo: Slo,
    workload: Workload,
    load: Load,
    loads: Dimension,
    points: int,
    created_by: str,
    inline: bool = False,
) -> Study:
    fields = load_job_fields(target, slo, workload)
    plan = plan_sweep(slo=slo, workload=workload, load=load, loads=loads, points=points, managed=bool(target.command))
    return _submitted(Study(**fields, created_by=created_by, inline=inline), plan)


def _submitted(study: Study, plan: StudyPlan) -> Study:
    study.plan_snapshot = msgspec.to_builtins(plan)
    submit(study)
    return study
