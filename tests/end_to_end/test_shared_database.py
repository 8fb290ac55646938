"""Processes that share a PostgreSQL database, each with a home of its own, as on separate machines."""

import psycopg
import pytest

from benchmarks.launchers.address import free_port
from tests.support.commands import Tailtuner

pytestmark = pytest.mark.slow


@pytest.fixture
def members(postgres, tmp_path):
    database_url = postgres.new_database()
    made = [Tailtuner(tmp_path / name, database_url=database_url) for name in "abc"]
    yield made
    for member in made:
        member.end_all()


def test_members_that_start_at_once_migrate_once(members):
    for member in members:
        member.env["TAILTUNER_SECRET_KEY"] = "shared"
    started = [member.start("runs") for member in members]
    assert [(process.communicate(timeout=120)[1], process.returncode) for process in started] == [("", 0)] * 3
    with psycopg.connect(members[0].env["DATABASE_URL"]) as database:
        applied = database.execute("SELECT app, name FROM django_migrations").fetchall()
    assert len(applied) == len(set(applied))


def test_a_service_refuses_another_key_until_it_is_adopted(members):
    first, second, _ = members
    assert first.run("runs").stderr == ""
    for service in ("worker", "beat", f"web --port {free_port()}"):
        refused = second.run(service)
        assert (refused.returncode, "Set TAILTUNER_SECRET_KEY to the same key" in refused.stderr) == (2, True)
    assert second.run("adopt-key").returncode == 0
    assert second.run("runs").stderr == ""
    warned = first.run("runs")
    assert (warned.returncode, "secret key" in warned.stderr) == (0, True)


def test_a_service_refuses_a_newer_releases_database_and_a_restore_goes_back(members):
    member = members[0]
    assert member.run("backup before").returncode == 0
    with psycopg.connect(member.env["DATABASE_URL"]) as database:
        database.execute("INSERT INTO django_migrations (app, name, applied) VALUES ('runs', '9999_later', now())")
        database.execute("CREATE TABLE runs_later (run bigint REFERENCES runs_run); CREATE TABLE not_ours ()")
    assert "A newer release" in member.run("worker").stderr
    assert member.run("restore --replace before").returncode == 0
    assert "No worker" in member.run("worker --check").stderr
    with psycopg.connect(member.env["DATABASE_URL"]) as database:
        left = database.execute("SELECT to_regclass('runs_later'), to_regclass('not_ours')").fetchone()
    assert left == (None, "not_ours")


def test_a_database_that_is_down_is_named_without_its_password(tmp_path):
    result = Tailtuner(tmp_path / "home", database_url=f"postgresql://u:hunter2@127.0.0.1:{free_port()}/x").run("runs")
    assert (result.returncode, "Check DATABASE_URL" in result.stderr, "hunter2" in result.stderr) == (1, True, False)
