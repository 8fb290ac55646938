from xml.etree import ElementTree

import pytest

from tests.support.scripted_server import steady

BENCH = "bench --concurrency 8 --requests 80 --warmup 0 --prompt-tokens 8 --output-tokens 2"


@pytest.mark.slow
def test_a_slower_server_fails_against_its_baseline_though_it_meets_the_slo(tailtuner, serve, tmp_path):
    server, junit, summary = serve(steady(ttft_s=0.3)), tmp_path / "junit.xml", tmp_path / "summary.md"
    bench = f"{BENCH} --slo e2e:p80<=5s --url {server.url}"
    first = tailtuner.json(bench)["run"]
    gated = f"{bench} --baseline {first} --junit {junit} --markdown {summary}"

    server.script = steady(ttft_s=0.1)
    assert tailtuner.json(gated)["regression"]["verdict"] == "met"
    assert ElementTree.parse(junit).find("testsuite").get("failures") == "0"

    server.script = steady(ttft_s=0.9)
    report = tailtuner.json(gated, statuses=[99])
    assert (report["verdict"], "e2e rose" in report["regression"]["summary"]) == ("met", True)
    cases = {case.get("name"): [child.tag for child in case] for case in ElementTree.parse(junit).iter("testcase")}
    assert cases == {"e2e:p80<=5s": [], "no regression": ["failure"]}
    assert all(
        words in summary.read_text() for words in (f"### ✗ Worse than run {first}", "| p50 e2e |", "beyond the noise |")
    )


@pytest.mark.slow
def test_runs_of_different_loads_are_not_compared(tailtuner, serve):
    url = serve(steady(ttft_s=0.15)).url
    first = tailtuner.json(f"{BENCH} --url {url}")["run"]
    report = tailtuner.json(f"{BENCH} --concurrency 2 --requests 4 --url {url} --baseline {first}", statuses=[98])
    assert "its load was closed loop at concurrency 8" in report["regression"]["summary"]
    report = tailtuner.json(f"{BENCH} --requests 3 --url {url} --baseline {first}", statuses=[98, 99])
    assert report["regression"]["verdict"] != "met"
    timed = BENCH.replace("--requests 80", "--duration 1")
    report = tailtuner.json(f"{timed} --url {url} --baseline {first}", statuses=[98])
    assert "one has --duration and the other --requests" in report["regression"]["summary"]


def test_runs_of_different_burstiness_are_not_compared(tailtuner, serve):
    bench = f"bench --rate 50 --arrivals gamma --requests 10 --warmup 0 --output-tokens 2 --url {serve().url}"
    first = tailtuner.json(f"{bench} --burstiness 4")["run"]
    report = tailtuner.json(f"{bench} --burstiness 0.5 --baseline {first}", statuses=[98])
    assert "its load was gamma arrivals at 50 req/s (burstiness 4)" in report["regression"]["summary"]


def test_a_bad_baseline_or_path_is_refused_before_any_load(tailtuner, serve):
    server = serve()
    for flags in ("--baseline 7", "--junit no-such-folder/junit.xml"):
        assert tailtuner.run(f"{BENCH} --url {server.url} {flags}").returncode == 2
    assert not server.requests
