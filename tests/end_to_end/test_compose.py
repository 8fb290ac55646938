"""docker-compose.yml and the Dockerfile, as far as they can be run with no Docker engine."""

import json
import shlex
import shutil
import subprocess

import httpx
import pytest

from tests.support.commands import wait_for
from tests.support.compose import OURS, Composed, install_as_the_image_does, instructions, resolve
from tests.support.emulators import EMULATOR
from tests.support.visitors import from_manual, live_events, start_benchmark, submit

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not on PATH"),
]
PASSWORD = "long enough for an admin"


@pytest.fixture
def folder(tmp_path):
    """With a .env made as the manual says."""
    subprocess.run(["bash", "-ec", from_manual("sh").partition("docker")[0]], cwd=tmp_path, check=True)
    return tmp_path


def services_in(folder, *flags):
    resolved = resolve(folder, *flags)
    assert (resolved.returncode, resolved.stderr) == (0, "")
    return json.loads(resolved.stdout)["services"]


def test_no_secret_has_a_default(folder):
    lines = (folder / ".env").read_text().splitlines()
    assert len(lines) == 3
    for left_out in lines:
        (folder / ".env").write_text("\n".join(line for line in lines if line != left_out))
        refused = resolve(folder)
        assert refused.returncode != 0
        assert left_out.partition("=")[0] in refused.stderr


def test_only_the_console_is_published_and_gpus_are_optional(folder):
    services = services_in(folder, "--profile", "gpu")
    assert set(services) - set(services_in(folder)) == {"vllm", "dcgm-exporter"}
    assert all(service["healthcheck"]["test"] for service in services.values())
    published = [(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", [])]
    assert published == [("web", "127.0.0.1")]
    assert int(instructions("USER")[-1]) > 0


def test_the_files_own_commands_make_a_working_fleet(folder, postgres, redis):  # Those two skip without the programs.
    fleet = Composed(services_in(folder), install_as_the_image_does(folder), folder)
    try:
        fleet.up()
        assert "tailtuner user add" in fleet.log("web")
        add_admin = shlex.split(from_manual("sh").partition("exec web")[2], comments=True)
        assert fleet.run("web", add_admin, input=PASSWORD).returncode == 0
        assert fleet.run("web", ["tailtuner", "target", "add", "demo", "--launch", EMULATOR]).returncode == 0
        with httpx.Client(base_url=fleet.url, trust_env=False, timeout=60) as browser:
            submit(browser, "/login/", username="admin", password=PASSWORD)
            start_benchmark(browser)
            assert any(event["kind"] == "end" for event in live_events(browser, "run-1"))
            assert browser.get("/static/plotly/plotly.min.js").status_code == 200
        [run] = json.loads(fleet.run("beat", ["tailtuner", "runs", "--json"]).stdout)["runs"]
        assert run["state"] == "completed", run["error"]
        assert run["requests"]["ok"] > 0
        assert [fleet.log(name) for name in OURS if "Traceback" in fleet.log(name)] == []

        for name in ("worker", "beat", "redis"):
            assert fleet.is_healthy(name)
            fleet.stop(name)
            wait_for(lambda name=name: not fleet.is_healthy(name))
        fleet.stop("postgres")
        assert not fleet.is_healthy("postgres")
        assert not fleet.is_healthy("web")
    finally:
        fleet.down()
