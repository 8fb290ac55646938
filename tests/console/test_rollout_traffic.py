"""Rollouts that are watched through the server's own metrics."""

import json
from itertools import count, cycle

import pytest

from benchmarks.endpoint import Endpoint
from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import Command
from benchmarks.errors import Disturbed
from benchmarks.launchers.kubernetes.cluster import Cluster
from benchmarks.launchers.kubernetes.launcher import KubernetesLauncher
from benchmarks.launchers.kubernetes.pods import Pods
from benchmarks.launchers.settings import Kubernetes
from benchmarks.monitoring import scraping
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load, Workload
from console.jobs.claims import Claim
from console.jobs.target_spec import TargetSpec
from console.rollouts import watchers
from console.rollouts.services import start_rollout
from console.targets.models import Server
from tests.support.metered_server import MeteredServer
from tests.support.scripted_server import whole_reply
from tests.support.staged_rollouts import NEW, OLD, Stage

WATCH = {"watch": "traffic", "load": Load(duration_s=0.1, warmup_s=0)}
SLO = "e2e:p90<=2s"
UNREADABLE = [whole_reply(503, {"error": "no metrics"})]


@pytest.fixture
def stage(serve, monkeypatch):
    monkeypatch.setattr(watchers, "_FEWEST_SLICES", 5)
    monkeypatch.setattr(scraping, "_FIRST_PAGES", 2)
    return Stage(serve(), monkeypatch)


def with_traffic(happen, born_s=1.0):
    """A route for /metrics. What happens between two readings may give another reply than the page."""
    server = MeteredServer(born_s)
    return lambda: happen(server) or server.reply()


def sound(server):
    server.serve(50)


def callers_give_up(server):
    server.serve(50)
    server.begin(25)
    server.respond(25)


def some_leave(server):
    server.serve(200)
    server.begin(14)
    server.respond(14)


def fails(server):
    server.serve(50)
    server.respond(25, "5xx")


def refuses(server):
    server.serve(50)
    server.respond(25, "4xx")


def roll_out(stage, before, after, slo=SLO):
    stage.server.routes["/metrics"] = lambda: (before if stage.knobs == OLD else after)()
    return stage.roll_out(slo=slo, **WATCH)


@pytest.mark.parametrize("is_emulator", [False, True])
def test_a_rollout_on_an_emulators_traffic_says_that_it_is_simulated(stage, monkeypatch, is_emulator):
    monkeypatch.setattr(TargetSpec, "is_emulator", False)  # As for one that is attached.
    page = MeteredServer.page
    monkeypatch.setattr(MeteredServer, "page", lambda server: page(server) + "# HELP x Simulated.\n" * is_emulator)
    assert roll_out(stage, with_traffic(sound), with_traffic(sound)).simulated is is_emulator


@pytest.mark.parametrize(
    ("before", "after", "outcome", "words"),
    [
        (sound, sound, "promoted", "met the SLO"),
        (refuses, refuses, "promoted", "met the SLO"),
        (sound, callers_give_up, "rolled_back", "missed the SLO"),
        (sound, fails, "rolled_back", "missed the SLO"),
        (sound, refuses, "rolled_back", "is refused"),
    ],
)
def test_requests_that_never_finish_or_get_an_error_count(stage, before, after, outcome, words):
    rollout = roll_out(stage, with_traffic(before), with_traffic(after))
    assert (rollout.outcome, words in rollout.reason) == (outcome, True)


@pytest.mark.parametrize(
    ("before", "slo", "outcome", "words"),
    [
        (some_leave, "e2e:p99<=2s", "paused", "or lost their caller"),
        (some_leave, SLO, "promoted", "met the SLO"),
        (sound, "e2e:p99<=2s", "rolled_back", "loses its caller"),
        (sound, "ttft:p90<=1s", "rolled_back", "loses its caller"),
    ],
)
def test_a_few_callers_who_leave_roll_back_only_if_fewer_did_before(stage, before, slo, outcome, words):
    rollout = roll_out(stage, with_traffic(before), with_traffic(some_leave), slo)
    assert (rollout.outcome, words in rollout.reason) == (outcome, True)


@pytest.mark.parametrize(
    ("gap_s", "stalls", "outcome", "words"),
    [
        (0.00001, 0, "promoted", "met"),
        (0.02, 0, "paused", "longer watch"),
        (0.02, 300, "rolled_back", "37.5% of the gaps"),
    ],
)
def test_the_servers_gaps_roll_back_and_promote_only_over_enough_steps(stage, gap_s, stalls, outcome, words):
    def streaming(stalls):
        return with_traffic(lambda server: sound(server) or server.stream(500, gap_s) or server.stream(stalls, 0.25))

    rollout = roll_out(stage, streaming(0), streaming(stalls), "itl:p90<=100ms")
    assert (rollout.outcome, words in rollout.reason) == (outcome, True)


