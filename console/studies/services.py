"""Starting and resuming studies and sweeps, and the one-click demo."""

import contextlib
import dataclasses
from typing import Any, Unpack

import msgspec
from django.db import transaction
from django.utils.crypto import salted_hmac
from msgspec.structs import replace

from benchmarks.endpoint import check_api_key
from benchmarks.engines.command import parse_command
from benchmarks.engines.knobs import Knobs, engine_part
from benchmarks.engines.parallelism import PARALLEL_KNOBS
from benchmarks.errors import BadInput
from benchmarks.options import check_range
from benchmarks.reports.comparison import workload_work
from benchmarks.server_info import EMULATOR_OWNER
from benchmarks.slo import Slo
from benchmarks.workloads.spec import DEFAULT_DURATION_S, MAX_DURATION_S, Load, Workload
from console.accounts.roles import current_actor
from console.core.database.models import finder
from console.core.names import DEMO_NAME, DEMO_TARGET_NAME
from console.core.secrets import Secrets
from console.jobs.models import State
from console.jobs.services import Owner, end_vanished, requeue, submit
from console.jobs.target_spec import TargetSpec
from console.runs.models import LoadJob
from console.runs.requests import fresh_seed
from console.runs.services import load_job_fields
from console.slos.models import StoredSlo
from console.studies.models import Study
from console.targets.launchers import refresh_launch
from console.targets.models import Target
from console.targets.selectors import is_serving, measured_peak_rps
from console.targets.servers import refusal_to_restart
from console.targets.services import check_operators_knobs
from console.workloads.models import StoredWorkload
from console.workloads.services import with_data
from tuner.plan import Lessons
from tuner.planning import FIRST_RATE_RPS, from_any_rate, plan_study, plan_sweep
from tuner.searches import SearchSpec, new_search
from tuner.space import Dimension

_STUDIES_LEARNED_FROM = 50
_SERVER_FIELDS = ("url", "command", "launcher", "knobs", "model", "engine_name", "gpu_model", "gpu_count")
# What a resumed study takes from its target, if that was edited since. A changed command makes another study.
_ADDRESS_FIELDS = ("url", "launcher", "ca_pem", "model", "power_url", "power_gpus")
_ACCESS_FIELDS = (*_ADDRESS_FIELDS, "start_timeout_s", "queue", "gpu_set", "may_restart", "live_studies")
_DEMO_COMMAND = f"{EMULATOR_OWNER} serve demo"
_DEMO_OBJECTIVES = "itl:p99<=30ms\ne2e:p99<=2s"
_DEMO_RANGES = {"rate": (1.0, 200.0), "max_num_seqs": (1, 256), "max_num_batched_tokens": (64, 2048)}
_DEMO_LENGTHS = {"prompt_tokens": "lognormal:200,4000", "output_tokens": "16..48"}

study_numbered = finder(Study, "pk", "There is no study {}. `tailtuner runs --json` names each run's study.")


def start_study(
    request: SearchSpec, *, target: Target, slo: Slo, workload: Workload, load: Load, **owner: Unpack[Owner]
) -> Study:
    study = planned_study(request, target=target, slo=slo, workload=workload, load=load)
    study.created_by, study.inline = owner["created_by"], owner.get("inline", False)
    study.target_digests = _digests_as_stored(target)
    return submit(study)


def planned_study(request: SearchSpec, *, target: Target, slo: Slo, workload: Workload, load: Load) -> Study:
    """Makes every check, and stores nothing."""
    refresh_launch(target)
    spec = target.spec
    if not current_actor().is_admin:
        choices = [(dimension.name, choice) for dimension in request.space for choice in dimension.choices]
        check_operators_knobs(spec, [*choices, *request.start.items()])
    if request.goal == "cost" and not spec.price_per_hour:
        raise BadInput("Tuning for cost needs the target's price per hour. Give one (--price-per-hour).", field="goal")
    if request.goal == "energy" and not spec.meter:
        raise BadInput("Tuning for energy needs a meter. Give one (--power-url).", field="goal")
    study = Study(**load_job_fields(target, slo, workload))
    lessons, workload = _lessons_for(study, request.goal), with_data(workload)
    serves = is_serving(target)
    # So that the baseline is priced and metered for the GPUs that it uses, as the other trials are.
    most: Knobs = {each.name: each.highest for each in request.space if each.name in PARALLEL_KNOBS}
    unasked: Knobs = dict.fromkeys(most, 1) if spec.command and spec.engine.uses_one_gpu_unasked(spec.command) else {}
    for knobs in (most, engine_part(request.start)):
        spec.require_enough_gpus(knobs, field="space")
    plan = plan_study(
        dataclasses.replace(request, budget_is_free=False) if serves or measured_peak_rps(target) else request,
        slo=slo,
        workload=workload,
        load=load,
        own_knobs=spec.own_knobs and unasked | spec.own_knobs,
        lessons=lessons,
        engine=spec.engine,
        may_restart=spec.may_restart or not serves,
        may_change_live=spec.live_studies,
    )
    for dimension in plan.engine_space:
        _require_settable(spec, dimension)
    if plan.engine_space and not plan.restarts_engine and not (spec.live_studies and plan.live != "off"):
        raise refusal_to_restart(target.name)
    study.plan_snapshot = msgspec.to_builtins(plan)
    return study


