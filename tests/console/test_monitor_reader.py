import json
import socket
import time
from queue import Empty

import pytest
import yaml
from prometheus_client import Histogram

from benchmarks.monitoring.histograms import Tally
from console.core.secrets import Secrets
from console.monitoring.models import Status
from console.monitoring.prometheus import export_rules
from console.monitoring.reader import Reader
from console.monitoring.services import save_monitor
from console.targets.models import Server, Target
from tests.support.commands import wait_for
from tests.support.metered_server import MeteredServer
from tests.support.prometheus import Prometheus
from tests.support.scripted_server import whole_reply

SLO = ["e2e:p99<=2s"]


def read_all(queues=("default",)):
    Status.objects.update(due_s=0)
    reader = Reader(queues)
    for _ in range(count := reader.start_due()):
        reader.record_next(timeout_s=30)
    return count


def monitored(name, url="", **settings):
    fields = {name: settings.pop(name) for name in ("queue", "command", "sealed_secrets") if name in settings}
    return save_monitor(Target.objects.create(name=name, url=url, **fields), slo=SLO, **settings)


def status_of(monitor):
    return Status.objects.get(pk=monitor.pk)


def test_the_emulator_is_read_and_its_probe_is_no_traffic(emulator_url):
    monitor = monitored("emulated", emulator_url, probe=True)
    for _ in range(3):
        read_all()
        Status.objects.update(memory=status_of(monitor).memory | {"probe": {"at_s": 0}})
    read_all()
    status = status_of(monitor)
    assert (status.problem, status.memory["probe"]["failures"], status.assessment["simulated"]) == ("", 0, True)
    assert (status.assessment["state"], status.assessment["period"]["requests"]) == ("watching", 0)


def test_beside_a_gateway_the_server_gives_the_engines_state_and_no_requests(serve):
    server = MeteredServer()
    monitor = monitored("behind", serve(routes={"/metrics": lambda: server.reply()}).url, source="gateway")
    server.waiting.set(7)
    for _ in range(2):
        server.serve(50)
        read_all()
    tally = Tally.decode(status_of(monitor).totals)
    assert (tally.vital("waiting"), tally.histograms, tally.seen_s) == (pytest.approx(7), {}, 0)
    server.reply = lambda: [whole_reply(500, {})]
    read_all()
    assert (status_of(monitor).problem, Tally.decode(status_of(monitor).totals)) == ("", tally)


def test_a_slow_target_holds_up_no_other_and_is_not_visited_twice(serve):
    slow = monitored("slow", serve(routes={"/metrics": lambda: [60]}).url)
    quick = monitored("quick", serve(routes={"/metrics": MeteredServer().reply}).url)
    reader = Reader(["default"])
    assert (reader.start_due(), Reader(["default"]).start_due()) == (2, 0)
    reader.record_next(timeout_s=30)
    assert (bool(status_of(quick).read_s), status_of(slow).judged_s) == (True, 0)
    Status.objects.update(due_s=0)
    assert reader.start_due() == 1
    reader.record_next(timeout_s=30)
    with pytest.raises(Empty):
        reader.record_next(timeout_s=0)


def test_a_target_is_read_only_from_where_it_can_be_reached(serve):
    url, command = serve(routes={"/metrics": MeteredServer().reply}).url, {"argv": ["vllm", "serve", "m"]}
    monitored("racked", url, queue="rack-4")
    for machine in (socket.gethostname(), "elsewhere"):
        Server.objects.create(target=monitored(f"on {machine}", command=command).target, url=url, machine=machine)
    assert (read_all(["default"]), read_all(["rack-4"]), read_all(["rack-5"])) == (1, 1, 0)
    assert [each.monitor.target.name for each in Status.objects.filter(read_s=None)] == ["on elsewhere"]


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (whole_reply(401, {"error": "bad key sk-secret"}), "answered 401: bad key ***"),
        (whole_reply(200, {"no": "metrics"}), "no histogram of request latency"),
        (b"\xff\x00 junk\r\n\r\n", "did not answer"),
    ],
)
def test_a_bad_answer_is_missing_data_with_its_cause(serve, reply, said):
    secrets = Secrets(api_key="sk-secret").seal()
    monitor = monitored("bad", serve(routes={"/metrics": lambda: [reply]}).url, sealed_secrets=secrets)
    read_all()
    assert said in status_of(monitor).problem
    assert status_of(monitor).assessment["state"] == "no_data"


@pytest.mark.slow
def test_a_real_prometheus_gives_replicas_and_outside_stages_and_fires_our_rules(serve, settings):
    replicas, search = [MeteredServer(1.0), MeteredServer(2.0)], MeteredServer()
    searches = Histogram("search_seconds", "", buckets=[0.1, 0.2, 1, 2], registry=search.registry)
    *urls, search_url = (serve(routes={"/metrics": each.reply}).url for each in (*replicas, search))
    settings.MONITOR_INTERVAL_S = 10
    monitor = monitored("chat", urls[0], selector='job="chat"', rules=["p95>2s over 20s for 0s"])
    for each in replicas:
        each.serve(1000)

    def scraped(count):
        wait_for(lambda: prometheus.query('sum(vllm:e2e_request_latency_seconds_count{job="chat"})') == [({}, count)])

    rules = json.dumps(yaml.safe_load(export_rules([monitor], "prometheusrule"))["spec"])  # As the operator writes it.
    with Prometheus({"chat": (urls, {}), "rag": ([search_url], {})}, rules) as prometheus:
        stages = ["queue<=500ms", "decode<=1s", 'search<=200ms from search_seconds{job="rag"} x2']
        chosen = {"prometheus_url": prometheus.url, "stages": stages, "composite": "e2e:p99<=3s"}
        save_monitor(monitor.target, source="prometheus", **chosen)
        scraped(2000)
        wait_for(lambda: prometheus.query("search_seconds_count"))
        read_all()
        for _ in range(200):
            searches.observe(0.15)
        replicas[0].serve(80)
        replicas[1].restart(time.time())
        replicas[1].serve(20, queue_s=3)
        scraped(1100)
        wait_for(lambda: prometheus.query("search_seconds_count == 200"))
        read_all()
        now = status_of(monitor).assessment["now"]
        assert (now["requests"], now["replicas"], now["objectives"][0]["late_share"]) == (100, 2, [0.2, 0.2])
        verdicts = {each["name"]: each["verdict"] for each in now["stages"]}
        assert verdicts == {"queue": "missed", "prefill": None, "decode": "met", "search": "met"}
        assert now["composite"]["late_share"] == [0, pytest.approx(0.2)]
        ((labels, _),) = wait_for(lambda: prometheus.query('ALERTS{alertname="TailtunerLatency",alertstate="firing"}'))
        assert (labels["target"], labels["severity"]) == ("chat", "page")
        save_monitor(monitor.target, selector='job=~"("')
        read_all()
        assert "answered 400" in status_of(monitor).problem
        save_monitor(monitor.target, selector='job="typo"')
        read_all()
        assert "Check the labels" in status_of(monitor).problem
