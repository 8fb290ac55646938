import threading
from contextlib import contextmanager

import httpx
import pytest
import yaml

from tests.support.commands import login_link_in, wait_for
from tests.support.prometheus import Prometheus, promtool
from tests.support.stack import on_postgres

pytestmark = pytest.mark.slow


@contextmanager
def users(url, *, tokens):
    done = threading.Event()

    def keep_asking():
        with httpx.Client(trust_env=False, timeout=30) as client:
            while not done.wait(0.02):
                client.post(f"{url}/v1/completions", json={"model": "demo", "prompt": "hi", "max_tokens": tokens})

    thread = threading.Thread(target=keep_asking)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@on_postgres
def test_a_worker_reads_a_target_alerts_on_it_and_tells_prometheus(tailtuner, emulator_url, page, tmp_path):
    tailtuner.env["TAILTUNER_MONITOR_INTERVAL_S"] = "0.5"
    tailtuner.json(f"target add chat --url {emulator_url}")
    assert tailtuner.run("monitor set chat").returncode == 2
    tailtuner.json("monitor set chat --slo e2e:p90<=300ms --stage decode<=300ms --rule 'p50>300ms over 3s for 1s'")
    assert tailtuner.json("monitor status chat", statuses=[98])["state"] == "no_data"
    (tmp_path / "rules.yml").write_text(tailtuner.run("monitor rules").stdout)
    promtool("check", "rules", tmp_path / "rules.yml")
    resource = yaml.safe_load(tailtuner.run("monitor rules chat --format prometheusrule --label release=a").stdout)
    assert (resource["metadata"]["labels"]["release"], tailtuner.run("monitor rules --label a=b").returncode) == (
        "a",
        2,
    )
    _, url, printed = tailtuner.up()
    bearer = {"authorization": {"credentials": tailtuner.run("monitor token").stdout.strip()}}
    with Prometheus({"tailtuner": ([url], bearer)}) as prometheus:
        with users(emulator_url, tokens=80):
            wait_for(lambda: prometheus.query('tailtuner_alerts_firing{severity="page"} == 1'), 90)
            wait_for(lambda: prometheus.query('tailtuner_target_verdict{verdict="missed"} == 1'))
            status = tailtuner.json("monitor status chat", statuses=[99])
            assert [each["kind"] for each in status["alerts"]] == ["latency"]
            assert "decode: mean" in tailtuner.run("monitor status chat").stdout
            assert prometheus.dashboard("tailtuner", "chat")["SLO status"] == {
                "Real traffic (simulated)": "✗ Misses its SLO"
            }
            page.goto(login_link_in(printed))
            page.get_by_role("link", name="Open its control room").click()
            assert "decode takes longest" in page.locator("#incident").inner_text()
            page.locator(".lane .main-svg").first.wait_for()
        with users(emulator_url, tokens=1):
            wait_for(lambda: prometheus.query('tailtuner_alerts_firing{severity="page"} == 0'), 60)
    assert "chat" in tailtuner.run("monitor list").stdout
    assert "0.8,1,1.2,1.5" in tailtuner.run("monitor set chat --slo e2e:p90<=1.2s").stdout
    assert "0.8,1,1.2,1.5" in tailtuner.json("monitor status chat", statuses=[0, 98, 99])["buckets_flag"]
    tailtuner.json("monitor remove chat")
    assert tailtuner.json("monitor list") == {"monitors": []}
