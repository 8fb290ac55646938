"""A new database is made at once, and must be the one that Django's `migrate` makes step by step."""

import contextlib
import os
import re
import sqlite3
import subprocess
import sys

import psycopg
import pytest

from tests.support.commands import Tailtuner

_SET_UP = """
import sys, django
from django.conf import settings
from django.core.management import call_command
from console import bootstrap
bootstrap.use_settings()
settings.INSTALLED_APPS += sys.argv[2:]
if sys.argv[1] == "at-once":
    bootstrap.ready()
else:
    django.setup()
    call_command("migrate", verbosity=0, skip_checks=True)
"""
_MIGRATION = """
from django.db import migrations, models
def seed(apps, editor):
    apps.get_model("later", "Thing").objects.create(name="seeded")
class Migration(migrations.Migration):
    dependencies = {}
    operations = [migrations.{}]
"""
_LATER_OPERATIONS = [
    'CreateModel("Thing", [("id", models.BigAutoField(primary_key=True)), ("name", models.TextField())])',
    'RunPython(lambda *_: print("old rows"), elidable=True)',
    "RunPython(seed)",
    'RenameField("Thing", "name", "label")',
    'RunSQL("CREATE INDEX by_hand ON later_thing (label)")',
]
_POSTGRES_SHAPES = """
SELECT table_name::text, concat_ws(' ', column_name, data_type, character_maximum_length, is_nullable, column_default,
    is_identity, collation_name) FROM information_schema.columns WHERE table_schema = 'public'
UNION ALL SELECT conrelid::regclass::text, pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace = 'public'::regnamespace
UNION ALL SELECT tablename::text, indexdef FROM pg_indexes WHERE schemaname = 'public'
"""
_WITHOUT_IDS = {
    "django_migrations": "SELECT app, name FROM django_migrations",
    "django_content_type": "SELECT app_label, model FROM django_content_type",
    "auth_permission": "SELECT app_label, model, codename, name FROM auth_permission "
    "JOIN django_content_type AS kind ON kind.id = content_type_id",
}


def set_up(tailtuner, how, *more_apps):
    command, env = [sys.executable, "-c", _SET_UP, how, *more_apps], os.environ | tailtuner.env
    return subprocess.check_output(command, env=env, cwd=tailtuner.home.parent, text=True)


def contents(tailtuner):
    """Each table's columns, constraints and indexes, in any order and whatever an index is called; and its rows."""
    url = tailtuner.env["DATABASE_URL"]
    opened = psycopg.connect(url) if url else sqlite3.connect(tailtuner.home / "tailtuner.sqlite3")
    with contextlib.closing(opened) as database:
        shapes = database.execute(_POSTGRES_SHAPES).fetchall() if url else list(_sqlite_shapes(database))
        rows = {
            table: sorted(database.execute(_WITHOUT_IDS.get(table, f"SELECT * FROM {table}"))) for table in dict(shapes)
        }
    return sorted((table, re.sub(r"INDEX \S+ ON", "INDEX ON", shape)) for table, shape in shapes), rows


def _sqlite_shapes(database):
    for table, sql in database.execute("SELECT tbl_name, sql FROM sqlite_master WHERE name NOT LIKE 'sqlite_%'"):
        parts = sql.partition("(")[2].removesuffix(")").split(", ") if sql.startswith("CREATE TABLE") else [sql]
        yield from ((table, part) for part in parts)


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.own_stack)])
def test_a_new_database_is_the_same_as_one_that_was_migrated_step_by_step(kind, request, tmp_path):
    new_url = request.getfixturevalue("postgres").new_database if kind == "postgres" else str
    at_once, stepped = (Tailtuner(tmp_path / name, database_url=new_url()) for name in ("at-once", "stepped"))
    set_up(at_once, "at-once")
    set_up(stepped, "stepped")
    shapes, rows = contents(at_once)
    assert (shapes, rows) == contents(stepped)
    assert ("runs", "0001_initial") in rows["django_migrations"]
    assert "runs_run" in dict(shapes)


def test_a_later_migrations_own_code_runs_in_its_place_unless_it_is_only_for_old_rows(tmp_path):
    (folder := tmp_path / "later" / "migrations").mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").touch()
    for number, operation in enumerate(_LATER_OPERATIONS):
        after = [("later", f"step_{number - 1}")] if number else []
        (folder / f"step_{number}.py").write_text(_MIGRATION.format(after, operation))
    at_once, stepped = Tailtuner(tmp_path / "at-once"), Tailtuner(tmp_path / "stepped")
    assert (set_up(at_once, "at-once", "later"), set_up(stepped, "stepped", "later")) == ("", "old rows\n")
    shapes, rows = contents(at_once)
    assert (shapes, rows) == contents(stepped)
    assert rows["later_thing"] == [(1, "seeded")]


def test_a_pages_address_is_built_without_loading_the_api(tailtuner):
    code = "import sys; from django.urls import reverse; print(reverse('api-docs'), 'ninja' in sys.modules)"
    assert tailtuner.run("shell -v0 -c", code).stdout.split() == ["/api/v1/docs", "False"]
