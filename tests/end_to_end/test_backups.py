"""`tailtuner backup` and `restore`, and upgrades from the first release."""

import contextlib
import gzip
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys

import psycopg
import pytest

from tests.support import first_release
from tests.support.commands import Tailtuner
from tests.support.first_release import assert_all_there, with_its_key

_IDLE_ZEROS = re.compile(r"(:\d\d)\.0+'|(?<=:\d\d\.\d{3})000'")  # SQLite's own clock writes fewer decimals.
_PEAK_KB = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_FILL_WITH_FILES = """
from console.workloads.models import StoredFile
for number in range(480):
    StoredFile.objects.create(digest=number, data=bytes(250_000), description={})
"""
_MIGRATE_AS_DJANGO_WOULD = """
import django
from django.conf import settings
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
settings.DATABASES["default"]["ENGINE"] = "django.db.backends.postgresql"
django.setup()
first = ["jobs", "slos", "studies", "targets", "workloads"]
executor = MigrationExecutor(connection)
state = executor.migrate([("runs", "0002_initial"), *((app, "0001_initial") for app in first)])
state.apps.get_model("targets.Target").objects.create(name="old", url="http://127.0.0.1:9", knobs={"max_num_seqs": 8})
"""
_COLUMNS = """
SELECT table_name, column_name, data_type, character_maximum_length FROM information_schema.columns
WHERE table_schema = 'public' AND is_identity = 'NO' AND table_name <> 'django_migrations'
"""


def done(result):
    assert result.returncode == 0, result.stderr
    return result


def in_sqlite(tailtuner, statement):
    with contextlib.closing(sqlite3.connect(tailtuner.home / "tailtuner.sqlite3")) as database, database:
        return database.execute(statement).fetchall()


def in_postgres(tailtuner, query):
    with psycopg.connect(tailtuner.env["DATABASE_URL"]) as database:
        return database.execute(query).fetchall()


def every_row(tailtuner):
    """Read with no code of ours, so that a table which a backup misses shows."""
    tables = {name for (name,) in in_sqlite(tailtuner, "SELECT name FROM sqlite_master WHERE type = 'table'")}
    tables -= {"sqlite_sequence", "django_migrations", "database_keyfingerprint"}
    rows = {name: repr(in_sqlite(tailtuner, f"SELECT * FROM {name} ORDER BY 1")) for name in tables}
    return {name: _IDLE_ZEROS.sub(r"\1'", text) for name, text in rows.items()}


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """The first release's home, upgraded and used since, with a backup from before and one from after."""
    folder = tmp_path_factory.mktemp("used")
    tailtuner = first_release.unpack(folder / "home")
    untouched = every_row(tailtuner)
    done(tailtuner.run("backup", folder / "before"))
    assert every_row(tailtuner) == untouched  # So it is a way back from the upgrade.
    done(tailtuner.run("simulate --profile demo --rate 5 --requests 20"))
    done(tailtuner.run("factsheet 1 --publish --intended-use", "Ünïcode ✓ 日本語\r\n'quoted'"))
    done(tailtuner.run("target add deleted --url http://127.0.0.1:9"))
    in_sqlite(tailtuner, "DELETE FROM targets_target WHERE name = 'deleted'")
    done(tailtuner.run("backup", folder / "after"))
    return tailtuner


@pytest.fixture
def backup(used):
    return used.home.parent / "after"


@pytest.fixture
def copy(used, tmp_path):
    return with_its_key(shutil.copytree(used.home, tmp_path / "copy"))


def test_the_first_releases_home_upgrades_whole(copy):
    assert_all_there(copy)


def test_a_home_keeps_nothing_outside_the_database_that_a_backup_would_miss(used):
    others = {path.name for path in used.home.iterdir() if not path.name.startswith("tailtuner.sqlite3")}
    assert others <= {"lock", "queue", "queue-control", "secret-key", "servers", "tailtuner.log"}


@pytest.mark.own_stack
def test_every_row_survives_the_way_to_postgresql_and_back(used, backup, postgres, tmp_path):
    fleet, back = with_its_key(tmp_path / "fleet", postgres.new_database()), with_its_key(tmp_path / "back")
    done(fleet.run("restore", backup))
    assert_all_there(with_its_key(tmp_path / "reader", postgres.new_database(fleet.env["DATABASE_URL"])))
    with fleet.start("backup -") as piped:
        subprocess.run([back.program, "restore", "-"], stdin=piped.stdout, env=os.environ | back.env, check=True)
    assert in_sqlite(back, "SELECT count(*) FROM audit_entry WHERE action = 'restored'") == [(2,)]
    in_sqlite(back, "DELETE FROM audit_entry WHERE action = 'restored'")
    assert every_row(back) == every_row(used)
    for tailtuner, query in [(fleet, in_postgres), (back, in_sqlite)]:
        done(tailtuner.run("target add next --url http://127.0.0.1:9"))
        assert query(tailtuner, "SELECT id FROM targets_target WHERE name = 'next'") == [(4,)]  # 3 was deleted.


