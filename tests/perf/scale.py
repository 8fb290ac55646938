"""Pages and live charts with 200 targets and 10,000 runs, on SQLite and on PostgreSQL with Redis."""

import contextlib
import json
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import django
import httpx
from playwright.sync_api import sync_playwright
from websockets.sync.client import connect

from benchmarks.launchers.address import free_port
from tests.perf.rig import timed_server
from tests.support.commands import Tailtuner, wait_for
from tests.support.emulators import running_emulator
from tests.support.live_job import answers
from tests.support.page_finding import find_pages
from tests.support.stack import Postgres, Redis

TARGETS, VIEWERS, LIVE_S = 200, 50, 30
_ROOT = Path(__file__).parents[2]
_FILL = """
import sys
sys.path.insert(0, {root!r})
from tests.support.crowding import Crowd
from console.runs.models import Run
Crowd({url!r}).add_targets({targets})
print(Run.objects.count())
"""
_ALL_DRAWN = """() => new Promise((resolve) => {
  const charts = () => [...document.querySelectorAll(".chart, .lane-plot:not([hidden])")];
  const look = () => document.querySelector(".lane") && charts().every((each) => each.querySelector(".main-svg"))
    ? requestAnimationFrame(() => setTimeout(() => resolve(performance.now()))) : setTimeout(look, 5);
  look();
})"""
_NOTE_DRAWS = """() => {
  const chart = document.getElementById("chart-in-flight");
  window.draws = [];
  chart.on("plotly_afterplot", () => {
    const latest = chart.data[0].x.at(-1);
    if (latest) requestAnimationFrame(() => window.draws.push([Date.now() / 1000, latest]));
  });
}"""


def measure():
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()  # For its routes; this process opens no database.
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres, Redis() as redis:
        for name, env in (("SQLite", {}), ("PostgreSQL", {"DATABASE_URL": postgres.url, "REDIS_URL": redis.url})):
            tailtuner = Tailtuner(Path(folder) / name)
            tailtuner.env |= env
            with console_and_tab(tailtuner) as (client, tab):
                parts = _pages(tailtuner, client), _report(tailtuner, client, tab), _live(tailtuner, client, tab)
                yield from ((f"{name}: {what}", *figures) for part in parts for what, *figures in part)


@contextlib.contextmanager
def console_and_tab(tailtuner):
    """A client and a browser tab, both logged in."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with sync_playwright() as playwright, contextlib.ExitStack() as cleanup:
        cleanup.callback(tailtuner.end_all)
        tailtuner.run("shell -c", "from console.accounts.services import create_first_admin; create_first_admin()")
        tailtuner.start(f"web --port {port}")
        wait_for(lambda: answers(url), 120)
        chromium = shutil.which("chromium") or shutil.which("chromium-headless-shell")
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        link = tailtuner.run(f"login-link --console {url}")
        assert link.returncode == 0, link.stderr
        tab.goto(link.stdout.strip())
        cookie = "; ".join(f"{each['name']}={each['value']}" for each in tab.context.cookies())
        with httpx.Client(base_url=url, headers={"cookie": cookie}, trust_env=False, timeout=60) as client:
            yield client, tab


def _answer_ms(client, path):
    """The median of five."""
    return statistics.median(client.get(path).raise_for_status().elapsed.total_seconds() * 1000 for _ in range(5))


def _pages(tailtuner, client):
    with running_emulator() as url:
        filled = tailtuner.run("shell -v0 -c", _FILL.format(root=str(_ROOT), url=url, targets=TARGETS), timeout_s=900)
    assert int(filled.stdout) >= 10_000, filled.stderr
    plain, linked = find_pages(client.get)
    last = [f"{path}?page=1000000" for path in plain if "page=2" in client.get(path).text]
    for kind, paths in (("lists and forms", plain), ("lists' last pages", last), ("pages that they link to", linked)):
        times_ms = sorted(((_answer_ms(client, path), path) for path in paths), reverse=True)
        slowest = ", ".join(f"{ms:.0f} ms {path}" for ms, path in times_ms[:3])
        yield f"the slowest of {len(paths)} {kind}", slowest, "200 ms", times_ms[0][0] <= 200


def _report(tailtuner, client, tab):
    load = "--token-ms 5 --rate 500 --prompt-tokens 32..400 --output-tokens 2..8 --slo e2e:p99<=5s"
    for requests in (1000, 1_000_000):
        path = f"/runs/{tailtuner.json(f'simulate {load} --requests {requests}', timeout_s=900)['run']}/"
        drawn_ms = []
        for _ in range(5):
            tab.goto(str(client.base_url.join(path)), wait_until="commit")
            drawn_ms.append(tab.evaluate(_ALL_DRAWN))
        median_ms = statistics.median(drawn_ms)
        figures = f"{median_ms:.0f} ms to its last chart in Chromium, {_answer_ms(client, path):.0f} ms to answer"
        judged = ("1 s", median_ms <= 1000) if requests > 1000 else ("", None)
        yield f"the report of {requests:,} requests", figures, *judged


def _live(tailtuner, client, tab):
    """A chart is furthest behind just before a point comes: by that moment, less the time of the point before."""
    number = tailtuner.json("runs --limit 1")["runs"][0]["run"] + 1
    with timed_server() as (url, truth), ThreadPoolExecutor(VIEWERS) as pool:
        bench = tailtuner.start(f"bench --url {url} --concurrency 16 --output-tokens 16 --duration 600 --json")
        wait_for(lambda: client.get(f"/runs/{number}/").is_success, 120)
        tab.goto(str(client.base_url.join(f"/runs/{number}/")))
        tab.wait_for_selector("#chart-in-flight .main-svg")
        tab.evaluate(_NOTE_DRAWS)
        sockets = list(pool.map(lambda _: _arrivals(client, number), range(VIEWERS - 1)))
        drawn = [(at + time.monotonic() - time.time(), time_s) for at, time_s in tab.evaluate("window.draws")]
        began_at = truth()["first_request_at"]
        tab.goto("about:blank")
        bench.terminate()
        bench.communicate()
    for who, viewers in ((f"{VIEWERS - 1} sockets", sockets), ("one chart in Chromium", [drawn])):
        assert all(len(seen) > LIVE_S / 2 for seen in viewers)
        behind_s = max(seen[n][0] - began_at - seen[n - 1][1] for seen in viewers for n in range(1, len(seen)))
        yield f"{VIEWERS} viewers, the most behind of {who}", f"{behind_s:.2f} s", "1.5 s", behind_s <= 1.5


def _arrivals(client, number):
    """When each message came, and the time of its latest point."""
    origin, seen = str(client.base_url).rstrip("/"), []
    headers = {"cookie": client.headers["cookie"]}
    with connect(f"ws{origin[4:]}/ws/jobs/run-{number}/", additional_headers=headers, origin=origin, proxy=None) as ws:
        until = time.monotonic() + LIVE_S
        while time.monotonic() < until:
            if ticks := [each["data"] for each in json.loads(ws.recv(30))["events"] if each["kind"] == "tick"]:
                seen.append((time.monotonic(), ticks[-1]["time_s"]))
    return seen
