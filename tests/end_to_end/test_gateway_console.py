"""A real gateway that follows a real console, with traffic going through it all the while."""

import contextlib
import re
import signal
import threading
import time

import httpx
import pytest

from benchmarks.launchers.address import free_port
from tests.support.commands import wait_for
from tests.support.gateways import CHAT, chat, gateway_command
from tests.support.scripted_server import DONE, steady, whole_reply
from tests.support.stack import on_postgres

pytestmark = pytest.mark.slow


class Console:
    def __init__(self, tailtuner):
        self.process, self.url = tailtuner.web()
        self.http = httpx.Client(base_url=self.url, trust_env=False, follow_redirects=True, timeout=60)
        self.http.get(tailtuner.login_link(self.url))

    def post(self, path, **form):
        token = self.http.cookies["tailtuner_csrf"]
        return self.http.post(path, data=form, headers={"x-csrftoken": token}).raise_for_status()

    @contextlib.contextmanager
    def gateway(self, replicas, objectives):
        self.post("/slos/new/", name="slo", objectives=objectives)
        self.post("/gateways/new/", name="chat", replicas=replicas, stored_slo=1, instance_count=1)
        env = {"TAILTUNER_TOKEN_GATEWAY": re.search(r"ttg_[\w-]+", self.post("/gateways/1/token/").text)[0]}
        with gateway_command("--console", self.url, env=env) as gateway:
            assert "Took the console's settings" in gateway.stderr.readline()
            yield gateway


@contextlib.contextmanager
def traffic(url, users=2, tokens=3):
    """Whether each reply was whole."""
    outcomes, done = [], threading.Event()

    def call():
        with httpx.Client(trust_env=False, timeout=60, verify=False) as http:
            while not done.wait(0.005):
                try:
                    outcomes.append(http.post(url + CHAT, json=chat(tokens, model="demo")).content.endswith(DONE))
                except httpx.HTTPError:
                    outcomes.append(False)

    threads = [threading.Thread(target=call) for _ in range(users)]
    for thread in threads:
        thread.start()
    try:
        yield outcomes
    finally:
        done.set()
        for thread in threads:
            thread.join()


def gets_no_more(server):
    count = len(server.requests)
    time.sleep(0.5)
    return len(server.requests) == count


@on_postgres
@pytest.mark.timeout(400)
def test_shifts_promote_good_replicas_move_back_from_bad_ones_and_outlive_a_worker(tailtuner, serve):
    servers = {
        "blue": serve(steady(0.02)),
        "green": serve(steady(0.02)),
        "bad": serve(lambda _: [whole_reply(500, {})]),
    }
    for name, server in servers.items():
        tailtuner.json(f"target add {name} --url {server.url}")
    tailtuner.env["TAILTUNER_LEASE_S"] = "12"
    console, worker, _ = Console(tailtuner), tailtuner.start("worker"), tailtuner.start("beat")
    with console.gateway([1], "e2e:p90<=10s") as gateway:
        with traffic(gateway.url):
            result = tailtuner.json("shift --gateway chat --to bad --steps 50 --duration 5m", statuses=[99])
            assert (result["replicas"], "missed the SLO" in result["reason"]) == (["blue"], True)
            wait_for(lambda: gets_no_more(servers["bad"]))
        with traffic(gateway.url) as outcomes:
            console.post("/gateways/shifts/new/", gateway=1, targets=[2], percents="50", step_s="4")
            wait_for(lambda: servers["green"].requests, 60)
            worker.kill()
            tailtuner.start("worker")
            wait_for(lambda: "Promoted" in console.http.get("/gateways/shifts/2/").text, 120)
            wait_for(lambda: gets_no_more(servers["blue"]))
            console.post("/gateways/shifts/2/", undo="")
            wait_for(lambda: gets_no_more(servers["green"]))
            console.process.send_signal(signal.SIGINT)
            console.process.wait(60)
            assert not gets_no_more(servers["blue"])
    assert all(outcomes)


def test_the_page_of_an_idle_gateway_tells_a_dead_replica_from_a_live_one(tailtuner, serve):
    for name, url in {"live": serve().url, "dead": f"http://127.0.0.1:{free_port()}"}.items():
        tailtuner.json(f"target add {name} --url {url}")
    with (console := Console(tailtuner)).gateway([1, 2], "e2e:p99<=60s"):
        wait_for(lambda: re.search(r"dead</a>.*✗ down.*live</a>.*>serving<", console.http.get("/gateways/1/").text))


@pytest.mark.timeout(400)
def test_a_replica_drains_before_a_rollout_restarts_it(tailtuner, emulator_url):
    tailtuner.json("target add managed --launch 'tailtuner-emulator serve demo'")
    tailtuner.json(f"target add other --url {emulator_url}")
    rollout = "rollout --target managed --slo e2e:p50<=60s --concurrency 2 --requests 10 --warmup 0 --output-tokens 2"
    managed_url = tailtuner.json(rollout)["url"]
    with Console(tailtuner).gateway([1, 2], "e2e:p99<=60s") as gateway:

        def has_requests():
            metrics = httpx.get(f"{gateway.url}/metrics", trust_env=False).text
            return re.search(rf'upstream="{managed_url}"}} [1-9]', metrics)

        with traffic(gateway.url, users=6, tokens=600) as outcomes:
            wait_for(has_requests)
            assert tailtuner.json(f"{rollout} --set max_num_seqs=99")["outcome"] == "promoted"
            wait_for(has_requests)
    assert (all(outcomes), len(outcomes) >= 12) == (True, True)