def test_a_backup_is_private_and_holds_no_key(backup):
    assert backup.stat().st_mode & 0o077 == 0
    text = gzip.decompress(backup.read_bytes()).decode()
    assert "hosted" in text
    assert first_release.KEY not in text
    assert "sk-stored-long-ago" not in text


def test_the_first_releases_backup_restores_and_is_upgraded(used, tailtuner):
    tailtuner.env["TAILTUNER_SECRET_KEY"] = first_release.KEY
    done(tailtuner.run("restore", used.home.parent / "before"))
    assert_all_there(tailtuner)
    assert tailtuner.json("simulate --profile demo --rate 5 --requests 20")["run"] == 5


@pytest.mark.own_stack
def test_the_first_releases_postgresql_tables_become_like_new_ones(postgres, tmp_path):
    old, new = (Tailtuner(tmp_path / name, database_url=postgres.new_database()) for name in ("old", "new"))
    env = os.environ | old.env | {"DJANGO_SETTINGS_MODULE": "console.settings"}
    subprocess.run([sys.executable, "-c", _MIGRATE_AS_DJANGO_WOULD], env=env, check=True)
    assert "jsonb" in {column[2] for column in in_postgres(old, _COLUMNS)}
    assert [target["name"] for target in old.json("target list")["targets"]] == ["old"]
    done(new.run("runs"))
    assert set(in_postgres(old, _COLUMNS)) == set(in_postgres(new, _COLUMNS))


def test_a_restore_that_cannot_succeed_changes_nothing(backup, tailtuner, tmp_path):
    done(tailtuner.run("target add mine --url http://127.0.0.1:9"))
    whole = backup.read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-6])  # Within the checksum, so every row has been loaded by then.
    newer = gzip.decompress(whole).replace(b'"migrations":[', b'"migrations":[["runs","9999_later"],', 1)
    (tmp_path / "newer").write_bytes(gzip.compress(newer))
    for arguments, cause in [
        ([backup], "not empty"),
        (["--replace", backup], "cannot read the credentials of hosted"),
        (["--replace", "cut"], "damaged or cut short"),
        (["--replace", "newer"], "newer release"),
        (["--replace", "absent"], "No such file"),
    ]:
        result = tailtuner.run("restore", *arguments)
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert [target["name"] for target in tailtuner.json("target list")["targets"]] == ["mine"]

    assert "hosted. Enter them again" in done(tailtuner.run("restore --replace --ignore-key", backup)).stderr
    assert {target["name"] for target in tailtuner.json("target list")["targets"]} == {"hosted", "demo"}


def test_a_restore_waits_for_running_jobs_and_starts_none_again(copy, tmp_path):
    in_sqlite(copy, "UPDATE runs_run SET state = 'running', heartbeat_at = datetime('now', '1 hour') WHERE id = 1")
    in_sqlite(copy, "UPDATE studies_study SET state = 'queued'")
    done(copy.run("backup busy"))
    assert "A run is running" in copy.run("restore --replace busy").stderr
    restored = with_its_key(tmp_path / "restored")
    assert "not started again: Study 1, Run 1" in done(restored.run("restore busy")).stderr
    assert in_sqlite(restored, "SELECT state FROM runs_run WHERE id = 1") == [("failed",)]
    assert in_sqlite(restored, "SELECT state FROM studies_study") == [("paused",)]
    [(via, subject, changes)] = in_sqlite(
        restored, "SELECT via, subject, changes FROM audit_entry WHERE kind = 'backup'"
    )
    assert (via, json.loads(changes)["ended_jobs"]) == ("command line", [None, ["Study 1", "Run 1"]])
    assert subject.startswith("the backup of 20")


def test_a_failed_backup_leaves_the_last_one_and_the_database(copy, tmp_path):
    (last := tmp_path / "last").write_text("the last backup")
    in_sqlite(copy, "INSERT INTO django_migrations (app, name, applied) VALUES ('runs', '9999_later', '2030-01-01')")
    for path, cause in [(last, "newer release"), (copy.home / "tailtuner.sqlite3", "part of"), ("a/b", "No such")]:
        result = copy.run("backup", path)
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert last.read_text() == "the last backup"
    assert {path.name for path in tmp_path.iterdir()} == {"copy", "last"}


def test_memory_does_not_grow_with_the_database(tailtuner):
    def peak_mb(line):
        return int(done(tailtuner.run(line, prefix=[sys.executable, "-c", _PEAK_KB])).stdout) / 1000

    assert "database is empty" in tailtuner.run("backup empty").stderr
    idle_mb = peak_mb("restore empty")
    done(tailtuner.run("shell -c", _FILL_WITH_FILES))  # 120 MB.
    assert peak_mb("backup large") < idle_mb + 50
    assert peak_mb("restore --replace large") < idle_mb + 50
