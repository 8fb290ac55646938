"""What a backup needs from a database below its models: the list of tables, and their id counters."""

from typing import Any

from django.db import connection, models
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder
from django.db.migrations.state import ProjectState

Model = type[models.Model]

_FILLED_ON_FIRST_USE = {"auth_permission", "database_keyfingerprint", "django_content_type", "django_migrations"}


def models_in(state: ProjectState) -> dict[str, Model]:
    """Every model that has a table at that point in the migrations, link tables included."""
    found = state.apps.get_models(include_auto_created=True)
    return {_label(model): model for model in found if model._meta.managed and not model._meta.proxy}


def _label(model: Model) -> str:
    table = model._meta.db_table
    return table.replace("_", ".") if table.startswith("serving_") else model._meta.label_lower


def known_migrations(loader: MigrationLoader) -> set[tuple[str, str]]:
    return {*loader.disk_migrations, *(name for each in loader.replacements.values() for name in each.replaces)}


def own_tables() -> list[str]:
    """Also those that a newer release made, but none of another program's in the same schema."""
    prefixes = tuple({f"{app}_" for app, _ in MigrationRecorder(connection).applied_migrations()})
    known = {*connection.introspection.django_table_names(), MigrationRecorder.Migration._meta.db_table}
    return [name for name in connection.introspection.table_names() if name in known or name.startswith(prefixes)]


def in_use() -> list[str]:
    """The tables with rows that a new database would not have."""
    names = (name for name in own_tables() if name not in _FILLED_ON_FIRST_USE)
    return [name for name in names if _value_of(f"SELECT 1 FROM {connection.ops.quote_name(name)} LIMIT 1")]


def drop(table: str) -> None:
    with connection.cursor() as cursor:
        cursor.execute(connection.SchemaEditorClass.sql_delete_table % {"table": connection.ops.quote_name(table)})


def last_id(model: Model) -> int | None:
    if (field := model._meta.auto_field) is None:
        return None
    if connection.vendor == "sqlite":
        return _value_of("SELECT seq FROM sqlite_sequence WHERE name = %s", model._meta.db_table)
    return _value_of(
        "SELECT pg_sequence_last_value(pg_get_serial_sequence(%s, %s))", model._meta.db_table, field.column
    )


def count_on_from(model: Model, last: int | None) -> None:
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
