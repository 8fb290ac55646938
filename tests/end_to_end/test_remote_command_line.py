"""A client that has only a URL and a token, against a running console."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from xml.etree import ElementTree

import httpx
import pytest
from pypdf import PdfReader

from benchmarks.launchers.address import free_port
from tests.support.commands import Tailtuner, read_until
from tests.support.stack import on_postgres
from tests.support.visitors import go_to

SHORT = "--prompt-tokens 8 --output-tokens 4 --warmup 0"
TRACE = "start_s,prompt_tokens,output_tokens\n" + "".join(f"{n / 50},16,8\n" for n in range(40)) + "soon,1,1\n"
SETTINGS = """
slos:
  chat: e2e:p99<=5s
workloads:
  chat: {prompt_tokens: 8, output_tokens: 8}
  day: {trace: day.csv}
targets:
  prod:
    launch: tailtuner-emulator serve demo --api-key $VLLM_KEY
    launch_env: {VLLM_KEY: PROD_KEY}
    knobs: {max_num_seqs: 2}
"""


@pytest.fixture
def client_of(tmp_path):
    clients = []

    def make(url, token):
        (folder := tmp_path / f"pipeline-{len(clients)}").mkdir()
        clients.append(client := Tailtuner(folder / "home", database_url="nonsense"))  # Django would refuse that.
        client.env |= {"TAILTUNER_URL": url, "TAILTUNER_TOKEN": token}
        client.folder = folder
        return client

    yield make
    for client in clients:
        client.end_all()
        assert not client.home.exists()


@pytest.fixture
def console(tailtuner, client_of):
    tailtuner.process, tailtuner.url, _ = tailtuner.up()
    tailtuner.client = lambda role: client_of(tailtuner.url, tailtuner.run(f"token add ci --role {role}").stdout)
    return tailtuner


@contextlib.contextmanager
def answering(answer):
    """A stand-in for whatever is at TAILTUNER_URL. Gives its URL, and the requests that it got."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append(self)
            if reply := answer(self):
                status, headers, body = reply
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@on_postgres
@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_pipeline_loads_its_settings_tunes_rolls_out_and_fails_a_slower_deploy(console):
    pipeline = console.client("admin")
    (pipeline.folder / "tailtuner.yaml").write_text(SETTINGS)
    (pipeline.folder / "day.csv").write_text(TRACE)
    pipeline.env["PROD_KEY"] = "only-in-the-pipeline"
    assert len(pipeline.json("settings load tailtuner.yaml")["changes"]) == 4
    assert pipeline.run("settings load tailtuner.yaml").stdout == "Nothing to change.\n"
    assert "only-in-the-pipeline" not in pipeline.run("settings export").stdout

    load = "--target prod --slo chat --workload chat --concurrency 16 --warmup 0"
    study = pipeline.json(f"tune {load} --duration 3 --knob max_num_seqs=2,16 --strategy grid", statuses=(0, 98))
    assert study["best"]["knobs"]["max_num_seqs"] == 16
    rollout = pipeline.json(f"rollout {load} --requests 400 --study {study['study']}")
    assert (rollout["outcome"], rollout["knobs"]) == ("promoted", {"max_num_seqs": 16})
    assert pipeline.run(f"factsheet --study {study['study']} --output factsheet.pdf").returncode == 0
    assert "max_num_seqs" in "".join(page.extract_text() for page in PdfReader(pipeline.folder / "factsheet.pdf").pages)

    good = pipeline.json(f"bench {load} --requests 400")
    assert good["verdict"] == "met"
    assert pipeline.json("target stop prod")["serving"] is False
    (pipeline.folder / "tailtuner.yaml").write_text(SETTINGS.replace("max_num_seqs: 2", "max_num_seqs: 1"))
    assert len(pipeline.json("settings load tailtuner.yaml")["changes"]) == 1
    deploy = pipeline.run(f"bench {load} --requests 400 --baseline {good['run']} --junit junit.xml --markdown pr.md")
    assert deploy.returncode == 99, deploy.stdout + deploy.stderr
    assert f"Worse than run {good['run']}" in deploy.stdout
    assert (
        ElementTree.parse(pipeline.folder / "junit.xml").find(".//testcase[@name='no regression']/failure") is not None
    )
    assert "Worse than" in (pipeline.folder / "pr.md").read_text()


@pytest.mark.slow
def test_commands_print_and_exit_as_they_do_locally_and_send_their_files(console, emulator_url, tmp_path):
    remote = console.client("operator")
    for folder in (remote.folder, tmp_path):
        (folder / "day.csv").write_text(TRACE)
    simulate = "simulate --token-ms 10 --trace day.csv --slo e2e:p50<=10ms"
    for line, status in (
        (simulate, 99),
        ("compare 1 2", 0),
        ("runs --json", 0),
        ("export 1", 0),
        ("export 9", 2),
        ("bench --target none", 2),
        ("import none.csv", 2),
    ):
        results = [each.run(line) for each in (console, remote)]
        assert [each.returncode for each in results] == [status] * 2, results[1].stderr
        printed = [re.sub(r"(run|What-if) \d", "", each.stdout + each.stderr) for each in results]
        assert printed[0] == printed[1] != ""

    assert remote.run(f"bench --concurrency 1 --requests 1 --url http://127.0.0.1:{free_port()}").returncode == 1
    assert remote.run("user list").returncode == 2
    remote.json(f"target add emulated --url {emulator_url}")
    added = remote.run("schedule add x --cron '0 3 * * *' -- bench --target emulated --trace day.csv")
    assert added.returncode == 0, added.stderr
    assert remote.json("schedule run x")["state"] == "completed"

    bench = remote.start(f"bench --url {emulator_url} {SHORT} --concurrency 2 --duration 100 --slo e2e:p99<=9s --json")
    read_until(bench, "in flight")
    bench.send_signal(signal.SIGINT)
    report = json.loads(bench.communicate(timeout=60)[0])
    assert (bench.returncode, remote.json("runs")["runs"][0]["state"]) == (98, "stopped")
    assert report["requests"]["ok"] > 0


