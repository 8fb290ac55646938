"""What a Prometheus and a Grafana get from the console."""

import threading
import time
from contextlib import ExitStack, contextmanager
from wsgiref.simple_server import make_server

import pytest
import yaml
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection

from benchmarks.monitoring.wording import format_budget
from benchmarks.vllm_plugin import NO_LIMIT
from console.monitoring.models import Status
from console.monitoring.prometheus import metrics_token
from console.monitoring.services import save_monitor
from console.runs.models import Run
from console.targets.models import Server, Target
from tests.support.api import Api
from tests.support.commands import wait_for
from tests.support.crowding import done
from tests.support.metered_server import MeteredServer
from tests.support.prometheus import Prometheus, promtool
from tests.support.watching import Watch

NAME = 'chat "{{ .x }}" \\d+ $1 é'
UNREAD = "http://127.0.0.1:9"  # Only stored, and never called.


@contextmanager
def web_replica():
    def serve():
        server.serve_forever(0.05)
        connection.close()

    with make_server("127.0.0.1", 0, WSGIHandler()) as server:
        (thread := threading.Thread(target=serve)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def serving(name, **live):
    command = {"argv": ["vllm", "serve", "m", "--max-num-seqs", "64", "--kv-cache-dtype", "fp8"]}
    target = Target.objects.create(
        name=name, command=command, knobs={"max_num_batched_tokens": 512}, live_rollouts=True
    )
    knobs = {"max_num_seqs": 48, "max_num_queued_reqs": NO_LIMIT}
    state = {"knobs": knobs, "limits": dict.fromkeys(knobs, (1, NO_LIMIT)), "read_s": time.time()}
    Server.objects.create(target=target, url=UNREAD, live=state | live)
    return target


def samples(client, name):
    return [line for line in client.get("/metrics").text.splitlines() if line.startswith(f"tailtuner_{name}{{")]


def bounds(figures, low="at least", high="at most", note=""):
    return {low + note: figures[0], high + note: figures[1]}


@pytest.mark.slow
def test_every_query_of_the_dashboard_gives_the_control_rooms_figures(operator_client, emulator_url, queue_run):
    metered = Target.objects.create(name="metered", url=emulator_url, power_url=f"{emulator_url}/metrics")
    run = done(queue_run(metered, concurrency=2, duration_s=2, warmup_s=0))
    good = Watch(metered, ago_s=300)
    good.server.page = lambda page=good.server.page: page() + "# HELP any Simulated.\n"
    good.traffic(300, fast=500, step_s=100)
    late = Watch(serving(NAME), ago_s=300, slo=["e2e:p99<=1.2s", "ttft:p90<=5s"])
    for _ in range(3):
        late.server.serve(70, decode_s=1.1)  # In the bucket that the limit cuts.
        late.traffic(100, fast=400, slow=30, step_s=100)
    for name, ago_s, traffic in (("stale", 3000, {}), ("few", 300, {"fast": 1}), ("endless", 300, {"decode_s": 9000})):
        Watch(Target.objects.create(name=name, url=UNREAD), ago_s=ago_s).traffic(
            300, step_s=100, **{"fast": 500} | traffic
        )

    bearer = {"authorization": {"credentials": metrics_token()}}
    with ExitStack() as first, ExitStack() as second, ExitStack() as rest:
        urls = [each.enter_context(web_replica()) for each in (first, second)]
        prometheus = rest.enter_context(Prometheus({"ours": (urls, bearer)}))
        wait_for(lambda: prometheus.query("count(tailtuner_workers) == 2"))
        assert prometheus.choices() == {"job": {"ours"}, "target": {NAME, "metered", "stale", "few", "endless"}}

        room = operator_client.get(late.monitor.get_absolute_url()).context
        now, (e2e, ttft), shown = room["now"], room["objectives"], prometheus.dashboard("ours", NAME)
        assert (room["verdict"], now["p99_s"], now["goodput_rps"]) == ("missed", [2.5, 5], pytest.approx([4, 4.7]))
        assert format_budget(room["period"]["budget_left"]) == "99.7% to 100%"
        p99, goodput = bounds(now["p99_s"], "e2e above", "e2e up to"), bounds(now["goodput_rps"])

        def by_objective(figure):
            pairs = (
                bounds(figure(each), f"{each['spec']} at least", f"{each['spec']} at most") for each in (e2e, ttft)
            )
            return next(pairs) | next(pairs)

        expected = {
            "SLO status": {"Real traffic": "✗ Misses its SLO"},
            "Error budget left": bounds([0.997, 1]),
            "p99": p99,
            "Goodput": goodput,
            "p99 over time": p99 | {"limit, e2e:p99<=1.2s": 1.2},
            "Goodput over time": goodput | {"arrived": 5},
            "Error budget by objective": by_objective(lambda each: each["budget_left"]),
            "Burn rate over 5 minutes": by_objective(lambda each: each["burn_rates"]["5m"]),
            "Knobs over time": {"max_num_seqs": 48, "max_num_batched_tokens": 512, "spec_width": 0},
        }
        assert shown.pop("Knobs").keys() >= {"max_num_seqs 48", "max_num_queued_reqs no limit", "kv_cache_dtype fp8"}
        assert shown == {title: pytest.approx(figures) for title, figures in expected.items()}

        shown, energy = prometheus.dashboard("ours", "metered"), run.report["energy"]
        assert shown["SLO status"] == {"Real traffic (simulated)": "✓ Meets its SLO"}
        assert all("(simulated)" in name for each in shown.values() for name in each if not name.startswith("limit"))
        for title, key, step in (("Energy per request", "joules_per_request", 0.01), ("GPU power", "mean_watts", 1)):
            ends = [energy[key] * (1 + sign * energy["uncertainty"]) for sign in (-1, 1)]
            assert shown[f"{title}, as last benchmarked"] == pytest.approx(bounds(ends, note=" (simulated)"), abs=step)
        named = f"Run {run.pk} (simulated): {run.load_text}"
        assert shown["That benchmark"] == {named: pytest.approx(run.ended_at.timestamp() * 1000, abs=1)}

        assert prometheus.dashboard("ours", "stale") == prometheus.dashboard("theirs", NAME) == {}
        assert prometheus.dashboard("ours", "few")["SLO status"] == {"Real traffic": "? Inconclusive"}
        assert prometheus.dashboard("ours", "endless")["p99"] == {"e2e above": 7680}

        first.close()
        late.outage(15)
        wait_for(lambda: prometheus.dashboard("ours", NAME).keys() == {"Knobs", "Knobs over time"})
        status = Status.objects.get(pk=good.monitor.pk)
        status.assessment |= {"state": "own_load", "now": None}
        status.save()
        loaded = {"Real traffic (simulated)": "? Under tailtuner's own load"}
        wait_for(lambda: prometheus.dashboard("ours", "metered")["SLO status"] == loaded)
        second.close()
        wait_for(lambda: prometheus.dashboard("ours", "metered") == {})


@pytest.mark.parametrize("live", [{"unread": "It did not answer."}, {"read_s": 0}])
def test_live_knobs_that_are_out_of_date_give_way_to_the_settings_in_force(operator_client, live):
    save_monitor(serving("chat", **live), slo=["e2e:p99<=2s"])
    assert 'tailtuner_target_knob{knob="max_num_seqs",target="chat"} 64.0' in samples(operator_client, "target_knob")


def test_there_are_no_knobs_while_a_job_may_try_others_or_the_server_is_stopped(operator_client, queue_run):
    save_monitor(target := serving("chat"), slo=["e2e:p99<=2s"])
    run = queue_run(target)
    assert samples(operator_client, "target_knob")
    run.row().update(state="running")
    assert not samples(operator_client, "target_knob")
    Run.objects.all().delete()
    Server.objects.all().delete()
    assert not samples(operator_client, "target_knob")


def test_energy_is_only_that_of_the_settings_in_force(operator_client, target, queue_run):
    energy = {"mean_watts": 200, "joules_per_request": None, "uncertainty": 0.25, "source": "measured"}
    (run := done(queue_run())).row().update(report=run.report | {"energy": energy})
    watch = Watch(target, ago_s=0)
    assert [each.split()[-1] for each in samples(operator_client, "benchmark_power_watts")] == ["150.0", "250.0"]
    promtool("check", "metrics", stdin=operator_client.get("/metrics").text)
    Target.objects.update(knobs={"max_num_seqs": 2})
    watch.read(after_s=150)
    assert not samples(operator_client, "benchmark_power_watts")


def test_the_page_gives_a_prometheus_rule_with_labels_and_links(operator_client, monkeypatch):
    monkeypatch.setenv("TAILTUNER_CONSOLE_URL", "https://console.example.com/")
    monitor = save_monitor(Target.objects.create(name=NAME, url=UNREAD), slo=["e2e:p99<=1.2s"])
    path = f"/targets/{monitor.target_id}/monitor/prometheusrule/"
    assert path in operator_client.get(monitor.get_absolute_url()).text
    assert "not a Kubernetes label" in operator_client.get(path, {"label": "a=b c"}).context["form"].errors["label"][0]
    text = operator_client.get(path, {"label": "release=monitoring, example.com/tier=1"}).text
    resource = yaml.safe_load(text)
    assert resource["metadata"]["labels"].items() >= {"release": "monitoring", "example.com/tier": "1"}.items()
    assert resource["spec"] == yaml.safe_load(operator_client.get(path.replace("prometheusrule/", "rules.yml")).text)
    links = {each["annotations"]["link"] for each in resource["spec"]["groups"][0]["rules"] if "alert" in each}
    assert links == {f"https://console.example.com/targets/{monitor.target_id}/"}
    assert """--custom-histogram-buckets '{"request_latency":[0.3,0.5,0.8,1,1.2,1.5,""" in text


def test_the_api_gives_both_formats_and_the_flag(target):
    api, path = Api(), "GET /monitors/emulated/rules"
    assert "1,1.2,1.5" in api("PATCH /monitors/emulated", {"slo": ["e2e:p99<=1.2s"]})["buckets_flag"]
    resource = yaml.safe_load(api.send(f"{path}?format=prometheusrule&label=a%3Db&label=c%3Dd").text)
    assert resource["metadata"]["labels"].items() >= {"a": "b", "c": "d"}.items()
    assert resource["spec"] == yaml.safe_load(api.send(path).text)
    assert api.refusal(f"{path}?format=prometheusrule&label=a") == (400, "label")


def test_the_page_gives_the_flag_until_the_server_has_every_bound(operator_client, target):
    watch = Watch(target, ago_s=120, slo=["e2e:p99<=1.2s"], stages=["queue<=200ms"])
    page = operator_client.get(target.get_absolute_url())
    assert "The queue budget of 200 ms cuts" in page.text
    assert "request_latency&quot;:[0.2,0.3,0.5,0.8,1,1.2,1.5," in page.text
    watch.server = MeteredServer(watch.now_s + 5, dict.fromkeys(("e2e", "queue"), (0.2, 1.2, 5)))
    watch.traffic(120, fast=10, step_s=60)
    text = operator_client.get(target.get_absolute_url()).text
    assert ("cuts the server" in text, "custom-histogram-buckets" in text) == (False, False)
    save_monitor(target, slo=["e2e:p99<=3s"], source="gateway")
    assert "custom-histogram-buckets" not in operator_client.get(target.get_absolute_url()).text