def test_a_watch_that_a_bucket_keeps_from_a_verdict_gives_the_flag_that_would_decide_it(stage):
    before, after = (with_traffic(lambda server: server.serve(50, decode_s=1.1)) for _ in range(2))
    rollout = roll_out(stage, before, after, "e2e:p90<=1.2s")
    assert (rollout.outcome, """--custom-histogram-buckets '{"request_latency":[""" in rollout.reason) == (
        "paused",
        True,
    )


def test_one_busy_server_with_no_start_time_is_not_taken_for_several(stage, monkeypatch):
    monkeypatch.setattr(watchers, "_FEWEST_SLICES", 12)
    monkeypatch.setattr(scraping, "_FIRST_PAGES", 1)  # Here requests come with each page, and not with time.
    before, after = (with_traffic(lambda server: server.serve(700), born_s=None) for _ in range(2))
    assert roll_out(stage, before, after).outcome == "promoted"


@pytest.mark.parametrize(
    ("before", "words"), [(lambda _: UNREADABLE, "could not be read"), (lambda _: None, "for 0 requests")]
)
def test_with_no_traffic_to_compare_with_nothing_is_changed(stage, before, words):
    rollout = roll_out(stage, with_traffic(before), with_traffic(sound))
    assert (rollout.state, stage.starts, words in rollout.error) == ("failed", [], True)


def test_a_stopped_target_needs_no_traffic_before(stage):
    Server.objects.all().delete()
    rollout = roll_out(stage, with_traffic(lambda _: None), with_traffic(sound))
    assert (rollout.outcome, "not compared" in rollout.reason) == ("promoted", True)


@pytest.mark.parametrize(
    ("is_unreadable", "outcome"), [(lambda number: number > 4, "paused"), (lambda number: number == 3, "promoted")]
)
def test_a_look_passes_only_if_its_metrics_were_read_to_the_end(stage, is_unreadable, outcome):
    readings = count()
    after = with_traffic(lambda server: sound(server) or (UNREADABLE if is_unreadable(next(readings)) else None))
    assert roll_out(stage, with_traffic(sound), after).outcome == outcome


@pytest.mark.parametrize("births_s", [(1.0, 2.0), (None, None)])
def test_several_replicas_behind_one_address_never_pass(stage, births_s):
    def balanced():
        replicas = [with_traffic(sound, born_s) for born_s in births_s]
        for _ in range(30):
            replicas[0]()
        in_turn = cycle(replicas)
        return lambda: next(in_turn)()

    refused = roll_out(stage, balanced(), balanced())
    assert (refused.state, stage.starts, "Several replicas" in refused.error) == ("failed", [], True)
    paused = roll_out(stage, with_traffic(sound), balanced())
    assert (paused.outcome, "Several replicas" in paused.reason) == ("paused", True)


@pytest.fixture
def look_at_pods(stage, serve):
    """Through a stand-in for the API server's proxy. Their Service always answers from a sound one."""

    def look(**pods):
        api = serve(routes={f"/api/v1/namespaces/ns/pods/{name}:8001/proxy/metrics": pods[name] for name in pods})
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": {"server": api.url}}],
            "users": [{"name": "test", "user": {"token": "test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        cluster = Cluster(Kubernetes(namespace="ns", deployment="vllm", url=stage.server.url), json.dumps(kubeconfig))
        endpoint, command = Endpoint(url=stage.server.url), ("vllm", "serve", "demo", "--port", "8001")
        host = KubernetesLauncher(
            cluster, engine=VLLM, command=Command(command), endpoint=endpoint, start_timeout_s=1, may_restart=False
        )
        container = {"name": "engine", "image": "vllm", "command": list(command)}
        deployment = {"spec": {"template": {"spec": {"containers": [container]}}}}
        host._pods = Pods(deployment, "engine", [{"metadata": {"name": name}} for name in pods], [], True)
        stage.server.routes["/metrics"] = with_traffic(sound)
        asked = {"changes": NEW, "slo": parse_slo([SLO]), "workload": Workload(), "created_by": "test"}
        rollout = start_rollout(target=stage.target, **asked, **WATCH)
        rollout.row().update(state="running")
        (watcher := watchers.TrafficWatcher(rollout, Claim(rollout), host)).look(endpoint, 1)
        return watcher.verdict()

    return look


@pytest.mark.parametrize(
    ("second", "verdict", "words"),
    [(sound, "met", "0 of 500"), (lambda server: server.serve(50, queue_s=9), "missed", "150 of 300")],
)
def test_each_pod_of_a_deployment_is_read(look_at_pods, second, verdict, words):
    found, evidence = look_at_pods(a=with_traffic(sound), b=with_traffic(second))
    assert (found, words in evidence) == (verdict, True)


def test_a_pod_that_cannot_be_read_spoils_the_look(look_at_pods):
    with pytest.raises(Disturbed, match="The pod b gave no /metrics"):
        look_at_pods(a=with_traffic(sound), b=lambda: UNREADABLE)
