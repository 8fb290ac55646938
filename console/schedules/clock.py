"""Turns a schedule's times into turns. Beat only asks; the rows decide, so each time gives one turn at most."""

import logging
from datetime import datetime, timedelta
from itertools import takewhile

from django.db import transaction
from django.utils import timezone

from console.schedules import telling
from console.schedules.models import OPEN_STAGES, Schedule, Stage, Turn
from console.schedules.turns import advance

logger = logging.getLogger(__name__)

_LONGEST_GAP_COUNTED = timedelta(days=31)  # Counting years of minutes would hold the database.


def tick() -> None:
    """Turns that are under way come first, so that one which has just ended is in nobody's way."""
    _advance_all(OPEN_STAGES)
    for schedule in Schedule.objects.filter(is_paused=False):
        try:
            if schedule.next_due_at != next(schedule.timing.runs_after(timezone.now()), None):
                _catch_up(schedule.pk)
        except Exception:  # The others still get their turn.
            logger.exception("The schedule %s could not be read", schedule)
    _advance_all((Stage.WAITING,))


def _advance_all(stages: tuple[Stage, ...]) -> None:
    for pk in Turn.objects.filter(stage__in=stages).order_by("pk").values_list("pk", flat=True):
        try:
            advance(pk)
        except Exception:
            logger.exception("Turn %s could not be advanced", pk)


@transaction.atomic
def _catch_up(pk: int) -> None:
    """The next time is always taken from the clock, so one that was wrong for a while does no lasting harm."""
    schedule, now = Schedule.objects.select_for_update().filter(pk=pk, is_paused=False).first(), timezone.now()
    if not schedule:
        return
    if schedule.next_due_at and schedule.next_due_at <= now:
        _note_passed_times(schedule, schedule.next_due_at, now)
    Schedule.objects.filter(pk=pk).update(next_due_at=next(schedule.timing.runs_after(now), None))


def _note_passed_times(schedule: Schedule, first: datetime, now: datetime) -> None:
    """Only the latest can still run. However many came before it, they are one line of the history."""
    timing = schedule.timing
    taken = set(schedule.turns.filter(due_at__range=(first, now)).values_list("due_at", flat=True))
    recent = timing.times_after(max(first, now - _LONGEST_GAP_COUNTED))
    passed = [first, *filter(timing.is_open, takewhile(lambda each: each <= now, recent))]
    latest = passed.pop()
    missed = [each for each in passed if each not in taken]
    if latest not in taken and now >= timing.latest_start(latest):
        missed.append(latest)
    if missed:
        at_least = "at least " * (now - first > _LONGEST_GAP_COUNTED)
        more = f", nor at {at_least}{len(missed) - 1:,} more of its times" * (len(missed) > 1)
        note = f"Beat was not running at this time{more}. Missed times are not made up."
        skipped = Turn.objects.create(schedule=schedule, due_at=missed[0], stage=Stage.SKIPPED, note=note)
        if missed[-1] == latest:
            return telling.tell_of_trouble(skipped)
    if latest in taken:
        return
    turn = Turn(schedule=schedule, due_at=latest, start_by=timing.latest_start(latest))
    turn.window_ends_at = timing.window_end(latest)
    if earlier := schedule.turns.filter(stage__in=OPEN_STAGES).first():
        turn.stage, turn.note = Stage.SKIPPED, f"Its turn of {timing.local(earlier.due_at)} was still {earlier.stage}."
    turn.save()
