"""Homes, databases and backups that version 1 wrote, in the hands of this release."""

import gzip
import json

import pytest

from tests.support import version_1
from tests.support.stack import on_both_databases
from tests.support.tables import columns_of, every_row, query, shapes

_MIGRATIONS = "SELECT app, name FROM django_migrations"
_FACTS = """
import json, re
from django.contrib.auth.models import User
from django.test import Client
from django.urls import resolve
from django_celery_beat.models import PeriodicTask
from console.celery import app
from console.core.secrets import Secrets
from console.targets.models import Target

def sound(path):
    return (200, 400) if path.startswith("/factsheets/targets/") else (200,)  # It may have no runs in the period.

admin, client = User.objects.get(username="admin"), Client(headers={"host": "localhost"})
client.force_login(admin)
statuses, paths = {}, {"/"}
while paths:
    answer = client.get(path := paths.pop(), follow=True)
    statuses[path] = answer.status_code
    if answer["content-type"].startswith("text/html"):
        paths |= set(re.findall(r'<a [^>]*href="(/[^"?#]*)["?#]', answer.text)) - statuses.keys()
app.loader.import_default_modules()
print(json.dumps({
    "broken pages": {path: status for path, status in statuses.items() if status not in sound(path)},
    "pages": [resolve(path).url_name for path in statuses],
    "unknown tasks": [row.task for row in PeriodicTask.objects.all() if row.task not in app.tasks],
    "api key": Secrets.unseal(Target.objects.get(name="hosted").sealed_secrets).api_key,
    "has password": admin.check_password(%r),
}))
"""
_PAGES_OF_ROWS = "run study rollout proposal serving target factsheet schedule gateway shift"


@pytest.fixture
def new_url(database, request):
    """Makes an empty database. An empty URL means SQLite."""
    return request.getfixturevalue("postgres").new_database if database == "postgres" else str


@pytest.fixture
def team(new_url, tmp_path):
    return version_1.unpack("team", tmp_path / "team", new_url())


def done(result):
    assert result.returncode == 0, result.stderr
    return result


def assert_rows_kept(now, then):
    """Django lists each model that is newer in two tables of its own."""
    kinds = [row.replace("('app_label', 'serving')", "('app_label', 'targets')") for row in then["django_content_type"]]
    growing = {"django_content_type": kinds, "auth_permission": then["auth_permission"]}
    assert all(set(now[table]) >= set(rows) for table, rows in growing.items())
    assert now | growing == then | growing


def holds(now, then):
    """Later releases may add keys."""
    if isinstance(then, dict):
        return all(name in now and holds(now[name], value) for name, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(holds, now, then))
    return now == then


def assert_everything_opens(tailtuner):
    for line, then in version_1.answers().items():
        now = done(tailtuner.run(line)).stdout
        assert holds(json.loads(now), json.loads(then)) if "json" in line else now == then, line
    facts = json.loads(done(tailtuner.run("shell -v0 -c", _FACTS % version_1.PASSWORD)).stdout)
    assert set(facts.pop("pages")) >= set(_PAGES_OF_ROWS.split())
    assert facts == {"broken pages": {}, "unknown tasks": [], "api key": version_1.API_KEY, "has password": True}


def lines_of(backup):
    return [json.loads(line) for line in gzip.decompress(backup.read_bytes()).splitlines()[1:]]


def tables_of(backup):
    tables = {}
    for line in lines_of(backup)[1:-1]:
        if isinstance(line, dict):
            rows = tables[line["model"], line["last_id"]] = []
            columns = line["columns"]
        else:
            rows.append(dict(zip(columns, line, strict=True)))
    return tables


@pytest.mark.slow
@on_both_databases
def test_a_database_upgrades_with_every_row_and_every_page_opens(team):
    before, columns = every_row(team), columns_of(team)
    done(team.run("runs"))
    assert_rows_kept(every_row(team, columns), before)
    assert_everything_opens(team)


@pytest.mark.slow
@on_both_databases
def test_a_backup_restores_with_every_row_and_every_page_opens(team, tailtuner):
    tailtuner.env["TAILTUNER_SECRET_KEY"] = version_1.KEY
    done(tailtuner.run("restore", version_1.BACKUP))
    for each in (team, tailtuner):  # Version 1 filled PostgreSQL by a restore too.
        query(each, "DELETE FROM audit_entry WHERE action = 'restored'")
    assert_rows_kept(every_row(tailtuner, columns_of(team)), every_row(team) | {"jobs_worker": []})
    assert_everything_opens(tailtuner)


@pytest.mark.slow
@on_both_databases
def test_a_database_that_never_had_beats_tables_gets_them_when_they_are_needed(new_url, tmp_path):
    bare = version_1.unpack("without-beat", tmp_path / "bare", new_url())
    done(bare.run("backup before"))
    assert [target["name"] for target in bare.json("target list")["targets"]] == ["hosted"]
    assert "django_celery_beat_periodictask" not in every_row(bare)
    done(bare.run("check"))
    assert every_row(bare)["django_celery_beat_periodictask"] == []
    done(bare.run("restore --replace before"))
    assert [target["name"] for target in bare.json("target list")["targets"]] == ["hosted"]


