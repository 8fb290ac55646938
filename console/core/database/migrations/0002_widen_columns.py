"""Gives the tables that Django's own PostgreSQL backend made the column types of ours."""

from typing import Any

from django.db import migrations

_WIDER = {"jsonb": "json", "character varying": "varchar", "smallint": "bigint", "integer": "bigint"}
_NARROW_COLUMNS = """
    SELECT table_name, column_name, data_type FROM information_schema.columns
    WHERE table_schema = current_schema() AND table_name::text = ANY(%s) AND is_identity = 'NO'
    AND (data_type IN ('jsonb', 'smallint', 'integer') OR character_maximum_length IS NOT NULL)
"""


def widen(_: Any, editor: Any) -> None:
    if editor.connection.vendor != "postgresql":
        return
    with editor.connection.cursor() as cursor:
        cursor.execute(_NARROW_COLUMNS, [list(editor.connection.introspection.django_table_names())])
        for table, column, kind in cursor.fetchall():
            cursor.execute(f'ALTER TABLE "{table}" ALTER COLUMN "{column}" TYPE {_WIDER[kind]}')


class Migration(migrations.Migration):
    dependencies = [("database", "0001_initial")]
    operations = [migrations.RunPython(widen, migrations.RunPython.noop)]
