"""Writes this folder's files, by using an installation of version 1 (commit 997fb63) as a team would.

Usage: python -m tests.support.version_1.make PATH/TO/ITS/tailtuner
"""

import contextlib
import gzip
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import httpx

from benchmarks.launchers.address import free_port
from tests.support.commands import Tailtuner, login_link_in, wait_for
from tests.support.emulators import running_emulator
from tests.support.stack import Postgres
from tests.support.version_1 import API_KEY, FOLDER, KEY, PASSWORD

_SHORT = "--prompt-tokens 8 --output-tokens 4 --warmup 0 --slo e2e:p50<=60s"
_QUESTIONS = [
    "runs --json",
    "target list --json",
    "target history prod --json",
    "export 1",
    "factsheet --published 1 --format json",
]
_ANONYMOUS = "import socket\nsocket.gethostname = lambda: 'example-host'\n"
_TRACE = "timestamp,prompt_tokens,output_tokens\n" + "".join(f"{second / 10},8,4\n" for second in range(6))
_SETTINGS = """
format: 1
slos:
  chat: [e2e:p50<=60s]
workloads:
  short: {prompt_tokens: 8, output_tokens: 4}
  replay: {trace: trace.csv}
gateways:
  chat: {replicas: [hosted], slo: chat, policies: {limit: 48}}
monitors:
  hosted: {slo: chat, rules: [e2e p95 above 2s over 5m for 2m]}
schedules:
  unseeded:
    cron: 0 3 1 1 *
    target: staging
    slo: chat
    workload: short
    load: {concurrency: 2, requests: 6, warmup_s: 0}
  weekly:
    cron: 0 3 1 1 sun
    time_zone: Europe/Berlin
    paused: true
    target: staging
    slo: chat
    workload: short
    study: {budget_s: 1h, knobs: {concurrency: 2..64, max_num_seqs: [16, 32, 64]}}
"""


