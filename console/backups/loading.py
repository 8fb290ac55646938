"""Rebuilds the tables as a backup's release had them, and fills them."""

from collections.abc import Iterator
from typing import Any

from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import ValidationError
from django.core.management.color import no_style
from django.core.management.sql import emit_post_migrate_signal
from django.db import DataError, IntegrityError, connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.state import ProjectState

from benchmarks.errors import BadInput
from console.backups import tables
from console.backups.archive import Reader, Table, damaged

_BATCH_ROWS = 500
_BATCH_BYTES = 4_000_000


def load(reader: Reader) -> int:
    """The number of rows. Call it in a transaction, which on SQLite must have begun with foreign keys off."""
    for name in tables.own_tables():
        tables.drop(name)
    models = tables.models_in(_migrate(reader.header.migrations))
    seeded = [model._meta.db_table for model in models.values()]  # The backup has the rows that migrations add.
    connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), seeded))
    try:
        count = sum(_fill(models.pop(table.model), table, rows) for table, rows in reader.tables())
        connection.check_constraints()
    except (DataError, IntegrityError) as error:
        reader.verify()
        raise BadInput(
            f"This database refuses a row of the backup, so nothing was changed: {str(error).strip()} "
            "Mend that row where the backup was made, and make a new one."
        ) from None
    except (KeyError, TypeError, ValueError, ValidationError):
        raise damaged() from None
    if models:
        raise damaged()
    _migrate(None)
    ContentType.objects.clear_cache()
    emit_post_migrate_signal(0, False, connection.alias)
    return count


def _migrate(wanted: list[tuple[str, str]] | None) -> ProjectState:
    """Forwards only: through those migrations, or through all."""
    executor = MigrationExecutor(connection, progress_callback=_run_deferred_checks)
    leaves = executor.loader.graph.leaf_nodes()
    plan = [
        step
        for step in executor.migration_plan(leaves)
        if wanted is None or set(step[0].replaces or [(step[0].app_label, step[0].name)]) <= set(wanted)
    ]
    return executor.migrate(leaves, plan=plan)


def _run_deferred_checks(action: str, *_: Any) -> None:
    """PostgreSQL will not alter a table while checks on its rows wait for the commit."""
    if action == "apply_success" and connection.vendor == "postgresql":
        connection.check_constraints()


def _fill(model: tables.Model, table: Table, rows: Iterator[list[Any]]) -> int:
    """In plain SQL, because saving a model would set its automatic dates anew."""
    by_name = {field.attname: field for field in model._meta.local_concrete_fields}
    fields, quote = [by_name[name] for name in table.columns], connection.ops.quote_name
    columns, slots = ", ".join(quote(str(field.column)) for field in fields), ", ".join(["%s"] * len(fields))
    insert, count = f"INSERT INTO {quote(model._meta.db_table)} ({columns}) VALUES ({slots})", 0
    with connection.cursor() as cursor:
        for batch in _batches([_stored(*pair) for pair in zip(fields, row, strict=True)] for row in rows):
            cursor.executemany(insert, batch)
            count += len(batch)
    tables.count_on_from(model, table.last_id)
    return count


def _stored(field: Any, value: Any) -> Any:
    value = None if value is None else field.to_python(value)
    return bytes(value) if isinstance(value, memoryview) else field.get_db_prep_save(value, connection)


def _batches(rows: Iterator[list[Any]]) -> Iterator[list[list[Any]]]:
    batch, size_bytes = [], 0
    for row in rows:
        batch.append(row)
        size_bytes += sum(len(value) for value in row if isinstance(value, str | bytes))
        if len(batch) >= _BATCH_ROWS or size_bytes >= _BATCH_BYTES:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch
