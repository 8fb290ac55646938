import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest

from benchmarks.endpoint import Endpoint
from benchmarks.errors import CannotMeasure
from benchmarks.launchers.local import LocalDaemon
from benchmarks.servers.discovery import discover
from tests.support.commands import read_until, wait_for
from tests.support.emulators import EMULATOR
from tests.support.hosts import LIVE_TOKEN, live_batch_size_at
from tests.support.stack import on_postgres

SHORT = "--prompt-tokens 8 --output-tokens 4 --warmup 0"
ROLLOUT = f"rollout --target prod {SHORT}"
AMPLE = "--slo e2e:p99<=20s --concurrency 16"
FAULTY = f"{shlex.quote(sys.executable)} {Path(__file__).parents[1] / 'support' / 'faulty_engine.py'}"


def add(tailtuner, command=EMULATOR, seqs=8):
    tailtuner.json(f"target add prod --set max_num_seqs={seqs} --launch", command)


def stored(tailtuner):
    return tailtuner.json("target list")["targets"][0]


def seqs_served_at(url):
    try:
        return discover(Endpoint(url=url)).settings["max_num_seqs"]
    except CannotMeasure:
        return None


def standings(tailtuner):
    settings = tailtuner.json("target history prod")["settings"]
    return [(each["knobs"]["max_num_seqs"], each["standing"]) for each in reversed(settings)]


def start_serving(tailtuner, **options):
    add(tailtuner, **options)
    return tailtuner.json("rollout --target prod --return-to 1")["url"]


@pytest.mark.slow
def test_a_good_change_is_promoted_outlives_the_command_and_can_be_undone_and_stopped(tailtuner):
    add(tailtuner)
    result = tailtuner.json(f"{ROLLOUT} {AMPLE} --requests 400 --set max_num_seqs=32")
    assert (result["outcome"], result["knobs"], result["source"]) == ("promoted", {"max_num_seqs": 32}, "simulated")
    assert [each["server"]["settings"]["max_num_seqs"] for each in (result["before"], *result["looks"])] == [8, 32]
    assert seqs_served_at(url := result["url"]) == 32

    first = tailtuner.json("target history prod")["settings"][-1]["setting"]
    assert tailtuner.json(f"rollout --target prod --return-to {first}")["url"] == url
    assert (seqs_served_at(url), standings(tailtuner)) == (8, [(8, "good"), (32, "good"), (8, "good")])

    assert tailtuner.json("target stop prod") == {"name": "prod", "serving": False}
    assert (seqs_served_at(url), stored(tailtuner)["url"]) == (None, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "change", "reason"),
    [
        (EMULATOR, "max_num_seqs=1 --slo e2e:p99<=1.5s --output-tokens 32 --concurrency 32", "missed the SLO"),
        (EMULATOR, f"max_num_seqs=1 {AMPLE} --requests 360", "worse than the old"),
        (EMULATOR, f"max_num_batched_tokens=4 {AMPLE}", "before it was ready"),
        (f"{FAULTY} die 5 serve demo", f"max_num_seqs=5 {AMPLE}", "made to die"),
        (f"{FAULTY} hang 5 serve demo", f"max_num_seqs=5 {AMPLE} --timeout 2", "missed the SLO"),
    ],
    ids=["late", "worse", "no start", "crash", "hang"],
)
def test_a_bad_change_is_rolled_back_to_settings_that_serve(tailtuner, command, change, reason):
    add(tailtuner, command, seqs=32)
    result = tailtuner.json(f"{ROLLOUT} --requests 100 --set {change}", statuses=[99])
    assert (result["outcome"], result["knobs"]) == ("rolled_back", {"max_num_seqs": 32})
    assert reason in result["reason"]
    assert seqs_served_at(result["url"]) == 32
    assert [standing for _, standing in standings(tailtuner)] == ["good", "rolled_back", "good"]


@on_postgres
@pytest.mark.slow
def test_too_little_evidence_watches_longer_and_then_waits_for_a_person(tailtuner):
    add(tailtuner)
    paused = tailtuner.json(f"{ROLLOUT} {AMPLE} --requests 20 --set max_num_seqs=32", statuses=[98])
    assert (paused["outcome"], [look["requests"]["sent"] for look in paused["looks"]]) == ("paused", [20, 20, 40])
    assert seqs_served_at(paused["url"]) == paused["knobs"]["max_num_seqs"] == 32

    undone = tailtuner.json(f"rollout --roll-back {paused['rollout']}")
    assert (undone["outcome"], seqs_served_at(undone["url"])) == ("rolled_back", 8)
    assert "not waiting" in tailtuner.run(f"rollout --promote {paused['rollout']}").stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "number"),
    [("Starting the server with the new", signal.SIGKILL), ("look 1", signal.SIGKILL), ("look 1", signal.SIGINT)],
)
def test_a_command_that_is_killed_leaves_the_old_settings_serving(tailtuner, moment, number):
    add(tailtuner)
    process = tailtuner.start(f"{ROLLOUT} --slo e2e:p99<=20s --rate 2 --duration 3 --set max_num_seqs=32")
    read_until(process, moment)
    process.send_signal(number)
    process.wait()
    wait_for(lambda: standings(tailtuner) == [(8, "good"), (32, "rolled_back"), (8, "good")], 90)
    target = stored(tailtuner)
    assert seqs_served_at(target["url"]) == target["knobs"]["max_num_seqs"] == 8


