"""Schedules and their turns in words and as JSON, and a schedule's results over the weeks."""

from collections.abc import Iterator
from datetime import datetime
from itertools import islice, pairwise
from typing import Any

from django.db.models import OuterRef, Subquery
from django.utils import timezone

from benchmarks.engines.knobs import format_knobs
from benchmarks.slo import METRIC_LABELS
from benchmarks.units import format_span
from console.rollouts.models import WATCH_WORDS
from console.runs.models import Run
from console.runs.summaries import chart_settings
from console.schedules.models import Notify, Schedule, Turn, Winner
from console.studies.models import Study

FIGURES_FORMAT = 1
MOST_POINTS = 3000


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
        watch = f"watched under {WATCH_WORDS[schedule.watch]}{length}"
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
    links = ("run", "study", "choice", "proposal", "rollout", "factsheet")
    return {
        "due_at": turn.due_at.isoformat(),
        "state": turn.stage,
        **{name: getattr(turn, name) or None for name in ("started_by", "note", "verdict", "comparison")},
        **{name: getattr(turn, f"{name}_id") for name in links},
    }


def figures_of(run: Run | None, study: Study | None) -> dict[str, Any]:
    """`measured` is a benchmark's run or a study's first trial, and `winner` a study's best."""
    best, server = study.best if study else None, (run and run.server) or {}
    deciding = best if study else run
    return {
        "format": FIGURES_FORMAT,
        "measured": _trend_point(run),
        "winner": _trend_point(best),
        "within_slo": bool(deciding and deciding.report and deciding.report["within_slo"]),
        "server": " ".join(filter(None, (server.get(name) for name in ("engine", "version", "model")))),
    }


def trend_of(schedule: Schedule, since: datetime) -> dict[str, Any]:
    rows = schedule.turns.filter(due_at__gte=since, figures__isnull=False).order_by("-due_at")
    turns = list(rows.only("schedule", "due_at", "figures", "fingerprint", "comparison")[:MOST_POINTS])[::-1]
    points = [
        {"at": each.due_at.isoformat(), "job": each.fingerprint, "comparison": each.comparison, **(each.figures or {})}
        for each in turns
    ]
    changes = sorted([*_changes_between(turns), *_setting_changes(schedule, since)], key=lambda each: each["at"])
    return chart_settings(schedule.job.slo) | {"points": points, "changes": changes}


def _trend_point(run: Run | None) -> dict[str, Any] | None:
    """A trial that was cut short is left out: its figures are of its first seconds alone."""
    if not run or not (report := run.report) or run.was_cut_as_lost:
        return None
    rate = "goodput" if report["objectives"] else "throughput"
    latencies = {name: report.get(f"{name}_ms") for name in METRIC_LABELS}
    return {name: each and [each["p99"], *each["intervals"]["p99"]] for name, each in latencies.items()} | {
        "run": run.pk,
        "simulated": run.simulated,
        "requests": report["requests"]["ok"],
        "rate": [report[f"{rate}_rps"], *(report[f"{rate}_interval_rps"] or ())],
        "energy": report["energy"] and [report["energy"]["joules_per_request"]],
    }


def _changes_between(turns: list[Turn]) -> Iterator[dict[str, Any]]:
    for before, after in pairwise(turns):
        old, new = ((each.figures or {})["server"] for each in (before, after))
        if before.fingerprint != after.fingerprint:
            yield {"at": after.due_at, "what": "The schedule's job was changed", "link": ""}
        if old and new and old != new:
            yield {"at": after.due_at, "what": f"The server was {old}, and is now {new}", "link": ""}


def _setting_changes(schedule: Schedule, since: datetime) -> Iterator[dict[str, Any]]:
    history = schedule.target.history.filter(since__gte=since)[:MOST_POINTS] if schedule.target else []
    for setting in history:
        knobs = format_knobs(setting.knobs) or "the command's own settings"
        yield {"at": setting.since, "what": f"{setting.why}: {knobs}", "link": setting.link}


def _coming(schedule: Schedule) -> list[datetime]:
    return [] if schedule.is_paused else list(islice(schedule.timing.runs_after(timezone.now()), 3))
