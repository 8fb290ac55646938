"""The first command on a new database."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import Tailtuner
from tests.support.stack import on_both_databases
from tests.support.tables import query, shapes

_SET_UP = """
from django.conf import settings
from console import bootstrap
bootstrap.use_settings()
settings.INSTALLED_APPS += ["later"]
bootstrap.ready(with_scheduler=False)
"""
_MIGRATION = """
import os
from django.db import migrations, models
def seed(apps, editor):
    if os.environ.get("CRASH"):
        os._exit(9)
    apps.get_model("later", "Thing").objects.create(name="seeded")
class Migration(migrations.Migration):
    dependencies = [("runs", "0002_squashed_study")]
    operations = [
        migrations.CreateModel("Thing", [("id", models.BigAutoField(primary_key=True)), ("name", models.TextField())]),
        migrations.RunPython(seed),
        migrations.RenameField("Thing", "name", "label"),
    ]
"""


@pytest.mark.slow
@on_both_databases
def test_a_crash_leaves_a_database_new_and_the_next_command_runs_every_migration(database, request, tmp_path):
    (folder := tmp_path / "later" / "migrations").mkdir(parents=True)
    for package in (folder, folder.parent):
        (package / "__init__.py").touch()
    (folder / "0001_initial.py").write_text(_MIGRATION)
    url = request.getfixturevalue("postgres").new_database() if database == "postgres" else ""
    new = Tailtuner(tmp_path / "home", database_url=url)

    def set_up(**variables):
        return subprocess.run([sys.executable, "-c", _SET_UP], env=os.environ | new.env | variables, cwd=tmp_path)

    assert (set_up(CRASH="yes").returncode, shapes(new)) == (9, set())
    assert (set_up().returncode, query(new, "SELECT label FROM later_thing")) == (0, [("seeded",)])


def test_a_pages_address_is_built_without_loading_the_api(tailtuner):
    code = "import sys; from django.urls import reverse; print(reverse('api-docs'), 'ninja' in sys.modules)"
    assert tailtuner.run("shell -v0 -c", code).stdout.split() == ["/api/v1/docs", "False"]