def candidate_study(
    target: Target, spec: TargetSpec, *, like: LoadJob, load: Load, budget_s: float, **role: Any
) -> Study:
    """Not yet saved. It seeks the capacity of `spec`, which is the target or a variation of it, with one start."""
    starts = bool(spec.command) and (spec.may_restart or not is_serving(target))
    own = {"target_snapshot": msgspec.to_builtins(spec), "simulated": spec.is_emulator}
    study = Study(**like.snapshot_fields() | {"target_id": target.pk, "sealed_secrets": target.sealed_secrets} | own)
    duration_s = load.duration_s or (None if load.requests else DEFAULT_DURATION_S)
    start: Knobs = {"concurrency": load.concurrency} if load.concurrency else {"rate": FIRST_RATE_RPS}
    plan = plan_study(
        SearchSpec(start=start, budget_s=budget_s, length_is_free=load.duration_s is None),
        slo=like.slo,
        workload=with_data(like.workload),
        load=replace(load, rate_rps=None, duration_s=duration_s),
        own_knobs=spec.own_knobs,
        engine=spec.engine,
        may_restart=False,
        may_change_live=spec.live_studies,
    )
    plan = plan if load.concurrency else from_any_rate(plan)
    space = [each for each in plan.space if each.is_load]
    for dimension in plan.engine_space if starts or spec.live_studies else ():
        with contextlib.suppress(BadInput):  # A winner must be one that can be written down.
            _require_settable(spec, dimension)
            space.append(dimension)
    study.plan_snapshot = msgspec.to_builtins(replace(plan, space=tuple(space), starts_once=starts, **role))
    return study


def start_sweep(
    *, target: Target, slo: Slo, workload: Workload, load: Load, loads: Dimension, points: int, **owner: Unpack[Owner]
) -> Study:
    refresh_launch(target)
    study = Study(**load_job_fields(target, slo, workload), **owner)
    plan = plan_sweep(slo=slo, workload=workload, load=load, loads=loads, points=points, managed=bool(target.command))
    study.plan_snapshot, study.target_digests = msgspec.to_builtins(plan), _digests_as_stored(target)
    return submit(study)


def start_demo(*, created_by: str) -> Study:
    """An ordinary study of the emulator from its defaults, under which long prompts stall the other replies.

    Its target, SLO and workload are stored for users to try; the study itself ignores their later edits.
    """
    command, _ = parse_command(_DEMO_COMMAND)
    target = Target(name=DEMO_TARGET_NAME, command=command.stored())
    target.pk = Target.objects.get_or_create(name=DEMO_TARGET_NAME, defaults={"command": target.command})[0].pk
    StoredSlo.objects.get_or_create(name=DEMO_NAME, defaults={"objectives": _DEMO_OBJECTIVES})
    StoredWorkload.objects.get_or_create(name=DEMO_NAME, defaults=_DEMO_LENGTHS)
    space = tuple(Dimension(name=name, low=low, high=high) for name, (low, high) in _DEMO_RANGES.items())
    return start_study(
        SearchSpec(space=space, start={"rate": 10.0}, budget_s=90, length_is_free=True),
        target=target,
        slo=StoredSlo(objectives=_DEMO_OBJECTIVES).slo,
        workload=StoredWorkload(name=DEMO_NAME, **_DEMO_LENGTHS).workload,
        load=Load(duration_s=DEFAULT_DURATION_S, seed=fresh_seed()),
        created_by=created_by,
    )


