"""`tailtuner backup` and `restore`."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import version_1
from tests.support.stack import on_both_databases
from tests.support.tables import every_row, query
from tests.support.version_1 import with_its_key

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


def done(result):
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """Version 1's home, upgraded and used since, with a backup from then."""
    folder = tmp_path_factory.mktemp("used")
    tailtuner = version_1.unpack("team", folder / "home")
    done(tailtuner.run("simulate --profile demo --rate 5 --requests 20"))
    done(tailtuner.run("factsheet 1 --publish --intended-use", "Ünïcode ✓ 日本語\r\n'quoted'"))
    done(tailtuner.run("backup", folder / "after"))
    return tailtuner


@pytest.fixture
def backup(used):
    return used.home.parent / "after"


@pytest.fixture
def copy(used, tmp_path):
    return with_its_key(shutil.copytree(used.home, tmp_path / "copy"))


@pytest.mark.slow
def test_a_home_keeps_nothing_outside_the_database_that_a_backup_would_miss(used):
    others = {path.name for path in used.home.iterdir() if not path.name.startswith("tailtuner.sqlite3")}
    assert others <= {"lock", "queue", "queue-control", "secret-key", "servers", "tailtuner.log"}


@pytest.mark.slow
def test_every_row_survives_the_way_to_postgresql_and_back(used, backup, postgres, tmp_path):
    fleet, back = with_its_key(tmp_path / "fleet", postgres.new_database()), with_its_key(tmp_path / "back")
    done(fleet.run("restore", backup))
    with fleet.start("backup -") as piped:
        subprocess.run([back.program, "restore", "-"], stdin=piped.stdout, env=os.environ | back.env, check=True)
    assert query(back, "SELECT count(*) FROM audit_entry WHERE action = 'restored'") == [(2,)]
    query(back, "DELETE FROM audit_entry WHERE action = 'restored'")
    assert every_row(back) == every_row(used) | {"jobs_worker": []}
    for tailtuner in (fleet, back):
        done(tailtuner.run("target add next --url http://127.0.0.1:9"))
        assert query(tailtuner, "SELECT id FROM targets_target WHERE name = 'next'") == [(6,)]  # 5 was deleted.


@pytest.mark.slow
def test_a_backup_is_private_and_holds_no_key(backup):
    assert backup.stat().st_mode & 0o077 == 0
    text = gzip.decompress(backup.read_bytes()).decode()
    assert "hosted" in text
    assert version_1.KEY not in text
    assert version_1.API_KEY not in text


@pytest.mark.slow
@on_both_databases
def test_a_restore_that_cannot_succeed_changes_nothing(backup, tailtuner, tmp_path):
    done(tailtuner.run("target add mine --url http://127.0.0.1:9"))
    whole = backup.read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-6])  # Within the checksum, so every row has been loaded by then.
    newer = gzip.decompress(whole).replace(b'"migrations":[', b'"migrations":[["runs","9999_later"],', 1)
    (tmp_path / "newer").write_bytes(gzip.compress(newer))
    for arguments, cause in [
        ([backup], "not empty"),
        (["--replace", backup], "cannot read the credentials of"),
        (["--replace", "cut"], "damaged or cut short"),
        (["--replace", "newer"], "newer release"),
        (["--replace", "absent"], "No such file"),
    ]:
        result = tailtuner.run("restore", *arguments)
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert [target["name"] for target in tailtuner.json("target list")["targets"]] == ["mine"]

    unreadable = re.search(
        "credentials of (.*)\\. Enter", done(tailtuner.run("restore --replace --ignore-key", backup)).stderr
    )
    assert {"hosted", "team"} <= set(unreadable[1].split(", "))  # A target, and a receiver.
    names = {target["name"] for target in tailtuner.json("target list")["targets"]}
    assert names == {"hosted", "prod", "staging", "green"}


@pytest.mark.slow
def test_a_restore_waits_for_running_jobs_and_starts_none_again(copy, tmp_path):
    query(copy, "UPDATE runs_run SET state = 'running', heartbeat_at = datetime('now', '1 hour') WHERE id = 1")
    query(copy, "UPDATE studies_study SET state = 'queued'")
    done(copy.run("backup busy"))
    assert "A run is running" in copy.run("restore --replace busy").stderr
    restored = with_its_key(tmp_path / "restored")
    assert "not started again: Study 1, Run 1" in done(restored.run("restore busy")).stderr
    assert query(restored, "SELECT state FROM runs_run WHERE id = 1") == [("failed",)]
    assert query(restored, "SELECT state FROM studies_study") == [("paused",)]
    [(via, subject, changes)] = query(restored, "SELECT via, subject, changes FROM audit_entry WHERE kind = 'backup'")
    assert (via, json.loads(changes)["ended_jobs"]) == ("command line", [None, ["Study 1", "Run 1"]])
    assert subject.startswith("the backup of 20")


@pytest.mark.slow
def test_a_failed_backup_leaves_the_last_one_and_the_database(copy, tmp_path):
    (last := tmp_path / "last").write_text("the last backup")
    query(copy, "INSERT INTO django_migrations (app, name, applied) VALUES ('runs', '9999_later', '2030-01-01')")
    for path, cause in [(last, "newer release"), (copy.home / "tailtuner.sqlite3", "part of"), ("a/b", "No such")]:
        result = copy.run("backup", path)
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert last.read_text() == "the last backup"
    assert {path.name for path in tmp_path.iterdir()} == {"copy", "last"}


@pytest.mark.slow
@on_both_databases
def test_memory_does_not_grow_with_the_database(tailtuner):
    def peak_mb(line):
        return int(done(tailtuner.run(line, prefix=[sys.executable, "-c", _PEAK_KB])).stdout) / 1000

    assert "database is empty" in tailtuner.run("backup empty").stderr
    idle_mb = peak_mb("restore empty")
    done(tailtuner.run("shell -c", _FILL_WITH_FILES))  # 120 MB.
    assert peak_mb("backup large") < idle_mb + 50
    assert peak_mb("restore --replace large") < idle_mb + 50