@pytest.mark.slow
@on_both_databases
def test_an_upgraded_database_is_like_a_new_one_and_version_1_knows_both_for_newer(team, new_url, tmp_path):
    new, of_version_1 = version_1.with_its_key(tmp_path / "new", new_url()), set(query(team, _MIGRATIONS))
    for each in (team, new):
        done(each.run("check"))
        # With none of its own missing, version 1 migrates nothing. With one more in an app of its own, it refuses.
        assert set(query(each, _MIGRATIONS)) >= of_version_1 | {("runs", "0001_squashed")}
    # Version 1 widened the columns of Django's own tables on PostgreSQL, and so those that refer to a user.
    differences = {shape for table, shape in shapes(team) ^ shapes(new) if not table.startswith(("auth_", "django_"))}
    assert {shape.split()[0] for shape in differences} <= {"user_id", "author_user_id"}
    assert every_row(team).keys() == every_row(new).keys()


def test_a_backup_before_the_upgrade_is_a_way_back_to_version_1(team, tmp_path):
    before = every_row(team), query(team, _MIGRATIONS)
    done(team.run("backup ours"))
    assert (every_row(team), query(team, _MIGRATIONS)) == before
    assert lines_of(tmp_path / "ours")[0]["migrations"] == lines_of(version_1.BACKUP)[0]["migrations"]
    assert tables_of(tmp_path / "ours") == tables_of(version_1.BACKUP)


_WITH_A_METERS_TOKEN = [
    "UPDATE targets_target SET power_url = '{url}'",
    "UPDATE studies_study SET state = 'paused'",
    *(
        f"UPDATE {table} SET {column} = replace(CAST({column} AS text), '{old}', '{new}'){{as_json}}"
        for table, column, old, new in [
            ("runs_run", "target_snapshot", '"power_url": ""', '"power_url": "{url}"'),
            ("studies_study", "target_snapshot", '"power_url": ""', '"power_url": "{url}"'),
            (
                "schedules_schedule",
                "job_snapshot",
                '"target_fields": {{}}',
                '"target_fields": {{"power_url": "{url}-2"}}',
            ),
        ]
    ),
]
_METERS = """
import json
from console.core.secrets import Secrets
from console.schedules.models import Schedule
from console.studies.models import Study
from console.targets.models import Target
from console.targets.selectors import given_meter

def whole(target):
    return Secrets.unseal(target.sealed_secrets).whole_url(target.power_url)

print(json.dumps([
    sorted({whole(each) for each in Target.objects.all()}),
    sorted({given_meter(each.spec, each).url for each in Study.objects.all()}),
    whole(Schedule.objects.get(name="unseeded").target_to_load()),
    Secrets.unseal(Target.objects.get(name="hosted").sealed_secrets).api_key,
]))
"""


@pytest.mark.slow
@on_both_databases
def test_a_meters_query_is_encrypted_by_the_upgrade_and_only_under_the_right_key(team, database):
    url = "http://127.0.0.1:2/metrics?token=hush"
    for statement in _WITH_A_METERS_TOKEN:
        query(team, statement.format(url=url, as_json="::json" * (database == "postgres")))
    before = every_row(team)
    assert sum("hush" in str(rows) for rows in before.values()) == 4
    team.env["TAILTUNER_SECRET_KEY"] = "another"
    for command in ("runs", "migrate"):
        refused = team.run(command)
        assert (refused.returncode, "adopt-key" in refused.stderr, every_row(team) == before) == (2, True, True)
    team.env["TAILTUNER_SECRET_KEY"] = version_1.KEY
    assert json.loads(done(team.run("shell -v0 -c", _METERS)).stdout) == [[url], [url], f"{url}-2", version_1.API_KEY]
    assert "hush" not in str(every_row(team))
    assert not any(b"hush" in file.read_bytes() for file in team.home.glob("tailtuner.sqlite3*"))


@pytest.mark.slow
def test_a_database_whose_key_is_lost_upgrades_once_another_is_adopted(team):
    query(team, "UPDATE targets_target SET power_url = 'http://127.0.0.1:2/metrics?token=hush'")
    team.env["TAILTUNER_SECRET_KEY"] = "another"
    assert "adopt-key" in done(team.run("backup file")).stderr
    done(team.run("adopt-key"))
    assert {each["power_url"] for each in team.json("target list")["targets"]} == {"http://127.0.0.1:2/metrics?…"}


@pytest.mark.slow
def test_a_schedule_that_was_stored_without_a_seed_keeps_seed_0(team):
    done(team.run("schedule run unseeded"))
    loads = query(team, "SELECT load_snapshot FROM runs_run WHERE created_by = 'schedule unseeded' ORDER BY id")
    then, now = (json.loads(load) for (load,) in loads)
    assert (then["seed"], holds(now, then)) == (0, True)


@pytest.mark.slow
@on_both_databases
def test_what_is_older_than_version_1_is_refused_and_left_as_it_is(team, tailtuner, tmp_path):
    query(team, "ALTER TABLE alerts_receiver DROP COLUMN sender")
    query(team, "DELETE FROM django_migrations WHERE name = '0002_receiver_sender'")
    older = gzip.decompress(version_1.BACKUP.read_bytes()).replace(b'["alerts","0002_receiver_sender"],', b"")
    (tmp_path / "older").write_bytes(gzip.compress(older))
    done(tailtuner.run("check"))  # A restore would add beat's tables first.
    for where, line in [(team, "runs"), (team, "backup file"), (team, "migrate"), (tailtuner, "restore older")]:
        before = every_row(where), shapes(where), query(where, _MIGRATIONS)
        result = where.run(line)
        assert (result.returncode, "before the first release" in result.stderr) == (2, True), result.stderr
        assert (every_row(where), shapes(where), query(where, _MIGRATIONS)) == before
