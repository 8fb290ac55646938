"""Reads a home's database with no code of ours, so that whatever ours misses shows."""

import contextlib
import re
import sqlite3

import psycopg

_IDLE_ZEROS = re.compile(r"(:\d\d)\.0+'|(?<=:\d\d\.\d{3})000'")  # SQLite's own clock writes fewer decimals.
_BOOKKEEPING = {"django_migrations", "database_keyfingerprint"}
_POSTGRES_SHAPES = """
SELECT table_name::text, concat_ws(' ', column_name, data_type, character_maximum_length, is_nullable, column_default,
    is_identity, collation_name) FROM information_schema.columns WHERE table_schema = 'public'
UNION ALL SELECT conrelid::regclass::text, pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace = 'public'::regnamespace
UNION ALL SELECT tablename::text, indexdef FROM pg_indexes WHERE schemaname = 'public'
"""
_SQLITE_SHAPES = "SELECT tbl_name, sql FROM sqlite_master WHERE name NOT LIKE 'sqlite_%'"
_IGNORED_BY_SQLITE = re.compile(r"\b(small|big)int\b|\binteger\b|(?<=varchar)\(\d+\)")  # The widths of types.


@contextlib.contextmanager
def _opened(tailtuner):
    url = tailtuner.env["DATABASE_URL"]
    database = psycopg.connect(url) if url else sqlite3.connect(tailtuner.home / "tailtuner.sqlite3")
    with contextlib.closing(database), database:
        yield database


def query(tailtuner, statement):
    with _opened(tailtuner) as database:
        cursor = database.execute(statement)
        return cursor.fetchall() if cursor.description else None


def shapes(tailtuner):
    """Each table's columns, constraints and indexes, in any order and whatever an index is called."""
    if tailtuner.env["DATABASE_URL"]:
        found = query(tailtuner, _POSTGRES_SHAPES)
    else:
        found = [(table, part) for table, sql in query(tailtuner, _SQLITE_SHAPES) for part in _sqlite_parts(sql)]
    return {(table, re.sub(r"INDEX \S+ ON", "INDEX ON", shape)) for table, shape in found}


def _sqlite_parts(sql):
    sql = _IGNORED_BY_SQLITE.sub("", sql)
    return sql.partition("(")[2].removesuffix(")").split(", ") if sql.startswith("CREATE TABLE") else [sql]


def columns_of(tailtuner):
    with _opened(tailtuner) as database:
        return {
            table: [column[0] for column in database.execute(f"SELECT * FROM {table} LIMIT 0").description]
            for table in {table for table, _ in shapes(tailtuner)} - _BOOKKEEPING
        }


def every_row(tailtuner, columns=None):
    """For each table, its rows as text, whatever the order of its columns. `columns` may name only some of them."""
    rows = {}
    with _opened(tailtuner) as database:
        for table, names in (columns or columns_of(tailtuner)).items():
            quoted = ", ".join(f'"{name}"' for name in names)
            cursor = database.execute(f"SELECT {quoted} FROM {table}")
            texts = (repr(sorted(zip(names, row, strict=True))) for row in cursor)
            rows[table] = sorted(_IDLE_ZEROS.sub(r"\1'", text) for text in texts)
    return rows
