"""Backs the database up as of one moment while others use it, and replaces it with a backup, wholly or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from importlib.metadata import version
from typing import IO

import msgspec
from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader
from django.utils import timezone

from benchmarks.errors import BadInput
from console.audit.services import changes_between, record_named
from console.backups import tables
from console.backups.archive import Header, Reader, write_backup
from console.core.database import keys, schema
from console.jobs.events import add_event
from console.jobs.models import ACTIVE_STATES, State, Worker
from console.jobs.services import job_models, recover
from console.jobs.workers import silent_since

_INTERRUPTED = "This had not ended when the backup was made, and a restore starts nothing."


class Restored(msgspec.Struct, frozen=True, kw_only=True):
    rows: int
    made_at: datetime
    ended_jobs: list[str]
    key_differs: bool
    unreadable: list[str]  # What has credentials that our secret key does not open.


def dump(file: IO[bytes]) -> int:
    """The number of rows. It reads the tables as they stand, migrated to this release or not."""
    with _snapshot() as applied:
        if newer := schema.newer_migrations(applied):
            raise BadInput(
                f"A newer release has migrated this database ({newer[0]}), so a backup by this one would miss data. "
                "Make it with the newer release."
            )
        schema.check_released(applied)
        release, key = version("tailtuner"), keys.own_fingerprint()
        header = Header(release=release, made_at=timezone.now(), key_fingerprint=key, migrations=applied)
        loader = MigrationLoader(connection)
        state = loader.project_state([each for each in loader.graph.nodes if each in loader.applied_migrations])
        return write_backup(file, header, tables.contents(state))


def restore_from(file: IO[bytes], *, replace: bool = False, ignore_key: bool = False) -> Restored:
    reader = Reader(file)
    made_at = reader.header.made_at
    _check_release(reader)
    with schema.schema_change():
        _check_replaceable(replace)
        rows = tables.load(reader)
        ended_jobs = _end_jobs()
        unreadable = [str(kind._base_manager.get(pk=pk)) for kind, pk, opens in keys.stored_credentials() if not opens]
        if unreadable and not ignore_key:
            raise BadInput(
                f"The secret key in {keys.key_source()} cannot read the credentials of {', '.join(unreadable)}, so "
                "nothing was changed. Set TAILTUNER_SECRET_KEY to the key of the installation that made the backup; a "
                "generated one is in the file secret-key of its home. If it is lost, add --ignore-key, and enter the "
                "credentials again afterwards."
            )
        keys.adopt_key()
        about = {"release": reader.header.release, "rows": rows, "ended_jobs": ended_jobs, "unreadable": unreadable}
        record_named("restored", "backup", f"the backup of {made_at:%Y-%m-%d %H:%M:%S} UTC", changes_between({}, about))
    key_differs = reader.header.key_fingerprint != keys.own_fingerprint()
    return Restored(rows=rows, made_at=made_at, ended_jobs=ended_jobs, key_differs=key_differs, unreadable=unreadable)


@contextmanager
def _snapshot() -> Iterator[list[schema.MigrationKey]]:
    with transaction.atomic(durable=True) if connection.vendor == "postgresql" else _sqlite_reading():
        with schema.setup_lock():  # The first read fixes the snapshot, which must not fall in an upgrade or a restore.
            if connection.vendor == "postgresql":
                with connection.cursor() as cursor:
                    cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            applied = schema.applied_migrations()
        yield applied


@contextmanager
def _sqlite_reading() -> Iterator[None]:
    """`atomic` would take the write lock, and so hold up every running job."""
    with connection.cursor() as cursor:
        cursor.execute("BEGIN DEFERRED")
        try:
            yield
        finally:
            connection.rollback()


def _check_release(reader: Reader) -> None:
    header = reader.header
    if newer := schema.newer_migrations(header.migrations):
        reader.verify()
        raise BadInput(
            f"The backup was made by a newer release ({header.release}, with the migration {newer[0]}). "
            "Upgrade tailtuner, and restore again."
        )
    schema.check_released(header.migrations, subject="The backup")


def _check_replaceable(replace: bool) -> None:
    if (in_use := tables.in_use()) and not replace:
        raise BadInput(
            f"This database is not empty: it has rows in {', '.join(in_use[:3])}. Restore into a new TAILTUNER_HOME or "
            "database, or add --replace to delete everything in this one."
        )
    for kind, model in job_models().items():
        if model._default_manager.filter(state=State.RUNNING, heartbeat_at__gte=silent_since()).exists():
            raise BadInput(f"A {kind} is running on this database. Stop the console and its workers, and try again.")


def _end_jobs() -> list[str]:
    """No worker has them now, and their servers may be in other use, so a person decides what runs again."""
    Worker.objects.all().delete()
    ended = []
    for model in sorted(job_models().values(), key=lambda each: not each.can_resume):  # A study ends its own trials.
        ending = {"state": State.PAUSED} if model.can_resume else {"state": State.FAILED, "sealed_secrets": ""}
        for job in model._default_manager.filter(state__in=ACTIVE_STATES).order_by("pk"):
            job.row().update(**ending, error=_INTERRUPTED, ended_at=timezone.now())
            add_event(job.stream, "end", {"state": ending["state"]})
            recover(job)
            ended.append(str(job))
    return ended
