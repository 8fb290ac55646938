"""The package as users install it: away from the checkout, with nothing but what it declares."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest

from tests.support.commands import Tailtuner, login_link_in
from tests.support.emulators import EMULATOR

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
PACKAGES = ["benchmarks", "tuner", "gateway", "emulator", "console"]
LOAD = "--concurrency 2 --requests 4 --warmup 0"
SERVER = f"""
import importlib.util, json, os, sys
found = {{name: getattr(importlib.util.find_spec(name), "origin", None) for name in {PACKAGES}}}
with open(os.path.join(os.path.dirname(__file__), "found.json"), "w") as file:
    json.dump(found, file)
emulator = os.path.join(os.path.dirname(sys.executable), "tailtuner-emulator")
os.execv(emulator, [emulator, *sys.argv[1:]])
"""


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
    check("git", "checkout", "HEAD", "--", ".", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    check(sys.executable, "-m", "venv", folder)
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    check(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # By way of the source archive.
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def program(request, environment, wheel, repository):
    """The command, installed from the source that the test names."""
    requirements = {"wheel": [wheel], "editable": ["--editable", repository]}
    pip, constraints = environment / "bin/pip", ROOT / "constraints.txt"
    check(pip, "uninstall", "--yes", "tailtuner")
    check(pip, "install", "--no-compile", "--constraint", constraints, *requirements[request.param])
    return environment / "bin/tailtuner"


@pytest.fixture
def tailtuner(program, tmp_path):
    """With other people's packages of the same names as ours, both on PYTHONPATH and in the working directory."""
    for package in (tmp_path / "foreign/benchmarks", *(tmp_path / name for name in PACKAGES)):
        package.mkdir(parents=True)
        (package / "__init__.py").touch()
    tailtuner = Tailtuner(tmp_path / "home", program)
    tailtuner.env["PYTHONPATH"] = str(tmp_path / "foreign")
    yield tailtuner
    tailtuner.end_all()


def test_the_wheel_claims_one_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name.partition("/")[0] for name in archive.namelist()}
    assert {name for name in names if not name.endswith(".dist-info")} == {"tailtuner"}


def test_a_git_url_gives_the_same_wheel(wheel, repository, tmp_path):
    def checksums(path):
        with zipfile.ZipFile(path) as archive:
            return {each.filename: each.CRC for each in archive.infolist()}

    check(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+file://{repository}")
    assert checksums(tmp_path / wheel.name) == checksums(wheel)


@pytest.mark.parametrize("program", ["wheel", "editable"], indirect=True)
def test_bench_and_up_work_beside_foreign_packages_of_the_same_names(tailtuner):
    assert re.fullmatch(r"\d\S+\n", tailtuner.run("--version").stdout)
    report = tailtuner.json(f"bench --launch '{EMULATOR}' {LOAD}")
    assert report["requests"]["ok"] == 4

    _, url, printed = tailtuner.up()
    with httpx.Client(base_url=url, follow_redirects=True) as browser:
        assert "Run the demo" in browser.get(login_link_in(printed)).text
        assert "AI factsheet" in browser.get(f"/runs/{report['run']}/").text
        for path in ("css/console.css", "js/job.js", "plotly/plotly.min.js"):
            assert browser.get(f"/static/{path}").status_code == 200

    assert tailtuner.run(f"target add demo --launch '{EMULATOR}'").returncode == 0
    token = tailtuner.json("token add ci --user admin --role operator")["secret"]
    tailtuner.env |= {"TAILTUNER_URL": url, "TAILTUNER_TOKEN": token}  # So the console's worker runs the next one.
    assert tailtuner.json(f"bench --target demo {LOAD}")["requests"]["ok"] == 4


@pytest.mark.parametrize("program", ["wheel"], indirect=True)
def test_a_launched_server_sees_the_foreign_package_and_none_of_ours(environment, tailtuner, tmp_path):
    (server := tmp_path / "server/serve.py").parent.mkdir()
    server.write_text(f"#!{environment}/bin/python{SERVER}")
    server.chmod(0o755)

    assert tailtuner.json(f"bench --launch '{server} serve demo' {LOAD}")["requests"]["ok"] == 4
    found = json.loads(server.with_name("found.json").read_text())
    assert found == dict.fromkeys(PACKAGES) | {"benchmarks": str(tmp_path / "foreign/benchmarks/__init__.py")}
