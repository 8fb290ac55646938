"""What a form starts with, to ask again what an earlier job asked."""

import math
from typing import Any

import msgspec

from benchmarks.engines.knobs import engine_part, format_knobs
from benchmarks.options import options_of
from benchmarks.slo import Slo
from benchmarks.workloads.spec import DEFAULT_DURATION_S, DEFAULT_WARMUP_S, Load, Workload
from console.core.forms import as_duration
from console.core.start_forms import NEW
from console.runs.models import Run
from console.slos.models import StoredSlo
from console.targets.forms import settings_as_typed
from console.targets.models import Target
from console.workloads.models import StoredWorkload
from tuner.policies.settings import format_setting

Values = dict[str, Any]  # By field.


def like_job(target: Target | None, url: str, workload: Workload, slo: Slo) -> Values:
    """What is not stored, or has been edited since, is offered as a new row."""
    values: Values = {"target": target.pk} if target else {"target": NEW, "new_target": {"url": url}}
    if stored := _stored(workload):
        values["workload"] = stored.pk
    else:
        values |= {"workload": NEW, "new_workload": msgspec.to_builtins(_nameless(workload))}
    return values | like_slo(slo)


def like_slo(slo: Slo) -> Values:
    if same := next((each for each in StoredSlo.objects.all() if each.slo == slo), None):
        return {"slo": same.pk}
    return {"slo": NEW, "new_slo": {"objectives": "\n".join(map(str, slo))}} if slo else {"slo": ""}


def like_load(load: Load) -> Values:
    values = {name: value for name, value in msgspec.structs.asdict(load).items() if value is not None}
    values |= {name: as_duration(getattr(load, name)) for name, each in options_of(Load).items() if each.is_duration}
    return {"mode": "trace" if load.replays_trace else "open" if load.rate_rps else "closed"} | {
        name: format_setting(value) if isinstance(value, float) else value for name, value in values.items()
    }


def like_winner(study_id: int) -> tuple[Values, str]:
    """A benchmark of a study's best settings at its proved load, or else its best; and a sentence that says so."""
    if not (trial := Run.objects.filter(study=study_id).for_listing().first()) or not (study := trial.study):
        return {}, f"Study {study_id} has no trial to take a load from."
    target, proved = study.target, study.trial_named("proved")
    values = like_job(target, study.spec.url, study.workload, study.slo)
    if not (run := proved or study.best):
        return values, f"{study} found no load within the SLO. This has its target, traffic and SLO: choose a load."
    values |= like_load(_in_full(run.load)) | {"timeout_s": as_duration(study.plan.load.timeout_s)}
    values["seed"] = None  # Fresh arrivals make it a second opinion.
    said = f"Filled in from {study}, at its {'proved load' if proved else 'best load, which it did not prove'}."
    in_force = (target.spec.own_knobs or target.knobs) if target else {}
    knobs = {name: value for name, value in (run.launched_knobs | engine_part(run.knobs)).items() if value is not None}
    knobs = {name: value for name, value in knobs.items() if in_force.get(name) != value}
    if target and target.command:
        values["settings"] = settings_as_typed(knobs)
    elif knobs:
        said += f" A benchmark cannot give this server the winner's settings ({format_knobs(knobs)}). Set them first."
    return values, said


def _in_full(load: Load) -> Load:
    """A search keeps its trials as short as it can."""
    if not (load.is_timed and load.duration_s):
        return load
    duration_s, warmup_s = max(load.duration_s, DEFAULT_DURATION_S), max(load.warmup_s, DEFAULT_WARMUP_S)
    return msgspec.structs.replace(load, duration_s=math.ceil(duration_s), warmup_s=math.ceil(warmup_s))


def _stored(workload: Workload) -> StoredWorkload | None:
    alike = (each for each in StoredWorkload.objects.all() if _nameless(each.workload) == _nameless(workload))
    return min(alike, key=lambda each: each.name != workload.name, default=None)


def _nameless(workload: Workload) -> Workload:
    return msgspec.structs.replace(workload, name="", data=None)