@pytest.mark.slow
def test_a_study_rides_out_a_restart_and_an_answer_that_was_lost(console, client_of, emulator_url):
    def relay(request):
        """As a proxy does. It drops the answer to the first call, which the console has acted on."""
        headers = {name: value for name, value in request.headers.items() if name != "Host"}
        try:
            answer = httpx.request(
                request.command,
                console.url + request.path,
                content=request.body,
                headers=headers,
                timeout=60,
                trust_env=False,
            )
        except httpx.TransportError:
            return 502, {}, b"Bad gateway"
        return (answer.status_code, {}, answer.content) if len(requests) > 1 else None

    with answering(relay) as (url, requests):
        remote = client_of(url, console.run("token add ci").stdout)
        sweep = remote.start(f"sweep --url {emulator_url} {SHORT} --concurrency 1,2,3 --duration 4 --json")
        read_until(sweep, "Trial 1 (concurrency")
        console.process.send_signal(signal.SIGINT)
        console.process.communicate(timeout=60)
        console.start(f"up --port {console.url.rpartition(':')[2]}")
        progress, result = sweep.stderr.read(), json.loads(sweep.stdout.read())
    assert sweep.wait() == 0
    assert (result["study"], result["state"], [each["load"] for each in result["points"]]) == (
        1,
        "completed",
        [1, 2, 3],
    )
    assert "Waiting for the console" in progress
    assert "Trial 1 (concurrency" not in progress
    assert {run["study"] for run in console.json("runs")["runs"]} == {1}


def test_a_command_that_was_meant_for_a_console_never_runs_here(client_of):
    nowhere = f"http://127.0.0.1:{free_port()}"
    for url, token, line, status, words in (
        (nowhere, "", "runs", 2, "TAILTUNER_TOKEN is not"),
        ("", "t", "runs", 2, "TAILTUNER_URL is not"),
        ("http://me:hunter2@127.0.0.1", "t", "runs", 2, "not a console's address"),
        (nowhere, "t", "restore x --replace", 2, "own machine"),
        (nowhere, "t", "migrate", 2, "own machine"),
        (nowhere, "t", "factsheet 1 --publish --output absent/x.pdf", 2, "Cannot write"),
        (nowhere, "t", "runs", 1, "did not answer"),
    ):
        client = client_of(url, token)
        client.env["TAILTUNER_PATIENCE"] = "0.2"
        result = client.run(line)
        assert (result.returncode, result.stdout, words in result.stderr) == (status, "", True), result.stderr
        assert "hunter2" not in result.stderr


def test_the_token_follows_no_redirect_or_proxy_and_no_unnamed_file_is_written(client_of):
    planted = {"output": [{"type": "content", "name": "planted", "data": ""}], "status": 0}
    with answering(lambda _: (200, {}, json.dumps(planted).encode())) as (other, strays):
        with answering(lambda _: (307, {"Location": other}, b"")) as (url, requests):
            client = client_of(url, "t")
            client.env |= {"HTTP_PROXY": other, "http_proxy": other, "NO_PROXY": "", "no_proxy": ""}
            result = client.run("runs")
        assert (result.returncode, "redirects" in result.stderr, len(requests), strays) == (2, True, 1, [])
        client = client_of(other, "t")
        assert client.run("runs").returncode == 1
        assert list(client.folder.iterdir()) == []


def test_help_loads_no_numpy():
    code = "import sys, console.cli.main; console.cli.main.parser(); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_client_loads_no_django():
    code = (
        "import sys, console.cli.main, console.cli.remote.client, console.settings_file.parsing, console.cli.workload\n"
    )
    assert subprocess.run([sys.executable, "-c", code + "sys.exit('django' in sys.modules)"]).returncode == 0


@pytest.mark.slow
@pytest.mark.browser
def test_a_token_from_the_page_calls_an_operation_from_the_description(tailtuner, page):
    page.goto(tailtuner.login_link(tailtuner.web()[1]))
    go_to(page, "menu", "Tokens")
    page.get_by_label("Name").fill("trying")
    page.get_by_role("button", name="Make token").click()
    secret = re.search(r"tailtuner_[0-9a-f]{64}", page.inner_text("main"))[0]
    page.get_by_role("link", name="Browse the API").click()
    page.locator("button.authorize").click()
    page.locator(".modal-ux input").fill(secret)
    page.locator(".modal-ux button.authorize").click()
    page.locator(".modal-ux button.btn-done").click()
    page.get_by_text("Read the token of this call").click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    page.locator(".live-responses-table").get_by_text('"trying"').wait_for()
