"""Writes the whole database as of one moment, while others go on using it."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import IO

from django.db import connection, transaction
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from benchmarks.errors import BadInput
from console.backups.archive import Header, Table, Writer
from console.backups.tables import known_migrations, last_id, models_in
from console.core.database.keys import own_fingerprint
from console.core.database.locks import setup_lock

_ROWS_PER_FETCH = 32  # A row can hold megabytes of records.


def dump(file: IO[bytes]) -> int:
    """The number of rows. It reads the tables as they stand, migrated to this release or not."""
    with _snapshot() as loader:
        applied = sorted(MigrationRecorder(connection).applied_migrations())
        if unknown := [".".join(name) for name in applied if name not in known_migrations(loader)]:
            raise BadInput(
                f"A newer release has migrated this database ({unknown[0]}), so a backup by this one would miss data. "
                "Make it with the newer release."
            )
        header = Header(
            release=version("tailtuner"), made_at=timezone.now(), key_fingerprint=own_fingerprint(), migrations=applied
        )
        with Writer(file, header) as writer:
            for label, model in models_in(
                loader.project_state([name for name in loader.applied_migrations if name in loader.graph.nodes])
            ).items():
                columns = [field.attname for field in model._meta.local_concrete_fields]
                rows = model._base_manager.order_by("pk").values_list(*columns).iterator(_ROWS_PER_FETCH)
                writer.add(Table(model=label, columns=columns, last_id=last_id(model)), rows)
    return writer.rows


@contextmanager
def _snapshot() -> Iterator[MigrationLoader]:
    with transaction.atomic(durable=True) if connection.vendor == "postgresql" else _sqlite_reading():
        with setup_lock():  # The first read fixes the snapshot, which must not fall within an upgrade or a restore.
            if connection.vendor == "postgresql":
                with connection.cursor() as cursor:
                    cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            loader = MigrationLoader(connection)
        yield loader


@contextmanager
def _sqlite_reading() -> Iterator[None]:
    """`atomic` would take the write lock, and so hold up every running job."""
    with connection.cursor() as cursor:
        cursor.execute("BEGIN DEFERRED")
        try:
            yield
        finally:
            connection.rollback()
