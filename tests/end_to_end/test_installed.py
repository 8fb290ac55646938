"""The package as users install it: away from the checkout, with nothing but what it declares."""

import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.commands import Tailtuner, login_link_in
from tests.support.emulators import EMULATOR

ROOT = Path(__file__).parents[2]


def check(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository, so that changes not yet committed are tested too."""
    if not shutil.which("git"):
        pytest.skip("git is not on PATH")
    folder = tmp_path_factory.mktemp("repository")
    check("git", "init", folder)
    git = [
        "git",
        f"--git-dir={folder}/.git",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@localhost",
    ]
    check(*git, "add", "--all", cwd=ROOT)
    check(*git, "commit", "--no-gpg-sign", "--message", "Snapshot", cwd=ROOT)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    check(sys.executable, "-m", "venv", folder)
    return folder


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_up_and_bench_work(source, repository, environment, tmp_path):
    requirement = f"git+file://{repository}"
    if source == "wheel":
        check(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # By way of the source archive.
        requirement = next(tmp_path.glob("*.whl"))
    check(environment / "bin/pip", "uninstall", "--yes", "tailtuner")
    check(environment / "bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement)

    tailtuner = Tailtuner(tmp_path / "home", environment / "bin/tailtuner")
    try:
        report = tailtuner.json(f"bench --launch '{EMULATOR}' --concurrency 2 --requests 4 --warmup 0")
        _, url, printed = tailtuner.up()
        with httpx.Client(base_url=url, follow_redirects=True) as browser:
            assert "Run the demo" in browser.get(login_link_in(printed)).text
            assert "AI factsheet" in browser.get(f"/runs/{report['run']}/").text
            for path in ("css/console.css", "js/job.js", "plotly/plotly.min.js"):
                assert browser.get(f"/static/{path}").status_code == 200
    finally:
        tailtuner.end_all()