@pytest.mark.slow
def test_live_knobs_are_watched_in_turns_and_put_back_by_the_same_server_if_the_command_is_killed(tailtuner):
    tailtuner.json(
        f"target add prod --live-rollouts --live-token {LIVE_TOKEN} --set max_num_seqs=32 --launch", EMULATOR
    )
    worse = tailtuner.json(f"{ROLLOUT} {AMPLE} --requests 100 --set max_num_seqs=2", statuses=[99])
    assert (worse["live"], worse["outages_s"], "worse than the old" in worse["reason"]) == (True, [], True)
    assert {each["server"]["settings"]["max_num_seqs"] for each in worse["looks"]} == {2}
    server = LocalDaemon(next(tailtuner.home.glob("servers/*")))
    group, url = server.group, worse["url"]

    process = tailtuner.start(f"{ROLLOUT} --slo e2e:p99<=20s --rate 5 --duration 2 --set max_num_seqs=8")
    wait_for(lambda: live_batch_size_at(url) == 8, 30)
    process.kill()
    wait_for(lambda: standings(tailtuner)[-2:] == [(8, "rolled_back"), (32, "good")], 90)
    assert (live_batch_size_at(url), server.group) == (32, group)


@pytest.mark.slow
def test_a_command_that_freezes_under_load_leaves_the_old_settings_serving(tailtuner):
    add(tailtuner)
    process = tailtuner.start(f"{ROLLOUT} --slo e2e:p99<=20s --rate 2 --duration 6 --set max_num_seqs=32")
    read_until(process, "look 1")
    read_until(process, " ended, ")
    process.send_signal(signal.SIGSTOP)
    time.sleep(5)
    process.send_signal(signal.SIGCONT)
    assert process.wait() == 1
    wait_for(lambda: standings(tailtuner) == [(8, "good"), (32, "rolled_back"), (8, "good")], 90)
    assert seqs_served_at(stored(tailtuner)["url"]) == 8


@pytest.mark.slow
def test_a_serving_target_is_measured_as_it_runs_and_restarted_only_with_leave(tailtuner):
    url = start_serving(tailtuner)

    def requests_served():
        metrics = httpx.get(f"{url}/metrics").text
        return float(metrics.partition("vllm:e2e_request_latency_seconds_count ")[2].split()[0])

    before = requests_served()
    tailtuner.json(f"bench --target prod {SHORT} --concurrency 2 --requests 10")
    assert requests_served() >= before + 10

    study = f"tune --target prod {SHORT} {AMPLE} --strategy grid --knob max_num_seqs=8,16 --duration 1"
    for line in (study, f"bench --target prod {SHORT} --concurrency 2 --set max_num_seqs=4"):
        refused = tailtuner.run(line)
        assert (refused.returncode, "--allow-restart" in refused.stderr) == (2, True)
    assert requests_served() >= before + 10

    trials = tailtuner.json(f"{study} --allow-restart", statuses=[0, 98])["trials"]
    assert {each["report"]["server"]["settings"]["max_num_seqs"] for each in trials} == {8, 16}
    assert seqs_served_at(url) == 8


@pytest.mark.slow
def test_real_traffic_decides_without_any_load_of_ours(tailtuner):
    url = start_serving(tailtuner, seqs=32)
    users = Path(__file__).parents[1] / "support" / "users.py"
    with subprocess.Popen([sys.executable, users, url, "16", "200", "32"]) as traffic:
        try:
            watch = "rollout --target prod --real-traffic --duration 5 --warmup 1"
            bad = tailtuner.json(f"{watch} --slo e2e:p90<=500ms --set max_num_seqs=1", statuses=[99])
            good = tailtuner.json(f"{watch} --slo e2e:p90<=5s --set max_num_seqs=16")
        finally:
            traffic.kill()
    assert ("requests were late" in bad["reason"], bad["looks"], good["looks"]) == (True, [], [])
    assert seqs_served_at(url) == 16


@on_postgres
@pytest.mark.slow
def test_a_console_brings_back_a_server_that_died_and_leaves_it_serving_when_it_stops(tailtuner):
    url = start_serving(tailtuner)
    tailtuner.env["TAILTUNER_LEASE_S"] = "12"
    console, _, _ = tailtuner.up()
    LocalDaemon(next(tailtuner.home.glob("servers/*"))).end()
    assert seqs_served_at(url) is None
    wait_for(lambda: seqs_served_at(url) == 8, 90)
    console.send_signal(signal.SIGINT)
    assert (console.wait(60), seqs_served_at(url)) == (0, 8)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("rollout --target prod --set max_num_seqs=4 --rate 5", "needs an SLO"),
        ("rollout --target prod --set rate=4 --rate 5 --slo e2e:p99<=1s", "belong to the load"),
        ("rollout --target attached --set max_num_seqs=4 --rate 5 --slo e2e:p99<=1s", "is attached"),
        ("rollout --target prod --real-traffic --slo e2e_per_token:p99<=1s", "cannot show"),
    ],
)
def test_bad_input_starts_nothing(tailtuner, line, words):
    add(tailtuner)
    tailtuner.json("target add attached --url http://127.0.0.1:9")
    result = tailtuner.run(line)
    assert (result.returncode, words in result.stderr, list(tailtuner.home.glob("servers/*"))) == (2, True, [])


@pytest.mark.slow
def test_a_shell_that_cannot_launch_the_server_leaves_it_serving(tailtuner):
    tailtuner.env["MODEL_NAME"] = "demo"
    add(tailtuner, f"{EMULATOR} --served-model-name $MODEL_NAME")
    tailtuner.json(f"{ROLLOUT} --slo e2e:p50<=20s --concurrency 4 --requests 40 --set max_num_seqs=16")
    del tailtuner.env["MODEL_NAME"]
    result = tailtuner.json("rollout --target prod --return-to 1", statuses=[99])
    assert ("$MODEL_NAME" in result["reason"], seqs_served_at(result["url"])) == (True, 16)
