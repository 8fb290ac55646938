"""The Dockerfile's image: the demo, and each feature that deploy/slim-image.sh takes files or symbols from."""

import io
import json
import re
import shlex
from pathlib import Path

import pytest
from playwright.sync_api import expect
from pypdf import PdfReader

from benchmarks.launchers.address import free_port
from tests.benchmarks.files.test_prompts import parquet
from tests.end_to_end.conftest import page  # noqa: F401
from tests.support.commands import answers, login_link_in, wait_for
from tests.support.emulators import EMULATOR

pytestmark = [pytest.mark.slow, pytest.mark.containers]

LOAD = "--slo e2e:p50<=30s --concurrency 4 --output-tokens 4 --requests 12 --warmup 0"


class Inside:
    """`tailtuner` in a container with a read-only root. It has our network, to reach the tests' servers on loopback."""

    def __init__(self, podman, image):
        flags = "--detach --init --read-only --cap-drop ALL --network host --volume /var/lib/tailtuner"
        self._podman, self._name = podman, podman("run", *flags.split(), image, "sleep", "infinity")

    def run(self, *command, **options):
        return self._podman.run("podman", "exec", "--interactive", self._name, *command, text=False, **options)

    def json(self, line, statuses=(0,)):
        done = self.run("tailtuner", *shlex.split(line), "--json", check=False)
        assert done.returncode in statuses, done.stderr.decode()
        return json.loads(done.stdout)

    def put(self, name, content):
        self.run("tee", name, input=content)

    def with_files(self, flags):
        """The flags, once the files that they name are in the container."""
        for path in map(Path, re.findall(r"(?<= )/\S+", flags)):
            self.put(path.name, path.read_bytes())
            flags = flags.replace(f" {path}", f" {path.name}", 1)
        return flags


@pytest.fixture
def inside(containers, image):
    return Inside(containers, image)


def text_and_fonts(pdf):
    pages = PdfReader(io.BytesIO(pdf)).pages
    fonts = {font["/BaseFont"].partition("+")[2] for each in pages for font in _fonts_of(each)}
    return " ".join(each.extract_text() for each in pages), fonts


def _fonts_of(pdf_page):
    return [font.get_object() for font in pdf_page["/Resources"]["/Font"].values()]


def test_the_demo_runs_as_an_unprivileged_user_through_to_its_pdf(containers, image, page):  # noqa: F811
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    name = containers("run", "--detach", "--publish", f"127.0.0.1:{port}:8000", image)
    wait_for(lambda: "Ctrl-C" in containers.log(name) and answers(url), 120)

    page.goto(re.sub(r"http://[^/]+", url, login_link_in(containers.log(name))))
    page.get_by_role("button", name="Run the demo").click()
    expect(page.locator(".lane-plot .scatterlayer .trace").first).to_be_attached(timeout=60_000)
    processes = containers("top", name, "huid", "capeff", "args").splitlines()[1:]
    assert any("tailtuner-emulator" in each for each in processes)
    assert {tuple(each.split()[:2]) for each in processes} == {("10001", "none")}
    expect(page.locator(".result")).to_contain_text("goodput goes from", timeout=200_000)
    page.get_by_role("link", name="AI factsheet").click()
    expect(page.locator(".sheet")).to_contain_text("Before and after")
    text, _ = text_and_fonts(page.request.get(f"{page.url}?format=pdf").body())
    assert ("Before and after" in text, "simulated" in text) == (True, True)

    page.goto(f"{url}/api/v1/docs")
    expect(page.locator(".swagger-ui")).to_contain_text("/studies/demo")
    page.goto("about:blank")
    containers("stop", "--time", "60", name)
    assert containers("inspect", "--format", "{{.State.ExitCode}}", name) == "0"
    assert "Traceback" not in containers.log(name)


def test_its_user_cannot_change_the_program(containers, image):
    writable = ["find", "/opt/tailtuner", "-writable", "!", "-type", "l"]
    assert containers("run", "--rm", "--network", "none", image, *writable) == ""


def test_a_pdf_has_glyphs_for_cjk_text(inside):
    inside.json(f"bench --launch '{EMULATOR}' {LOAD}", statuses=(0, 98))
    inside.run("tailtuner", "factsheet", "1", "--intended-use", "日本語 한국어 Привет", "--output", "a.pdf")
    text, fonts = text_and_fonts(inside.run("cat", "a.pdf").stdout)
    assert all(word in text for word in ("日本語", "한국어", "Привет"))
    assert any(font.startswith("NotoSansCJK") for font in fonts)


@pytest.mark.parametrize(
    "content",
    [parquet({"prompt": "Grüß dich"}, {"prompt": "a b c"}), "prompt\nGrüß dich, schöne Straße\na b\n".encode("cp1252")],
    ids=["parquet", "windows-1252"],
)
def test_a_file_is_read_as_it_is_outside(inside, tailtuner, tmp_path, content):
    inside.put("prompts", content)
    (tmp_path / "prompts").write_bytes(content)
    assert inside.json("workload prompts") == tailtuner.json("workload prompts")


def test_an_experiment_gives_the_same_numbers_as_outside(inside, tailtuner):
    """It takes NumPy's generators, and SciPy's special functions and tests."""
    line = "simulate --scenario slow-replica"
    assert inside.json(line) == tailtuner.json(line)


def test_tpe_tunes_live_knobs_and_a_twin_is_fitted_to_its_trials(inside):
    knobs = "--strategy tpe --knob max_num_seqs=1..64 --live on --budget 25s"
    study = inside.json(f"tune --launch '{EMULATOR}' {knobs} {LOAD}", statuses=(0, 98))
    assert len(study["trials"]) > 10  # Its first ones are random.
    assert (study["restarts"], study["live_changes"] > 0) == (1, True)
    assert inside.json("simulate --run 1 --rate 1 --duration 1m")["requests"]["ok"] > 0


def test_the_plugin_is_written_as_it_is_outside(inside, tailtuner, tmp_path):
    inside.run("tailtuner", "plugin", "live")
    assert tailtuner.run("plugin live").returncode == 0
    assert inside.run("cat", "live/tailtuner_live.py").stdout == (tmp_path / "live/tailtuner_live.py").read_bytes()


def test_it_launches_a_server_over_ssh(inside, sshd, tailtuner):
    command = EMULATOR.replace("tailtuner", str(tailtuner.program), 1)
    report = inside.json(f"bench {inside.with_files(sshd.flags)} --launch '{command}' {LOAD}", statuses=(0, 98))
    assert report["requests"]["ok"] == 12


def test_it_changes_a_kubernetes_deployment(inside, deploy):
    flags = inside.with_files(deploy({"command": EMULATOR.split()}).once_serving().flags)
    inside.json(f"target add gpu {flags}")
    study = inside.json(
        f"tune --target gpu --allow-restart --live off --strategy grid --knob max_num_seqs=3,4 {LOAD}", statuses=(0, 98)
    )
    assert {each["report"]["server"]["settings"]["max_num_seqs"] for each in study["trials"]} >= {3, 4}
