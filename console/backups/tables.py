"""Copies every table to a backup's file, and rebuilds them from one, below the models' own code."""

from collections.abc import Iterator
from typing import Any

from django.contrib.contenttypes.models import ContentType
from django.core.exceptions import ValidationError
from django.core.management.color import no_style
from django.db import DataError, IntegrityError, connection, models
from django.db.migrations.recorder import MigrationRecorder
from django.db.migrations.state import ProjectState

from benchmarks.errors import BadInput
from console.backups.archive import Reader, Table, damaged
from console.core.database import schema

Model = type[models.Model]

_FILLED_ON_FIRST_USE = {"auth_permission", "database_keyfingerprint", "django_content_type", "django_migrations"}
_ROWS_PER_FETCH = 32  # A row can hold megabytes of records.
_BATCH_ROWS = 500
_BATCH_BYTES = 4_000_000


def contents(state: ProjectState) -> Iterator[tuple[Table, Iterator[Any]]]:
    for label, model in _models_in(state).items():
        columns = [field.attname for field in model._meta.local_concrete_fields]
        rows = model._base_manager.order_by("pk").values_list(*columns).iterator(_ROWS_PER_FETCH)
        yield Table(model=label, columns=columns, last_id=_last_id(model)), rows


def load(reader: Reader) -> int:
    """Makes the tables as the backup's release had them, fills them, and upgrades them. Gives the number of rows."""
    with connection.cursor() as cursor:
        for name in _own_tables():
            cursor.execute(connection.SchemaEditorClass.sql_delete_table % {"table": connection.ops.quote_name(name)})
    unfilled = _models_in(schema.migrate(only=reader.header.migrations))
    seeded = [model._meta.db_table for model in unfilled.values()]  # The backup has the rows that migrations add.
    connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), seeded))
    try:
        count = sum(_fill(unfilled.pop(table.model), table, rows) for table, rows in reader.tables())
        connection.check_constraints()
    except (DataError, IntegrityError) as error:
        reader.verify()
        raise BadInput(
            f"This database refuses a row of the backup, so nothing was changed: {str(error).strip()} "
            "Mend that row where the backup was made, and make a new one."
        ) from None
    except (KeyError, TypeError, ValueError, ValidationError):
        raise damaged() from None
    if unfilled:
        raise damaged()
    ContentType.objects.clear_cache()
    schema.migrate()
    return count


def in_use() -> list[str]:
    """The tables with rows that a new database would not have."""
    names = (name for name in _own_tables() if name not in _FILLED_ON_FIRST_USE)
    return [name for name in names if _value_of(f"SELECT 1 FROM {connection.ops.quote_name(name)} LIMIT 1")]


def _own_tables() -> list[str]:
    """Also those that a newer release made, but none of another program's in the same schema."""
    prefixes = tuple({f"{app}_" for app, _ in schema.applied_migrations()})
    known = {*connection.introspection.django_table_names(), MigrationRecorder.Migration._meta.db_table}
    return [name for name in connection.introspection.table_names() if name in known or name.startswith(prefixes)]


def _models_in(state: ProjectState) -> dict[str, Model]:
    """Every model that has a table at that point in the migrations, link tables included."""
    found = state.apps.get_models(include_auto_created=True)
    return {_label(model): model for model in found if model._meta.managed and not model._meta.proxy}


def _label(model: Model) -> str:
    """A model that has moved to another app keeps its name in backups, so that version 1 can read one of its own."""
    table = model._meta.db_table
    return table.replace("_", ".") if table.startswith("serving_") else model._meta.label_lower


def _fill(model: Model, table: Table, rows: Iterator[list[Any]]) -> int:
    """In plain SQL, because saving a model would set its automatic dates anew."""
    by_name = {field.attname: field for field in model._meta.local_concrete_fields}
    fields, quote = [by_name[name] for name in table.columns], connection.ops.quote_name
    columns, slots = ", ".join(quote(str(field.column)) for field in fields), ", ".join(["%s"] * len(fields))
    insert, count = f"INSERT INTO {quote(model._meta.db_table)} ({columns}) VALUES ({slots})", 0
    with connection.cursor() as cursor:
        for batch in _batches([_stored(*pair) for pair in zip(fields, row, strict=True)] for row in rows):
            cursor.executemany(insert, batch)
            count += len(batch)
    _count_on_from(model, table.last_id)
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


def _last_id(model: Model) -> int | None:
    if (field := model._meta.auto_field) is None:
        return None
    if connection.vendor == "sqlite":
        return _value_of("SELECT seq FROM sqlite_sequence WHERE name = %s", model._meta.db_table)
    return _value_of(
        "SELECT pg_sequence_last_value(pg_get_serial_sequence(%s, %s))", model._meta.db_table, field.column
    )


def _count_on_from(model: Model, last: int | None) -> None:
    """Events, the audit log and factsheets name rows by id, so not even a deleted row's is given out again."""
    if (field := model._meta.auto_field) is None:
        return
    table = model._meta.db_table
    if not (last := max(last or 0, model._base_manager.aggregate(highest=models.Max("pk"))["highest"] or 0)):
        return
    with connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.execute("DELETE FROM sqlite_sequence WHERE name = %s", [table])
            cursor.execute("INSERT INTO sqlite_sequence (name, seq) VALUES (%s, %s)", [table, last])
        else:
            cursor.execute("SELECT setval(pg_get_serial_sequence(%s, %s), %s)", [table, field.column, last])


def _value_of(query: str, *parameters: Any) -> int | None:
    with connection.cursor() as cursor:
        cursor.execute(query, parameters)
        row = cursor.fetchone()
    return row[0] if row else None
