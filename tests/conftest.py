import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.commands import Tailtuner
from tests.support.emulators import running_emulator
from tests.support.launcher_fixtures import *  # noqa: F403
from tests.support.scripted_server import ScriptedServer
from tests.support.stack import MissingProgram, Postgres, Redis, database_of_its_own

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

SHARED = Path(os.environ.get("TAILTUNER_SHARED_DATA") or Path(__file__).parents[2] / "shared")
SERVER_URL = os.environ.get("DATABASE_URL", "")  # The tests make databases beside the one that it names.


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail a test that lacks a program that it needs")
    parser.addoption(
        "--database-only",
        action="store_true",
        help="run only the tests whose outcome the choice of database can change",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("database_only"):
        config.hook.pytest_deselected(items=[item for item in items if not _uses_chosen_database(item)])
        items[:] = filter(_uses_chosen_database, items)


def _uses_chosen_database(item):
    """pytest-django blocks the database for any other test, and a command gets it only from the fixture."""
    fixtures = {"db", "transactional_db", "tailtuner"} & set(item.fixturenames)
    markers = {marker.name for marker in item.iter_markers()}
    return (fixtures or "django_db" in markers) and not markers & {"real_vllm", "own_stack"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("forbid_skips") and not item.get_closest_marker("shared_data"):
        report.outcome, report.longrepr = "failed", f"Skipped, where that is forbidden: {report.longrepr}"
    return report


@pytest.fixture
def shared():
    if not (SHARED / "captures").is_dir():
        pytest.skip("the outside data is absent; set TAILTUNER_SHARED_DATA")
    return SHARED


@pytest.fixture(scope="session")
def emulator_url():
    with running_emulator("--max-model-len", "2048") as url:
        yield url


@pytest.fixture
def serve():
    servers = []

    def start(*arguments, **options):
        servers.append(ScriptedServer(*arguments, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


def _or_skip(server_class):
    try:
        return server_class()
    except MissingProgram as missing:
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def postgres():
    """A test that stops it must start it again. So with `redis`."""
    with _or_skip(Postgres) as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    with _or_skip(Redis) as server:
        yield server


@pytest.fixture(scope="session")
def migrated(tmp_path_factory):
    """A home, and on PostgreSQL a database, for each test to copy."""
    with database_of_its_own(SERVER_URL) as database_url:
        template = Tailtuner(tmp_path_factory.mktemp("migrated"), database_url=database_url)
        assert template.run("runs").returncode == 0
        yield template


@pytest.fixture
def tailtuner(migrated, tmp_path):
    with database_of_its_own(SERVER_URL, migrated.env["DATABASE_URL"]) as database_url:
        command = Tailtuner(shutil.copytree(migrated.home, tmp_path / "home"), database_url=database_url)
        yield command
        command.end_all()
