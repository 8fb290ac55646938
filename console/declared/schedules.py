"""Schedules in the file."""

import copy
from typing import Any

import msgspec

from benchmarks.workloads.spec import ARRIVALS, DEFAULT_DURATION_S, DEFAULT_WARMUP_S, Load, Workload
from console.declared.nodes import Fields, Node
from console.declared.requests import dump_workload, slo_in, workload_in
from console.declared.sections import Section, Surroundings, unless_usual
from console.declared.targets import dump_target, fill_target, named_target
from console.schedules import services
from console.schedules.job import ScheduledJob
from console.schedules.models import Schedule
from console.targets.models import Target
from console.workloads.models import StoredWorkload
from tuner.plan import ClimbSettings
from tuner.planning import SearchSpec, usual_warmup_s
from tuner.space import Dimension, parse_dimension

_TIMING = ("cron", "time_zone", "window", "paused")
_JOB = ("target", "overrides", "slo", "workload", "load", "study")
_POLICY = ("notify", "publish", "winner", "rollout_target", "watch", "watch_s")
_WHOLE = ("concurrency", "requests", "max_in_flight", "processes", "workers", "seed")


def _dump(schedule: Schedule) -> dict[str, Any]:
    job, policy = schedule.job, services.Policy()
    own = dump_target(schedule.target) if schedule.target else {}
    loaded = dump_target(schedule.target_to_load()) if schedule.target or not job.target_name else {}
    if "knobs" in loaded:  # Only those that it sets itself, since a rollout changes the others.
        loaded["knobs"] = job.target_fields.get("knobs", own.get("knobs"))
    for name in sorted(own.keys() & job.target_fields.keys()):
        # A target's dump leaves out what is usual, but an override back to that must be written.
        if isinstance(usual := getattr(Target(), name), str | int) and job.target_fields[name] == usual:
            loaded[name] = usual
    values = {
        "cron": schedule.cron,
        "time_zone": schedule.time_zone,
        "window": schedule.window,
        "paused": schedule.is_paused,
        "target": schedule.target.name if schedule.target else job.target_name,
        "overrides": {name: value for name, value in loaded.items() if own.get(name) != value},
        "slo": list(job.slo_specs),
        "workload": _dump_workload(job.workload),
        "load": _dump_load(job),
        "study": job.request and _dump_study(job.request),
        "notify": schedule.notify,
        "publish": schedule.publishes,
        "winner": schedule.winner,
        "rollout_target": schedule.rollout_target
        and schedule.rollout_target != schedule.target
        and schedule.rollout_target.name,
        "watch": schedule.watch,
        "watch_s": schedule.watch_s,
    }
    return unless_usual(values, time_zone="UTC", notify=policy.notify, winner=policy.winner, watch=policy.watch)


def _dump_workload(workload: Workload) -> Any:
    """A schedule keeps its own copy, which may no longer be what the name stands for."""
    stored = StoredWorkload.objects.filter(name=workload.name).first()
    return workload.name if stored and stored.workload == workload else dump_workload(workload)


def _dump_load(job: ScheduledJob) -> dict[str, Any]:
    usual = msgspec.structs.asdict(Load()) | {"warmup_s": None}
    is_free = job.request and job.request.length_is_free
    return unless_usual(msgspec.structs.asdict(job.load) | ({"duration_s": None} if is_free else {}), **usual)


def _dump_study(request: SearchSpec) -> dict[str, Any]:
    values = {
        "strategy": request.strategy,
        "goal": request.goal,
        "budget_s": request.budget_s,
        "knobs": {each.name: _values_of(each) for each in request.space},
        "start": request.start,
        "steps": request.climb.steps,
        "rounds": request.climb.rounds,
    }
    return unless_usual(values, goal=SearchSpec().goal, rounds=ClimbSettings().rounds)


def _values_of(dimension: Dimension) -> Any:
    return list(dimension.choices) or f"{dimension.low}..{dimension.high}"


