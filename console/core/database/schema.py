"""Brings a database up to this release, one process at a time, and tells which release last did so."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from django.conf import settings
from django.core.management.sql import emit_post_migrate_signal
from django.db import connection, transaction
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.migrations.state import ProjectState

from benchmarks.errors import BadInput
from console.core.database.keys import key_problem
from console.core.home import locked

MigrationKey = tuple[str, str]  # An app's label, and a migration's name.

_ADVISORY_LOCK = int.from_bytes(b"tailtune")


def upgrade() -> None:
    with schema_change():
        check_upgradable()
        migrate()


def check_upgradable() -> None:
    """A migration may encrypt what was stored in clear, which under a wrong key would lose it."""
    check_released(applied := applied_migrations())
    is_behind = any(app != "django_celery_beat" for app, _ in MigrationLoader(None).disk_migrations.keys() - applied)
    if is_behind and any(app == "database" for app, _ in applied) and (problem := key_problem()):
        raise BadInput(problem)


@contextmanager
def schema_change() -> Iterator[None]:
    """One transaction, so that a crash leaves the database as it was. SQLite must begin it with foreign keys off."""
    with setup_lock(), connection.constraint_checks_disabled(), transaction.atomic(durable=True):
        yield


@contextmanager
def setup_lock() -> Iterator[None]:
    """Held by one process at a time, wherever the others run."""
    if connection.vendor != "postgresql":
        with locked(settings.HOME):
            yield
        return
    session = connection.copy()  # Closing it frees the lock, whatever has become of the main connection.
    try:
        with session.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_lock(%s)", [_ADVISORY_LOCK])
        yield
    finally:
        session.close()


def migrate(*, only: Collection[MigrationKey] | None = None) -> ProjectState:
    """Forwards, through all migrations or `only` through some. Call it within `schema_change`."""
    executor = MigrationExecutor(connection, progress_callback=_run_deferred_checks)
    leaves = executor.loader.graph.leaf_nodes()
    plan = executor.migration_plan(leaves)
    if only is not None:
        plan = [(m, back) for m, back in plan if all(key in only for key in m.replaces or [(m.app_label, m.name)])]
    with connection.cursor() as cursor:
        # SQLite changes a table by making it anew, and would then give out the ids of deleted rows again.
        has_counters = connection.vendor == "sqlite" and connection.introspection.table_names()
        last_ids = cursor.execute("SELECT seq, name FROM sqlite_sequence").fetchall() if has_counters else []
        state = executor.migrate(leaves, plan=plan)
        for row in last_ids if plan else ():
            cursor.execute("UPDATE sqlite_sequence SET seq = max(seq, %s) WHERE name = %s", row)
    if only is None:
        emit_post_migrate_signal(0, False, connection.alias)
    return state


def applied_migrations() -> list[MigrationKey]:
    return sorted(MigrationRecorder(connection).applied_migrations())


def newer_migrations(applied: Collection[MigrationKey]) -> list[str]:
    """Those that this release does not know."""
    loader = MigrationLoader(None)
    known = loader.disk_migrations.keys() | _replaced(loader)
    return [".".join(key) for key in applied if key not in known]


def check_released(applied: Collection[MigrationKey], *, subject: str = "This database") -> None:
    """A squashed migration cannot go on from the middle of those that it replaces."""
    loader = MigrationLoader(None)
    version_1, present = _replaced(loader), set(applied)
    if version_1 & present and not version_1 <= present and present.isdisjoint(loader.replacements):
        raise BadInput(
            f"{subject} was made by a development version from before the first release, so it cannot be upgraded, and "
            "nothing was changed. Start afresh with a new TAILTUNER_HOME or database."
        )


def _replaced(loader: MigrationLoader) -> set[MigrationKey]:
    return {key for migration in loader.replacements.values() for key in migration.replaces}


def _run_deferred_checks(action: str, *_: Any) -> None:
    """PostgreSQL will not alter a table while checks on its rows wait for the commit."""
    if action == "apply_success" and connection.vendor == "postgresql":
        connection.check_constraints()
