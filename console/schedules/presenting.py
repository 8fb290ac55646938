"""Schedules and their turns in words and as JSON."""

from datetime import datetime
from itertools import islice
from typing import Any

from django.db.models import OuterRef, Subquery
from django.utils import timezone

from benchmarks.units import format_span
from console.rollouts.models import Watch
from console.schedules.models import Notify, Schedule, Turn, Winner


def with_last_turns(numbers: list[int] | None = None) -> list[tuple[Schedule, Turn | None]]:
    newest = Subquery(Turn.objects.filter(schedule=OuterRef("pk")).values("pk")[:1])
    rows = Schedule.objects.all() if numbers is None else Schedule.objects.filter(pk__in=numbers)
    schedules = list(rows.select_related("target", "rollout_target").annotate(last_turn=newest))
    turns = Turn.objects.in_bulk(each.last_turn for each in schedules if each.last_turn)
    return [(each, turns.get(each.last_turn)) for each in schedules]


def next_times(schedule: Schedule) -> list[str]:
    return [schedule.timing.local(each) for each in _coming(schedule)]


def policy_sentences(schedule: Schedule) -> list[str]:
    sentences = [f"Tells of {'every result' if schedule.notify == Notify.ALWAYS else 'changes only'}."]
    if schedule.winner != Winner.KEEP:
        verb = "Applies its winner to" if schedule.winner == Winner.APPLY else "Proposes its winner for"
        length = f" for {format_span(schedule.watch_s)}" if schedule.watch_s else ""
        watch = f"watched under {Watch(schedule.watch).label}{length}"
        sentences.append(f"{verb} {schedule.rollout_target or 'a deleted target'}, {watch}.")
    return [*sentences, *["Publishes a factsheet."] * schedule.publishes]


def schedule_json(schedule: Schedule, last: Turn | None = None) -> dict[str, Any]:
    job, timing = schedule.job, schedule.timing
    return {
        "name": schedule.name,
        "cron": schedule.cron,
        "time_zone": schedule.time_zone,
        "window": schedule.window or None,
        "paused": schedule.is_paused,
        "next": [each.astimezone(timing.zone).isoformat() for each in _coming(schedule)],
        "kind": job.kind,
        "target": schedule.target_label,
        "job": job.describe(),
        "slo": job.slo_specs,
        "notify": schedule.notify,
        "publish": schedule.publishes,
        "winner": schedule.winner,
        "to": schedule.rollout_target and schedule.rollout_target.name,
        "baseline": schedule.baseline_id,
        "author": schedule.author,
        "last": last and turn_json(last),
    }


def turn_json(turn: Turn) -> dict[str, Any]:
    return {
        "due_at": turn.due_at.isoformat(),
        "state": turn.stage,
        **{name: getattr(turn, name) or None for name in ("started_by", "note", "verdict", "comparison")},
        **{name: getattr(turn, f"{name}_id") for name in ("run", "study", "proposal", "rollout", "factsheet")},
    }


def _coming(schedule: Schedule) -> list[datetime]:
    return [] if schedule.is_paused else list(islice(schedule.timing.runs_after(timezone.now()), 3))
