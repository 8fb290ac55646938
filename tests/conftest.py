import gc
import math
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.commands import Tailtuner
from tests.support.emulators import running_emulator
from tests.support.launcher_fixtures import *  # noqa: F403
from tests.support.scripted_server import ScriptedServer
from tests.support.stack import MissingProgram, Postgres, Redis
from tests.support.startup import sitecustomize

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

SHARED = Path(os.environ.get("TAILTUNER_SHARED_DATA") or Path(__file__).parents[2] / "shared")
LONGEST_FILES = [
    "test_real_vllm.py",
    "test_faults.py",
    "test_journeys.py",
    "test_rollout_command.py",
    "test_installed.py",
    "test_tune_command.py",
    "test_remote_command_line.py",
    "test_launcher_commands.py",
    "test_browser.py",
    "test_whole_loop.py",
    "test_helm.py",
    "test_handovers.py",
    "test_upgrades.py",
    "test_backups.py",
    "test_schedule_command.py",
]


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail a test that lacks a program that it needs")


def pytest_configure():
    Tailtuner.forks = True
    gc.set_threshold(sitecustomize.OBJECTS_PER_COLLECTION)


def pytest_collection_modifyitems(items):
    # Workers take whole files in this order, and a long one that came last would keep the others waiting.
    items.sort(key=lambda item: LONGEST_FILES.index(item.path.name) if item.path.name in LONGEST_FILES else math.inf)


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would go through every module and test.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("forbid_skips") and not item.get_closest_marker("shared_data"):
        report.outcome, report.longrepr = "failed", f"Skipped, where that is forbidden: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _lenient_child_processes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)
        yield


@pytest.fixture
def lenient_about_lag(monkeypatch):
    """For a real load in this process, what support/startup/sitecustomize.py does for those that it starts."""
    monkeypatch.setattr(f"{sitecustomize.MODULE}.{sitecustomize.LAG_LIMIT}", sitecustomize.lenient_lag_limit_s)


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


def _migrated(tailtuner):
    for line in ("runs", "shell -c pass"):  # The second adds beat's tables, which each `up` would otherwise make.
        assert tailtuner.run(line).returncode == 0
    return tailtuner


@pytest.fixture(scope="session")
def migrated_home(tmp_path_factory):
    """For each test to copy. So with `migrated_postgres_url`, which belongs to this home's key."""
    return _migrated(Tailtuner(tmp_path_factory.mktemp("migrated"))).home


@pytest.fixture(scope="session")
def migrated_postgres_url(postgres, migrated_home):
    url = postgres.new_database()
    _migrated(Tailtuner(migrated_home, database_url=url))
    return url


@pytest.fixture
def database():
    """That of `tailtuner`. `on_postgres` and `on_both_databases` in support/stack.py choose another."""
    return "sqlite"


@pytest.fixture
def tailtuner(database, migrated_home, request, tmp_path):
    command = Tailtuner(shutil.copytree(migrated_home, tmp_path / "home"))
    if database == "postgres":
        (command.home / "tailtuner.sqlite3").unlink()
        template_url = request.getfixturevalue("migrated_postgres_url")
        command.env["DATABASE_URL"] = request.getfixturevalue("postgres").new_database(template_url)
    yield command
    command.end_all()