def _load(name: str, node: Node, around: Surroundings) -> None:
    entry, stored = node.fields(*_TIMING, *_JOB, *_POLICY), Schedule.objects.filter(name=name).first()
    target = _target_in(entry, around, stored)
    workload = _workload_in(entry, around, stored)
    load = entry["load"].fields(*Load.__struct_fields__) if "load" in entry else Fields(node, {})
    request = _study_in(entry["study"], target, is_timed="duration_s" in load) if "study" in entry else None
    slo, usual = slo_in(entry["slo"]) if "slo" in entry else (), services.Policy()
    with entry.blamed(
        budget="study",
        strategy="study",
        goal="study",
        may_restart="overrides",
        **dict.fromkeys(Load.__struct_fields__, "load"),
    ):
        schedule = services.save_schedule(
            name,
            cron=entry.needed("cron").text(),
            time_zone=entry.text("time_zone", "UTC"),
            window=entry.text("window"),
            policy=services.Policy(
                notify=entry.text("notify", usual.notify),
                publishes=entry.switch("publish"),
                winner=entry.text("winner", usual.winner),
                rollout_target=named_target(entry["rollout_target"]) if "rollout_target" in entry else None,
                watch=entry.text("watch", usual.watch),
                watch_s=entry["watch_s"].seconds() if "watch_s" in entry else None,
            ),
            job=ScheduledJob.of(
                target=target, slo=slo, workload=workload, load=_load_in(load, workload, request), request=request
            ),
            target=target,
        )
    if "paused" in entry:  # Without it, a pause that someone made during an incident stands.
        services.set_paused(schedule, entry.switch("paused"))


def _target_in(entry: Fields, around: Surroundings, stored: Schedule | None) -> Target:
    if "target" not in entry and "overrides" in entry:
        target = stored.target_to_load() if stored and not stored.job.target_name else Target()
        fill_target(target, entry["overrides"], around, base=Target())
        return target
    target = named_target(entry.needed("target"))
    if "overrides" in entry:
        fill_target(target, entry["overrides"], around, base=copy.copy(target))
    return target


def _workload_in(entry: Fields, around: Surroundings, stored: Schedule | None) -> Workload:
    if "workload" not in entry:
        return Workload()
    if not (node := entry["workload"]).is_text:
        return workload_in(node, around, stored=stored.job.workload if stored else None)
    if not (named := StoredWorkload.objects.filter(name=node.text()).first()):
        raise node.problem(f"There is no workload {node.text()!r}. Add it under workloads.")
    return named.workload


def _load_in(entry: Fields, workload: Workload, request: SearchSpec | None) -> Load:
    """What is left out is as on the command line."""
    values: dict[str, Any] = {}
    for name, node in entry.items():
        if name == "arrivals":
            values[name] = entry.choice(name, ARRIVALS)
        elif name == "clip_to_context":
            values[name] = node.switch()
        else:
            values[name] = node.seconds() if name.endswith("_s") else node.number(whole=name in _WHOLE)
    plays_whole = workload.is_trace and Load(**values).replays_trace and not (request and request.has_load_knob)
    if not plays_whole:
        values.setdefault("warmup_s", usual_warmup_s(request.strategy) if request else DEFAULT_WARMUP_S)
        values.setdefault("duration_s", None if "requests" in values else DEFAULT_DURATION_S)
    return Load(**values)


def _study_in(node: Node, target: Target, *, is_timed: bool) -> SearchSpec:
    entry = node.fields("strategy", "goal", "budget_s", "knobs", "start", "steps", "rounds")
    engine, usual, space, start = target.spec.engine, SearchSpec(), [], {}
    for name, child in entry.children("knobs").items():
        with child.blamed():
            space.append(parse_dimension(engine.knob(name), ",".join(child.texts())))
    for name, child in entry.children("start").items():
        with child.blamed():
            start[name] = engine.knob(name).parse(child.text())
    return SearchSpec(
        space=tuple(space),
        start=start,
        strategy=entry.text("strategy", usual.strategy),
        goal=entry.text("goal", usual.goal),
        budget_s=entry["budget_s"].seconds() if "budget_s" in entry else usual.budget_s,
        climb=ClimbSettings(
            steps={name: child.number() for name, child in entry.children("steps").items()},
            rounds=entry.whole_number("rounds", usual.climb.rounds),
        ),
        length_is_free=not is_timed,
    )


SCHEDULES = Section(
    rows=lambda: Schedule.objects.select_related("target", "rollout_target"),
    dump=_dump,
    load=_load,
    remove=services.remove_schedule,
)
