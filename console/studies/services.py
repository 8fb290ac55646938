"""Starting and resuming studies and sweeps."""

import msgspec

from benchmarks.errors import BadInput
from benchmarks.slo import Slo
from benchmarks.workloads.spec import Load, Workload
from console.accounts.actors import current_actor
from console.jobs.models import State
from console.jobs.services import end_vanished, requeue, submit
from console.runs.services import load_job_fields
from console.studies.lessons import lessons_for
from console.studies.models import Study
from console.targets.models import Target
from console.targets.selectors import is_serving
from console.targets.services import check_operators_knobs, refusal_to_restart
from console.workloads.files import with_data
from tuner.plan import StudyPlan
from tuner.planning import StudyRequest, plan_study, plan_sweep
from tuner.searches import new_search
from tuner.space import Dimension


def start_study(
    request: StudyRequest,
    *,
    target: Target,
    slo: Slo,
    workload: Workload,
    load: Load,
    created_by: str,
    inline: bool = False,
) -> Study:
    study, plan = planned_study(request, target=target, slo=slo, workload=workload, load=load)
    study.created_by, study.inline = created_by, inline
    return _submitted(study, plan)


def planned_study(
    request: StudyRequest, *, target: Target, slo: Slo, workload: Workload, load: Load
) -> tuple[Study, StudyPlan]:
    """Makes every check, and stores nothing."""
    spec = target.spec
    if not current_actor().is_admin:
        choices = [(dimension.name, choice) for dimension in request.space for choice in dimension.choices]
        check_operators_knobs(spec, [*choices, *request.start.items()])
    if request.goal == "cost" and not spec.price_per_hour:
        raise BadInput("Tuning for cost needs the target's price per hour. Give one (--price-per-hour).", field="goal")
    if request.goal == "energy" and not spec.meter:
        raise BadInput("Tuning for energy needs a meter. Give one (--power-url).", field="goal")
    study = Study(**load_job_fields(target, slo, workload))
    lessons = lessons_for(study, request.goal)
    plan = plan_study(
        request,
        slo=slo,
        workload=with_data(workload),
        load=load,
        own_knobs=spec.own_knobs,
        lessons=lessons,
        engine=spec.engine,
    )
    for dimension in plan.engine_space:  # A value that cannot be written into this command is refused now.
        spec.command_with({dimension.name: dimension.choices[-1] if dimension.choices else dimension.high})
    if plan.engine_space and not spec.may_restart and is_serving(target):
        raise refusal_to_restart(target.name)
    return study, plan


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
    study = Study(**load_job_fields(target, slo, workload), created_by=created_by, inline=inline)
    plan = plan_sweep(slo=slo, workload=workload, load=load, loads=loads, points=points, managed=bool(target.command))
    return _submitted(study, plan)


def resume_study(number: int, *, inline: bool = False) -> Study:
    """It goes on from its last finished trial, with what is left of its budget."""
    end_vanished()
    study = study_numbered(number)
    expired = study.trials.filter(counts=True, state=State.COMPLETED).exclude(records_expired_at=None)
    if study.state != State.COMPLETED and expired.exists() and new_search(study.plan).reads_records:
        raise BadInput(
            f"{study} cannot go on: its search reads its trials' records, which have expired. "
            "Start a new study, which learns from it."
        )
    if study.state != State.COMPLETED and not requeue(study, inline=inline):
        raise BadInput(f"{study} is already {study.state}. Wait for it, or stop it first.")
    return study


def study_numbered(number: int) -> Study:
    if study := Study.objects.filter(pk=number).first():
        return study
    raise BadInput(f"There is no study {number}. `tailtuner runs --json` shows the study of each run.")


def _submitted(study: Study, plan: StudyPlan) -> Study:
    study.plan_snapshot = msgspec.to_builtins(plan)
    submit(study)
    return study
