"""The records of runs that ended long ago. A run keeps its report, its charts and its records' hash."""

import logging
from collections.abc import Iterator
from datetime import datetime

from django.apps import apps
from django.db.models import Exists, OuterRef, Q
from django.utils import timezone

from benchmarks.errors import BadInput
from console.core.retention import Rows, Rule, delete_in_batches
from console.jobs.claims import DATABASE_TROUBLE
from console.jobs.models import ACTIVE_STATES, State
from console.runs.models import RecordChunk, Run
from console.runs.records import records_hash, recover_run

logger = logging.getLogger(__name__)

_CHUNKS_PER_BATCH = 50  # One can hold megabytes.
_STILL_NEEDED = (*ACTIVE_STATES, State.PAUSED)


def expiry_of(run: Run) -> datetime | None:
    """When its records are due to expire, if that is known."""
    owner = run.study or run
    try:
        kept_for = RECORDS.kept_for
    except BadInput:  # Then nothing expires, and beat says why.
        return None
    is_needed = Run.objects.filter(_is_needed(), pk=run.pk).exists
    return owner.ended_at + kept_for if kept_for and owner.ended_at and not is_needed() else None


def _is_needed() -> Q:
    """By a job that is under way, or that reads them again when it goes on."""
    rollouts = apps.get_model("rollouts", "Rollout").objects.unfinished()  # That app is above this one.
    of_rollout = Q(Exists(rollouts.filter(runs=OuterRef("pk"))))
    return Q(state__in=_STILL_NEEDED) | Q(study__state__in=_STILL_NEEDED) | of_rollout


def _runs_with_old_records(before: datetime) -> list[Rows]:
    """Trials count from their study's end, since it reads them again when it is resumed."""
    is_old = Q(study=None, ended_at__lt=before) | Q(study__ended_at__lt=before)
    has_records = Exists(RecordChunk.objects.filter(run=OuterRef("pk")))
    return [Run.objects.filter(is_old & ~_is_needed() | Q(records_expired_at__isnull=False), has_records)]


def _expire_records(runs: Rows) -> Iterator[int]:
    for pk in list(runs.order_by("pk").values_list("pk", flat=True)):
        run = runs.filter(pk=pk).first()
        if run and (run.records_expired_at or _mark_expired(run, runs)):
            for _ in delete_in_batches(run.chunks.all(), _CHUNKS_PER_BATCH):
                yield 0
            yield 1


def _mark_expired(run: Run, due: Rows) -> bool:
    """Before any record is deleted, so that nobody takes what is left for the whole."""
    try:
        if run.report is None:
            recover_run(run)
        records_hash(run)
    except DATABASE_TROUBLE:
        raise
    except Exception:
        logger.exception("The records of %s cannot be read, so they are kept", run)
        return False
    return bool(due.filter(pk=run.pk).update(records_expired_at=timezone.now()))


RECORDS = Rule(name="records", unit="runs", default_days=None, due=_runs_with_old_records, expire=_expire_records)
RULES = [RECORDS]
