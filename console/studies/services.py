"""Starting and resuming studies and sweeps, and the one-click demo."""

import msgspec

from benchmarks.engines.command import parse_command
from benchmarks.engines.knobs import engine_part
from benchmarks.errors import BadInput
from benchmarks.server_info import EMULATOR_OWNER
from benchmarks.slo import Slo
from benchmarks.workloads.spec import DEFAULT_DURATION_S, Load, Workload
from console.accounts.roles import current_actor
from console.jobs.models import State
from console.jobs.services import end_vanished, requeue, submit
from console.runs.requests import fresh_seed
from console.runs.services import load_job_fields
from console.slos.models import StoredSlo
from console.studies.models import Study
from console.targets.models import Target
from console.targets.selectors import is_serving
from console.targets.servers import refusal_to_restart
from console.targets.services import check_operators_knobs
from console.workloads.models import StoredWorkload
from console.workloads.services import with_data
from tuner.plan import Lessons
from tuner.planning import plan_study, plan_sweep
from tuner.searches import SearchSpec, new_search
from tuner.space import Dimension

_STUDIES_LEARNED_FROM = 50
_SERVER_FIELDS = ("url", "command", "launcher", "knobs", "model", "engine_name", "gpu_model", "gpu_count")
_DEMO_NAME = "Demo (simulated)"
_DEMO_COMMAND = (
    f"{EMULATOR_OWNER} serve demo --max-num-seqs 8 "
    """--speculative-config '{"method":"ngram","num_speculative_tokens":8}'"""
)
_DEMO_OBJECTIVES = "e2e:p99<=400ms"
_DEMO_LENGTHS = {"prompt_tokens": "32..96", "output_tokens": "8..24"}


def start_study(
    request: SearchSpec,
    *,
    target: Target,
    slo: Slo,
    workload: Workload,
    load: Load,
    created_by: str,
    inline: bool = False,
) -> Study:
    study = planned_study(request, target=target, slo=slo, workload=workload, load=load)
    study.created_by, study.inline = created_by, inline
    submit(study)
    return study


def planned_study(request: SearchSpec, *, target: Target, slo: Slo, workload: Workload, load: Load) -> Study:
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
    lessons = _lessons_for(study, request.goal)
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
    study.plan_snapshot = msgspec.to_builtins(plan)
    return study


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
    study.plan_snapshot = msgspec.to_builtins(plan)
    submit(study)
    return study


def start_demo(*, created_by: str) -> Study:
    """An ordinary study of the emulator, started from settings that waste it.

    Its target, SLO and workload are stored for users to try; the study itself ignores their later edits.
    """
    command, _ = parse_command(_DEMO_COMMAND)
    target = Target(name=_DEMO_NAME, command=command.stored())
    target.pk = Target.objects.get_or_create(name=_DEMO_NAME, defaults={"command": target.command})[0].pk
    StoredSlo.objects.get_or_create(name="Demo", defaults={"objectives": _DEMO_OBJECTIVES})
    StoredWorkload.objects.get_or_create(name="Demo", defaults=_DEMO_LENGTHS)
    space = (
        Dimension(name="concurrency", low=1, high=128),
        Dimension(name="max_num_seqs", low=1, high=128),
        Dimension(name="spec_width", low=0, high=8),
    )
    return start_study(
        SearchSpec(space=space, start={"concurrency": 8}, budget_s=90, length_is_free=True),
        target=target,
        slo=StoredSlo(objectives=_DEMO_OBJECTIVES).slo,
        workload=StoredWorkload(name="Demo", **_DEMO_LENGTHS).workload,
        load=Load(duration_s=DEFAULT_DURATION_S, seed=fresh_seed()),
        created_by=created_by,
    )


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


def _lessons_for(study: Study, goal: str) -> Lessons:
    """What earlier studies learned of the very same server and requests; a changed command starts afresh."""
    recent = Study.objects.filter(findings__isnull=False).for_listing()[:_STUDIES_LEARNED_FROM]
    alike = [each for each in recent if not each.is_sweep and _subject(each) == _subject(study)]
    winners = [each.best.knobs for each in alike if each.best and (each.plan.goal, each.slo) == (goal, study.slo)]
    # A failure may have been a busy GPU, so only the last study's are heeded; the next one tries them again.
    failed = [
        trial for each in alike[:1] for trial in each.trials.filter(state=State.FAILED, counts=True).for_listing()
    ]
    return Lessons(winners=tuple(winners), failures=tuple(engine_part(trial.knobs) for trial in failed))


def _subject(study: Study) -> tuple[object, ...]:
    spec, workload = study.spec, study.workload
    requests = workload.prompt_tokens, workload.output_tokens, workload.shared_prefix_tokens, workload.api
    return *(getattr(spec, name) for name in _SERVER_FIELDS), *requests, workload.file and workload.file.digest