def resume_study(number: int, *, inline: bool = False, api_key: str = "", more_s: float | None = None) -> Study:
    """It goes on from its last finished trial, with what is left of its budget and `more_s`."""
    check_range(more_s, 1, MAX_DURATION_S, field="budget_s", subject="The further budget in seconds")
    end_vanished()
    if (study := study_numbered(number)).state == State.COMPLETED and not more_s:
        return study
    if study.plan.quality_role:
        raise BadInput(f"{study} is part of a choice, which it would no longer bear out. Start a new choice.")
    if study.is_sweep and more_s:
        raise BadInput(f"{study} has no budget. Resume it without one.", field="budget_s")
    expired = study.trials.filter(counts=True, state=State.COMPLETED).exclude(records_expired_at=None)
    if expired.exists() and new_search(study.plan).reads_records:
        raise BadInput(
            f"{study} cannot go on: its search reads its trials' records, which have expired. "
            "Start a new study, which learns from it."
        )
    if study.target:
        refresh_launch(study.target)  # It may wait for SSH, so not in the transaction.
    with transaction.atomic():
        if not requeue(study, inline=inline):
            raise BadInput(f"{study} is already {study.state}. Wait for it, or stop it first.")
        if study.target:
            _take_edits(study, study.target)
        if api_key:
            if not current_actor().is_admin:
                raise BadInput("Only an admin may give a key. Ask one.", field="api_key")
            study.sealed_secrets = replace(study.secrets, api_key=check_api_key(api_key)).seal()
        if more_s:
            study.plan_snapshot["added_s"], study.ending = study.plan.added_s + more_s, ""
        study.save(update_fields=["plan_snapshot", "ending", "target_snapshot", "target_digests", "sealed_secrets"])
    return study


def _require_settable(spec: TargetSpec, dimension: Dimension) -> None:
    """A value that cannot be written into this command is refused now."""
    if spec.command:
        spec.engine.require_settable(spec.command, [dimension.name])
        spec.command_with({dimension.name: dimension.choices[-1] if dimension.choices else dimension.high})


def _take_edits(study: Study, target: Target) -> None:
    """What was given for this study alone stays, unless the same thing was corrected on the target."""
    spec, secrets = target.spec, Secrets.unseal(target.sealed_secrets)
    own_secrets, now = Secrets.unseal_or_empty(study.sealed_secrets), _digests(spec, secrets)
    # The first release kept none. Its snapshot may differ only by flags, such as --allow-restart, which must stay.
    as_begun = replace(spec, url=study.spec.url, command=study.spec.command, launcher=study.spec.launcher)
    then = study.target_digests or _digests(as_begun, own_secrets)
    edited = {name for name in now if now[name] != then.get(name)}
    images = {"image"} if study.spec.image and ("launcher" in edited or spec.pod_image) else set()
    if any(getattr(spec, name) != getattr(study.spec, name) for name in edited & {"command", "engine_name"} | images):
        raise BadInput(f"The command, image or engine of {target} has changed since {study} began. Start a new study.")
    merged = replace(study.spec, **{name: getattr(spec, name) for name in edited & set(_ACCESS_FIELDS)})
    is_same_server = (merged.url, merged.launcher, merged.command) == (spec.url, spec.launcher, spec.command)
    if edited & {"secrets", "url", "launcher"} and is_same_server:  # A key never goes to another URL than its own.
        study.sealed_secrets = secrets.with_urls(*(own_secrets.urls | secrets.urls).values()).seal()
    elif "url" in edited:
        study.sealed_secrets = ""
    study.target_snapshot, study.target_digests = msgspec.to_builtins(merged), now


def _digests(spec: TargetSpec, secrets: Secrets) -> dict[str, str]:
    values = {name: getattr(spec, name) for name in ("command", "engine_name", *_ACCESS_FIELDS)} | {"secrets": secrets}
    return {
        name: salted_hmac("tailtuner.studies", msgspec.json.encode(value), algorithm="sha256").hexdigest()
        for name, value in values.items()
    }


def _digests_as_stored(target: Target) -> dict[str, str] | None:
    stored = Target.objects.filter(pk=target.pk or 0).first()
    return _digests(stored.spec, Secrets.unseal_or_empty(stored.sealed_secrets)) if stored else None


def _lessons_for(study: Study, goal: str) -> Lessons:
    """What earlier studies learned of the very same server and requests; a changed command starts afresh."""
    recent = Study.objects.filter(findings__isnull=False).for_listing()[:_STUDIES_LEARNED_FROM]
    alike = [each for each in recent if not each.is_sweep and _subject(each) == _subject(study)]
    winners = [each.best.knobs for each in alike if each.best and (each.plan.goal, each.slo) == (goal, study.slo)]
    # A failure may have been a busy GPU, so only the last study's are heeded; the next one tries them again.
    return Lessons(winners=tuple(winners), failures=_failed_settings(alike[0]) if alike else ())


def _failed_settings(study: Study) -> tuple[Knobs, ...]:
    """Not one that failed only under some load, or that was sent no request."""
    served = [engine_part(each.knobs) for each in study.trials.filter(state=State.COMPLETED).for_listing()]
    failed = [each for each in study.failed_trials() if not each.report or each.report["requests"]["sent"]]
    return tuple(engine_part(each.knobs) for each in failed if engine_part(each.knobs) not in served)


def _subject(study: Study) -> tuple[object, ...]:
    return *(getattr(study.spec, name) for name in _SERVER_FIELDS), *workload_work(study.workload).values()
