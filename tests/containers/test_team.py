"""docker-compose.yml as containers: Docker Compose drives podman, with the manual's commands."""

import json
import shlex
import shutil
import subprocess

import httpx
import pytest

from benchmarks.launchers.address import free_port
from tests.support.commands import wait_for
from tests.support.compose import OURS, UNFORCED_ENDS
from tests.support.emulators import EMULATOR
from tests.support.podman import POSTGRES, REDIS, ROOT
from tests.support.visitors import from_manual, live_events, start_benchmark, submit

pytestmark = [pytest.mark.slow, pytest.mark.containers]

PASSWORD = "long enough for an admin"


class Team:
    def __init__(self, podman, folder):
        self._podman, self._folder, self._address = podman, folder, f"127.0.0.1:{free_port()}"
        self.url = f"http://{self._address}"

    def compose(self, line, **options):
        command, env = ["docker-compose", *shlex.split(line)], {"WEB_ADDRESS": self._address}
        return self._podman.run(*command, cwd=self._folder, env=env, **options)

    def up(self, flags=""):
        with self._podman.checking_health():
            self.compose(f"up --no-build --pull never --detach --wait {flags}")

    def is_healthy(self, service):
        return self._podman.run("podman", "healthcheck", "run", f"tailtuner-{service}-1", check=False).returncode == 0

    def runs(self):
        return json.loads(self.compose("exec -T beat tailtuner runs --json").stdout)["runs"]


@pytest.fixture
def team(containers, image, tmp_path):
    """Started on an empty database, with an admin and a target."""
    shutil.copy(ROOT / "docker-compose.yml", tmp_path)
    subprocess.run(["bash", "-ec", from_manual("sh").partition("docker")[0]], cwd=tmp_path, check=True)
    for store in (POSTGRES, REDIS):
        containers.fetch(store)
    containers("tag", image, *(f"tailtuner-{service}" for service in OURS))  # What Compose would build, three times.
    team = Team(containers, tmp_path)
    team.up()
    add_admin = from_manual("sh").partition("exec web")[2].partition("#")[0]
    team.compose(f"exec -T web {add_admin}", input=PASSWORD)
    team.compose(f"exec -T web tailtuner target add demo --launch '{EMULATOR}'")
    return team


def run_a_benchmark(team):
    with httpx.Client(base_url=team.url, trust_env=False, timeout=60) as browser:
        submit(browser, "/login/", username="admin", password=PASSWORD)
        start_benchmark(browser)
        assert any(event["kind"] == "end" for event in live_events(browser, "run-1"))


def test_a_worker_runs_a_job_that_outlasts_the_containers_and_a_backup_outlasts_the_volumes(team, containers):
    run_a_benchmark(team)
    [run] = team.runs()
    assert (run["state"], run["requests"]["ok"] > 0) == ("completed", True), run["error"]
    assert "Traceback" not in team.compose("logs web worker beat").stdout
    backup = team.compose("exec -T web tailtuner backup -", text=False).stdout

    team.compose("down")
    assert containers.containers() == []
    team.up("--scale worker=2")
    assert team.runs() == [run]

    team.compose("down --volumes")
    team.up()
    assert team.runs() == []
    team.compose("stop web worker beat")
    ended = map(json.loads, team.compose("ps --all --format json web worker beat").stdout.splitlines())
    assert {each["Service"]: each["ExitCode"] for each in ended} == UNFORCED_ENDS
    with containers.checking_health():
        team.compose("run --rm -T web tailtuner restore --replace -", input=backup, text=False)
    team.up()
    assert team.runs() == [run]


def test_a_server_that_was_left_running_in_one_container_is_not_taken_for_anothers(team):
    load = "--target demo --slo e2e:p50<=30s --concurrency 4 --output-tokens 4 --requests 12 --warmup 0"
    team.compose(f"exec -T web tailtuner rollout --set max_num_seqs=8 {load}")
    report = json.loads(team.compose(f"exec -T worker timeout 60 tailtuner bench {load} --json").stdout)
    assert (report["requests"]["ok"], report["server"]["settings"]["max_num_seqs"]) == (12, 8)
    team.compose("exec -T worker tailtuner target stop demo")


def test_health_checks_fail_without_the_stores_and_jobs_run_again_once_they_are_back(team):
    team.compose("stop redis")
    wait_for(lambda: not team.is_healthy("beat"), 180)
    team.compose("stop postgres")
    assert [service for service in OURS if team.is_healthy(service)] == []

    team.compose("restart --no-deps postgres redis")
    for service in ("postgres", "redis", *OURS):
        wait_for(lambda service=service: team.is_healthy(service), 120)
    run_a_benchmark(team)
    assert [run["state"] for run in team.runs()] == ["completed"]