def make(program, folder, server_url, postgres):
    def installation(name, database_url=""):
        tailtuner = Tailtuner(folder / name, program, database_url)
        tailtuner.env |= {"TAILTUNER_SECRET_KEY": KEY, "TAILTUNER_PASSWORD": PASSWORD, "LOGNAME": "someone"}
        tailtuner.env |= {"PYTHONPATH": str(folder), "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}
        return tailtuner

    for name, text in {"sitecustomize.py": _ANONYMOUS, "trace.csv": _TRACE, "tailtuner.yaml": _SETTINGS}.items():
        (folder / name).write_text(text)
    for database_url in ("", postgres.new_database()):  # No command of these needs beat's tables.
        bare = installation("bare", database_url)
        _run(bare, f"target add hosted --url {server_url} --api-key {API_KEY}")
        _dump(bare, "without-beat", postgres)

    team, fleet = installation("team"), installation("fleet", postgres.new_database())
    try:
        _use_commands(team, server_url)
        _use_console(team, server_url)
        _write("answers.json.gz", json.dumps({line: _run(team, line) for line in _QUESTIONS}))
        _run(team, "backup", FOLDER / "team.backup")
        _dump(team, "team", postgres)
    finally:
        team.end_all()
    _run(fleet, "restore", FOLDER / "team.backup")
    _dump(fleet, "team", postgres)


def _use_commands(team, server_url):
    for line in [
        "user add admin --role admin",
        "user add viewer --role viewer --no-password",
        f"target add hosted --url {server_url} --api-key {API_KEY} --gpu-model H100 --gpu-count 2 --price-per-hour 5.6",
        "target add prod --launch 'tailtuner-emulator serve demo' --set max_num_seqs=8",
        "target add staging --launch 'HF_TOKEN=hf_of_version_1 tailtuner-emulator serve demo'",
        "settings load tailtuner.yaml",
        f"receiver add team --format webhook --url {server_url}/hook",
        "target test hosted",
        f"bench --target hosted --concurrency 2 --requests 12 {_SHORT}",
        "bench --target hosted --workload replay --warmup 0",
        f"tune --target staging --strategy grid --knob concurrency=1,2 --requests 12 --budget 5m {_SHORT}",
        f"rollout --target prod --set max_num_seqs=32 --concurrency 2 --requests 12 {_SHORT}",
        "target restore prod",
        "simulate --profile demo --rate 5 --requests 20",
        "factsheet 1 --publish --intended-use 'Ünïcode ✓ 日本語'",
        "schedule run unseeded",
        "alert silence --target staging --for 1h --reason maintenance",
    ]:
        _run(team, line)


def _use_console(team, server_url):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    token = _run(team, "token add ci --user admin --role admin").strip()
    services = [team.start(line) for line in (f"web --port {port}", "worker", "worker", "beat")]
    browser = httpx.Client(base_url=url, trust_env=False, follow_redirects=True, timeout=60)
    api = httpx.Client(
        base_url=f"{url}/api/v1", trust_env=False, timeout=60, headers={"authorization": f"Bearer {token}"}
    )

    def post(path, **form):
        csrf = {"x-csrftoken": browser.cookies["tailtuner_csrf"]}
        return browser.post(path, data=form, headers=csrf).raise_for_status()

    def is_up():
        with contextlib.suppress(httpx.TransportError):
            return browser.get("/login/").is_success

    wait_for(is_up, 120)
    post("/login/", username="viewer", password="wrong")
    browser.get(login_link_in(_run(team, f"login-link admin --console {url}")))
    _run(team, f"target add green --url {server_url.replace('127.0.0.1', 'localhost')}")
    _run(team, "target add deleted --url http://127.0.0.1:9")
    api.delete("/targets/deleted").raise_for_status()
    api.post("/factsheets/1/links").raise_for_status()
    change = {"target": "prod", "knobs": {"max_num_seqs": 16}, "slo": ["e2e:p50<=60s"], "concurrency": 2}
    api.post("/proposals", json=change).raise_for_status()
    api.post("/targets/green/check", headers={"idempotency-key": "once"}).raise_for_status()
    wait_for(lambda: _count(team, "jobs_worker") >= 3, 120)
    _run(team, f"bench --target hosted --workers 2 --concurrency 2 --requests 8 {_SHORT}")

    team.env["TAILTUNER_TOKEN_GATEWAY"] = re.search(r"ttg_[\w-]+", post("/gateways/1/token/").text)[0]
    gateway_port = free_port()
    services.append(team.start(f"gateway --console {url} --port {gateway_port}"))
    wait_for(lambda: _count(team, "gateways_instance"), 120)
    with _traffic(f"http://127.0.0.1:{gateway_port}"):
        _run(team, "shift --gateway chat --to green --steps 50 --duration 8s")
    post("/gateways/1/keys/", name="app", cohort="chat")
    wait_for(lambda: _count(team, "monitoring_total") and _count(team, "gateways_batch"), 120)
    for service in reversed(services):
        service.send_signal(signal.SIGINT)
        service.communicate(timeout=120)


@contextlib.contextmanager
def _traffic(url):
    done = threading.Event()
    body = {"model": "demo", "prompt": "hello", "max_tokens": 2, "stream": True}

    def call():
        with httpx.Client(trust_env=False, timeout=60) as http:
            while not done.wait(0.1):
                http.post(f"{url}/v1/completions", json=body)

    (thread := threading.Thread(target=call)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _run(tailtuner, line, *arguments):
    result = tailtuner.run(line, *arguments)
    assert result.returncode in (0, 98), f"{line}: {result.stderr}"
    return result.stdout


def _sqlite(tailtuner):
    return contextlib.closing(sqlite3.connect(tailtuner.home / "tailtuner.sqlite3"))


def _count(tailtuner, table):
    with _sqlite(tailtuner) as database:
        return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def _dump(tailtuner, name, postgres):
    if url := tailtuner.env["DATABASE_URL"]:
        text = subprocess.check_output([postgres.programs / "pg_dump", "--inserts", "--no-owner", url], text=True)
        _write(f"{name}.postgres.sql.gz", re.sub(r"(?m)^(--|\\).*\n", "", text))  # Comments, and commands for psql.
    else:
        with _sqlite(tailtuner) as database:
            _write(f"{name}.sqlite.sql.gz", "\n".join(database.iterdump()))


def _write(name, text):
    (FOLDER / name).write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, running_emulator() as emulator_url, Postgres() as server:
        make(Path(sys.argv[1]), Path(scratch), emulator_url, server)
